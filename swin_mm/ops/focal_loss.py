"""Focal loss on class indices."""

import torch
import torchvision
from torch import Tensor


def sigmoid_focal_loss(
    logits: Tensor, labels: Tensor, class_weights: Tensor, gamma: float, alpha: float
) -> Tensor:
    """The loss of each of `logits` [N, classes]. The label `classes` means background.

    `class_weights` is empty or [classes], and scales each foreground row by its label's weight.
    """
    targets = labels[:, None] == torch.arange(logits.shape[1], device=labels.device)
    loss = torchvision.ops.sigmoid_focal_loss(logits, targets.to(logits.dtype), alpha, gamma)
    if class_weights.numel():
        loss = loss * torch.cat([class_weights, class_weights.new_ones(1)])[labels, None]
    return loss
