"""The same layers on the fast paths. Each falls back to its plain parent where it must."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin_mm.backbone.block import SwinBlock
from swin_mm.backbone.patches import PatchEmbedding, PatchMerging, to_feature_map
from swin_mm.backbone.paths import can_be_fused, runs_on_kernels
from swin_mm.ops.bands import in_bands
from swin_mm.ops.block_spec import BlockSettings, BlockWeights
from swin_mm.ops.fused_block import fused_block
from swin_mm.ops.linear import at_least_fp32, compute_dtype, differentiable_linear
from swin_mm.ops.tiles import tokens_per_tile
from swin_mm.ops.windows import pad_to_multiple

# A CPU keeps a block's products from this many channels, or up to this many values of tokens.
_COSTLY_TO_RECOMPUTE, _CHEAP_TO_KEEP = 384, 700_000
_FEWEST_TOKENS_TO_SKIP = 256  # in an image; fewer do not repay a pass of their own over the weights
# A GPU's host has no time to launch more products, nor to wait for stochastic depth's draws.
_SAVINGS_ON_GPU = (True, False, False)
_WIDEST_HEAD = 64  # beyond it, the attention kernels outgrow a small GPU's shared memory


class TunedBlock(SwinBlock):
    requires_kernels = False

    def forward(self, x: Tensor) -> Tensor:
        layers: tuple[Any, ...] = (self.norm1, self.attn, self.norm2, self.ffn)
        norm1, attn, norm2, ffn = layers
        if not can_be_fused(x, layers):
            return super().forward(x)

        attention = attn.w_msa
        qkv, proj = attention.qkv, attention.proj
        (fc1, _, _), fc2, _ = ffn.layers
        if (qkv_bias := qkv.bias) is None:
            qkv_bias = qkv.weight.new_zeros(qkv.out_features)
        weights: list[Any] = [
            *(norm1.weight, norm1.bias, norm2.weight, norm2.bias, attention.position_table()),
            *(qkv.weight, proj.weight, fc1.weight, fc2.weight),
            *(qkv_bias, proj.bias, fc1.bias, fc2.bias),
        ]
        dtype, channels = compute_dtype(x), proj.out_features
        fits = self.requires_kernels or channels <= _WIDEST_HEAD * attention.heads
        on_kernels = fits and runs_on_kernels(x, self.requires_kernels)
        settings = BlockSettings(
            *(attn.window, attn.shift, attention.scale, norm1.eps, dtype),
            *(_savings_on_cpu(x) if x.is_cpu and not on_kernels else _SAVINGS_ON_GPU),
            None if on_kernels else tokens_per_tile(x, dtype),
        )
        return fused_block(x, self._branch_scales(x), BlockWeights(*weights), settings)

    def _branch_scales(self, x: Tensor) -> Tensor | None:
        drop_path = self.drop_path
        if not (drop_path.training and drop_path.drop_prob):
            return None
        # The same two draws as the plain block makes, so that a seed gives the same run.
        dtype, keep = at_least_fp32(x.dtype), 1 - drop_path.drop_prob
        draws = [torch.rand(x.shape[0], dtype=dtype, device=x.device) for _ in range(2)]
        return torch.stack(draws).add_(keep).floor_().div_(keep)


def _savings_on_cpu(x: Tensor) -> tuple[bool, bool, bool]:
    """`keeps_projections`, `keeps_hidden` and `skips_dropped`."""
    may_vary = not torch.compiler.is_compiling()  # a graph serves every size and every draw
    keeps = x.shape[3] >= _COSTLY_TO_RECOMPUTE or (may_vary and x.numel() <= _CHEAP_TO_KEEP)
    return keeps, keeps, may_vary and x.shape[1] * x.shape[2] >= _FEWEST_TOKENS_TO_SKIP


class TunedEmbedding(PatchEmbedding):
    requires_kernels = False

    def forward(self, images: Tensor) -> Tensor:
        plain = super().forward
        if not _is_tuned(images, self.projection, self.norm):
            return plain(images)
        if runs_on_kernels(images, self.requires_kernels):
            # As a matrix product, since cuDNN plans anew for every image size.
            pixels = pad_to_multiple(images.permute(0, 2, 3, 1), self.patch)
            patches = pixels.unfold(1, self.patch, self.patch).unfold(2, self.patch, self.patch)
            patches = patches.to(compute_dtype(images), memory_format=torch.contiguous_format)
            projection = self.projection
            x = F.linear(patches.flatten(3), projection.weight.flatten(1), projection.bias)
            return _kernel_norm(x, self.norm, _norm_dtype(x), "tokens")
        if not images.is_cpu:
            return plain(images)

        def embed(band: Tensor) -> Tensor:
            # The convolution then writes tokens in the order that the blocks read them.
            return plain(band.contiguous(memory_format=torch.channels_last))

        return in_bands(embed, images, self.patch, row_dims=(2, 1))


class TunedMerging(PatchMerging):
    requires_kernels = False

    def forward(self, x: Tensor) -> Tensor:
        norm: Any = self.norm
        if self.stride != 2 or not _is_tuned(x, norm, self.reduction):
            return super().forward(x)
        if runs_on_kernels(x, self.requires_kernels):
            return self.reduction(_kernel_norm(x, norm, compute_dtype(x), "cells"))
        if not x.is_cpu:
            return super().forward(x)

        # Whole tokens side by side are far cheaper to gather than OpenMMLab's interleaved
        # channels, so the weights are reordered instead.
        gain, bias, weight = (
            tensor.unflatten(-1, (-1, 4)).mT.flatten(-2)
            for tensor in (norm.weight, norm.bias, self.reduction.weight.to(compute_dtype(x)))
        )

        def merge(band: Tensor) -> Tensor:
            band = pad_to_multiple(band, 2)
            cells = band.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).transpose(2, 3).flatten(3)
            return differentiable_linear(
                F.layer_norm(cells, gain.shape, gain, bias, norm.eps), weight
            )

        return in_bands(merge, x, 2, row_dims=(1, 1))


def to_feature_map_tuned(x: Tensor, norm: nn.Module, requires_kernels: bool = False) -> Tensor:
    if _is_tuned(x, norm):
        if runs_on_kernels(x, requires_kernels):
            return _kernel_norm(x, norm, _norm_dtype(x), "map")
        if x.is_cpu:
            return in_bands(lambda band: norm(band).permute(0, 3, 1, 2), x, 1, row_dims=(1, 2))
    return to_feature_map(x, norm)


class TritonBlock(TunedBlock):
    requires_kernels = True


class TritonEmbedding(TunedEmbedding):
    requires_kernels = True


class TritonMerging(TunedMerging):
    requires_kernels = True


def _is_tuned(x: Tensor, *layers: nn.Module) -> bool:
    """Between the blocks, torch.compile does as well with the plain layers."""
    return not torch.compiler.is_compiling() and can_be_fused(x, layers)


def _kernel_norm(x: Tensor, norm: Any, dtype: torch.dtype, layout: str) -> Tensor:
    from swin_mm.ops.kernels.norm import layer_norm  # torch comes with Triton only on Linux

    return layer_norm(x, norm.weight, norm.bias, norm.eps, dtype, layout)


def _norm_dtype(x: Tensor) -> torch.dtype:
    """That of torch's norm."""
    return torch.float32 if x.is_cuda and torch.is_autocast_enabled("cuda") else x.dtype
