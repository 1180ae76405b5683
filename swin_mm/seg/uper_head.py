"""UperNet's head, with less arithmetic and memory."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmcv.cnn import ConvModule
from mmseg.models import UPerHead
from mmseg.registry import MODELS
from torch import Tensor, nn

from swin_mm.layers import FastConv2d
from swin_mm.ops.conv import conv3x3
from swin_mm.ops.eager import is_eager, is_hooked
from swin_mm.ops.recompute import recomputed
from swin_mm.ops.upsampled_conv import upsampled_conv3x3
from swin_mm.seg.fused_loss import loss_and_accuracy


@MODELS.register_module()
class FastUPerHead(UPerHead):
    """`UPerHead`'s weights and values, with a third of the arithmetic in its largest layer."""

    loss_by_feat = loss_and_accuracy

    def __init__(self, pool_scales: Sequence[int] = (1, 2, 3, 6), **options: Any) -> None:
        super().__init__(pool_scales, **options)
        for layer in self.modules():
            if type(layer) is nn.ReLU:
                layer.inplace = True

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        if not (is_eager() and (inputs[0].is_cpu or inputs[0].is_cuda) and self._is_usual()):
            return super().forward(inputs)

        fused = self._fuse(self.fpn_bottleneck, *self._pyramid(inputs))
        if self.dropout is not None and self.dropout.training:
            # The same draw as on the whole map. Before the ReLU, it can be applied in place.
            fused *= self.dropout(fused.new_ones(*fused.shape[:2], 1, 1))
        return self.conv_seg(fused.relu_()).contiguous()

    def _is_usual(self) -> bool:
        """The shortcut reads the bottlenecks' weights, which would skip a hook or a replacement."""
        return (
            len(self.in_channels) > 1
            and len(self.psp_modules) > 0
            and not is_hooked(self.psp_modules)
            and not (self.dropout and is_hooked(self.dropout))
            and all(map(_can_be_fused, (self.bottleneck, self.fpn_bottleneck)))
        )

    def _pyramid(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The top-down pathway's maps, finest first, each at its own resolution."""
        maps = [_channels_last(x) for x in self._transform_inputs(inputs)]
        merged = _channels_last(self._context(maps[-1]))
        pyramid = [merged]
        for level in reversed(range(len(maps) - 1)):
            size = maps[level].shape[2:]
            merged = F.interpolate(merged, size, mode="bilinear", align_corners=self.align_corners)
            lateral, x = self.lateral_convs[level], maps[level]
            # It widens a narrow map cheaply, but a GPU's host has no time to launch it twice.
            runs_twice = x.is_cpu and merged.requires_grad and _can_be_fused(lateral)
            merged += recomputed(lateral, x) if runs_twice else lateral(x)
            pyramid.insert(0, self.fpn_convs[level](merged))
        return pyramid

    def _context(self, coarsest: Tensor) -> Tensor:
        if not coarsest.is_cpu:  # the shortcut's launches would cost more than this small layer
            return self.psp_forward([coarsest])
        pooled = (pool(coarsest) for pool in self.psp_modules)
        return self._fuse(self.bottleneck, coarsest, *pooled).relu_()

    def _fuse(self, layer: ConvModule, first: Tensor, *others: Tensor) -> Tensor:
        """`layer`, up to its ReLU, on all the maps concatenated at the first one's size."""
        weight, *weights = layer.conv.weight.split([x.shape[1] for x in (first, *others)], dim=1)
        fused = upsampled_conv3x3(others, weights, first.shape[2:], self.align_corners)
        fused += conv3x3(first, weight, layer.conv.bias)
        return layer.norm(fused) if layer.with_norm else fused


def _can_be_fused(layer: ConvModule) -> bool:
    """Its norm is still called, so that may have hooks, as it does in `swin-mm train`."""
    return (
        type(layer.conv) in (nn.Conv2d, FastConv2d)
        and type(getattr(layer, "activate", None)) is nn.ReLU
        and not any(map(is_hooked, (layer, layer.conv, layer.activate)))
    )


def _channels_last(x: Tensor) -> Tensor:
    """Convolutions, norms and resizing are all faster in this layout."""
    return x.contiguous(memory_format=torch.channels_last)
