"""UperNet's head, faster on the CPU."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from mmseg.models import UPerHead
from mmseg.registry import MODELS
from torch import Tensor

from swin_mm.ops.upsampled_conv import upsampled_conv3x3


@MODELS.register_module()
class FastUPerHead(UPerHead):
    """`UPerHead`'s weights and values, with a third of the arithmetic in its largest layer."""

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        fuse = self.fpn_bottleneck
        is_usual = not self.align_corners and type(fuse.conv) is torch.nn.Conv2d
        is_traced = torch.jit.is_tracing() or torch.compiler.is_compiling()
        if not (is_usual and inputs[0].is_cpu) or is_traced:
            return super().forward(inputs)

        finest, *coarser = self._pyramid(inputs)
        weights = fuse.conv.weight.split(self.channels, dim=1)
        fused = F.conv2d(finest, weights[0], fuse.conv.bias, padding=1)
        for level, weight in zip(coarser, weights[1:], strict=True):
            fused = fused + upsampled_conv3x3(level, weight, (finest.shape[2], finest.shape[3]))
        if fuse.with_norm:
            fused = fuse.norm(fused)
        if fuse.with_activation:
            fused = fuse.activate(fused)
        return self.cls_seg(fused).contiguous()

    def _pyramid(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The top-down pathway's maps, finest first, each at its own resolution."""
        # CPU convolutions are about twice as fast in this layout.
        maps = [
            x.contiguous(memory_format=torch.channels_last) for x in self._transform_inputs(inputs)
        ]
        merged = self.psp_forward(maps)
        pyramid = [merged]
        for level in reversed(range(len(maps) - 1)):
            above = F.interpolate(merged, maps[level].shape[2:], mode="bilinear")
            merged = self.lateral_convs[level](maps[level]) + above
            pyramid.insert(0, self.fpn_convs[level](merged))
        return pyramid
