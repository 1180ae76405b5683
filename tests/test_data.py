"""Datasets as users save them: the right labels and scores, or a message."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from data_helpers import (
    DETECTOR,
    SEGMENTOR,
    dataset,
    each,
    first,
    fitted,
    labels,
    objects,
    rewrite_masks,
    score_ground_truth,
)
from mmdet.datasets import CocoDataset
from mmseg.datasets import ADE20KDataset
from mmseg.evaluation import IoUMetric
from PIL import Image

from swin_mm.errors import UserError
from swin_mm.seg.metric import ExactIoUMetric


def renumber_categories(contents):
    each("categories", id=lambda c: 9 - c["id"])(contents)
    each("annotations", category_id=lambda a: 9 - a["category_id"])(contents)


def name_images(contents):
    each("images", id=lambda image: f"image {image['id']}")(contents)
    each("annotations", image_id=lambda a: f"image {a['image_id']}")(contents)


def add_roboflow_parent(contents):
    each("categories", supercategory=lambda _: "disc")(contents)
    contents["categories"].insert(0, dict(id=0, name="disc", supercategory="none"))


@pytest.mark.parametrize(
    ("change", "splits"),
    [
        (each("annotations", id=lambda a: a["id"] - 1), ["val"]),
        (each("annotations", id=lambda _: 7), ["train", "val"]),
        (each("annotations", area=lambda _: 0, iscrowd=lambda _: "0"), ["train", "val"]),
        (each("annotations", category_id=lambda a: str(a["category_id"])), ["train", "val"]),
        (each("annotations", segmentation=lambda a: [[1, 2, 3, 4], *a["segmentation"]]), ["val"]),
        (each("images", file_name=lambda i: "..\\images\\" + i["file_name"]), ["train", "val"]),
        (lambda contents: contents["categories"].reverse(), ["train"]),
        (renumber_categories, ["val"]),
        (name_images, ["train", "val"]),
        (add_roboflow_parent, ["train", "val"]),
        (lambda c: c["categories"].insert(0, dict(id=0, name="_background_")), ["train"]),
        (each("images", file_name=lambda i: "C:\\x\\" + i["file_name"].upper()), ["train", "val"]),
        (each("images", width=lambda _: None, id=lambda i: float(i["id"])), ["train", "val"]),
        (each("annotations", segmentation=lambda a: a["segmentation"][0]), ["val"]),
        (each("annotations", iscrowd=lambda _: 1), ["train", "val"]),
    ],
)
def test_untidy_coco_files_give_the_same_labels_and_perfect_scores(scenes, edit, change, splits):
    clean = fitted(DETECTOR, scenes)
    expected = [objects(dataset(clean, stage)) for stage in ("train", "val")]
    edit(change, splits)
    cfg = fitted(DETECTOR, scenes)
    assert dataset(cfg).metainfo["classes"] == ("disc", "triangle", "star")
    assert cfg.model.roi_head.bbox_head.num_classes == cfg.model.roi_head.mask_head.num_classes == 3
    assert [objects(dataset(cfg, stage)) for stage in ("train", "val")] == expected
    assert score_ground_truth(cfg) == (1, 1)


def test_finding_nothing_scores_zero(scenes):
    assert score_ground_truth(fitted(DETECTOR, scenes), keep=slice(0)) == (0, 0)


def test_a_users_images_without_objects_are_kept(scenes, edit):
    edit(lambda c: c.update(annotations=[a for a in c["annotations"] if a["image_id"] != 1]))
    assert len(dataset(fitted(DETECTOR, scenes))) == 4


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (first("annotations", category_id=42), "annotation 1: category_id 42"),
        (first("annotations", image_id=42), "annotation 1: image_id 42"),
        (first("annotations", bbox=[0, 0, float("nan"), 4]), "annotation 1: bbox"),
        (first("annotations", segmentation=[]), r"val_001\.png has no mask"),
        (first("images", id=2), "image id 2 is used 2 times"),
        (first("images", width=50), r"val_001\.png is 192×128, but is listed as 50×128"),
        (first("images", file_name="gone.png"), r"gone\.png is missing"),
        (first("images", file_name="../val.json"), "not a readable image"),
        (each("categories", name=lambda c: c["name"] + "s"), "is not one of the model's"),
        (each("annotations", bbox=lambda _: [0.1, 0.1, 0.5, 0.5]), "fractions"),
        (first("annotations", segmentation=[[0, 0, 9, 0, 9, 1e30]]), "annotation 1: a polygon"),
        (first("annotations", segmentation=dict(size=[128, 192], counts=[5, 9])), "damaged"),
        (first("annotations", segmentation=dict(size=[128, 192], counts="b'05'")), "damaged"),
        (each("annotations", bbox=lambda _: [120, 80, 150, 110]), "x1, y1, x2, y2"),
        (lambda contents: contents["annotations"].clear(), "no annotations"),
        (lambda contents: contents.pop("images"), "'images' is missing"),
    ],
)
def test_faulty_coco_files_are_refused_by_name(scenes, edit, change, cause):
    edit(change, ["val"])
    with pytest.raises(UserError, match=rf"(?s)val\.json.*{cause}"):
        fitted(DETECTOR, scenes)


def test_a_byte_order_mark_is_read_and_a_truncated_file_refused(scenes):
    path = scenes / "train.json"
    text = path.read_text()
    path.write_text(text, encoding="utf-8-sig")
    assert len(dataset(fitted(DETECTOR, scenes))) == 4
    path.write_text(text[:200])
    with pytest.raises(UserError, match=r"train\.json is not a readable"):
        fitted(DETECTOR, scenes)


def test_real_coco_reads_as_in_mmdet(real_data):
    cfg = fitted(DETECTOR, real_data / "coco")
    ours, stock = dataset(cfg), dataset(cfg, type=CocoDataset, metainfo=None)
    assert len(ours) == len(stock) == 47  # one of the 48 has no objects
    for index in range(47):
        found, expected = (data.get_data_info(index)["instances"] for data in (ours, stock))
        assert found == [i | {"bbox": pytest.approx(i["bbox"], abs=0.05)} for i in expected]
    categories = json.loads(Path(cfg.val_evaluator.ann_file).read_text())["categories"]
    assert ours.metainfo["category_ids"] == [category["id"] for category in categories]


def test_real_ade20k_reads_as_in_mmseg_from_the_default_folder(real_data):
    Path("data/ade").mkdir(parents=True)
    Path("data/ade/ADEChallengeData2016").symlink_to(real_data.absolute() / "ade20k")
    cfg = fitted(SEGMENTOR)
    options = cfg.val_dataloader.dataset
    stock = ADE20KDataset(data_prefix=options.data_prefix, pipeline=options.pipeline)
    ours = dataset(cfg, "val")
    assert ours.metainfo["classes"] == stock.metainfo["classes"]
    assert len(ours) == len(stock) == 9
    assert all(np.array_equal(labels(ours, index), labels(stock, index)) for index in range(9))


def as_palette(values):
    image = Image.fromarray(values)
    image.putpalette(np.random.default_rng(0).integers(256, size=768).tolist())
    return image


@pytest.mark.parametrize(
    "change",
    [
        as_palette,
        lambda values: Image.fromarray(values).convert("RGB"),
        lambda values: Image.fromarray(values.astype(np.uint16)),
    ],
)
def test_label_maps_in_any_form_give_the_same_labels(stripes, change):
    expected = np.array(Image.open(stripes / "masks/val/a.png"))
    rewrite_masks(stripes, change)
    (stripes / "classes.txt").write_bytes(b"\xef\xbb\xbfleft\r\nmiddle \r\nright\r\n\r\n")
    (stripes / "images/val/b.jpg").rename(stripes / "images/val/b.JPEG")
    (stripes / "images/val/._a.jpg").write_bytes(b"left by macOS")
    data = dataset(fitted(SEGMENTOR, stripes), "val")
    assert (data.metainfo["classes"], len(data)) == (("left", "middle", "right"), 2)
    assert np.array_equal(labels(data), expected)


def test_white_is_the_foreground_of_black_and_white_masks(stripes):
    rewrite_masks(stripes, lambda values: Image.fromarray(np.uint8(255) * (values == 1)))
    (stripes / "classes.txt").write_text("rest\nmiddle\n")
    found = labels(dataset(fitted(SEGMENTOR, stripes), "val"))
    assert np.bincount(found.ravel()).tolist() == [40 * 60 - 39 * 20, 39 * 20]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda values: Image.fromarray(values[1:]), "is 60×39, but"),
        (lambda values: Image.fromarray(values + np.uint16(513)), "holds label 513"),
        (lambda values: as_palette(values).convert("RGB"), "holds colours"),
    ],
)
def test_faulty_label_maps_are_refused_by_name(stripes, change, cause):
    rewrite_masks(stripes, change)
    with pytest.raises(UserError, match=rf"a\.png {cause}"):
        fitted(SEGMENTOR, stripes)


def test_iou_counts_match_mmsegs_and_stay_exact_on_large_images():
    torch.manual_seed(0)
    predicted, actual = torch.randint(5, (2, 30, 30))
    actual[0] = 255
    found, expected = (
        torch.stack(metric.intersect_and_union(predicted, actual, 6, 255)).tolist()
        for metric in (ExactIoUMetric, IoUMetric)
    )
    assert found == expected
    many = torch.zeros(2**24 + 3, dtype=torch.uint8)
    assert ExactIoUMetric.intersect_and_union(many, many, 2, 255)[0].tolist() == [2**24 + 3, 0]
