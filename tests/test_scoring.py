"""`swin-mm score` and the metrics, against pycocotools, mmseg and each other."""

import json
import subprocess
import sys
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
from data_helpers import DETECTOR, SEGMENTOR, dataset, evaluate_ground_truth, fitted, labels
from mmengine.registry import METRICS
from mmseg.evaluation import IoUMetric
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from tiny_runs import watching

from swin_mm.cli import main
from swin_mm.data import coco, coco_handover
from swin_mm.data.name_matching import match_names
from swin_mm.det.average_precision import rounded
from swin_mm.det.metric import CheckedCocoMetric
from swin_mm.engine.score_objects import score_objects
from swin_mm.engine.scoring import score_results
from swin_mm.errors import UserError

SIDE = 160


def save(name, contents):
    Path(name).write_text(json.dumps(contents))
    return Path(name)


def encoded(outline, height=SIDE, width=SIDE):
    runs = coco_mask.merge(coco_mask.frPyObjects(outline, height, width))
    return runs | {"counts": runs["counts"].decode()}


def random_case(seed, most_results):
    """With crowds, tied scores, every size, and a class and an image without objects."""
    rng = np.random.default_rng(seed)
    ids = rng.permutation(np.arange(-2, 4)).tolist()
    ids = [f"image {n}" for n in ids] if seed % 2 else ids

    def record(image, category, box):
        left, top, width, height = box = np.float32(box).round().clip(1).tolist()
        outline = [left, top, left + width, top, left + width, top + height, left, top + height / 2]
        return dict(image_id=image, category_id=category, bbox=box, segmentation=[outline])

    objects, results = [], []
    for image in ids:
        sides = rng.choice([12, 45, 125], (8, 1)) * rng.uniform(0.8, 1.1, (8, 2))
        boxes = np.hstack([rng.uniform(1, 20, (8, 2)), sides])
        categories = rng.choice([0, 7], 8).tolist()
        if image != ids[0]:
            objects += map(record, [image] * 8, categories, boxes)
        for source in rng.integers(8, size=rng.integers(most_results)):
            category = categories[source] if rng.random() < 0.9 else 3
            found = record(image, category, boxes[source] * rng.uniform(0.8, 1.2, 4))
            found["segmentation"] = encoded(found["segmentation"])
            results.append(found | dict(score=rng.integers(20) / 16))
    for number, found in enumerate(objects, 1):
        runs = encoded(found["segmentation"])
        found.update(id=number, area=int(coco_mask.area(runs)), iscrowd=int(rng.random() < 0.2))
        if found["iscrowd"]:
            found["segmentation"] = runs
    images = [dict(id=n, file_name=f"{n}.jpg", width=SIDE, height=SIDE) for n in ids]
    categories = [dict(id=n, name=f"class {n}") for n in (0, 3, 7)]
    return dict(info={}, images=images, annotations=objects, categories=categories), results


def pycocotools_scores(path, results, kind, cap):
    truth = COCO(path)
    other = "bbox" if kind == "segm" else "segmentation"
    own = [{key: r[key] for key in r.keys() - {other}} for r in deepcopy(results)]
    evaluation = COCOeval(truth, truth.loadRes(own), kind)
    evaluation.params.maxDets = [1, 10, cap]
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    precision = evaluation.eval["precision"][:, :, [0, 2], 0, -1]
    # Its summary takes the first figure at 100 detections, whatever it is told.
    return [precision.mean(), *evaluation.stats[1:], *precision.mean((0, 1))]


@pytest.mark.parametrize(("seed", "most", "cap"), [(0, 30, 100), (1, 400, 100), (2, 400, 300)])
def test_scores_are_pycocotools_and_the_metric_gives_the_same(seed, most, cap):
    truth, results = random_case(seed, most)
    path = save("truth.json", truth)
    scores = score_objects(save("results.json", results), path, "val", cap, [])
    expected = [
        n for kind in ("bbox", "segm") for n in pycocotools_scores(path, results, kind, cap)
    ]
    assert list(scores.values()) == pytest.approx(expected, abs=1e-12)
    assert scores["class/segm_mAP/class 7"] == pytest.approx(expected[-1])

    metric = CheckedCocoMetric(str(path), max_detections=cap, metric=["bbox", "segm"])
    metric.dataset_meta = dict(classes=["class 7", "unlisted", "class 0", "class 3"])
    for image in truth["images"]:
        own = [found for found in results if found["image_id"] == image["id"]]
        boxes = torch.tensor([found["bbox"] for found in own]).view(-1, 4)
        found = dict(
            bboxes=torch.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]),
            labels=torch.tensor([{7: 0, 0: 2, 3: 1}[found["category_id"]] for found in own]),
            scores=torch.tensor([found["score"] for found in own]),
            masks=[found["segmentation"] for found in own],
        )
        metric.process({}, [dict(img_id=image["id"], pred_instances=found)])
    assert metric.evaluate(6) == {f"coco/{name}": n for name, n in rounded(scores).items()}


