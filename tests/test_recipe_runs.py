"""Every recipe trains and is scored, at reduced size."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from small_models import write_small

from swin_mm.cli import main
from swin_mm.engine.published import PUBLISHED
from swin_mm.engine.testing import score_checkpoint
from swin_mm.engine.training import TrainOptions, plan_training, train
from swin_mm.errors import UserError

HTCPP = "htcpp_swin_b_coco"


def options(data, image_size=128):
    return TrainOptions(
        data=data, work_dir=Path("run"), batch_size=2, iters=2, image_size=image_size, seed=0
    )


def few_coco_images(source, root):
    (root / "annotations").mkdir(parents=True)
    for split, count in (("train2017", 4), ("val2017", 2)):
        name = f"annotations/instances_{split}.json"
        file = json.loads((source / name).read_text())
        file["images"] = file["images"][:count]
        ids = {image["id"] for image in file["images"]}
        file["annotations"] = [each for each in file["annotations"] if each["image_id"] in ids]
        (root / name).write_text(json.dumps(file))
        (root / split).symlink_to(source / split)


def few_ade20k_images(source, root):
    """Shrunk, since every view's 150 logits are resized to the image."""
    for kind in ("images", "annotations"):
        for split in ("training", "validation"):
            (root / kind / split).mkdir(parents=True)
            for file in sorted((source / kind / split).iterdir())[:2]:
                small = Image.open(file).resize((96, 64), Image.Resampling.NEAREST)
                small.save(root / kind / split / file.name)
    shutil.copyfile(source / "objectInfo150.txt", root / "objectInfo150.txt")


@pytest.mark.parametrize("name", PUBLISHED)
def test_every_recipe_trains_and_is_scored_with_and_without_tta(name, real_data, tmp_path):
    data, config = tmp_path / "few", write_small(name)
    if name.startswith("upernet"):
        few_ade20k_images(real_data / "ade20k", data)
        size, names = 48, ["mIoU"]
    else:
        few_coco_images(real_data / "coco", data)
        has_masks = not name.startswith(("atss", "sparse"))
        size, names = 128, ["coco/bbox_mAP", "coco/segm_mAP"][: 1 + has_masks]
    train(config, options(data, size))
    trained = json.loads(Path("run/metrics.json").read_text())
    plain = score_checkpoint(config, Path("run/last.pth"), data)
    merged = score_checkpoint(config, Path("run/last.pth"), data, tta=True)
    assert [plain[key] for key in names] == [trained[key] for key in names]
    assert all(math.isfinite(merged[key]) and merged[key] >= 0 for key in names)
    assert ("coco/segm_mAP" in merged) == ("coco/segm_mAP" in names)


@pytest.fixture
def stuff_maps(scenes):
    """A map for each training image of `scenes`, with COCO-Stuff's last class and its 'ignore'."""
    paths = []
    for image in json.loads((scenes / "train.json").read_text())["images"]:
        labels = np.full((image["height"], image["width"]), 181, np.uint8)
        labels[:20], labels[-20:] = 255, 3
        paths.append((scenes / "stuffthingmaps/images" / image["file_name"]).with_suffix(".png"))
        paths[-1].parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(labels).save(paths[-1])
    return paths


def trained_weights():
    return torch.load("run/last.pth", weights_only=True)["state_dict"]


def test_the_semantic_branch_learns_from_stuff_maps(scenes, stuff_maps, capsys):
    config = write_small(HTCPP)
    train(config, options(scenes))
    weights = trained_weights()
    # Its biases start at 0, and only its own loss moves them.
    biases = weights["roi_head.semantic_head.conv_logits.bias"]
    assert len(biases) == 183
    assert set(biases.topk(2).indices.tolist()) == {3, 181}
    assert len(weights["roi_head.mask_head.2.conv_logits.bias"]) < 10
    shutil.rmtree(scenes / "stuffthingmaps")  # testing needs none
    assert main(["test", config, "run/last.pth", "--data", str(scenes), "--tta"]) == 0
    assert "mask AP" in capsys.readouterr().out


@pytest.mark.parametrize("folder", ["other", "stuffthingmaps/val2017", "stuffthingmaps/images"])
def test_without_stuff_maps_the_branch_goes_and_a_message_says_so(scenes, folder, capsys):
    (scenes / folder).mkdir(parents=True)
    cfg, _ = plan_training(HTCPP, options(scenes))
    assert "without its semantic branch" in capsys.readouterr().out
    assert cfg.model.roi_head.semantic_head is None


def test_stuff_maps_for_only_some_images_are_refused(scenes, stuff_maps):
    stuff_maps[1].unlink()
    with pytest.raises(UserError, match=f"(?s)only some.*{stuff_maps[1].name}"):
        plan_training(HTCPP, options(scenes))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda image: image.resize((9, 7)), "is 9×7"),
        (lambda image: image.point(lambda _: 183), "label 183"),
        (lambda image: image.convert("P"), "8-bit grey"),
        (lambda image: image.convert("RGB"), "8-bit grey"),
    ],
)
def test_faulty_stuff_maps_are_refused_before_training(scenes, stuff_maps, spoil, words):
    spoil(Image.open(stuff_maps[2])).save(stuff_maps[2])
    with pytest.raises(UserError, match=f"{stuff_maps[2].name}.*{words}"):
        plan_training(HTCPP, options(scenes))


def test_a_runs_config_finds_the_test_split_and_writes_its_results(scenes, capsys):
    file = json.loads((scenes / "val.json").read_text())
    (scenes / "test.json").write_text(json.dumps(file | {"annotations": []}))
    train(write_small("mask_rcnn_swin_t_coco"), options(scenes))
    assert main(["test", "run/config.py", "run/last.pth", "--split", "test", "--tta"]) == 0
    assert "The results are in run/test" in capsys.readouterr().out
    results = json.loads(Path("run/test/results.segm.json").read_text())
    assert {found["image_id"] for found in results} == {image["id"] for image in file["images"]}
    assert main(["test", "mask_rcnn_swin_t_coco", "run/last.pth"]) == 1
    assert "There is no dataset in" in capsys.readouterr().err


@pytest.mark.parametrize(
    "name", ["cascade_swin_t_coco", "atss_swin_t_coco", "sparse_rcnn_swin_t_coco", HTCPP]
)
def test_detectors_train_on_boxes_alone(name, scenes, edit):
    edit(lambda file: [each.pop("segmentation") for each in file["annotations"]])
    config = write_small(name)
    train(config, options(scenes))
    assert not any("mask_head" in key for key in trained_weights())
    scores = score_checkpoint(config, Path("run/last.pth"), scenes, tta=True)
    assert "coco/bbox_mAP" in scores
    assert "coco/segm_mAP" not in scores
