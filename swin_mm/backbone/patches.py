"""The layers that change resolution: pixels to tokens, and 2×2 tokens to one."""

from typing import Any

import torch.nn.functional as F
from mmcv.cnn import build_norm_layer
from torch import Tensor, nn

from swin_mm.ops.windows import round_up


def _optional_norm(norm_cfg: dict[str, Any] | None, channels: int) -> nn.Module:
    return build_norm_layer(norm_cfg, channels)[1] if norm_cfg else nn.Identity()


class PatchEmbedding(nn.Module):
    """Images [B, channels, H, W] → tokens [B, ⌈H / patch⌉, ⌈W / patch⌉, C]."""

    def __init__(
        self, in_channels: int, channels: int, patch: int, norm_cfg: dict[str, Any] | None
    ) -> None:
        super().__init__()
        self.patch = patch
        self.projection = nn.Conv2d(in_channels, channels, patch, stride=patch)
        self.norm = _optional_norm(norm_cfg, channels)

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        bottom, right = round_up(height, self.patch) - height, round_up(width, self.patch) - width
        images = F.pad(images, (0, right, 0, bottom))
        return self.norm(self.projection(images).permute(0, 2, 3, 1))


class PatchMerging(nn.Module):
    """Tokens [B, H, W, C] → [B, ⌈H / stride⌉, ⌈W / stride⌉, 2C]."""

    def __init__(self, channels: int, stride: int, norm_cfg: dict[str, Any] | None) -> None:
        super().__init__()
        self.stride = stride
        self.norm = _optional_norm(norm_cfg, 4 * channels)
        self.reduction = nn.Linear(4 * channels, 2 * channels, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        bottom, right = (
            max(round_up(size, self.stride) - self.stride + 2 - size, 0) for size in x.shape[1:3]
        )
        x = F.pad(x, (0, 0, 0, right, 0, bottom))
        # Each 2×2 cell as one vector, in OpenMMLab's order: channel, then row, then column.
        cells = x.unfold(1, 2, self.stride).unfold(2, 2, self.stride).flatten(3)
        return self.reduction(self.norm(cells))


def to_feature_map(x: Tensor, norm: nn.Module) -> Tensor:
    """Tokens → NCHW. Contiguous, since mmcv's RoIAlign silently misreads any other layout."""
    return norm(x).permute(0, 3, 1, 2).contiguous()
