"""Tiles, judged with a detector that is never wrong about what it sees."""

import cv2
import numpy as np
import pytest
from pycocotools import mask as coco_mask

from swin_mm.data.drawing import Painter
from swin_mm.data.palette import make_palette
from swin_mm.data.patches import Patch, as_text, patch_of, rle_of
from swin_mm.engine.predictions import Detections, LabelMap
from swin_mm.engine.tiles import Tiling, join_detections, join_label_maps

PAINTER = Painter(["even", "odd"], make_palette(2))


def encode(mask):
    return as_text(coco_mask.encode(np.asfortranarray(mask, np.uint8)))


def detect(image):
    """Each value but 0 in the first channel is an object."""
    values = np.setdiff1d(image[..., 0], 0).astype(np.int64)
    rles = [encode(image[..., 0] == value) for value in values]
    boxes = np.array([coco_mask.toBbox(rle) for rle in rles], np.float32).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    return Detections(image, PAINTER, boxes, np.float32(1 - values / 300), values % 2, rles)


def in_tiles(predict, join, image, tiling):
    tiles = tiling.cut(image)
    parts = (predict(image[tile.rows.seen, tile.columns.seen]) for tile in tiles)
    return join(parts, tiles, image, PAINTER)


@pytest.mark.parametrize("seed", range(20))
def test_objects_of_any_size_come_out_once_and_whole(seed):
    random = np.random.default_rng(seed)
    image = np.zeros((*random.integers(40, 400, 2), 3), np.uint8)
    for value in range(1, 60):
        centre = random.integers(image.shape[1::-1]).tolist()
        axes = random.integers(2, 110 if value < 3 else 20, 2).tolist()
        shape = cv2.ellipse(np.zeros_like(image), centre, axes, 0, 0, 360, (value,) * 3, -1)
        if not image[shape > 0].any():
            image |= shape
    found = in_tiles(detect, join_detections, image, Tiling(96, random.uniform(0.1, 0.6)))
    expected = detect(image)
    assert found.rles == expected.rles
    for part in ("boxes", "scores", "labels"):
        np.testing.assert_array_equal(getattr(found, part), getattr(expected, part))


def test_a_sliver_that_looks_like_another_class_is_dropped():
    def misled(crop):
        found = detect(crop)
        found.labels[found.boxes[:, 2] - found.boxes[:, 0] < 10] = 0
        return found

    image = np.zeros((100, 170, 3), np.uint8)
    image[40:60, 95:120] = 1
    assert in_tiles(misled, join_detections, image, Tiling(100, 0.25)).names == ["odd"]
    nothing = in_tiles(misled, join_detections, 0 * image, Tiling(100, 0.25))
    assert (nothing.boxes.shape, nothing.rles) == ((0, 4), [])


@pytest.mark.parametrize("seed", range(20))
def test_each_pixel_is_labelled_away_from_the_edge_of_its_tile(seed):
    random = np.random.default_rng(seed)
    image = random.integers(2, size=(*random.integers(1, 300, 2), 3), dtype=np.uint8)
    tiling = Tiling(int(random.integers(32, 100)), random.choice([0, 0.25, 0.9]))
    margin = int(tiling.side * tiling.overlap / 2)

    def label(crop):
        labels = np.full(crop.shape[:2], 9, np.uint8)
        inner = tuple(slice(margin, side - margin) for side in labels.shape)
        labels[inner] = crop[..., 0][inner]
        return LabelMap(crop, PAINTER, labels)

    found = in_tiles(label, join_label_maps, image, tiling)
    np.testing.assert_array_equal(found.labels, label(image).labels)


def test_patches_are_pycocotools_masks():
    random = np.random.default_rng(0)
    for _ in range(300):
        height, width = random.integers(1, 9, 2).tolist()
        mask = random.random((height, width)) < random.choice([0, 0.1, 0.5, 0.9, 1])
        patch, pasted = patch_of(encode(mask)), np.zeros_like(mask)
        pasted[patch.region()] = patch.pixels
        np.testing.assert_array_equal(pasted, mask)
        assert rle_of([patch], height, width) == encode(mask)
        moved = Patch(patch.left + 2, patch.top + 1, patch.pixels)
        both = np.pad(mask, ((1, 0), (2, 0))) | np.pad(mask, ((0, 1), (0, 2)))
        assert rle_of([moved, patch], height + 1, width + 2) == encode(both)
