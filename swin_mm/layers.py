"""Layers that the necks and heads of both mmdet and mmseg can name."""

from mmengine.registry import MODELS
from torch import Tensor, nn

from swin_mm.ops.conv import conv3x3


@MODELS.register_module()
class FastConv2d(nn.Conv2d):
    """`nn.Conv2d`, faster for the usual 3×3 kernel. A config names it in `conv_cfg`."""

    def forward(self, x: Tensor) -> Tensor:
        shape = (self.kernel_size, self.stride, self.padding, self.dilation, self.groups)
        if shape == ((3, 3), (1, 1), (1, 1), (1, 1), 1) and self.padding_mode == "zeros":
            return conv3x3(x, self.weight, self.bias)
        return super().forward(x)
