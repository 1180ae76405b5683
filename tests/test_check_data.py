"""`check-data`, on sample datasets and on the layouts of labelling tools."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from data_helpers import DETECTOR, SEGMENTOR, dataset, first, fitted, score_ground_truth
from PIL import Image

from swin_mm.cli import main
from swin_mm.data import images
from swin_mm.data.report import read_dataset, summarise
from swin_mm.errors import UserError


@pytest.fixture
def cases(real_data):
    if not (folder := real_data.parent / "cases").is_dir():
        pytest.skip(f"there is no {folder}")
    return {path.parent: json.loads(path.read_bytes()) for path in folder.glob("*/expected.json")}


def test_each_case_is_reported_as_expected(cases, capsys):
    assert cases
    for folder, expected in cases.items():
        status = main(["check-data", str(folder), "--json"])
        out, err = capsys.readouterr()
        if "accept" in expected:
            assert (status, json.loads(out)) == (0, expected["accept"]), folder
        else:
            assert (status, out) == (1, ""), folder
            assert all(word in err for word in expected["refuse"]), err


def test_accepted_cases_load_and_score_their_own_labels_as_perfect(cases):
    for folder in (folder for folder, expected in cases.items() if "accept" in expected):
        cfg = fitted(DETECTOR if folder.name.startswith("det") else SEGMENTOR, folder)
        assert dataset(cfg)[0]["inputs"].shape[0] == 3, folder
        assert score_ground_truth(cfg) in [(1,), (1, 1), (100,)], folder


@pytest.mark.parametrize(
    ("tool", "images", "objects", "masks"),
    [("labelme", 3, 12, True), ("datumaro", 2, 3, False), ("roboflow_sharks", 9, 54, False)],
)
def test_exports_are_read_as_they_are(real_data, tool, images, objects, masks):
    folder = real_data / "tool_exports" / tool
    train, val = (summarise(read_dataset(folder))[split] for split in ("train", "val"))
    assert train["images"] + val["images"] == images
    assert train["instances"] + val["instances"] == objects
    assert score_ground_truth(fitted(DETECTOR, folder)) == (1,) * (1 + masks)


def test_an_export_names_its_missing_images(real_data):
    with pytest.raises(UserError, match=r"(?s)studio.images.2f4821cd-10\.jpg is missing.*102 more"):
        read_dataset(real_data / "tool_exports" / "label_studio")


@pytest.mark.parametrize(
    ("labels", "folder"),
    [
        ("result.json", "images"),
        ("annotations/instances_default.json", "images/default"),
        ("annotations/instances_Train.json", "images"),
        ("train/_annotations.coco.json", "train"),
    ],
)
def test_one_file_serves_as_both_splits(scenes, labels, folder):
    Path("export", labels).parent.mkdir(parents=True)
    shutil.copytree(scenes / "images", Path("export", folder), dirs_exist_ok=True)
    shutil.copy(scenes / "train.json", Path("export", labels))
    summary = summarise(read_dataset(Path("export")))
    assert (summary["train"]["images"], summary["val"]["images"]) == (3, 1)


def test_faults_of_every_kind_and_split_are_reported_together(scenes, edit):
    edit(first("annotations", category_id=42), ["train"])
    edit(first("annotations", image_id=77), ["val"])
    (scenes / "images/train_002.png").unlink()
    cut = scenes / "images/val_002.png"
    cut.write_bytes(cut.read_bytes()[:2000])
    with pytest.raises(
        UserError, match=r"(?s)id 42.*train_002.png is missing.*id 77.*val_002.*cut"
    ):
        read_dataset(scenes)


def test_images_are_decoded_once_until_they_change(scenes, monkeypatch):
    monkeypatch.setenv("SWIN_MM_CACHE", str(Path("cache").absolute()))
    decoded, decode = [], images._decode
    monkeypatch.setattr(images, "_decode", lambda path: decoded.append(path.name) or decode(path))
    before = sorted(scenes.rglob("*"))
    assert summarise(read_dataset(scenes)) == summarise(read_dataset(scenes))
    assert len(decoded) == 6
    assert sorted(scenes.rglob("*")) == before

    Image.new("RGB", (5, 5)).save(scenes / "images/val_001.png")
    with pytest.raises(UserError, match="is 5×5"):
        read_dataset(scenes)
    assert decoded[6:] == ["val_001.png"]


def test_a_damaged_or_unwritable_cache_changes_nothing(stripes, monkeypatch):
    monkeypatch.setenv("SWIN_MM_CACHE", str(Path("cache").absolute()))
    expected = summarise(read_dataset(stripes))
    for path in Path("cache").rglob("*.json"):
        path.write_bytes(path.read_bytes()[:30])
    assert summarise(read_dataset(stripes)) == expected
    monkeypatch.setenv("SWIN_MM_CACHE", str(stripes / "classes.txt"))
    assert summarise(read_dataset(stripes)) == expected


def test_it_prints_counts_and_draws_labels_without_torch(stripes):
    program = (
        "import sys; from swin_mm.cli import main; main(sys.argv[1:]); "
        "assert not {'torch', 'mmdet', 'mmseg'} & sys.modules.keys()"
    )
    command = [sys.executable, "-c", program, "check-data", stripes, "--show-dir", "shown"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert output.splitlines()[2].split() == ["1,560", "1,560", "pixels", "of", "left"]
    picture = np.int16(Image.open("shown/val_1_a.jpg.labels.jpg"))
    assert picture[100, 100] == pytest.approx([128, 25, 25], abs=3)  # the first colour over black


def test_objects_are_drawn_where_they_are(scenes):
    assert main(["check-data", str(scenes), "--show-dir", "shown"]) == 0
    picture = Image.open("shown/val_1_val_001.png.labels.jpg").resize((192, 128))
    changes = np.abs(np.int16(picture) - np.int16(Image.open(scenes / "images/val_001.png")))
    x, y, width, height = json.loads((scenes / "val.json").read_text())["annotations"][0]["bbox"]
    assert changes[int(y + height / 2), int(x + width / 2)].max() > 20 > np.median(changes)
