"""A feature pyramid in the layout in which convolutions and RoIAlign are fastest."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmcv.ops import get_compiler_version
from mmdet.models import FPN
from mmdet.registry import MODELS
from torch import Tensor

from swin_mm.ops.eager import is_eager, is_hooked


@MODELS.register_module()
class FastFPN(FPN):
    """`FPN`'s weights and values. The maps are channels-last, unless mmcv is compiled."""

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if not is_eager():
            return super().forward(inputs)
        inputs = [x.contiguous(memory_format=torch.channels_last) for x in inputs]
        maps = self._pyramid(inputs) if self._is_usual() else super().forward(inputs)
        if get_compiler_version().startswith("not compiled"):
            return maps
        return tuple(x.contiguous() for x in maps)  # its RoIAlign misreads any other layout

    def _is_usual(self) -> bool:
        return (
            not self.add_extra_convs
            and self.upsample_cfg == {"mode": "nearest"}
            and not any(conv.with_activation or is_hooked(conv) for conv in self.lateral_convs)
        )

    def _pyramid(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        maps: list[Tensor] = []
        above = None
        for level in reversed(range(len(self.lateral_convs))):
            x = self.lateral_convs[level](inputs[self.start_level + level])
            above = x if above is None else _add_upsampled(x, above)
            maps.insert(0, self.fpn_convs[level](above))
        while len(maps) < self.num_outs:
            maps.append(F.max_pool2d(maps[-1], 1, stride=2))
        return tuple(maps)


def _add_upsampled(x: Tensor, above: Tensor) -> Tensor:
    if x.shape[2:] == (2 * above.shape[2], 2 * above.shape[3]):
        return _AddDoubled.apply(x, above)
    return x + F.interpolate(above, x.shape[2:])


class _AddDoubled(torch.autograd.Function):
    """In place and by broadcasting, which saves writing two maps of the larger size."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, above: Tensor) -> Tensor:
        ctx.mark_dirty(x)
        x.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).add_(above[:, :, :, None, :, None])
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, F.avg_pool2d(grad, 2, divisor_override=1)
