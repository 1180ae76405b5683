"""Non-maximum suppression within groups of boxes."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.ops import nms


def group_survivors(
    boxes: Tensor, usable: Tensor, sizes: Sequence[int], threshold: float, most: int
) -> Tensor:
    """Marks the first `most` boxes of each group that NMS keeps, of those that are `usable`.

    `boxes` is [B, N, 4], and `usable` and the result are [B, N]. Each image's boxes come in groups
    of `sizes`, and each group has its best box first.
    """
    kept = torch.zeros_like(usable)
    for image in zip(boxes, usable, kept, strict=True):
        for group, is_usable, is_kept in zip(*(part.split(sizes) for part in image), strict=True):
            rows = is_usable.nonzero()[:, 0]
            chosen = nms(group[rows], -rows.to(boxes.dtype), threshold)[:most]
            is_kept.index_fill_(0, rows[chosen], True)
    return kept
