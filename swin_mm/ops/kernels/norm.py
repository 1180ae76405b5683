"""Layer norm, which also does the conversion or the reordering that comes with it in Swin.

The layout "tokens" keeps the input's shape. From a grid [B, H, W, C], "cells" makes patch merging's
[B, ⌈H / 2⌉, ⌈W / 2⌉, 4C], and "map" makes [B, C, H, W].
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from swin_mm.ops.kernels.launch import kernel, power_of_2
from swin_mm.ops.windows import ceil_div

_VALUES_PER_BLOCK = 2048
_VALUES_PER_WARP = 512
_BACKWARD_PROGRAMS = 528  # each stores one partial sum of the weight's and bias's gradients
_SIZES = ("eps", "height", "width", "block_count")


@triton.jit
def _block(
    index, height, width,
    LAYOUT: tl.constexpr, CHANNELS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The offsets and mask of a block's input, and of its output."""
    count = tl.cdiv(height, 2) * tl.cdiv(width, 2) if LAYOUT == "cells" else height * width
    blocks = tl.cdiv(count, ROWS)
    image = tl.cast(index // blocks, tl.int64)
    rows, columns = index % blocks * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
    mask = (rows[:, None] < count) & (columns < CHANNELS)
    offsets = (image * count + rows[:, None]) * CHANNELS + columns
    if LAYOUT == "cells":  # [cell, corner, channel]
        corners, channels = tl.arange(0, 4)[None, :], tl.arange(0, COLUMNS // 4)[None, None, :]
        y = (rows[:, None] // tl.cdiv(width, 2) * 2 + corners // 2)[:, :, None]
        x = (rows[:, None] % tl.cdiv(width, 2) * 2 + corners % 2)[:, :, None]
        inputs = ((image * height + y) * width + x) * (CHANNELS // 4) + channels
        return inputs, (y < height) & (x < width) & (channels < CHANNELS // 4), offsets, mask
    elif LAYOUT == "map":
        return offsets, mask, (image * CHANNELS + columns) * count + rows[:, None], mask
    else:
        return offsets, mask, offsets, mask


@triton.jit
def _read_tokens(x, offsets, mask, LAYOUT: tl.constexpr):
    values = tl.load(x + offsets, mask, other=0.0)
    if LAYOUT == "cells":  # in OpenMMLab's order: channel, then row, then column
        values = values.permute(0, 2, 1).reshape(values.shape[0], 4 * values.shape[2])
    return values.to(tl.float32)


@triton.jit
def _read_vector(vector, CHANNELS: tl.constexpr, COLUMNS: tl.constexpr):
    columns = tl.arange(0, COLUMNS)[None, :]
    return tl.load(vector + columns, columns < CHANNELS, other=0.0).to(tl.float32)


@triton.jit
def _standardise(x, mask, eps, CHANNELS: tl.constexpr):
    centred = tl.where(mask, x - tl.sum(x, 1)[:, None] * (1 / CHANNELS), 0.0)
    inverse_std = tl.rsqrt(tl.sum(centred * centred, 1)[:, None] * (1 / CHANNELS) + eps)
    return centred * inverse_std, inverse_std


@kernel(*_SIZES)
def _norm_kernel(
    x, weight, bias, normed, eps, height, width, block_count,
    LAYOUT: tl.constexpr, CHANNELS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    inputs, is_input, outputs, mask = _block(
        tl.program_id(0), height, width, LAYOUT, CHANNELS, ROWS, COLUMNS
    )
    standard, _ = _standardise(_read_tokens(x, inputs, is_input, LAYOUT), mask, eps, CHANNELS)
    result = standard * _read_vector(weight, CHANNELS, COLUMNS)
    result += _read_vector(bias, CHANNELS, COLUMNS)
    tl.store(normed + outputs, result.to(normed.dtype.element_ty), mask)


@kernel(*_SIZES)
def _norm_backward_kernel(
    x, weight, grad_normed, residual, grad_x, partials, eps, height, width, block_count,
    LAYOUT: tl.constexpr, CHANNELS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    gain = _read_vector(weight, CHANNELS, COLUMNS)
    weight_sum = tl.zeros([ROWS, COLUMNS], tl.float32)
    bias_sum = tl.zeros([ROWS, COLUMNS], tl.float32)
    for index in range(tl.program_id(0), block_count, tl.num_programs(0)):
        inputs, is_input, outputs, mask = _block(
            index, height, width, LAYOUT, CHANNELS, ROWS, COLUMNS
        )
        values = _read_tokens(x, inputs, is_input, LAYOUT)
        grad = tl.load(grad_normed + outputs, mask, other=0.0).to(tl.float32)
        if residual is not None:
            passed = tl.load(residual + inputs, mask, other=0.0)
        standard, inverse_std = _standardise(values, mask, eps, CHANNELS)
        weight_sum += grad * standard
        bias_sum += grad
        grad *= gain
        along_x = standard * tl.sum(grad * standard, 1)[:, None]
        grad = (grad - (tl.sum(grad, 1)[:, None] + along_x) * (1 / CHANNELS)) * inverse_std
        if residual is not None:
            grad += passed.to(tl.float32)
        grad = grad.to(grad_x.dtype.element_ty)
        if LAYOUT == "cells":
            grad = grad.reshape(ROWS, COLUMNS // 4, 4).permute(0, 2, 1)
        tl.store(grad_x + inputs, grad, is_input)

    columns = tl.arange(0, COLUMNS)
    pointers = partials + tl.program_id(0) * 2 * CHANNELS + columns
    tl.store(pointers, tl.sum(weight_sum, 0), columns < CHANNELS)
    tl.store(pointers + CHANNELS, tl.sum(bias_sum, 0), columns < CHANNELS)


def forward(
    x: Tensor, weight: Tensor, bias: Tensor, eps: float, dtype: torch.dtype, layout: str = "tokens"
) -> Tensor:
    """Of contiguous tensors, outside autograd."""
    shape, sizes, constants, warps = _plan(x, layout)
    normed = x.new_empty(shape, dtype=dtype)
    _norm_kernel(
        (sizes[2], 1, 1), (x, weight, bias, normed), (float(eps), *sizes), constants, warps
    )
    return normed


def backward(
    x: Tensor,
    weight: Tensor,
    eps: float,
    grad: Tensor,
    residual: Tensor | None = None,
    layout: str = "tokens",
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """The gradient of `x`, plus `residual`; and those of the weight and the bias."""
    _, sizes, constants, warps = _plan(x, layout)
    programs = ceil_div(sizes[2], ceil_div(sizes[2], _BACKWARD_PROGRAMS))
    grad_x = torch.empty_like(x)
    partials = x.new_empty(programs, 2, constants[1], dtype=torch.float32)
    tensors = (x, weight, grad, residual, grad_x, partials)
    _norm_backward_kernel((programs, 1, 1), tensors, (float(eps), *sizes), constants, warps)
    return grad_x, partials.sum(0).unbind()


def _plan(x: Tensor, layout: str) -> tuple[Any, tuple[int, int, int], tuple[Any, ...], int]:
    """The output's shape, and a launch's sizes, constants and warps."""
    shape: Any = x.shape
    channels, values = shape[-1], _VALUES_PER_BLOCK
    images, height, width = (1, 1, x.numel() // channels) if layout == "tokens" else shape[:3]
    count = height * width
    if layout == "cells":
        shape = (images, ceil_div(height, 2), ceil_div(width, 2), channels := 4 * channels)
        count = shape[1] * shape[2]
    elif layout == "map":  # more rows, since they are what lies together in the output
        shape, values = (images, channels, height, width), 2 * values
    columns = power_of_2(channels)
    rows = max(values // columns, 1)
    sizes = (height, width, images * ceil_div(count, rows))
    warps = min(rows * columns // _VALUES_PER_WARP, 16)
    return shape, sizes, (layout, channels, rows, columns), warps


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, *options: Any) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps, _, ctx.layout = options
        return forward(x, weight, bias, *options)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad_x, of_weights = backward(x, weight, ctx.eps, grad.contiguous(), None, ctx.layout)
        return grad_x, *of_weights, None, None, None


def layer_norm(
    x: Tensor, weight: Tensor, bias: Tensor, eps: float, dtype: torch.dtype, layout: str
) -> Tensor:
    """With autograd."""
    run = _LayerNorm.apply if torch.is_grad_enabled() else forward
    with torch.cuda.device_of(x):  # Triton launches on the current device
        return run(x.contiguous(), weight.contiguous(), bias.contiguous(), eps, dtype, layout)
