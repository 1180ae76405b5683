"""Box and mask AP."""

import contextlib
import io
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from mmdet.datasets.api_wrappers import COCO, COCOeval
from mmdet.evaluation import CocoMetric
from mmdet.registry import METRICS
from mmengine.fileio import load
from mmengine.logging import MMLogger
from numpy.typing import NDArray
from torch import Tensor

from swin_mm.det.index import index_coco
from swin_mm.det.masks import encode_masks
from swin_mm.errors import UserError

COCO_MAX_DETECTIONS = 100


@METRICS.register_module()
class CheckedCocoMetric(CocoMetric):
    """Box and mask AP on a checked file, over the images that were tested.

    Classes are matched by name, and finding nothing scores 0. Every figure counts up to
    `max_detections` per image and class. Each class with objects gets `class/bbox_mAP/NAME`.
    """

    _coco_api: Any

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

    def process(self, data_batch: Any, data_samples: Any) -> None:
        if self._coco_api is None:  # not in __init__: the runner supplies the classes after that
            self._coco_api = index_coco(self.ann_file, self.image_folder, self.dataset_meta)
            self.cat_ids = self._coco_api.get_cat_ids()
        super().process(data_batch, list(map(_with_encoded_masks, data_samples)))

    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        predictions = [found for _, found in results]
        if any("masks" in found for found in predictions):  # mmdet looks only at the first image
            predictions = [{"masks": []} | found for found in predictions]
        image_ids = [found["img_id"] for found in predictions]
        scores: dict[str, float] = {}
        with tempfile.TemporaryDirectory() as scratch:
            prefix = Path(self.outfile_prefix or Path(scratch, "results"))
            prefix.parent.mkdir(parents=True, exist_ok=True)
            files = self.results2json(predictions, str(prefix))
            if self.format_only:
                written = " and ".join(files[kind] for kind in ("bbox", "segm") if kind in files)
                MMLogger.get_current_instance().info(f"The results to submit are in {written}")
                return scores
            for kind in self.metrics:
                scores |= self._score(kind, load(files[kind]), image_ids)
        return scores

    def _score(self, kind: str, found: list[dict], image_ids: list[Any]) -> dict[str, float]:
        if kind == "segm":
            for result in found:
                del result["bbox"]  # or pycocotools would size objects by their boxes
        with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints as it goes
            results = self._coco_api.loadRes(found) if found else COCO()
            results.dataset.setdefault("annotations", [])
            evaluation = COCOeval(self._coco_api, results, kind)
            evaluation.params.imgIds = image_ids
            evaluation.params.iouThrs = np.atleast_1d(self.iou_thrs)
            evaluation.params.maxDets = [self.max_detections]
            evaluation.evaluate()
            evaluation.accumulate()

        # Its own summary takes the first figure at 100 detections, whatever it is told.
        precision = evaluation.eval["precision"][..., 0]  # [IoU, recall, class, size]
        thresholds, any_size = evaluation.params.iouThrs, precision[..., 0]
        scores = {
            f"{kind}_mAP": _mean(any_size),
            **{
                f"{kind}_mAP_{n}": _mean(any_size[np.isclose(thresholds, n / 100)])
                for n in (50, 75)
            },
            **{f"{kind}_mAP_{size}": _mean(precision[..., n]) for n, size in enumerate("sml", 1)},
        }
        columns = {category: column for column, category in enumerate(evaluation.params.catIds)}
        for name, category in zip(self.dataset_meta["classes"], self.cat_ids, strict=True):
            if (score := _mean(any_size[..., columns[category]])) >= 0:
                scores[f"class/{kind}_mAP/{name}"] = score
        return scores


def _with_encoded_masks(sample: dict[str, Any]) -> dict[str, Any]:
    found = sample["pred_instances"]
    if isinstance(found.get("masks"), Tensor):
        found = found | {"masks": encode_masks(found["masks"])}
    return sample | {"pred_instances": found}


def _mean(precision: NDArray[np.float64]) -> float:
    """-1 stands for "no such objects", in the input and in the result."""
    known = precision[precision > -1]
    return round(float(known.mean()), 3) if known.size else -1.0
