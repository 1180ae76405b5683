"""The same layers on the tuned CPU path. Each falls back to its plain parent where it must."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin_mm.backbone.block import FeedForward, ShiftedWindowAttention, SwinBlock, WindowAttention
from swin_mm.backbone.patches import PatchEmbedding, PatchMerging, to_feature_map
from swin_mm.ops.bands import in_bands
from swin_mm.ops.linear import differentiable_linear
from swin_mm.ops.tiled_block import BlockSettings, BlockWeights, tiled_block
from swin_mm.ops.windows import pad_to_multiple

_KNOWN_LAYERS = (ShiftedWindowAttention, WindowAttention, FeedForward, nn.Sequential, nn.Conv2d)


def _tuned_path_applies(x: Tensor, *layers: nn.Module) -> bool:
    # Compilers, tracers and FLOP counters need to see ordinary operators.
    return (
        not torch.compiler.is_compiling()
        and not torch.jit.is_tracing()
        and x.is_cpu
        and x.numel() > 0
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._len_torch_dispatch_stack()
        and all(map(_can_be_bypassed, layers))
    )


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
        if not _tuned_path_applies(x, self.norm1, self.attn, self.norm2, self.ffn):
            return super().forward(x)

        attention = self.attn.w_msa
        fc1, fc2 = self.ffn.get_submodule("layers.0.0"), self.ffn.layers[1]
        weights: list[Any] = [
            *(self.norm1.weight, self.norm1.bias, attention.qkv.weight, attention.qkv.bias),
            *(attention.position_bias().mT, attention.proj.weight, attention.proj.bias),
            *(self.norm2.weight, self.norm2.bias, fc1.weight, fc1.bias, fc2.weight, fc2.bias),
        ]
        branch_scales = None
        if self.drop_path.training and self.drop_path.drop_prob:
            # The same two draws as the plain block makes, so that a seed gives the same run.
            branch_scales = torch.stack([self.drop_path(x.new_ones(len(x))) for _ in range(2)])
        settings = BlockSettings(
            self.attn.window, self.attn.shift, attention.scale, self.norm1.eps, branch_scales
        )
        return tiled_block(x, BlockWeights(*weights), settings)


class TunedEmbedding(PatchEmbedding):
    def forward(self, images: Tensor) -> Tensor:
        plain = super().forward
        if not _tuned_path_applies(images, *self.children()):
            return plain(images)

        def embed(band: Tensor) -> Tensor:
            # The convolution then writes tokens in the order that the blocks read them.
            return plain(band.contiguous(memory_format=torch.channels_last))

        return in_bands(embed, images, self.patch, row_dims=(2, 1))


class TunedMerging(PatchMerging):
    def forward(self, x: Tensor) -> Tensor:
        if self.stride != 2 or not _tuned_path_applies(x, *self.children()):
            return super().forward(x)

        def merge(band: Tensor) -> Tensor:
            cells = F.pixel_unshuffle(pad_to_multiple(band, 2).permute(0, 3, 1, 2), 2)
            return differentiable_linear(
                self.norm(cells.permute(0, 2, 3, 1)), self.reduction.weight
            )

        return in_bands(merge, x, 2, row_dims=(1, 1))


def to_feature_map_tuned(x: Tensor, norm: nn.Module) -> Tensor:
    if not _tuned_path_applies(x, norm):
        return to_feature_map(x, norm)
    return in_bands(lambda band: norm(band).permute(0, 3, 1, 2), x, 1, row_dims=(1, 2))
