"""RoIAlign from every level of a pyramid in one launch, with no wait for the host.

A program makes one bin of one RoI, for all channels. The values are those of `ops.roi_align`.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from swin_mm.ops.kernels.launch import kernel, power_of_2

MOST_LEVELS = 4


@triton.jit
def _span(low, high, scale, index, bins, limit):
    """Along one axis: a bin's samples (first, step, count), and its cells (first, end)."""
    side = ((high * scale - 0.5) - (low * scale - 0.5)) / bins
    # Bounded, so that a diverged model's boxes cannot keep the GPU busy for ever.
    count = tl.where(side > 0, tl.minimum(tl.ceil(side), 1024.0), 0.0)
    step = side / tl.maximum(count, 1.0)
    first = low * scale - 0.5 + index * side + 0.5 * step
    first_cell = tl.where(first > 0, tl.minimum(first, limit - 1.0), 0.0).to(tl.int32)
    end = tl.where(count > 0, tl.minimum(first_cell + count.to(tl.int32) + 1, limit), 0)
    return first, step, count.to(tl.int32), first_cell, end


@triton.jit
def _share(cell, first, step, count, limit):
    total = 0.0
    for sample in range(count):
        point = first + sample * step
        distance = tl.abs(tl.minimum(tl.maximum(point, 0.0), limit - 1.0) - cell)
        total += tl.where((point >= -1) & (point <= limit) & (distance < 1), 1 - distance, 0.0)
    return total / count


@kernel(
    *(f"{size}{level}" for level in range(MOST_LEVELS) for size in ("scale", "rows", "columns"))
)
def _roi_align_kernel(
    rois, levels, bins, map0, map1, map2, map3,
    scale0, rows0, columns0, scale1, rows1, columns1,
    scale2, rows2, columns2, scale3, rows3, columns3,
    DOWN: tl.constexpr, ACROSS: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr,
    BACKWARD: tl.constexpr,
):  # fmt: skip
    roi, place = tl.program_id(0) // (DOWN * ACROSS), tl.program_id(0) % (DOWN * ACROSS)
    level = tl.load(levels + roi)
    cells, scale, rows, columns = map0, scale0, rows0, columns0
    if level == 1:
        cells, scale, rows, columns = map1, scale1, rows1, columns1
    if level == 2:
        cells, scale, rows, columns = map2, scale2, rows2, columns2
    if level == 3:
        cells, scale, rows, columns = map3, scale3, rows3, columns3
    rois += 5 * roi
    x, x_step, x_count, left, right = _span(
        tl.load(rois + 1), tl.load(rois + 3), scale, place % ACROSS, ACROSS, columns
    )
    y, y_step, y_count, top, bottom = _span(
        tl.load(rois + 2), tl.load(rois + 4), scale, place // ACROSS, DOWN, rows
    )
    first_row = tl.load(rois).to(tl.int64) * rows
    channels = tl.arange(0, BLOCK)
    mask = channels < CHANNELS
    bins += tl.program_id(0).to(tl.int64) * CHANNELS
    values = tl.zeros([BLOCK], tl.float32)
    if BACKWARD:
        values = tl.load(bins + channels, mask).to(tl.float32)
    for row in range(top, bottom):
        row_share = _share(row, y, y_step, y_count, rows)
        for column in range(left, right):
            share = row_share * _share(column, x, x_step, x_count, columns)
            cell = cells + ((first_row + row) * columns + column) * CHANNELS + channels
            if BACKWARD:
                tl.atomic_add(cell, share * values, mask, sem="relaxed")
            else:
                values += share * tl.load(cell, mask).to(tl.float32)
    if not BACKWARD:
        tl.store(bins + channels, values.to(bins.dtype.element_ty), mask)


def _launch(
    rois: Tensor,
    levels: Tensor,
    bins: Tensor,
    maps: Sequence[Tensor],
    scales: Sequence[float],
    backward: bool,
) -> None:
    count, down, across, channels = bins.shape
    slots = [min(slot, len(maps) - 1) for slot in range(MOST_LEVELS)]
    with torch.cuda.device_of(rois):
        _roi_align_kernel(
            (count * down * across, 1, 1),
            (rois, levels, bins, *(maps[slot] for slot in slots)),
            [size for slot in slots for size in (float(scales[slot]), *maps[slot].shape[1:3])],
            (down, across, channels, power_of_2(channels), backward),
            warps=2 if backward else 1,
        )


class _RoIAlign(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rois: Tensor, levels: Tensor, size: Any, scales: Any, *maps: Tensor
    ) -> Tensor:
        ctx.save_for_backward(rois, levels)
        ctx.scales, ctx.shapes = scales, [level.shape for level in maps]
        bins = maps[0].new_empty(len(rois), *size, maps[0].shape[3])
        _launch(rois, levels, bins, maps, scales, backward=False)
        return bins

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rois, levels = ctx.saved_tensors
        grads = [rois.new_zeros(shape) for shape in ctx.shapes]
        _launch(rois, levels, grad.contiguous(), grads, ctx.scales, backward=True)
        return None, None, None, None, *grads


def pyramid_roi_align(
    maps: Sequence[Tensor],
    rois: Tensor,
    levels: Tensor,
    size: tuple[int, int],
    scales: Sequence[float],
) -> Tensor:
    """`maps` of [B, C, H, W] and `rois` [R > 0, (image, x1, y1, x2, y2)] → [R, *size, C]."""
    cells = [level.permute(0, 2, 3, 1).to(maps[0].dtype).contiguous() for level in maps]
    return _RoIAlign.apply(rois.detach().float().contiguous(), levels, size, scales, *cells)
