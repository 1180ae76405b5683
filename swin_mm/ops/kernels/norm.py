"""Layer norm fused with the residual sum before it, in forward and in backward.

Both write the type that their reader wants, so autocast needs no conversion passes.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_VALUES_PER_BLOCK = 2048
_BACKWARD_PROGRAMS = 512  # each stores one partial sum of the weight's and bias's gradients


@triton.jit
def _block(index, row_count, CHANNELS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """A block's row numbers, offsets and mask."""
    rows = (tl.cast(index, tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    return rows, rows * CHANNELS + columns, (rows < row_count) & (columns < CHANNELS)


@triton.jit
def _read_vector(vector, CHANNELS: tl.constexpr, COLUMNS: tl.constexpr):
    columns = tl.arange(0, COLUMNS)[None, :]
    return tl.load(vector + columns, columns < CHANNELS, other=0.0).to(tl.float32)


@triton.jit
def _standardise(x, mask, eps, CHANNELS: tl.constexpr):
    x = x.to(tl.float32)
    centred = tl.where(mask, x - tl.sum(x, 1)[:, None] / CHANNELS, 0.0)
    inverse_std = tl.rsqrt(tl.sum(centred * centred, 1)[:, None] / CHANNELS + eps)
    return centred * inverse_std, inverse_std


@triton.jit(do_not_specialize=["row_count"])
def _forward_kernel(
    x, branch, factors, total, normed, weight, bias, eps, row_count,
    CHANNELS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows, offsets, mask = _block(tl.program_id(0), row_count, CHANNELS, ROWS, COLUMNS)
    values = tl.load(x + offsets, mask, other=0.0)
    if branch is not None:
        added = tl.load(branch + offsets, mask, other=0.0).to(tl.float32)
        if factors is not None:
            added *= tl.load(factors + rows, rows < row_count, other=0.0).to(tl.float32)
        # Rounded first, so that backward normalises the same numbers.
        values = (values.to(tl.float32) + added).to(total.dtype.element_ty)
        tl.store(total + offsets, values, mask)
    standard, _ = _standardise(values, mask, eps, CHANNELS)
    result = standard * _read_vector(weight, CHANNELS, COLUMNS)
    result += _read_vector(bias, CHANNELS, COLUMNS)
    tl.store(normed + offsets, result.to(normed.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["row_count"])
def _backward_kernel(
    x, grad_normed, grad_residual, grad_x, partials, weight, eps, row_count,
    CHANNELS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    gain = _read_vector(weight, CHANNELS, COLUMNS)
    weight_sum = tl.zeros([ROWS, COLUMNS], tl.float32)
    bias_sum = tl.zeros([ROWS, COLUMNS], tl.float32)
    for index in range(tl.program_id(0), tl.cdiv(row_count, ROWS), tl.num_programs(0)):
        _, offsets, mask = _block(index, row_count, CHANNELS, ROWS, COLUMNS)
        values = tl.load(x + offsets, mask, other=0.0)
        standard, inverse_std = _standardise(values, mask, eps, CHANNELS)
        grad = tl.load(grad_normed + offsets, mask, other=0.0).to(tl.float32)
        weight_sum += grad * standard
        bias_sum += grad
        grad *= gain
        along_x = standard * tl.sum(grad * standard, 1)[:, None]
        grad -= (tl.sum(grad, 1)[:, None] + along_x) / CHANNELS
        grad = grad * inverse_std + tl.load(grad_residual + offsets, mask, other=0.0).to(tl.float32)
        tl.store(grad_x + offsets, grad.to(grad_x.dtype.element_ty), mask)

    columns = tl.arange(0, COLUMNS)
    pointers = partials + tl.program_id(0) * 2 * CHANNELS + columns
    tl.store(pointers, tl.sum(weight_sum, 0), columns < CHANNELS)
    tl.store(pointers + CHANNELS, tl.sum(bias_sum, 0), columns < CHANNELS)


class TritonNorm(NamedTuple):
    """The `Norm` of a `BlockPass`. Its matrices must be contiguous."""

    weight: Tensor
    bias: Tensor
    eps: float
    dtype: torch.dtype

    def forward(
        self, x: Tensor, branch: Tensor | None = None, factors: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        total = x if branch is None else torch.empty_like(x)
        normed = torch.empty_like(x, dtype=self.dtype)
        blocks, options = _blocks(x)
        _forward_kernel[(blocks,)](
            x, branch, factors, total, normed, self.weight, self.bias, self.eps, **options
        )
        return total, normed

    def backward(self, x: Tensor, grad: Tensor, residual: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        blocks, options = _blocks(x)
        programs = min(blocks, _BACKWARD_PROGRAMS)
        grad_x = torch.empty_like(x)
        partials = x.new_empty(programs, 2, x.shape[1], dtype=torch.float32)
        _backward_kernel[(programs,)](
            x, grad, residual, grad_x, partials, self.weight, self.eps, **options
        )
        grad_weight, grad_bias = partials.sum(0)
        return grad_x, grad_weight, grad_bias


def _blocks(x: Tensor) -> tuple[int, dict[str, Any]]:
    row_count, channels = x.shape
    columns = 1 << (channels - 1).bit_length()
    rows = max(_VALUES_PER_BLOCK // columns, 1)
    options = {
        "row_count": row_count,
        "CHANNELS": channels,
        "ROWS": rows,
        "COLUMNS": columns,
        "enable_fp_fusion": True,
    }
    return -(-row_count // rows), options
