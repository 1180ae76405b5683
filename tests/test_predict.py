"""`swin-mm predict` and the Python API, against `test` and the stock inferencers."""

import dataclasses
import gc
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from mmdet.apis import DetInferencer
from mmengine.config import Config, DictAction
from mmseg.apis import MMSegInferencer
from PIL import Image, ImageSequence
from pycocotools import mask as coco_mask
from tiny_runs import MASK_RCNN, UPERNET, read, scores, tiny, train, watching

import swin_mm
from swin_mm.api import TrainFlags
from swin_mm.cli import main
from swin_mm.data.inputs import find_inputs, label_map_names, picture_name
from swin_mm.data.scenes import draw_dataset
from swin_mm.engine import predicting
from swin_mm.engine.config import RECIPES, find_config, load_config
from swin_mm.engine.precision import feature_dtype
from swin_mm.engine.stored_config import stored_config
from swin_mm.engine.training import TrainOptions

LIVELY = ["model.decode_head.norm_cfg.momentum=1.0"]  # or a few steps leave one class everywhere


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Work dirs `det` and `seg`, beside their data. The category ids are not 1, 2, 3."""
    root = tmp_path_factory.mktemp("runs")
    draw_dataset(root / "scenes", train_images=2, val_images=3)
    for split in ("train", "val"):
        contents = json.loads((root / f"scenes/{split}.json").read_text())
        for key, part in (("id", "categories"), ("category_id", "annotations")):
            for record in contents[part]:
                record[key] *= 7
        (root / f"scenes/{split}.json").write_text(json.dumps(contents))
        for folder in ("images", "masks"):
            (root / "shades" / folder / split).mkdir(parents=True)
        for path in (root / "scenes/images").glob(f"{split}_*"):
            shutil.copy(path, root / f"shades/images/{split}")
            grey = np.array(Image.open(path).convert("L"))
            shades = np.digitize(grey, np.quantile(grey, [0.3, 0.6])).astype(np.uint8)
            Image.fromarray(shades).save(root / f"shades/masks/{split}/{path.name}")
    (root / "shades/classes.txt").write_text("dark\ngrey\nlight\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SWIN_MM_CACHE", str(root / "cache"))
        assert train(MASK_RCNN, root / "scenes", "--iters", "1", work_dir=str(root / "det")) == 0
        flags = ["--iters", "6", "--lr", "1e-2"]
        assert (
            train(UPERNET, root / "shades", *flags, work_dir=str(root / "seg"), options=LIVELY) == 0
        )
    return root


@pytest.fixture
def photos(runs):
    return sorted((runs / "shades/images/val").iterdir())


def run(command, work_dir, *words):
    return main(list(map(str, [command, work_dir / "config.py", work_dir / "last.pth", *words])))


def results(out="out"):
    return json.loads(Path(out, "predictions.json").read_text())


def files(folder):
    return sorted(p.relative_to(folder).as_posix() for p in Path(folder).rglob("*") if p.is_file())


@pytest.mark.parametrize("flags", [[], ["--amp"]])
def test_detections_and_pictures_are_those_of_test(runs, photos, flags):
    options = ["test_evaluator.outfile_prefix=tested", "model.test_cfg.rcnn.mask_thr_binary=0.45"]
    flags = [*flags, "--cfg-options", *options]
    assert run("test", runs / "det", "--work-dir", "test", "--show-dir", "shown", *flags) == 0
    assert run("predict", runs / "det", photos[0].parent, "--out", "out", *flags) == 0
    images = json.loads((runs / "scenes/val.json").read_text())["images"]
    names = {image["id"]: Path(image["file_name"]).name for image in images}
    tested = json.loads(Path("tested.segm.json").read_text())
    assert len(tested) == 15
    assert {result["category_id"] for result in tested} <= {7, 14, 21}
    assert any(coco_mask.area(result["segmentation"]) for result in tested)
    for found, expected in zip(results(), tested, strict=True):
        assert found["file_name"] == names[expected.pop("image_id")]
        assert {key: found[key] for key in expected} == expected
    assert files("out/pictures") == files("shown") == [f"{p.name}.predicted.jpg" for p in photos]
    for name in files("shown"):
        assert Path("out/pictures", name).read_bytes() == Path("shown", name).read_bytes()


def label_some_of_the_results(scenes, root):
    """An untrained detector scores 0 on real labels. These have other ids than its results."""
    shutil.copytree(scenes, root)
    truth = json.loads((root / "val.json").read_text())
    ids = {image["file_name"]: image["id"] for image in truth["images"]}
    for category in truth["categories"]:
        category["id"] += 1
    truth["annotations"] = [
        result
        | {"id": number, "image_id": ids[result["file_name"]], "area": int(area)}
        | {"category_id": result["category_id"] + 1}
        for number, result in enumerate(results()[1::2], 1)
        if (area := coco_mask.area(result["segmentation"]))
    ]
    (root / "val.json").write_text(json.dumps(truth))


@pytest.mark.parametrize("task", ["det", "seg"])
def test_scored_results_get_the_scores_of_test(runs, photos, task, capsys):
    options = ["--cfg-options", "model.test_cfg.rcnn.mask_thr_binary=0.45"] * (task == "det")
    assert run("predict", runs / task, photos[0].parent, "--out", "out", *options) == 0
    data, headlines = runs / "shades", {"mIoU": 100}
    if task == "det":
        data, headlines = Path("labelled"), {"coco/bbox_mAP": 1, "coco/segm_mAP": 1}
        label_some_of_the_results(runs / "scenes", data)
    assert run("test", runs / task, "--data", data, "--work-dir", "test", *options) == 0
    capsys.readouterr()
    assert main(["score", "out", "--data", str(data), "--json"]) == 0
    scored = json.loads(capsys.readouterr().out)
    assert scored == scores("test")
    assert all(0.05 < scored[name] / perfect < 1 for name, perfect in headlines.items())


@pytest.mark.parametrize("amp", [False, True])
def test_amp_reaches_the_model(runs, photos, device, amp):
    predictor = swin_mm.load(runs / "det/last.pth", device=device, amp=amp)
    seen = []
    predictor.model.neck.register_forward_hook(lambda *call: seen.append(call[2][0]))
    assert predictor(photos[0], tile=100).boxes.dtype == np.float32
    expected = feature_dtype(torch.device(device)) if amp else torch.float32
    assert (seen[0].dtype, seen[0].device.type) == (expected, device)


def test_the_stock_det_inferencer_agrees(runs, photos):
    stock = DetInferencer(str(runs / "det/config.py"), str(runs / "det/last.pth"))
    options = dict(out_dir="stock", no_save_pred=False, pred_score_thr=0)
    (expected,) = stock(str(photos[0]), **options)["predictions"]
    assert files("stock") == [f"preds/{photos[0].stem}.json", f"vis/{photos[0].name}"]
    found = swin_mm.load(runs / "det/last.pth")(photos[0])
    assert found.boxes.tolist() == expected["bboxes"]
    assert found.scores.tolist() == expected["scores"]
    assert (found.labels.tolist(), found.rles) == (expected["labels"], expected["masks"])
    np.testing.assert_array_equal(found.mask(0), coco_mask.decode(expected["masks"][0]))
    assert found.take([2, 0]).rles == [found.rles[2], found.rles[0]]
    assert found.take(slice(2)).rles == found.rles[:2]
    assert found.take(found.scores > 1).names == found.take([]).names == []
    assert found.draw(min_score=0) != found.draw(min_score=1)


def test_the_stock_seg_inferencer_agrees(runs, photos, device):
    stock = MMSegInferencer(str(runs / "seg/config.py"), str(runs / "seg/last.pth"), device=device)
    expected = stock(str(photos[0]), out_dir="stock")["predictions"]
    assert files("stock") == ["pred/00000000_pred.png", f"vis/{photos[0].name}"]
    assert len(np.unique(expected)) > 1
    found = swin_mm.load(runs / "seg/last.pth", device=device)(photos[0])
    np.testing.assert_array_equal(found.labels, expected)


def test_every_form_of_an_image_gives_the_same_result(runs, photos):
    predictor = swin_mm.load(runs / "det/last.pth")
    colour = Image.open(photos[0])
    grey, exif = colour.convert("L"), Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    colour.rotate(90, expand=True).save("turned.png", exif=exif)
    grey.save("grey.png")
    deep = np.uint16(grey) * 257
    for path, *others in (
        (photos[0], colour, np.array(colour), np.array(colour.convert("RGBA")), "turned.png"),
        ("turned.png", Image.open("turned.png")),
        ("grey.png", grey, np.array(grey), grey.convert("P"), deep, Image.fromarray(deep)),
    ):
        expected = predictor(path)
        for found in predictor.map(others):
            np.testing.assert_array_equal(found.boxes, expected.boxes)
    for bad in (np.zeros((9, 9, 3)), np.zeros((3, 9, 9), np.uint8), deep[:0], None, [colour]):
        with pytest.raises(swin_mm.UserError, match="An image is"):
            predictor(bad)
    for one in (photos[0], colour, np.array(colour)):
        with pytest.raises(swin_mm.UserError, match="map takes several"):
            predictor.map(one)


def test_frames_that_share_one_object_stay_apart(runs, photos):
    first, *others = (Image.open(path).resize((96, 64)) for path in photos)
    first.save("pages.tif", save_all=True, append_images=others)
    predictor = swin_mm.load(runs / "det/last.pth")
    with Image.open("pages.tif") as pages:
        found = [page.boxes for page in predictor.map(ImageSequence.Iterator(pages))]
    np.testing.assert_array_equal(found, [predictor(page).boxes for page in (first, *others)])


@pytest.mark.parametrize("task", ["det", "seg"])
def test_tiles_are_predicted_like_images(runs, photos, task):
    squares = [np.array(Image.open(path))[:128, :128] for path in photos[:2]]
    Image.fromarray(np.hstack(squares)).save("wide.png")
    assert (
        run("predict", runs / task, "wide.png", "--out", "out", "--tile", 128, "--overlap", 0) == 0
    )
    parts = list(swin_mm.load(runs / task / "last.pth").map(squares))
    if task == "seg":
        labels = Image.open("out/labels/wide.png")
        np.testing.assert_array_equal(labels, np.hstack([part.labels for part in parts]))
        return
    assert [r["score"] for r in results()] == sorted([*parts[0].scores, *parts[1].scores])[::-1]
    moved = next(r for r in results() if r["score"] == parts[1].scores[0])
    assert moved["bbox"][:2] == pytest.approx(parts[1].boxes[0, :2] + (128, 0))
    mask = coco_mask.decode(moved["segmentation"])
    np.testing.assert_array_equal(mask, np.pad(parts[1].mask(0), ((0, 0), (128, 0))))


def test_bad_inputs_are_reported_and_namesakes_kept_apart(runs, photos, capsys):
    for name in ("a/x.png", "b/x.png", "b/x.jpg", "b/deep/梨 [1].png"):
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        Image.open(photos[0]).save(Path("in", name))
    Image.new("RGB", (1, 300)).save("in/a/thin.png")
    Path("in/a/cut.png").write_bytes(photos[0].read_bytes()[:99])
    inputs = ["in/a", "in/b/*.*g", "in/b/deep/梨 [1].png", "in/b/../a/x.png", "gone.png", "*.tif"]
    assert run("predict", runs / "seg", *inputs, "--out", "out") == 1
    out, err = capsys.readouterr()
    assert "Predicted 5 images" in out
    assert all(words in err for words in ("cut.png is not a", "gone.png is missing", "hes *.tif"))
    labels = ["a/thin.png", "a/x.png", "b/deep/梨 [1].png", "b/x.jpg.png", "b/x.png.png"]
    assert files("out/labels") == labels
    assert len(files("out/pictures")) == 5
    assert Image.open("out/labels/a/thin.png").size == (1, 300)

    assert run("predict", runs / "seg", "in/b", "--out", "out") == 1
    assert "out/labels already exists" in capsys.readouterr().err
    assert files("out/labels") == labels
    assert run("predict", runs / "seg", "in/b", "--out", "new", "--tile", 5) == 1
    assert "at least 32 pixels" in capsys.readouterr().err
    assert not Path("new").exists()


def test_output_names_never_collide_nor_leave_their_folder():
    long = "長" * 83
    names = ["a.jpg", "a.png", "a.jpg.png", "B.jpg", "b.png", f"{long}1.jpg", f"{long}2.jpg"]
    for made in (label_map_names(names), list(map(picture_name, names))):
        assert len({name.casefold() for name in made}) == len(names)
        for name in made:
            Path(name).touch()
    Path("in/side").mkdir(parents=True)
    assert list(find_inputs(["in/*/../../B.png", "in/*/../../B.jpg.png"]).images) == ["B.jpg.png"]


def test_memory_holds_a_few_images_and_a_stop_keeps_what_was_done(runs, photos):
    def count_then_stop(call, *_):
        alive.append(sum(type(kept) is swin_mm.Detections for kept in gc.get_objects()))
        if call == 13:
            raise KeyboardInterrupt

    alive = []
    for number in range(20):
        shutil.copy(photos[0], f"{100 + number}.png")
    with watching(predicting, "_attempt", count_then_stop):
        assert run("predict", runs / "det", ".", "--out", "out") == 130
    assert max(alive) < 10
    assert not Path("out/predictions.json").exists()
    done = json.loads(Path("out/predictions.unfinished.json").read_text())
    assert {result["image_id"] for result in done} == set(range(100, 112))


def test_a_failed_write_ends_the_run(runs, photos, monkeypatch, capsys):
    def fill_the_disk(path, contents):
        path.touch()
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    assert run("predict", runs / "seg", photos[0], "--out", "out") == 1
    assert "No space left" in capsys.readouterr().err
    assert files("out") == []


@pytest.mark.parametrize("recipe", sorted(path.stem for path in RECIPES.glob("*_t_*.py")))
def test_a_stored_config_reads_as_its_file_does(recipe):
    cfg = load_config(find_config(recipe))
    cfg.model.backbone.init_cfg = None
    assert stored_config({"meta": {"cfg": cfg.pretty_text}}, "a.pth").model == cfg.model


def test_a_config_in_mmengines_own_writing_is_read():
    cfg = load_config(find_config("htcpp_swin_b_coco"))
    cfg.model.backbone.init_cfg = None
    text = Config(cfg.to_dict()).pretty_text
    assert stored_config({"meta": {"cfg": text}}, "a.pth").model == cfg.model


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("default_scope =", "open('ran', 'w')\ndefault_scope =", "is code"),
        ("'MaskRCNN'", "open('ran', 'w')", "is code"),
        ("'FastFPN'", "'marker.Neck'", "not registered"),
        ("'FastFPN'", "'marker'", "not registered"),
        ("'Resize'", "'marker'", "not registered"),
        ("'type': 'nms'", "'type': 'marker'", "not registered"),
        ("'type': 'FastFPN'", "'_scope_': 'marker', 'type': 'FastFPN'", "the library 'marker'"),
        ("'use_mask': True", "'class_weight': 'weights.pkl'", "could name a file"),
        ("default_scope =", "(", "was never closed"),
    ],
)
def test_a_stored_config_is_never_run(runs, monkeypatch, old, new, words):
    Path("marker.py").write_text("open('ran', 'w')")
    monkeypatch.syspath_prepend(".")
    contents = read(runs / "det/last.pth")
    assert old in contents["meta"]["cfg"]
    contents["meta"]["cfg"] = contents["meta"]["cfg"].replace(old, new)
    torch.save(contents, "odd.pth")
    with pytest.raises(swin_mm.UserError, match=f"odd.pth .*{words}"):
        swin_mm.load("odd.pth")
    assert not Path("ran").exists()
    assert "marker" not in sys.modules


def test_train_does_what_the_command_does(runs):
    assert TrainFlags.__annotations__.keys() == {f.name for f in dataclasses.fields(TrainOptions)}
    pairs = (option.split("=") for option in [*tiny(UPERNET), *LIVELY])
    options = {key: DictAction._parse_iterable(value) for key, value in pairs}
    flags = dict(data=str(runs / "shades"), image_size=64, batch_size=2, seed=0, pretrained=False)
    work_dir = swin_mm.train(UPERNET, iters=6, lr=1e-2, cfg_options=options, **flags)
    assert work_dir == Path("work_dirs", UPERNET)
    if not torch.cuda.is_available():  # where sums come in no fixed order
        assert scores(work_dir) == scores(runs / "seg")
    for bad in (dict(epochs=1, iters=1), dict(iters=0), dict(iters=1.5), dict(lr=-1)):
        with pytest.raises(swin_mm.UserError, match=r"--(iters|lr)"):
            swin_mm.train(UPERNET, **bad)
    with pytest.raises(TypeError, match="not epoch"):
        swin_mm.train(UPERNET, epoch=3)
