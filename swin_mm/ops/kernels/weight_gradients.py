"""The gradients of a block's four linear layers, in one launch.

Each is a small matrix summed over very many tokens, so the tokens are shared out among programs.
Their partial sums are added afterwards: with no atomics, runs repeat exactly.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from swin_mm.ops.kernels.launch import kernel, product_precision
from swin_mm.ops.kernels.matmul import Tiling
from swin_mm.ops.windows import ceil_div

_TILING = {2: Tiling(128, 128, 64, 4, 3), 4: Tiling(64, 64, 32, 4, 3)}
_PROGRAMS = 264  # two for each multiprocessor of a large GPU
_SUMMED_ROWS, _SUMMED_COLUMNS = tl.constexpr(128), tl.constexpr(64)


@triton.jit
def _outer_product(
    grad, x, output, tile, count, height, width,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """One tile of `grad.T @ x`, over `count` tokens."""
    across = tl.cdiv(width, COLUMNS)
    rows = (tile // across * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tile % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    steps = tl.arange(0, DEPTH)
    grad += steps[None, :] * height + rows
    x += steps[:, None] * width + columns
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for done in range(0, count, DEPTH):
        inside = steps < count - done
        left = tl.load(grad, (rows < height) & inside[None, :], other=0.0)
        right = tl.load(x, inside[:, None] & (columns < width), other=0.0)
        total = tl.dot(left, right, total, input_precision=PRECISION)
        grad += DEPTH * height
        x += DEPTH * width
    tl.store(output + rows * width + columns, total, (rows < height) & (columns < width))


@triton.jit
def _column_sums(matrix, output, tile, count, stride, width):
    rows = tl.arange(0, _SUMMED_ROWS)[:, None]
    columns = tile * _SUMMED_COLUMNS + tl.arange(0, _SUMMED_COLUMNS)
    matrix += rows * stride + columns[None, :]
    total = tl.zeros([_SUMMED_ROWS, _SUMMED_COLUMNS], tl.float32)
    for done in range(0, count, _SUMMED_ROWS):
        mask = (rows < count - done) & (columns[None, :] < width)
        total += tl.load(matrix, mask, other=0.0).to(tl.float32)
        matrix += _SUMMED_ROWS * stride
    tl.store(output + columns, tl.sum(total, 0), columns < width)


@kernel("token_count", "share")
def _weight_gradients_kernel(
    qkv_input, grad_qkv, proj_input, grad_proj, fc1_input, grad_fc1, fc2_input, grad_fc2,
    grad_attended, partials, token_count, share, channels, hidden,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    tile, job = tl.program_id(0), tl.program_id(2)
    first = tl.program_id(1).to(tl.int64) * share
    count = tl.minimum(token_count - tl.program_id(1) * share, share)
    square, oblong = channels * channels, channels * hidden
    partials += tl.program_id(1).to(tl.int64) * (4 * square + 2 * oblong + 5 * channels + hidden)

    if job < 4:  # the weights
        x, grad, height, width, start = qkv_input, grad_qkv, 3 * channels, channels, 0
        if job == 1:
            x, grad, height, start = proj_input, grad_proj, channels, 3 * square
        if job == 2:
            x, grad, height, start = fc1_input, grad_fc1, hidden, 4 * square
        if job == 3:
            x, grad, height, width, start = (
                fc2_input,
                grad_fc2,
                channels,
                hidden,
                4 * square + oblong,
            )
        if tile < tl.cdiv(height, ROWS) * tl.cdiv(width, COLUMNS):
            _outer_product(
                grad + first * height, x + first * width, partials + start, tile, count,
                height, width, ROWS, COLUMNS, DEPTH, PRECISION,
            )  # fmt: skip
    else:  # the biases of the queries, keys, values, proj, fc1 and fc2
        grad, stride, width, start = grad_qkv, channels, channels, (job - 4) * channels
        if job == 4:
            stride = 3 * channels
        if job == 5:
            count = 0
        if job == 6:
            grad = grad_attended
        if job == 7:
            grad = grad_proj
        if job == 8:
            grad, stride, width = grad_fc1, hidden, hidden
        if job == 9:
            grad, start = grad_fc2, 4 * channels + hidden
        if tile * _SUMMED_COLUMNS < width:
            biases = partials + 4 * square + 2 * oblong
            _column_sums(grad + first * stride, biases + start, tile, count, stride, width)


def weight_gradients(operands: Sequence[Tensor], grad_attended: Tensor) -> list[Tensor]:
    """Of the weights of qkv, proj, fc1 and fc2, then of their biases.

    `operands` has each layer's input and then its output's gradient.
    """
    (token_count, channels), hidden = grad_attended.shape, operands[5].shape[1]
    shapes = (
        (3 * channels, channels),
        (channels, channels),
        (hidden, channels),
        (channels, hidden),
    )
    rows, columns, step, warps, stages = _TILING[grad_attended.element_size()]
    tiles = [ceil_div(height, rows) * ceil_div(width, columns) for height, width in shapes]
    share = ceil_div(token_count, max(_PROGRAMS // sum(tiles), 1) * step) * step
    shares = ceil_div(token_count, share)
    lengths = [height * width for height, width in shapes] + [height for height, _ in shapes]
    partials = grad_attended.new_empty(shares, sum(lengths), dtype=torch.float32)
    _weight_gradients_kernel(
        (max(*tiles, ceil_div(max(hidden, channels), _SUMMED_COLUMNS.value)), shares, 10),
        (*operands, grad_attended, partials),
        (token_count, share),
        (channels, hidden, rows, columns, step, product_precision(grad_attended)),
        warps,
        stages,
    )
    parts = (partials.sum(0) if shares > 1 else partials[0]).split_with_sizes(lengths)
    return [*map(Tensor.view, parts, shapes), *parts[4:]]
