"""Held-out splits, splits without labels, crowded images, and scores."""

import json
import pickle
import random
import shutil
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import pytest
import torch
from data_helpers import (
    DETECTOR,
    SEGMENTOR,
    dataset,
    each,
    evaluate_ground_truth,
    first,
    fitted,
    fitted_for_test,
    score_ground_truth,
)
from mmdet.evaluation import CocoMetric
from mmengine.config import Config
from mmengine.registry import METRICS
from PIL import Image
from pycocotools import mask as coco_mask

from swin_mm.data.hold_out import choose_part
from swin_mm.det import dataset as det_dataset
from swin_mm.det.metric import CheckedCocoMetric
from swin_mm.engine.config import load_config
from swin_mm.engine.fit_crowds import fit_crowds


def paths(data):
    return {data.get_data_info(index)["img_path"] for index in range(len(data))}


@pytest.mark.parametrize("seed", range(5))
def test_a_hold_out_divides_any_names_whatever_their_order(seed):
    rng = random.Random(seed)
    photos = [f"{rng.random()}_jpg" for _ in range(rng.randint(2, 60))]
    names = [f"{photo}.rf.{copy}.jpg" for photo in photos for copy in range(3)]
    train, val = choose_part(names, "train"), choose_part(reversed(names), "val")
    assert sorted([*train, *val]) == sorted(names)
    held_out = {name.partition(".rf.")[0] for name in val}
    assert len(val) == 3 * len(held_out) == 3 * max(round(len(photos) / 5), 1)


@pytest.mark.parametrize("recipe", [DETECTOR, SEGMENTOR])
def test_a_written_config_and_test_repeat_the_hold_out(scenes, stripes, capsys, recipe):
    (scenes / "val.json").unlink()
    for folder in ("images", "masks"):
        shutil.rmtree(stripes / folder / "val")
    root, count = (scenes, 4) if recipe == DETECTOR else (stripes, 2)
    Path("config.py").write_text(fitted(recipe, root).pretty_text)
    assert f"1 of its {count} images are held out" in capsys.readouterr().out
    cfg = load_config(Path("config.py"))
    train, val = paths(dataset(cfg)), paths(dataset(cfg, "val"))
    assert (len(val), len(train), len(train | val)) == (1, count - 1, count)
    assert paths(dataset(fitted_for_test(recipe, root), "test")) == val
    assert score_ground_truth(cfg, "test") in [(1, 1), (100,)]


def test_test_dev_results_have_the_checkpoints_category_ids(scenes):
    contents = json.loads((scenes / "val.json").read_text())
    del contents["annotations"]
    Path("coco/annotations").mkdir(parents=True)
    Path("coco/annotations/image_info_test-dev2017.json").write_text(json.dumps(contents))
    shutil.copytree(scenes / "images", "coco/test2017")
    trained = dict(classes=["star", "disc"], category_ids=[90, 7])
    cfg = fitted_for_test(DETECTOR, Path("coco"), trained, "test")
    data, metric = dataset(cfg, "test"), METRICS.build(cfg.test_evaluator)
    metric.dataset_meta = data.metainfo
    for label in range(2):
        found = dict(
            bboxes=torch.tensor([[1.0, 2, 4, 8]]),
            labels=torch.tensor([label]),
            scores=torch.ones(1),
            masks=torch.ones(1, 128, 192, dtype=torch.bool),
        )
        metric.process({}, [data[label]["data_samples"].metainfo | dict(pred_instances=found)])
    assert metric.evaluate(2) == {}
    for kind in ("bbox", "segm"):
        results = json.loads(Path(f"tested/results.{kind}.json").read_text())
        assert [(r["image_id"], r["category_id"]) for r in results] == [(1, 90), (2, 7)]
    assert coco_mask.area(results[0]["segmentation"]) == 128 * 192


def test_images_without_label_maps_get_predicted_ones(stripes):
    shutil.copytree(stripes / "images/val", stripes / "images/test")
    cfg = fitted_for_test(SEGMENTOR, stripes, split="test")
    data, metric = dataset(cfg, "test"), METRICS.build(cfg.test_evaluator)
    metric.dataset_meta = data.metainfo
    found = dict(pred_sem_seg=dict(data=torch.full((1, 40, 60), 2)))
    metric.process({}, [data[1]["data_samples"].metainfo | found])
    assert metric.evaluate(1) == {}
    assert Image.open("tested/results/b.png").getextrema() == (2, 2)


def crowd(contents):
    corners = [(x, y) for x in range(0, 180, 9) for y in range(0, 120, 8)]
    contents["annotations"] = [
        dict(image_id=1, category_id=1, segmentation=[[x, y, x + 6, y, x + 6, y + 6, x, y + 6]])
        for x, y in corners
    ]


def test_crowded_images_are_detected_and_scored_in_full(scenes, edit, capsys):
    assert fitted(DETECTOR, scenes).model.test_cfg.rcnn.max_per_img == 100
    edit(crowd, ["val"])
    for cfg in (fitted(DETECTOR, scenes), fitted_for_test(DETECTOR, scenes)):
        assert cfg.model.test_cfg.rcnn.max_per_img == 500
        assert cfg.model.test_cfg.rpn.max_per_img == cfg.model.test_cfg.rpn.nms_pre == 2000
    assert score_ground_truth(cfg, "test") == (1, 1)
    assert "300 objects in one" in capsys.readouterr().out


