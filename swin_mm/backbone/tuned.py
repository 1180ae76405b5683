"""The same layers on the fast paths. Each falls back to its plain parent where it must."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin_mm.backbone.block import FeedForward, ShiftedWindowAttention, SwinBlock, WindowAttention
from swin_mm.backbone.patches import PatchEmbedding, PatchMerging, to_feature_map
from swin_mm.errors import UserError
from swin_mm.ops.bands import in_bands
from swin_mm.ops.block_pass import BlockSettings, BlockWeights
from swin_mm.ops.eager import is_inspected
from swin_mm.ops.fused_block import fused_block
from swin_mm.ops.linear import compute_dtype, differentiable_linear
from swin_mm.ops.tiles import tokens_per_tile
from swin_mm.ops.windows import pad_to_multiple

# The width from which the MLP's hidden layer costs a CPU more to recompute than to keep.
_COSTLY_TO_RECOMPUTE = 384
_KNOWN_LAYERS = (ShiftedWindowAttention, WindowAttention, FeedForward, nn.Sequential, nn.Conv2d)


def _can_be_fused(x: Tensor, *layers: nn.Module) -> bool:
    return (
        not is_inspected()
        and (x.is_cpu or x.is_cuda)
        and x.numel() > 0
        and all(_can_be_bypassed(layer) for layer in layers)
    )


def _runs_in_bands(x: Tensor, *layers: nn.Module) -> bool:
    return x.is_cpu and not torch.compiler.is_compiling() and _can_be_fused(x, *layers)


def _can_be_bypassed(layer: nn.Module) -> bool:
    """The tuned path reads layers' weights without calling them, or calls them once per band.

    That would skip a hook, an active dropout, or a replacement such as a LoRA or quantised layer.
    """
    if layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks:
        return False
    if type(layer) is nn.Dropout:
        return not (layer.training and layer.p)
    if type(layer) is nn.GELU:
        return layer.approximate == "none"
    if type(layer) is nn.LayerNorm:
        return layer.bias is not None
    if type(layer) is nn.Linear:
        return type(layer.weight) in (nn.Parameter, Tensor)
    return type(layer) in _KNOWN_LAYERS and all(map(_can_be_bypassed, layer.children()))


class TunedBlock(SwinBlock):
    def forward(self, x: Tensor) -> Tensor:
        if not _can_be_fused(x, self.norm1, self.attn, self.norm2, self.ffn):
            return super().forward(x)

        attention = self.attn.w_msa
        fc1, fc2 = self.ffn.get_submodule("layers.0.0"), self.ffn.layers[1]
        qkv_bias = attention.qkv.bias
        if qkv_bias is None:
            qkv_bias = attention.qkv.weight.new_zeros(attention.qkv.out_features)
        weights: list[Any] = [
            *(self.norm1.weight, self.norm1.bias, attention.qkv.weight, qkv_bias),
            *(attention.position_bias(), attention.proj.weight, attention.proj.bias),
            *(self.norm2.weight, self.norm2.bias, fc1.weight, fc1.bias, fc2.weight, fc2.bias),
        ]
        branch_scales = None
        if self.drop_path.training and self.drop_path.drop_prob:
            # The same two draws as the plain block makes, so that a seed gives the same run.
            branch_scales = torch.stack([self.drop_path(x.new_ones(x.shape[0])) for _ in range(2)])
        keeps_hidden = x.is_cpu and attention.proj.out_features >= _COSTLY_TO_RECOMPUTE
        settings = BlockSettings(
            *(self.attn.window, self.attn.shift, attention.scale, self.norm1.eps),
            *(compute_dtype(x), keeps_hidden, self._tile_tokens(x)),
        )
        return fused_block(x, branch_scales, BlockWeights(*weights), settings)

    def _tile_tokens(self, x: Tensor) -> int | None:
        return tokens_per_tile(x, compute_dtype(x))


@torch.compiler.assume_constant_result
def _triton_interprets() -> bool:
    from triton import knobs  # torch comes with Triton only on Linux

    return knobs.runtime.interpret


class TritonBlock(TunedBlock):
    def _tile_tokens(self, x: Tensor) -> None:
        interpreted = _triton_interprets()
        if not (x.is_cuda or interpreted):
            raise UserError(
                "SwinBackbone: backend='triton' needs CUDA tensors. On the CPU write "
                "backend='auto', or set TRITON_INTERPRET=1 to debug the kernels."
            )
        dtype = compute_dtype(x)
        if dtype == torch.float64 or (interpreted and dtype == torch.bfloat16):
            where = "Triton's interpreter" if interpreted else "backend='triton'"
            raise UserError(f"SwinBackbone: {where} cannot compute in {dtype}")


class TunedEmbedding(PatchEmbedding):
    def forward(self, images: Tensor) -> Tensor:
        plain = super().forward
        if not _runs_in_bands(images, *self.children()):
            return plain(images)

        def embed(band: Tensor) -> Tensor:
            # The convolution then writes tokens in the order that the blocks read them.
            return plain(band.contiguous(memory_format=torch.channels_last))

        return in_bands(embed, images, self.patch, row_dims=(2, 1))


class TunedMerging(PatchMerging):
    def forward(self, x: Tensor) -> Tensor:
        if self.stride != 2 or not _runs_in_bands(x, *self.children()):
            return super().forward(x)

        # Whole tokens side by side are far cheaper to gather than OpenMMLab's interleaved
        # channels, so the weights are reordered instead.
        norm: Any = self.norm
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


def to_feature_map_tuned(x: Tensor, norm: nn.Module) -> Tensor:
    if not _runs_in_bands(x, norm):
        return to_feature_map(x, norm)
    return in_bands(lambda band: norm(band).permute(0, 3, 1, 2), x, 1, row_dims=(1, 2))
