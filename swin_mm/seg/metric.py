"""mIoU."""

import math
from typing import Any

import numpy as np
import torch
from hotcoco.semantic import SemanticEval
from mmengine.logging import MMLogger
from mmseg.evaluation import IoUMetric
from mmseg.registry import METRICS
from torch import Tensor


@METRICS.register_module()
class ExactIoUMetric(IoUMetric):
    """`IoUMetric` with exact counts. The stock one counts in float32, which stops at 2²⁴.

    Each class that was present or predicted also gets `class/IoU/NAME` and the like.
    """

    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        if self.format_only:
            MMLogger.get_current_instance().info(f"The label maps are in {self.output_dir}")
            return {}
        scores = super().compute_metrics(results)
        totals = (sum(areas) for areas in zip(*results, strict=True))
        tables = self.total_area_to_metrics(*totals, self.metrics, self.nan_to_num, self.beta)
        del tables["aAcc"]
        for metric, values in tables.items():
            for name, value in zip(self.dataset_meta["classes"], values.tolist(), strict=True):
                if math.isfinite(value):
                    scores[f"class/{metric}/{name}"] = round(100 * value, 2)
        return scores

    @staticmethod
    def intersect_and_union(
        pred_label: Tensor, label: Tensor, num_classes: int, ignore_index: int
    ) -> tuple[Tensor, ...]:
        # On the CPU: one pass over the pixels, where a GPU would stop for each boolean index.
        evaluation = SemanticEval(num_classes, ignore_index=ignore_index)
        evaluation.update(*(part.reshape(1, -1).cpu().numpy() for part in (label, pred_label)))
        confusion = evaluation.confusion().astype(np.float64)
        correct, predicted, actual = confusion.diagonal(), confusion.sum(0), confusion.sum(1)
        return tuple(map(torch.tensor, (correct, predicted + actual - correct, predicted, actual)))
