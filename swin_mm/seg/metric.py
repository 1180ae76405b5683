"""mIoU."""

import torch
from mmseg.evaluation import IoUMetric
from mmseg.registry import METRICS
from torch import Tensor


@METRICS.register_module()
class ExactIoUMetric(IoUMetric):
    """`IoUMetric` with exact counts. The stock one counts in float32, which stops at 2²⁴."""

    @staticmethod
    def intersect_and_union(
        pred_label: Tensor, label: Tensor, num_classes: int, ignore_index: int
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        labelled = label != ignore_index
        pairs = label[labelled].long() * num_classes + pred_label[labelled].long()
        counts = torch.bincount(pairs, minlength=num_classes**2).cpu().double()
        confusion = counts.view(num_classes, num_classes)
        correct, predicted, actual = confusion.diag(), confusion.sum(0), confusion.sum(1)
        return correct, predicted + actual - correct, predicted, actual
