"""HTC++'s global self-attention layer."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from mmcv.cnn.bricks import DropPath
from mmdet.registry import MODELS
from torch import Tensor, nn

from swin_mm.backbone.patches import to_feature_map
from swin_mm.det.neck import FastFPN

_HEAD_WIDTH = 32  # as in every Swin stage
_MLP_RATIO = 4


class GlobalAttention(nn.Module):
    """A pre-norm Transformer block over a whole NCHW map, with no position term."""

    def __init__(self, channels: int, drop_path_rate: float) -> None:
        super().__init__()
        hidden = _MLP_RATIO * channels
        self.heads = max(channels // _HEAD_WIDTH, 1)
        self.norm1 = nn.LayerNorm(channels)
        self.qkv = nn.Linear(channels, 3 * channels)
        self.proj = nn.Linear(channels, channels)
        self.norm2 = nn.LayerNorm(channels)
        self.mlp = nn.Sequential(
            nn.Linear(channels, hidden), nn.GELU(), nn.Linear(hidden, channels)
        )
        self.drop_path = DropPath(drop_path_rate)
        self.out_norm = nn.LayerNorm(channels)

    def forward(self, features: Tensor) -> Tensor:
        x = features.flatten(2).mT  # [B, tokens, C]
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        x = x + self.drop_path(self.proj(attended))
        x = x + self.drop_path(self.mlp(self.norm2(x)))
        return to_feature_map(x.unflatten(1, features.shape[2:]), self.out_norm)


@MODELS.register_module()
class GlobalAttentionFPN(FastFPN):
    """`FPN`, after one global attention layer on the backbone's last map."""

    init_cfg: Any

    def __init__(self, in_channels: list[int], drop_path_rate: float = 0.0, **options: Any) -> None:
        super().__init__(in_channels, **options)
        self.global_attention = GlobalAttention(in_channels[-1], drop_path_rate)
        self.init_cfg = [self.init_cfg, {"type": "TruncNormal", "layer": "Linear", "std": 0.02}]

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return super().forward([*inputs[:-1], self.global_attention(inputs[-1])])