@pytest.mark.parametrize("kind", ["bbox", "segm"])
def test_the_coco_apis_own_figures(real_data, kind):
    folder = real_data / "coco_scoring"
    results = folder / f"instances_val2014_fake{kind}100_results.json"
    scores = score_objects(results, folder / "instances_val2014_100.json", "val", None, [])
    expected = json.loads((folder / "expected_stats.json").read_text())[kind]
    assert list(scores.values())[:12] == pytest.approx(expected, abs=1e-12)


def perfect_results(path):
    """As `predict` writes them, with ids that are not the file's."""
    truth = json.loads(path.read_text())
    images = {image["id"]: image for image in truth["images"]}
    names = {category["id"]: category["name"] for category in truth["categories"]}
    return [
        dict(image_id=1, file_name=image["file_name"], score=1, bbox=found["bbox"])
        | dict(category_id=found["category_id"] + 1, category_name=names[found["category_id"]])
        | dict(segmentation=encoded(found["segmentation"], image["height"], image["width"]))
        for found in truth["annotations"]
        for image in [images[found["image_id"]]]
    ]


def test_the_command_prints_the_metrics_scores_without_importing_torch(scenes):
    Path("out").mkdir()
    results = perfect_results(scenes / "train.json") + perfect_results(scenes / "val.json")
    save("out/predictions.json", results)
    program = "import sys, swin_mm.cli as c; c.main(); assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", program, "score", "out", "--data", scenes, "--json"]
    done = subprocess.run([*command, "--per-class"], capture_output=True, check=True, text=True)
    assert json.loads(done.stdout) == evaluate_ground_truth(fitted(DETECTOR, scenes))
    assert "outside the split" in done.stderr


def test_a_held_out_split_is_scored_and_finding_nothing_gives_0(scenes, capsys):
    (scenes / "val.json").unlink()
    path = save("results.json", perfect_results(scenes / "train.json")[::2])
    expected = score_results(path, scenes).scores
    assert (
        0
        < expected["coco/segm_mAP"]
        != score_results(path, scenes / "train.json").scores["coco/segm_mAP"]
    )
    assert main(["score", str(save("none.json", [])), "--data", str(scenes)]) == 0
    assert " 0.000  coco/segm_mAP\n" in capsys.readouterr().out


def test_every_form_of_a_result_scores_alike():
    truth, results = random_case(0, 10)
    expected = score_results(save("results.json", results), save("truth.json", truth))
    for found in results:
        found.update(image_id=str(found["image_id"]), category_id=float(found["category_id"]))
        pixels = coco_mask.decode(found["segmentation"]).ravel("F")
        changes = np.flatnonzero(np.diff(pixels, prepend=0, append=2))
        found["segmentation"]["counts"] = np.diff(changes, prepend=0).tolist()
    Path("results.json").write_text(json.dumps(results), "utf-16")
    assert score_results(Path("results.json"), Path("truth.json")) == expected
    polygons = [found | dict(score=1) for found in truth["annotations"]]
    assert (
        score_results(save("own.json", polygons), Path("truth.json")).scores["coco/segm_mAP"] == 1
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (dict(score=float("nan")), "result 1, score: Expected a finite number"),
        (dict(score="high"), "result 1, score: Expected `float`, got `str`"),
        (dict(bbox=[1, 2, 3]), "result 1, bbox: Expected `array` of length 4"),
        (dict(bbox=[5, 5, -1, 1]), "result 1: its bbox has a negative width"),
        (dict(bbox=None), "result 1 has no bbox, though others do"),
        (dict(image_id=99), "image_id 99 is not in truth.json"),
        (dict(image_id=None), "neither image_id nor file_name"),
        (dict(category_id=8), "category_id 8 is not in truth.json, whose ids go from 0 to 7"),
        (dict(segmentation=encoded([[1, 1, 5, 5, 1, 5]], 9, 9)), r"1: its mask's size \[9, 9\]"),
        (dict(segmentation=dict(size=[SIDE, SIDE], counts="5O")), "result 1: .*(damaged|invalid)"),
        (dict(segmentation=dict(size=[SIDE, SIDE], counts=[5])), "1: its mask's counts are dam"),
        (dict(segmentation={}), "result 1: 'size' is missing"),
    ],
)
def test_a_bad_result_is_refused_by_number(change, cause):
    truth, results = random_case(0, 10)
    results[1] |= change
    with pytest.raises(UserError, match=rf"(?s)results\.json cannot be used:.*{cause}"):
        score_results(save("results.json", results), save("truth.json", truth))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[{", "is not readable JSON"),
        ('{"images": []}', "it is not a list of results"),
        ('[{"image_id": 1, "category_id": 0, "score": 1}]', "neither bbox nor segmentation"),
        ('[{"file_name": "x.jpg", "category_id": 0, "score": 1}]', "no result for an image of"),
        ('[{"image_id": 1, "category_id": 0, "category_name": "x", "score": 1}]', "and no others"),
    ],
)
def test_a_file_of_something_else_is_refused(text, cause):
    Path("results.json").write_text(text)
    with pytest.raises(UserError, match=cause):
        score_results(Path("results.json"), save("truth.json", random_case(0, 1)[0]))