@pytest.mark.parametrize(("trained_cap", "expected"), [(500, 500), (100, 300)])
def test_learned_proposals_follow_the_training_data_alone(trained_cap, expected):
    model = dict(
        rpn_head=dict(num_proposals=300), test_cfg=dict(rpn=None, rcnn=dict(max_per_img=9))
    )
    cfg = Config(dict(model=model))
    assert fit_crowds(cfg, 500, trained_cap) == expected
    assert cfg.model.rpn_head.num_proposals == cfg.model.test_cfg.rcnn.max_per_img == expected


def test_many_large_masks_stay_polygons_and_run_length_ones_never_do(scenes, edit, monkeypatch):
    def masks():
        steps = [dict(type="LoadImageFromFile"), dict(type="LoadAnnotations", with_mask=True)]
        return dataset(fitted(DETECTOR, scenes), pipeline=steps)[0]["gt_masks"]

    expected = masks().masks
    monkeypatch.setattr(det_dataset, "_MOST_BITMAP_BYTES", 0)
    assert type(masks()).__name__ == "PolygonMasks"
    assert np.array_equal(masks().to_ndarray(), expected)
    augmented = dataset(fitted(DETECTOR, scenes))
    np.random.seed(0)
    for sample in (augmented[index % 4] for index in range(12)):
        found = sample["data_samples"].gt_instances
        assert found.masks.get_bboxes("hbox").tensor.sub(found.bboxes.tensor).abs().median() < 2

    runs = coco_mask.encode(np.asfortranarray(expected[0]))
    runs["counts"] = runs["counts"].decode()
    # As CVAT writes a brush mask.
    edit(first("annotations", segmentation=runs, iscrowd=1, attributes=dict(occluded=False)))
    assert np.array_equal(masks().masks, expected)


def test_a_turned_cvat_rectangle_gives_the_box_around_it(scenes, edit):
    edit(first("annotations", bbox=[40, 50, 60, 20], attributes=dict(rotation=90)))
    found = dataset(fitted(DETECTOR, scenes)).get_data_info(0)["instances"][0]
    assert found["bbox"] == pytest.approx([60, 30, 80, 90])


def test_spawned_workers_share_the_records(scenes):
    data = dataset(fitted(DETECTOR, scenes))
    one, other = (pickle.loads(ForkingPickler.dumps(data)) for _ in range(2))
    assert one.get_data_info(3) == data.get_data_info(3)
    assert np.shares_memory(one.data_bytes, other.data_bytes)


def test_each_class_is_scored_under_its_name(scenes, edit, stripes):
    edit(each("annotations", category_id=lambda a: 3 if a["id"] == 1 else 1), ["val"])
    trained = dict(classes=["star", "triangle", "disc"], category_ids=[9, 5, 1])
    scores = evaluate_ground_truth(fitted_for_test(DETECTOR, scenes, trained), "test", slice(1))
    assert scores["coco/class/segm_mAP/star"] == 1 > scores["coco/class/bbox_mAP/disc"]
    assert "coco/class/bbox_mAP/triangle" not in scores
    assert evaluate_ground_truth(fitted(SEGMENTOR, stripes))["class/IoU/middle"] == 100


def test_scores_are_mmdets_on_real_coco(real_data):
    cfg = fitted_for_test(DETECTOR, real_data / "coco")
    data, options = dataset(cfg, "test"), dict(metric=["bbox", "segm"], classwise=True)
    metrics = [
        kind(cfg.test_evaluator.ann_file, **options) for kind in (CheckedCocoMetric, CocoMetric)
    ]
    rng = np.random.default_rng(0)
    for image in map(data.get_data_info, range(len(data))):
        boxes = np.reshape([instance["bbox"] for instance in image["instances"]], (-1, 4))
        boxes = boxes + rng.uniform(0, 3, boxes.shape) * [-1, -1, 1, 1]
        shape = (image["height"], image["width"])
        outlines = boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]].tolist()
        found = dict(
            bboxes=torch.tensor(boxes),
            labels=torch.tensor([instance["bbox_label"] for instance in image["instances"]]),
            scores=torch.tensor(rng.random(len(boxes))),
            masks=coco_mask.frPyObjects(outlines, *shape) if outlines else [],
        )
        for metric in metrics:
            metric.dataset_meta = data.metainfo
            metric.process(
                {}, [dict(img_id=image["img_id"], ori_shape=shape, pred_instances=found)]
            )
    ours, stock = (metric.evaluate(len(data)) for metric in metrics)
    assert 0 < ours["coco/segm_mAP"] < ours["coco/bbox_mAP"] < 1
    assert ours["coco/class/segm_mAP/person"] == stock["coco/person_precision"]
    assert ours.items() >= {key: value for key, value in stock.items() if "mAP" in key}.items()
