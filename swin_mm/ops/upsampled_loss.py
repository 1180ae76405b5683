"""Cross-entropy of bilinearly resized logits, which never exist at full size.

Each tile gives its losses, its predictions and its share of the gradient in one visit, so all that
backward needs is a gradient of the small logits' size.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from swin_mm.ops.linear import at_least_fp32
from swin_mm.ops.resampling import Tile, best_class, plan_tiles, resize_matrix


def upsampled_cross_entropy(
    logits: Tensor, labels: Tensor, ignore_index: int, align_corners: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """The summed loss, and how many pixels are predicted right, and how many are labelled.

    `logits` [B, classes, h, w] are resized to `labels` [B, H, W]. The arithmetic is at least fp32.
    """
    logits = logits.to(at_least_fp32(logits.dtype))
    tiles = _tiles(logits.shape, labels.shape[1:], align_corners, logits.dtype, logits.device)
    labels = labels.transpose(0, 1)[:, :, None].contiguous()
    is_labelled = labels != ignore_index
    with torch.autocast(logits.device.type, enabled=False):
        loss, predictions = _CrossEntropy.apply(logits, labels * is_labelled, is_labelled, tiles)
    return loss, ((predictions == labels) & is_labelled).sum(), is_labelled.sum()


@functools.lru_cache(maxsize=8)  # copying the matrices to a GPU would make every step wait for it
def _tiles(
    shape: torch.Size,
    size: torch.Size,
    align_corners: bool,
    dtype: torch.dtype,
    device: torch.device,
) -> list[Tile]:
    rows = resize_matrix(shape[2], size[0], dtype, align_corners)
    columns = resize_matrix(shape[3], size[1], dtype, align_corners)
    return plan_tiles(rows, columns, shape[0] * shape[1], device)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, labels: Tensor, is_labelled: Tensor, tiles: list[Tile]
    ) -> tuple[Tensor, Tensor]:
        """`labels` and `is_labelled` are [H, B, 1, W]."""
        # In base 2, since `exp2` is several times faster than `exp` on a CPU.
        maps = logits.permute(2, 0, 1, 3).clone(memory_format=torch.contiguous_format)
        maps /= math.log(2)
        grad = torch.zeros_like(maps) if ctx.needs_input_grad[0] else None
        weights = is_labelled.to(logits.dtype)
        losses, predictions = torch.empty_like(weights), torch.empty_like(labels)
        for tile in tiles:
            region = tile.region
            label, weight = labels[region], weights[region]
            scores = tile.resample(maps)
            best, predictions[region] = best_class(scores)
            at_label = scores.sub_(best).gather(2, label)
            total = scores.exp2_().sum(2, keepdim=True)
            torch.sub(total.log2(), at_label, out=losses[region])
            if grad is not None:
                tile.add_gradient(grad, scores.mul_(weight / total).scatter_add_(2, label, -weight))
            del scores  # before the next tile's are made
        ctx.save_for_backward(grad)
        ctx.mark_non_differentiable(predictions)
        ctx.set_materialize_grads(False)
        return losses.mul_(weights).sum() * math.log(2), predictions

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, loss_grad: Tensor, _: None) -> tuple[Tensor, None, None, None]:
        (grad,) = ctx.saved_tensors
        return grad.permute(1, 2, 0, 3) * loss_grad, None, None, None
