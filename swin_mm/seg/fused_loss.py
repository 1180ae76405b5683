"""Decode heads whose loss never holds the logits at the labels' size."""

from typing import Any

import torch
from mmseg.models import CrossEntropyLoss, FCNHead
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from mmseg.models.losses import cross_entropy
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from torch import Tensor

from swin_mm.ops.eager import is_eager
from swin_mm.ops.upsampled_loss import upsampled_cross_entropy

_EPSILON = torch.finfo(torch.float32).eps  # mmseg adds it to every count


def loss_and_accuracy(
    head: BaseDecodeHead, logits: Tensor, samples: list[SegDataSample]
) -> dict[str, Tensor]:
    """`BaseDecodeHead.loss_by_feat`, which other losses and pixel samplers fall back to."""
    criterion = head.loss_decode
    if head.sampler or not _is_plain_cross_entropy(criterion) or not is_eager():
        return BaseDecodeHead.loss_by_feat(head, logits, samples)

    labels = head._stack_batch_gt(samples).squeeze(1)
    loss, correct, labelled = upsampled_cross_entropy(
        logits, labels, head.ignore_index, head.align_corners
    )
    labelled = labelled.to(loss.dtype) + _EPSILON
    pixels = labelled if criterion.avg_non_ignore else labels.numel() + _EPSILON
    return {
        criterion.loss_name: loss * (criterion.loss_weight / pixels),
        "acc_seg": (100 * (correct + _EPSILON) / labelled).float().view(1),
    }


def _is_plain_cross_entropy(criterion: Any) -> bool:
    return (
        type(criterion) is CrossEntropyLoss
        and criterion.cls_criterion is cross_entropy
        and criterion.class_weight is None
        and criterion.reduction == "mean"
    )


@MODELS.register_module()
class FastFCNHead(FCNHead):
    loss_by_feat = loss_and_accuracy
