"""A 3×3 convolution of a bilinearly upsampled map, paid for at the map's own resolution.

Both steps are linear, so each of the nine taps can mix channels first. What is left is to
upsample the nine results and add them up, each moved by its tap's offset.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from swin_mm.ops.linear import differentiable_linear


def upsampled_conv3x3(x: Tensor, weight: Tensor, size: tuple[int, int]) -> Tensor:
    """`F.conv2d(F.interpolate(x, size, mode='bilinear'), weight, padding=1)`, channels last."""
    batch, _, height, width = x.shape
    taps = differentiable_linear(x.permute(0, 2, 3, 1), weight.permute(2, 3, 0, 1).flatten(0, 2))
    across = _upsample_and_add(taps.view(batch * height, width, 3, 3, -1), size[1])
    return _upsample_and_add(across.view(batch, height, size[1], 3, -1), size[0]).permute(
        0, 3, 1, 2
    )


def _upsample_and_add(taps: Tensor, size: int) -> Tensor:
    """[outer, length, inner, 3 taps, C] → [outer, size, inner, C]"""
    outer, length, inner, _, channels = taps.shape
    tap = torch.arange(3)
    positions = torch.arange(size)[:, None] + tap - 1
    sources = ((positions.double() + 0.5) * length / size - 0.5).clamp(0, length - 1)
    neighbours = sources.long()[..., None] + torch.arange(2)  # [size, 3, 2]
    is_inside = (positions >= 0) & (positions < size)  # the convolution pads with zeros
    weights = (1 - (sources[..., None] - neighbours).abs()) * is_inside[..., None]

    rows = torch.arange(outer * length * inner * 3).view(outer, length, inner, 3)
    # [outer, size, inner, 3, 2]
    bags = rows.transpose(2, 3)[:, neighbours.clamp(max=length - 1), tap[:, None]].permute(
        0, 1, 4, 2, 3
    )
    sums = F.embedding_bag(
        bags.reshape(-1, 6),
        taps.view(-1, channels),
        mode="sum",
        per_sample_weights=weights[:, None].to(taps.dtype).expand_as(bags).reshape(-1, 6),
    )
    return sums.view(outer, size, inner, channels)
