"""Linear layers with what follows them applied while the product is still in registers.

Matrices are contiguous. A weight is [out, in], in its input's type, and may be flattened.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from swin_mm.ops.kernels.launch import kernel, product_precision
from swin_mm.ops.windows import ceil_div


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


# By the size of an element.
_LINEAR = {2: Tiling(128, 128, 64, 8, 3), 4: Tiling(64, 64, 32, 4, 3)}
_GELU_BACKWARD = {2: Tiling(64, 64, 64, 4, 3), 4: Tiling(64, 64, 32, 4, 3)}


@triton.jit
def _tile(row_count, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """This program's first row, how many remain, and its columns. Neighbours share their rows."""
    across = tl.cdiv(width, COLUMNS)
    first = tl.program_id(0) // across * ROWS
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    return first.to(tl.int64), row_count - first, columns


@triton.jit
def _product(
    x, weight, first, remaining, columns, width, depth,
    BACKWARD: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    rows, steps = tl.arange(0, ROWS)[:, None], tl.arange(0, DEPTH)
    x += first * depth + rows * depth + steps[None, :]
    if BACKWARD:
        weight += steps[:, None] * width + columns[None, :]
    else:
        weight += steps[:, None] + columns[None, :] * depth
    total = tl.zeros([ROWS, columns.shape[0]], tl.float32)
    for done in range(0, depth, DEPTH):
        inside = steps < depth - done
        left = tl.load(x, (rows < remaining) & inside[None, :], other=0.0)
        right = tl.load(weight, inside[:, None] & (columns[None, :] < width), other=0.0)
        total = tl.dot(left, right, total, input_precision=PRECISION)
        x += DEPTH
        weight += DEPTH * width if BACKWARD else DEPTH
    return total


@triton.jit
def _cells(remaining, columns, width, ROWS: tl.constexpr):
    rows = tl.arange(0, ROWS)[:, None]
    return rows * width + columns[None, :], (rows < remaining) & (columns[None, :] < width)


@triton.jit
def _read_bias(bias, columns, width):
    return tl.load(bias + columns, columns < width, other=0.0).to(tl.float32)[None, :]


@triton.jit
def _normal(x):
    """The normal distribution and its density. Abramowitz and Stegun 26.2.17, good to 7.5e-8."""
    density = 0.3989422804014327 * tl.exp2(-0.7213475204444817 * x * x)
    t = tl.fdiv(1.0, 1.0 + 0.2316419 * tl.abs(x))
    series = (((1.330274429 * t - 1.821255978) * t + 1.781477937) * t - 0.356563782) * t
    tail = density * (series + 0.319381530) * t
    return tl.where(x < 0, tail, 1.0 - tail), density


@kernel("row_count", "rows_per_factor")
def _linear_kernel(
    x, weight, bias, residual, factors, output, row_count, rows_per_factor, width, depth,
    BACKWARD: tl.constexpr, GELU: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    first, remaining, columns = _tile(row_count, width, ROWS, COLUMNS)
    values = _product(
        x, weight, first, remaining, columns, width, depth, BACKWARD, ROWS, DEPTH, PRECISION
    )
    if bias is not None:
        values += _read_bias(bias, columns, width)
    if GELU:
        values *= _normal(values)[0]
    if factors is not None:
        rows = first.to(tl.int32) + tl.arange(0, ROWS)
        values *= tl.load(factors + rows // rows_per_factor, rows < row_count, other=0.0)[:, None]
    offsets, mask = _cells(remaining, columns, width, ROWS)
    if residual is not None:
        values += tl.load(residual + first * width + offsets, mask, other=0.0).to(tl.float32)
    tl.store(output + first * width + offsets, values.to(output.dtype.element_ty), mask)


@kernel("row_count")
def _gelu_backward_kernel(
    normed, fc1_weight, fc1_bias, grad, fc2_weight, activated, grad_hidden, row_count, width, depth,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    first, remaining, columns = _tile(row_count, width, ROWS, COLUMNS)
    offsets, mask = _cells(remaining, columns, width, ROWS)
    hidden = _read_bias(fc1_bias, columns, width) + _product(
        normed, fc1_weight, first, remaining, columns, width, depth, False, ROWS, DEPTH, PRECISION
    )
    below, density = _normal(hidden)
    dtype: tl.constexpr = activated.dtype.element_ty
    tl.store(activated + first * width + offsets, (hidden * below).to(dtype), mask)
    slope = below + hidden * density
    slope *= _product(
        grad, fc2_weight, first, remaining, columns, width, depth, True, ROWS, DEPTH, PRECISION
    )
    tl.store(grad_hidden + first * width + offsets, slope.to(dtype), mask)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gelu: bool = False,
    residual: Tensor | None = None,
    factors: Tensor | None = None,
) -> Tensor:
    """`residual + factors * gelu(x @ weight.T + bias)`. With no bias, the gradient `x @ weight`."""
    row_count, depth = x.shape
    width = weight.numel() // depth
    output = x.new_empty(row_count, width) if residual is None else torch.empty_like(residual)
    rows, columns, step, warps, stages = _LINEAR[x.element_size()]
    _linear_kernel(
        (ceil_div(row_count, rows) * ceil_div(width, columns), 1, 1),
        (x, weight, bias, residual, factors, output),
        (row_count, 0 if factors is None else row_count // factors.shape[0]),
        (width, depth, bias is None, gelu, rows, columns, step, product_precision(x)),
        warps,
        stages,
    )
    return output


def gelu_backward(
    normed: Tensor, fc1_weight: Tensor, fc1_bias: Tensor, fc2_weight: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor]:
    """An MLP's hidden layer after the GELU, and its gradient before, given the output's."""
    row_count, depth = normed.shape
    width = fc1_bias.shape[0]
    activated, grad_hidden = normed.new_empty(row_count, width), normed.new_empty(row_count, width)
    rows, columns, step, warps, stages = _GELU_BACKWARD[normed.element_size()]
    _gelu_backward_kernel(
        (ceil_div(row_count, rows) * ceil_div(width, columns), 1, 1),
        (normed, fc1_weight, fc1_bias, grad, fc2_weight, activated, grad_hidden),
        (row_count,),
        (width, depth, rows, columns, step, product_precision(normed)),
        warps,
        stages,
    )
    return activated, grad_hidden
