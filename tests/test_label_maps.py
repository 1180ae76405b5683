"""Colour masks, class files and the layouts of semantic datasets."""

from pathlib import Path

import numpy as np
import pytest
from data_helpers import SEGMENTOR, dataset, fitted, labels, rewrite_masks
from PIL import Image

from swin_mm.data.class_files import read_class_file
from swin_mm.data.report import read_dataset, summarise
from swin_mm.errors import UserError

COLOURS = np.uint8([[0, 0, 0], [128, 0, 0], [9, 200, 30], [255, 255, 255]])
COLOURED = "left 0 0 0\nmiddle 128 0 0\nright 9 200 30\n(ignore) 255 255 255\n"
STRIPE = 39 * 20


def paint(values):
    return Image.fromarray(COLOURS[np.minimum(values, 3)])


@pytest.mark.parametrize(
    "change",
    [
        paint,
        lambda values: paint(values).convert("RGBA"),
        lambda values: paint(values).quantize(),  # a palette in an order of its own
        Image.fromarray,  # the colours are then only for display
    ],
)
def test_listed_colours_give_the_labels(stripes, change):
    expected = np.array(Image.open(stripes / "masks/val/a.png"))
    rewrite_masks(stripes, change)
    (stripes / "classes.txt").write_text(COLOURED)
    data = dataset(fitted(SEGMENTOR, stripes), "val")
    assert np.array_equal(labels(data), expected)
    assert data.metainfo["palette"] == COLOURS[:3].tolist()
    assert summarise(read_dataset(stripes))["val"]["pixels"] == [2 * STRIPE] * 3


@pytest.mark.parametrize("change", [paint, lambda values: paint(values).quantize()])
def test_a_colour_that_is_not_listed_is_refused(stripes, change):
    rewrite_masks(stripes, change)
    (stripes / "classes.txt").write_text(COLOURED.replace("9 200", "8 200"))
    with pytest.raises(UserError, match=r"a\.png holds colours that classes\.txt lacks: 9 200 30"):
        read_dataset(stripes)


@pytest.mark.parametrize("lists", [{"default": "a\nb\n"}, {"Train": "b\r\n", "Validation": "a"}])
def test_a_cvat_export_is_read(stripes, lists):
    rewrite_masks(stripes, lambda values: paint(values % 255))
    Path("cvat/ImageSets/Segmentation").mkdir(parents=True)
    (stripes / "images/val").rename("cvat/JPEGImages")
    (stripes / "masks/val").rename("cvat/SegmentationClass")
    for name, text in lists.items():
        Path(f"cvat/ImageSets/Segmentation/{name}.txt").write_text(text)
    Path("cvat/labelmap.txt").write_text(
        "# label:color_rgb:parts:actions\nbackground:0,0,0::\nc: d:9,200,30::\nb:128,0,0::\n"
    )
    cfg = fitted(SEGMENTOR, Path("cvat"))
    train, val = dataset(cfg), dataset(cfg, "val")
    assert (len(train), len(val), val.metainfo["classes"]) == (1, 1, ("background", "c: d", "b"))
    assert labels(val)[1, ::20].tolist() == [0, 2, 1]


def test_zero_can_be_unlabelled_as_in_ade20k(stripes):
    rewrite_masks(stripes, lambda values: Image.fromarray(values + np.uint8(1)))
    with pytest.raises(UserError, match=r"holds label 3.*\(ignore\) as the first line"):
        read_dataset(stripes)
    (stripes / "classes.txt").write_text("(ignore)\nleft\nmiddle\nright\n")
    found = labels(dataset(fitted(SEGMENTOR, stripes), "val"))
    assert found[:2, ::20].tolist() == [[255] * 3, [0, 1, 2]]


def test_255_is_ignored_where_masks_also_hold_1(stripes):
    rewrite_masks(stripes, lambda values: Image.fromarray(np.where(values == 2, 0, values)))
    (stripes / "classes.txt").write_text("rest\nmiddle\n")
    assert summarise(read_dataset(stripes))["val"]["pixels"] == [4 * STRIPE, 2 * STRIPE]


def test_masks_that_teach_one_class_are_refused(stripes):
    rewrite_masks(stripes, lambda values: Image.fromarray(np.uint8(255) * (values == 1)))
    with pytest.raises(UserError, match="fewer than two classes"):
        read_dataset(stripes)


@pytest.mark.parametrize(
    "contents",
    [
        "dirt road\r\n梨\r\n".encode("utf-16"),
        "# classes\n\n  dirt road\t\n梨".encode(),
        "1: 梨\n0: dirt road\n".encode(),
        "dirt road, 1, 2, 3\n梨\t4\t5\t6\n".encode(),
        "__ignore__\ndirt road\n梨\n".encode(),
    ],
)
def test_class_files_as_people_write_them(tmp_path, contents):
    (tmp_path / "classes.txt").write_bytes(contents)
    assert read_class_file(tmp_path).names == ["dirt road", "梨"]


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"a\nb\na\n", "class a is used 2 times"),
        (b"a 1 2 3\nb\n", "'b' has no colour"),
        (b"a 1 2 3\nb 1 2 300\n", "not a colour"),
        (b"a, b, c\n", "it lists 1"),
        (b"caf\xe9\nb\n", "not UTF-8"),
    ],
)
def test_faulty_class_files_are_refused(tmp_path, contents, cause):
    (tmp_path / "classes.txt").write_bytes(contents)
    with pytest.raises(UserError, match=rf"(?s)classes\.txt.*{cause}"):
        read_class_file(tmp_path)
