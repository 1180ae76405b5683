"""Time COCO scoring against pycocotools, on generated results of COCO val2017's size."""

import io
import json
import tempfile
from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from timing import hardware, take_turns

from swin_mm.data.coco import without_garbage_collection
from swin_mm.engine.score_objects import score_objects

WIDTH, HEIGHT, CLASSES = 640, 480, 80
OBJECTS, POINTS = 7.4, 28  # per image and per polygon: about val2017's
KINDS = ("bbox", "segm")

type Record = dict[str, Any]


def write_files(folder: Path, images: int, detections: int) -> None:
    rng = np.random.default_rng(0)
    objects, results = [], []
    for image in range(images):
        count = rng.geometric(1 / OBJECTS)
        # A few classes to an image, and some classes far commoner than others.
        labels = rng.choice((CLASSES * rng.random(4) ** 2).astype(int), count)
        outlines = blobs(rng, count)
        for found, outline in zip(describe(outlines, labels, image), outlines, strict=True):
            area, is_crowd = float(coco_mask.area(found["segmentation"])), rng.random() < 0.012
            found.update(id=len(objects) + 1, area=area, iscrowd=int(is_crowd))
            if not is_crowd:
                found["segmentation"] = [outline.ravel().tolist()]
            objects.append(found)

        sources = rng.integers(count, size=min(rng.poisson(detections), 100))
        errors = rng.random(len(sources)) ** 0.5
        sides = np.ptp(outlines[sources], axis=1, keepdims=True)
        shifts = 0.25 * sides * errors[:, None, None] * rng.normal(size=sides.shape)
        is_confused = rng.random(len(sources)) < 0.4 * errors
        guesses = np.where(is_confused, rng.integers(CLASSES, size=len(sources)), labels[sources])
        moved = (outlines[sources] + shifts).clip(0, (WIDTH, HEIGHT))
        scores = (1 - errors) * rng.uniform(0.5, 1, len(sources))
        for found, score in zip(describe(moved, guesses, image), scores.tolist(), strict=True):
            results.append(found | {"score": score})
    truth = {
        "info": {},
        "images": [
            {"id": n, "file_name": f"{n}.jpg", "width": WIDTH, "height": HEIGHT}
            for n in range(images)
        ],
        "categories": [{"id": n + 1, "name": f"class {n}"} for n in range(CLASSES)],
        "annotations": objects,
    }
    for name, contents in (("truth", truth), ("results", results)):
        (folder / f"{name}.json").write_text(json.dumps(contents))
    print(f"{images:,} images, {len(objects):,} objects, {len(results):,} boxes with masks")


def blobs(rng: np.random.Generator, count: int) -> NDArray[np.float64]:
    """[count, POINTS, 2], small, medium and large in about COCO's shares."""
    angles = np.linspace(0, 2 * np.pi, POINTS, endpoint=False)
    circle = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    radii = rng.lognormal(3.2, 1, (count, 1, 1)).clip(3, 220) * rng.uniform(0.6, 1.4, (count, 1, 2))
    centres = rng.uniform(0.1, 0.9, (count, 1, 2)) * (WIDTH, HEIGHT)
    outlines = centres + radii * circle * rng.uniform(0.85, 1.15, (count, POINTS, 1))
    return outlines.clip(0, (WIDTH, HEIGHT)).round(2)


def describe(outlines: NDArray, labels: NDArray, image: int) -> Iterator[Record]:
    boxes = np.hstack([outlines.min(axis=1), np.ptp(outlines, axis=1)])
    for outline, box, label in zip(outlines, boxes.tolist(), labels.tolist(), strict=True):
        [runs] = coco_mask.frPyObjects([outline.ravel().tolist()], HEIGHT, WIDTH)
        runs["counts"] = runs["counts"].decode()
        yield {"image_id": image, "category_id": label + 1, "bbox": box, "segmentation": runs}


def score_with_pycocotools(folder: Path) -> list[float]:
    """As mmdet does, but with each file read only once."""
    figures = []
    with redirect_stdout(io.StringIO()):
        truth = COCO(folder / "truth.json")
        results = json.loads((folder / "results.json").read_bytes())
        for kind, shape in zip(KINDS, ("bbox", "segmentation"), strict=True):
            keys = ("image_id", "category_id", "score", shape)
            found = truth.loadRes([{key: result[key] for key in keys} for result in results])
            evaluation = COCOeval(truth, found, kind)
            evaluation.evaluate()
            evaluation.accumulate()
            evaluation.summarize()
            figures += evaluation.stats.tolist()
    return figures


def score_with_ours(folder: Path) -> list[float]:
    """As `swin-mm score` does, with all its checks, but unrounded."""
    with without_garbage_collection():
        scores = score_objects(folder / "results.json", folder / "truth.json", "val", 100, [])
    return [score for name, score in scores.items() if name.startswith(KINDS)]


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=5000)
    parser.add_argument("--detections", type=int, default=40, help="per image, on average")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    print(hardware("cpu"))
    figures: dict[str, list[float]] = {}
    jobs = {
        "swin_mm": lambda folder: figures.update(ours=score_with_ours(folder)),
        "pycocotools": lambda folder: figures.update(stock=score_with_pycocotools(folder)),
    }
    with tempfile.TemporaryDirectory() as scratch:
        write_files(Path(scratch), options.images, options.detections)
        seconds = take_turns(jobs, [Path(scratch)] * options.rounds)
    np.testing.assert_allclose(figures["ours"], figures["stock"], rtol=0, atol=1e-12)
    print(f"All {len(figures['ours'])} figures agree; box AP is {figures['ours'][0]:.3f}")
    ours, stock = (np.median(seconds[name]) for name in jobs)
    print(f"From files to figures: {ours:.2f} s, pycocotools {stock:.1f} s: {stock / ours:.1f}×")


if __name__ == "__main__":
    main()
