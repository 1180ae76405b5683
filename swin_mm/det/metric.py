"""Box and mask AP."""

import contextlib
import io
from typing import Any

from mmdet.evaluation import CocoMetric
from mmdet.registry import METRICS

from swin_mm.det.index import index_coco

_AP_NAMES = ("mAP", "mAP_50", "mAP_75", "mAP_s", "mAP_m", "mAP_l")


@METRICS.register_module()
class CheckedCocoMetric(CocoMetric):
    """`CocoMetric` on a checked file, with classes matched by name. Finding nothing scores 0."""

    _coco_api: Any

    def __init__(self, ann_file: str, **options: Any) -> None:
        super().__init__(**options)
        self.ann_file = ann_file

    def process(self, data_batch: Any, data_samples: Any) -> None:
        if self._coco_api is None:  # not in __init__: the runner supplies the classes after that
            self._coco_api = index_coco(self.ann_file, self.dataset_meta)
        super().process(data_batch, data_samples)

    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        if not self.format_only and not any(len(found["scores"]) for _, found in results):
            return {f"{kind}_{name}": 0.0 for kind in self.metrics for name in _AP_NAMES}
        with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints as it goes
            return super().compute_metrics(results)
