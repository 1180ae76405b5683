"""Box and mask AP, as a metric for mmengine's loops."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from mmdet.evaluation import CocoMetric
from mmdet.registry import METRICS
from mmengine.logging import MMLogger
from numpy.typing import NDArray
from torch import Tensor

from swin_mm.data.coco_handover import take_coco
from swin_mm.data.coco_objects import Record
from swin_mm.det.average_precision import (
    COCO_MAX_DETECTIONS,
    Detections,
    GroundTruth,
    Masks,
    rounded,
)
from swin_mm.det.index import category_ids
from swin_mm.det.masks import encode_masks
from swin_mm.errors import UserError


@dataclass
class _Found:
    """One image's results, under mmdet's names. mmengine would walk a dict down to each number."""

    img_id: int | str
    bboxes: NDArray[np.floating]
    labels: NDArray[np.integer]
    scores: NDArray[np.floating]
    mask_scores: NDArray[np.floating]
    masks: list[Record] | None


@METRICS.register_module()
class CheckedCocoMetric(CocoMetric):
    """Box and mask AP and AR on a checked file, over the images that were tested.

    Classes are matched by name, and finding nothing scores 0. Every figure counts up to
    `max_detections` per image and class. Each class with objects gets `class/bbox_mAP/NAME`.
    """

    def __init__(
        self,
        ann_file: str,
        image_folder: str | None = None,
        max_detections: int = COCO_MAX_DETECTIONS,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if not set(self.metrics) <= {"bbox", "segm"}:
            raise UserError(f"CheckedCocoMetric scores 'bbox' and 'segm', not {self.metrics}")
        self.ann_file = ann_file
        self.image_folder = image_folder
        self.max_detections = max_detections
        self._truth: GroundTruth | None = None

    def process(self, data_batch: Any, data_samples: Any) -> None:
        if self._truth is None:  # not in __init__: the runner supplies the classes after that
            file = take_coco(self.ann_file, self.image_folder, is_last_use=True)
            self.cat_ids = list(category_ids(file, self.dataset_meta).values())
            self._truth = GroundTruth(file)
        for sample in data_samples:
            found = sample["pred_instances"]
            masks = found.get("masks")
            self.results.append(
                _Found(
                    sample["img_id"],
                    found["bboxes"].cpu().numpy(),
                    found["labels"].cpu().numpy(),
                    found["scores"].cpu().numpy(),
                    found.get("mask_scores", found["scores"]).cpu().numpy(),
                    encode_masks(masks) if isinstance(masks, Tensor) else masks,
                )
            )

    def compute_metrics(self, results: list[_Found]) -> dict[str, float]:
        if self.outfile_prefix:
            self._write(results)
        scores: dict[str, float] = {}
        if self.format_only or not self._truth:
            return scores
        tested = [self._truth.image_ranks[found.img_id] for found in results]
        thresholds = np.atleast_1d(self.iou_thrs).tolist()
        for found in self._detections(results, tested, self._truth.class_ranks):
            scores |= self._truth.score(found, self.max_detections, tested, thresholds)
        return rounded(scores)

    def _detections(
        self, results: list[_Found], images: list[int], class_ranks: dict[str, int]
    ) -> Iterator[Detections]:
        def column(name: str) -> NDArray[Any]:
            return np.concatenate([getattr(found, name) for found in results], axis=None)

        rows = np.repeat(images, [len(found.labels) for found in results])
        ranks = np.array([class_ranks.get(name, -1) for name in self.dataset_meta["classes"]])
        classes = ranks[column("labels").astype(int)]
        if "bbox" in self.metrics:
            boxes = column("bboxes").reshape(-1, 4).astype(np.float64)
            boxes[:, 2:] -= boxes[:, :2]
            yield Detections(rows, classes, column("scores"), boxes)
        if "segm" in self.metrics:
            masks = list(chain.from_iterable(found.masks or () for found in results))
            if len(masks) != len(rows):
                raise UserError("The evaluator's metric has 'segm', but the model gives no masks")
            yield Detections(rows, classes, column("mask_scores"), Masks(masks))

    def _write(self, results: list[_Found]) -> None:
        predictions = [vars(found) | {"masks": found.masks or []} for found in results]
        if all(found.masks is None for found in results):
            del predictions[0]["masks"]  # mmdet looks only at the first image
        Path(self.outfile_prefix).parent.mkdir(parents=True, exist_ok=True)
        files = self.results2json(predictions, str(self.outfile_prefix))
        written = " and ".join(files[kind] for kind in ("bbox", "segm") if kind in files)
        MMLogger.get_current_instance().info(f"The results to submit are in {written}")
