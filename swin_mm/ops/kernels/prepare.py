"""A block's weights in the form that the kernels read, made anew by one launch for each pass."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from swin_mm.ops.kernels.launch import kernel, power_of_2
from swin_mm.ops.windows import ceil_div

LOG2_E = tl.constexpr(math.log2(math.e))
_VALUES = tl.constexpr(2048)


@triton.jit
def _convert(source, target, offsets, count):
    values = tl.load(source + offsets, offsets < count)
    tl.store(target + offsets, values.to(target.dtype.element_ty), offsets < count)


@kernel("heads")
def _prepare_kernel(
    table, bias, qkv, proj, fc1, fc2, padding, converted, heads, channels, oblong,
    WINDOW: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    offsets = tl.program_id(0) * _VALUES + tl.arange(0, _VALUES)
    if tl.program_id(0) * _VALUES < heads * SLOTS * SLOTS:
        head, query, key = offsets // (SLOTS * SLOTS), offsets // SLOTS % SLOTS, offsets % SLOTS
        down = query // WINDOW - key // WINDOW + WINDOW - 1
        across = query % WINDOW - key % WINDOW + WINDOW - 1
        is_pair = (head < heads) & (query < WINDOW * WINDOW) & (key < WINDOW * WINDOW)
        entries = table + (down * (2 * WINDOW - 1) + across) * heads + head
        values = tl.load(entries, is_pair, other=0.0).to(tl.float32) * LOG2_E
        tl.store(bias + offsets, tl.where(key < WINDOW * WINDOW, values, -math.inf), head < heads)
    if converted is not None:
        square = channels * channels
        _convert(qkv, converted, offsets, 3 * square)
        _convert(proj, converted + 3 * square, offsets, square)
        _convert(fc1, converted + 4 * square, offsets, oblong)
        _convert(fc2, converted + 4 * square + oblong, offsets, oblong)
        _convert(padding, converted + 4 * square + 2 * oblong, offsets, 3 * channels)


@kernel("heads")
def _fold_kernel(
    grad_bias, grad_table, heads, WINDOW: tl.constexpr, SLOTS: tl.constexpr, BLOCK: tl.constexpr
):
    entry, head, query = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    row = query // WINDOW - entry // (2 * WINDOW - 1) + WINDOW - 1
    column = query % WINDOW - entry % (2 * WINDOW - 1) + WINDOW - 1
    has_key = (row >= 0) & (row < WINDOW) & (column >= 0) & (column < WINDOW)
    pairs = grad_bias + (head * SLOTS + query) * SLOTS + row * WINDOW + column
    values = tl.load(pairs, has_key & (query < WINDOW * WINDOW), other=0.0)
    tl.store(grad_table + entry * heads + head, tl.sum(values, 0))


def prepare(
    table: Tensor, tensors: Sequence[Tensor], window: int, slots: int, dtype: torch.dtype
) -> tuple[Tensor, Sequence[Tensor]]:
    """The position bias [heads, slots, slots] in base 2, and `tensors` in `dtype`.

    Those are the four linear weights and the qkv bias. Keys past the window's end get no weight.
    """
    heads, lengths = table.shape[1], [tensor.numel() for tensor in tensors]
    bias = table.new_empty(heads, slots, slots, dtype=torch.float32)
    converted, longest = None, heads * slots * slots
    if any(tensor.dtype != dtype for tensor in tensors):
        converted, longest = table.new_empty(sum(lengths), dtype=dtype), max(longest, *lengths)
    _prepare_kernel(
        (ceil_div(longest, _VALUES.value), 1, 1),
        (table, bias, *tensors, converted),
        (heads,),
        (lengths[4] // 3, lengths[2], window, slots),
    )
    return bias, tensors if converted is None else converted.split_with_sizes(lengths)


def table_gradient(grad_bias: Tensor, window: int) -> Tensor:
    heads, slots, _ = grad_bias.shape
    entries = (2 * window - 1) ** 2
    grad_table = grad_bias.new_empty(entries, heads)
    constants = (window, slots, power_of_2(window * window))
    _fold_kernel((entries, heads, 1), (grad_bias, grad_table), (heads,), constants, warps=1)
    return grad_table
