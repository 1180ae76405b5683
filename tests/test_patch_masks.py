"""Ground-truth masks that are painted late, against mmdet's own."""

import pickle

import numpy as np
import pytest
import torch
from data_helpers import DETECTOR, dataset, fitted
from mmdet.datasets.transforms import LoadAnnotations
from mmdet.structures.mask import BitmapMasks
from mmengine.structures import InstanceData
from pycocotools import mask as coco_mask

from swin_mm.det.dataset import LoadObjects
from swin_mm.det.patch_masks import PatchMasks


def loaded(rng):
    """Ours and mmdet's, of every form: also empty, full, and partly or wholly outside."""
    height, width = size = rng.integers(8, 90, 2).tolist()
    noise = coco_mask.encode(np.asfortranarray(rng.random(size) < 0.5, np.uint8))
    outlines = [
        rng.uniform(0, min(size), (2, 8)).tolist(),
        rng.uniform(-40, 130, (1, 12)).tolist(),
        [[200, 200, 210, 200, 210, 210]],
        [[1, 2]],
        dict(size=size, counts=noise["counts"].decode()),
        dict(size=size, counts=[0, height * width]),
        dict(size=size, counts=[height - 2, 4, height, 0, height * (width - 2) - 2]),
    ]
    return [
        kind(with_bbox=False, with_label=False, with_mask=True)(
            dict(ori_shape=size, instances=[dict(mask=o, ignore_flag=0) for o in outlines])
        )["gt_masks"]
        for kind in (LoadObjects, LoadAnnotations)
    ]


def random_step(rng, masks):
    shape = np.array([masks.height, masks.width])
    start = rng.integers(-3, shape[::-1])
    sides = tuple(rng.integers(40, 300, 2).tolist())
    steps = [
        ("flip", rng.choice(["horizontal", "vertical", "diagonal"])),
        ("resize", sides),
        ("rescale", sides),
        ("rescale", rng.uniform(0.6, 2)),
        ("pad", tuple((shape + rng.integers(9, size=2)).tolist())),
        ("crop", np.append(start, start + rng.integers(200, size=2))),
        ("__getitem__", rng.random(len(masks)) < 0.8),
        ("__getitem__", rng.permutation(len(masks))),
    ]
    return steps[rng.integers(len(steps))]


def assert_same(ours, stock):
    assert (len(ours), ours.height, ours.width) == (len(stock), stock.height, stock.width)
    np.testing.assert_array_equal(ours.masks, stock.masks, strict=True)


def test_any_chain_of_steps_gives_mmdets_pixels():
    rng = np.random.default_rng(0)
    for _ in range(200):
        ours, stock = loaded(rng)
        for _ in range(rng.integers(7)):
            name, argument = random_step(rng, stock)
            ours, stock = (getattr(masks, name)(argument) for masks in (ours, stock))
        assert type(ours) is PatchMasks
        assert_same(pickle.loads(pickle.dumps(ours)), stock)


@pytest.mark.parametrize(
    "step",
    [
        lambda masks: masks[1],
        lambda masks: masks[:0].flip().rescale(2.0),
        lambda masks: masks.resize((50, 70), "bilinear"),
        lambda masks: masks.pad((99, 99), pad_val=1),
        lambda masks: masks.rotate((masks.height, masks.width), 30).flip(),
        lambda masks: masks.cat([masks, masks[2:]]),
        lambda masks: InstanceData(masks=masks)[torch.tensor([4, 0])].masks,
    ],
)
def test_the_other_steps_work_too(step):
    assert_same(*map(step, loaded(np.random.default_rng(1))))


def test_edits_to_the_pixels_last():
    read, replaced = (loaded(np.random.default_rng(2))[0] for _ in range(2))
    read.masks[0] = 1
    replaced.masks = read.masks[:1]
    assert type(read) is BitmapMasks
    assert read.flip().masks[0].all()
    assert replaced.flip().areas.tolist() == [read.height * read.width]


def test_the_recipe_loads_what_mmdet_does_in_a_fraction_of_the_bytes(real_data, monkeypatch):
    data = dataset(fitted(DETECTOR, real_data / "coco"))

    def samples():
        np.random.seed(0)
        return [data[index]["data_samples"].gt_instances.masks for index in range(6)]

    ours = samples()
    monkeypatch.setattr(LoadObjects, "_load_masks", LoadAnnotations._load_masks)
    stock = samples()
    assert len(pickle.dumps(ours)) < sum(masks.masks.nbytes for masks in stock) / 10
    for pair in zip(ours, stock, strict=True):
        assert_same(*pair)
