"""COCO's AP and AR, without torch."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import hotcoco
import numpy as np
from numpy.typing import NDArray

from swin_mm.data.coco import CocoFile
from swin_mm.data.coco_objects import Record

COCO_MAX_DETECTIONS = 100
_HEADROOM = 1.5  # false detections take places too


def detection_cap(most_objects: int) -> int:
    """No image of COCO's has over 100 objects, so it keeps its official cap."""
    if most_objects <= COCO_MAX_DETECTIONS:
        return COCO_MAX_DETECTIONS
    return 100 * math.ceil(_HEADROOM * most_objects / 100)


class Masks:
    """Compressed RLE. Measuring them raises `ValueError` if one is damaged."""

    def __init__(self, rles: list[Record]) -> None:
        self.rles = rles
        self.areas = np.asarray(hotcoco.mask.area(rles))


@dataclass
class Detections:
    """Columns, with a row for each detection. Images and classes go by `GroundTruth`'s ranks."""

    images: NDArray[np.integer]
    classes: NDArray[np.integer]  # -1 for one that the ground truth does not list
    scores: NDArray[np.floating]
    shapes: NDArray[np.floating] | Masks  # boxes as x, y, width, height


class GroundTruth:
    """A checked file's objects, ready to score against.

    hotcoco's ids are unsigned numbers, so images and classes go by their ranks here.
    """

    def __init__(self, file: CocoFile) -> None:
        # In order of id, which is how pycocotools breaks ties between scores.
        images = sorted(file.images, key=lambda image: image["id"])
        self.image_ranks = {image["id"]: rank for rank, image in enumerate(images)}
        self.class_ranks = {name: rank for rank, name in enumerate(file.categories.values())}
        class_ranks = {category: rank for rank, category in enumerate(file.categories)}
        self._index = hotcoco.COCO(
            {
                "images": [
                    {"id": rank, "width": image["width"], "height": image["height"]}
                    for rank, image in enumerate(images)
                ],
                "categories": [{"id": rank, "name": str(rank)} for rank in class_ranks.values()],
                "annotations": [
                    found
                    | {
                        "image_id": self.image_ranks[found["image_id"]],
                        "category_id": class_ranks[found["category_id"]],
                    }
                    for found in file.annotations
                ],
            }
        )

    def score(
        self,
        found: Detections,
        max_detections: int = COCO_MAX_DETECTIONS,
        images: Iterable[int] | None = None,
        iou_thresholds: Sequence[float] | None = None,
    ) -> dict[str, float]:
        """COCO's twelve figures, in its order, then the AP of each class that has objects.

        -1 stands for "no such objects". `images` default to all.
        """
        kind = "segm" if isinstance(found.shapes, Masks) else "bbox"
        evaluation = hotcoco.COCOeval(self._index, self._load(found), kind)
        caps = [*(cap for cap in (1, 10) if cap < max_detections), max_detections]
        evaluation.params.max_dets = caps
        if images is not None:
            evaluation.params.img_ids = sorted(set(images))
        if iou_thresholds is not None:
            evaluation.params.iou_thrs = list(iou_thresholds)
        evaluation.evaluate()
        evaluation.accumulate()

        # Not its summary, which like pycocotools' knows only COCO's own caps and thresholds.
        tables: Any = evaluation.eval
        precision = tables["precision"][..., -1]  # [IoU, recall, class, size]
        recall = tables["recall"]  # [IoU, class, size, cap]
        thresholds, any_size = np.array(evaluation.params.iou_thrs), precision[..., 0]
        sizes = list(enumerate("sml", 1))
        parts = {
            "mAP": any_size,
            **{f"mAP_{n}": any_size[np.isclose(thresholds, n / 100)] for n in (50, 75)},
            **{f"mAP_{size}": precision[..., n] for n, size in sizes},
            **{f"AR@{cap}": recall[..., 0, n] for n, cap in enumerate(caps)},
            **{f"AR_{size}@{max_detections}": recall[..., n, -1] for n, size in sizes},
        }
        scores = {f"{kind}_{name}": _mean(part) for name, part in parts.items()}
        for name, rank in self.class_ranks.items():
            if (score := _mean(any_size[..., rank])) >= 0:
                scores[f"class/{kind}_mAP/{name}"] = score
        return scores

    def _load(self, found: Detections) -> hotcoco.COCO:
        # A class without objects has no score, whatever was found of it.
        listed = found.classes >= 0
        shapes = found.shapes
        boxes = np.zeros((len(listed), 4)) if isinstance(shapes, Masks) else shapes
        columns: list[NDArray[Any]] = [found.images, boxes, found.scores, found.classes]
        rows = np.column_stack(columns)[listed]
        if not isinstance(shapes, Masks):
            return self._index.load_res(rows)
        rles: list[Any] = list(compress(shapes.rles, listed.tolist()))
        loaded = self._index.load_res(rows, segmentation=rles)
        # As in mmdet, a mask is small or large by its own area, not by its box's.
        loaded.update_anns(ids=np.arange(len(rles)) + 1, area=shapes.areas[listed])
        return loaded


def rounded(scores: dict[str, float]) -> dict[str, float]:
    """As mmdet reports them."""
    return {name: round(score, 3) for name, score in scores.items()}


def _mean(values: NDArray[np.float64]) -> float:
    known = values[values > -1]
    return float(known.mean()) if known.size else -1.0