@pytest.mark.parametrize(
    ("names", "images", "expected"),
    [
        (["/data/val/b.jpg", "..\\val\\a.jpg"], ["a.jpg", "b.jpg"], [1, 0]),
        (["train/a.jpg", "train/b.jpg", "val/a.jpg"], ["a.jpg", "b.jpg"], [None, None, 0]),
        (["a.jpg", "./x/a.jpg", "c.jpg"], ["x/a.jpg", "a.jpg"], [1, 0, None]),
        (["a.jpg", "y/b.jpg"], ["x/a.jpg", "x/b.jpg"], [0, None]),
        (["images/e\u0301.jpg"], ["/upload/7/é.jpg"], [0]),
        (["a.jpg"], ["x/a.jpg", "y/a.jpg"], "a.jpg could be x/a.jpg or y/a.jpg"),
        (["x/a.jpg", "y/a.jpg"], ["a.jpg"], "x/a.jpg and y/a.jpg could both be a.jpg"),
    ],
)
def test_names_match_from_their_ends(names, images, expected):
    arguments = (names, images, Path("val"), Path("results.json"))
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            match_names(*arguments)
    else:
        assert list(map(match_names(*arguments).get, names)) == expected


def test_each_file_is_parsed_once_and_again_only_if_it_changes(scenes, edit):
    parsed = []
    with watching(coco, "read_bytes", lambda _, path, limit: parsed.append(path.name)):
        cfg = fitted(DETECTOR, scenes)
        dataset(cfg)
        evaluate_ground_truth(cfg)
    assert parsed == ["train.json", "val.json"]
    assert not coco_handover._waiting
    cfg = fitted(DETECTOR, scenes)
    edit(lambda contents: contents.update(annotations=contents["annotations"][:1]))
    assert len(dataset(cfg).get_data_info(0)["instances"]) == 1


def test_label_maps_score_as_in_mmseg(stripes):
    cfg, rng = fitted(SEGMENTOR, stripes), np.random.default_rng(0)
    data, metrics = dataset(cfg, "val"), [METRICS.build(cfg.val_evaluator), IoUMetric()]
    for split in ("train", "val"):
        Path("out/labels", split).mkdir(parents=True)
        Image.new("L", (1, 1)).save(f"out/labels/{split}/a.png")
    for index, name in enumerate("ab"):
        actual = labels(data, index)
        found = np.where(rng.random(actual.shape) < 0.7, actual % 3, 1)
        Image.fromarray(found.astype(np.uint8)).save(f"out/labels/val/{name}.png")
        maps = dict(gt_sem_seg=actual, pred_sem_seg=found)
        for metric in metrics:
            metric.dataset_meta = data.metainfo
            metric.process({}, [{key: dict(data=torch.tensor(maps[key])) for key in maps}])
    scores = score_results(Path("out"), stripes).scores
    ours, stock = (metric.evaluate(2) for metric in metrics)
    assert scores == ours
    assert stock == pytest.approx({name: scores[name] for name in stock})

    Image.new("L", (60, 40), 3).save("out/labels/val/a.png")
    Image.new("L", (40, 60)).save("out/labels/val/b.png")
    with pytest.raises(UserError, match=r"a\.png holds 3.*\n.*b\.png is 40×60, but .* is 60×40"):
        score_results(Path("out/labels/val"), stripes)
    Path("out/labels/val/b.png").unlink()
    with pytest.raises(UserError, match=r"it has no b\.png"):
        score_results(Path("out"), stripes)
