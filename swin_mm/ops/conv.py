"""3×3 convolutions."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from swin_mm.ops import winograd
from swin_mm.ops.eager import is_eager
from swin_mm.ops.linear import compute_dtype, on_onednn

# Below these, Winograd's changes of basis cost more than they save.
_FEWEST_TILES, _FEWEST_CHANNELS = 256, 128


def conv3x3(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.conv2d(x, weight, bias, padding=1)`, with autograd and autocast."""
    if not (is_eager() and _suits_winograd(x, weight)):
        return F.conv2d(x, weight, bias, padding=1)
    pixels = x.permute(0, 2, 3, 1).contiguous()
    output = _Winograd.apply(pixels, weight, bias)
    return output.contiguous() if x.is_contiguous() else output  # as torch keeps the layout


def _suits_winograd(x: Tensor, weight: Tensor) -> bool:
    return (
        on_onednn(x)
        and x.ndim == 4
        and x.shape[1] == weight.shape[1]
        and min(weight.shape[:2]) >= _FEWEST_CHANNELS
        and winograd.tile_count(len(x), *x.shape[2:]) >= _FEWEST_TILES
        # bfloat16 is too coarse for it, and a direct convolution is then about as fast.
        and compute_dtype(x) == weight.dtype == torch.float32
    )


class _Winograd(torch.autograd.Function):
    """From [B, H, W, C] to a channels-last [B, C, H, W]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        # Autograd would refuse an in-place activation on a view.
        return winograd.convolve(x, weight, bias).permute(0, 3, 1, 2).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad = grad.permute(0, 2, 3, 1).contiguous()
        of_x, of_weight, of_bias = ctx.needs_input_grad
        return (
            winograd.convolve(grad, weight.flip(2, 3).transpose(0, 1), None) if of_x else None,
            winograd.weight_gradient(grad, x) if of_weight else None,
            grad.sum((0, 1, 2)) if of_bias else None,
        )
