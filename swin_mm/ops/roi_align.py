"""RoIAlign for the CPU, vectorised over channels.

Each output bin is a weighted sum of a few cells of the map, with the same weights for every
channel. That is what `embedding_bag` computes, with the cells as its embeddings.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from swin_mm.ops.linear import at_least_fp32


def roi_align(features: Tensor, rois: Tensor, size: tuple[int, int], scale: float) -> Tensor:
    """`features` [B, C, H, W] and `rois` [R > 0, (image, x1, y1, x2, y2)] → [R, *size, C].

    The values are mmcv's and torchvision's with aligned=True and sampling_ratio=0.
    """
    _, channels, height, width = features.shape
    corners = rois[:, 1:].detach().to(at_least_fp32(features.dtype))
    corners = corners * scale - 0.5
    starts = corners[:, :2]
    bin_sides = (corners[:, 2:] - starts) / corners.new_tensor(size[::-1])
    # The number of samples per bin varies with the RoI, so each count is handled as one group.
    counts, group_of = bin_sides.ceil().clamp(min=0).long().unique(dim=0, return_inverse=True)

    cells, weights, lengths = [], [], []
    for group, (across, down) in enumerate(counts.tolist()):
        chosen = group_of == group
        start, side = starts[chosen], bin_sides[chosen]
        columns, column_weights = _taps(start[:, 0], side[:, 0], size[1], across, width)
        rows, row_weights = _taps(start[:, 1], side[:, 1], size[0], down, height)
        rows += rois[chosen, 0].long()[:, None, None] * height
        # Both are [RoI, bin row, bin column, tap row, tap column].
        cells.append((rows[:, :, None, :, None] * width + columns[:, None, :, None, :]).flatten())
        weights.append(
            (row_weights[:, :, None, :, None] * column_weights[:, None, :, None]).flatten()
        )
        lengths.append(rows.new_full((len(rows) * size[0] * size[1],), (down + 1) * (across + 1)))

    table = features.permute(0, 2, 3, 1).reshape(-1, channels).contiguous()
    bag_lengths = torch.cat(lengths)
    bins = F.embedding_bag(
        torch.cat(cells),
        table,
        bag_lengths.cumsum(0) - bag_lengths,
        mode="sum",
        per_sample_weights=torch.cat(weights).to(table.dtype),
    )
    return bins.view(-1, *size, channels).index_select(0, group_of.argsort(stable=True).argsort())


def _taps(
    start: Tensor, side: Tensor, bins: int, samples: int, limit: int
) -> tuple[Tensor, Tensor]:
    """Along one axis, the cells that each bin reads and their weights: [RoI, bins, samples + 1]."""
    count = max(samples, 1)
    bin_starts = start[:, None, None] + torch.arange(bins)[:, None] * side[:, None, None]
    points = bin_starts + (torch.arange(count) + 0.5) * side[:, None, None] / count
    counted = (points >= -1) & (points <= limit) & (samples > 0)
    points = points.clamp(0, limit - 1)
    # Samples are at most a cell apart, so a bin's cells are consecutive.
    cells = points[..., :1].long() + torch.arange(samples + 1)
    nearness = (1 - (points[..., None, :] - cells[..., None]).abs()).clamp(min=0)
    return cells.clamp(max=limit - 1), (nearness * counted[..., None, :]).mean(-1)
