"""The Swin Transformer block, written as the paper describes it."""

from dataclasses import dataclass
from typing import Any

import torch
from mmcv.cnn import build_activation_layer, build_norm_layer
from mmcv.cnn.bricks import DropPath
from torch import Tensor, nn

from swin_mm.ops import windows


@dataclass(frozen=True)
class BlockOptions:
    """What all the blocks of a backbone have in common."""

    window_size: int
    mlp_ratio: float
    qkv_bias: bool
    qk_scale: float | None
    qk_term: bool
    relative_position_bias: bool
    drop_rate: float
    attn_drop_rate: float
    act_cfg: dict[str, Any]
    norm_cfg: dict[str, Any]


class WindowAttention(nn.Module):
    """Multi-head self-attention inside each window, with a relative position bias."""

    relative_position_index: Tensor

    def __init__(self, channels: int, heads: int, options: BlockOptions) -> None:
        super().__init__()
        window = options.window_size
        self.heads = heads
        self.scale = (options.qk_scale or (channels // heads) ** -0.5) * options.qk_term
        self.relative_position_bias_table = None
        self.table_shape = ((2 * window - 1) ** 2, heads)
        if options.relative_position_bias:
            self.relative_position_bias_table = nn.Parameter(torch.zeros(self.table_shape))
        self.register_buffer("relative_position_index", windows.relative_position_index(window))
        self.qkv = nn.Linear(channels, 3 * channels, bias=options.qkv_bias)
        self.attn_drop = nn.Dropout(options.attn_drop_rate)
        self.proj = nn.Linear(channels, channels)
        self.proj_drop = nn.Dropout(options.drop_rate)

    def position_table(self) -> Tensor:
        if (table := self.relative_position_bias_table) is None:
            return self.qkv.weight.new_zeros(self.table_shape)
        return table

    def position_bias(self) -> Tensor:
        return windows.position_bias(self.position_table(), self.relative_position_index)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """`x` is [B, windows, window², C], and `mask` [windows, window², window²]."""
        qkv = self.qkv(x).unflatten(-1, (3, self.heads, -1))
        q, k, v = qkv.permute(3, 0, 1, 4, 2, 5).unbind(0)  # each [B, windows, heads, window², d]
        logits = (q * self.scale) @ k.mT + self.position_bias()
        if mask is not None:
            logits = logits + mask[:, None].to(logits.dtype)
        attended = self.attn_drop(torch.softmax(logits, dim=-1)) @ v
        return self.proj_drop(self.proj(attended.transpose(2, 3).flatten(-2)))


class ShiftedWindowAttention(nn.Module):
    """Window attention over a whole token grid [B, H, W, C]."""

    def __init__(self, channels: int, heads: int, shifted: bool, options: BlockOptions) -> None:
        super().__init__()
        self.window = options.window_size
        # As in the authors' detection code, the shift stays on however small the grid is.
        self.shift = self.window // 2 if shifted else 0
        self.w_msa = WindowAttention(channels, heads, options)

    def forward(self, x: Tensor) -> Tensor:
        _, height, width, _ = x.shape
        mask = None
        if self.shift:
            regions = windows.shift_regions(height, width, self.window, self.shift, x.device)
            mask = windows.shift_mask(regions)
        # Padding is not masked: real tokens attend to it, with the qkv bias as key and value.
        attended = self.w_msa(windows.to_windows(x, self.window, self.shift), mask)
        return windows.from_windows(attended, self.window, self.shift, height, width)


class FeedForward(nn.Module):
    def __init__(self, channels: int, options: BlockOptions) -> None:
        super().__init__()
        hidden = int(options.mlp_ratio * channels)
        expand = nn.Sequential(
            nn.Linear(channels, hidden),
            build_activation_layer(options.act_cfg),
            nn.Dropout(options.drop_rate),
        )
        self.layers = nn.Sequential(
            expand, nn.Linear(hidden, channels), nn.Dropout(options.drop_rate)
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)


class SwinBlock(nn.Module):
    """Equation 3 of the paper, on a token grid [B, H, W, C]."""

    def __init__(
        self, channels: int, heads: int, shifted: bool, drop_path_rate: float, options: BlockOptions
    ) -> None:
        super().__init__()
        self.norm1 = build_norm_layer(options.norm_cfg, channels)[1]
        self.attn = ShiftedWindowAttention(channels, heads, shifted, options)
        self.norm2 = build_norm_layer(options.norm_cfg, channels)[1]
        self.ffn = FeedForward(channels, options)
        self.drop_path = DropPath(drop_path_rate)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.drop_path(self.attn(self.norm1(x)))
        return x + self.drop_path(self.ffn(self.norm2(x)))
