"""NMS within groups of boxes: every group of every image in one launch, with no wait for the host.

A program holds one group in registers, and takes one turn for each box that it keeps.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
import triton.language as tl
from torch import Tensor

from swin_mm.ops.kernels.launch import kernel, power_of_2

LARGEST_GROUP = 4096


@kernel("count", "threshold", "most")
def _nms_kernel(boxes, usable, kept, starts, count, threshold, most, BLOCK: tl.constexpr):
    start = tl.load(starts + tl.program_id(1))
    places = tl.arange(0, BLOCK)
    inside = places < tl.load(starts + tl.program_id(1) + 1) - start
    first = tl.program_id(0).to(tl.int64) * count + start
    boxes += 4 * first
    left = tl.load(boxes + 4 * places, inside, other=0.0)
    top = tl.load(boxes + 4 * places + 1, inside, other=0.0)
    right = tl.load(boxes + 4 * places + 2, inside, other=0.0)
    bottom = tl.load(boxes + 4 * places + 3, inside, other=0.0)
    areas = (right - left) * (bottom - top)

    waiting = tl.where(tl.load(usable + first + places, inside, other=0) != 0, places, BLOCK)
    best = tl.min(waiting)
    found = 0
    while (best < BLOCK) & (found < most):
        tl.store(kept + first + best, 1)
        box = boxes + 4 * best
        x1, y1, x2, y2 = tl.load(box), tl.load(box + 1), tl.load(box + 2), tl.load(box + 3)
        width = tl.maximum(tl.minimum(right, x2) - tl.maximum(left, x1), 0.0)
        height = tl.maximum(tl.minimum(bottom, y2) - tl.maximum(top, y1), 0.0)
        shared = width * height
        overlaps = shared > threshold * (areas + (x2 - x1) * (y2 - y1) - shared)
        waiting = tl.where(overlaps | (places == best), BLOCK, waiting)
        best = tl.min(waiting)
        found += 1


def group_survivors(
    boxes: Tensor, usable: Tensor, sizes: Sequence[int], threshold: float, most: int
) -> Tensor:
    """As `ops.nms.group_survivors`, for groups of up to `LARGEST_GROUP` boxes."""
    starts = torch.tensor([0, *accumulate(sizes)]).to(boxes.device, non_blocking=True)
    kept = torch.zeros(usable.shape, dtype=torch.int8, device=boxes.device)
    block = power_of_2(max(*sizes, 256))
    with torch.cuda.device_of(boxes):
        _nms_kernel(
            (len(boxes), len(sizes), 1),
            (boxes.float().contiguous(), usable.contiguous().view(torch.int8), kept, starts),
            (boxes.shape[1], float(threshold), int(most)),
            (block,),
            warps=block // 256,
        )
    return kept.view(torch.bool)
