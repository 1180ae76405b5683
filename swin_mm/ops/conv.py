"""3×3 convolutions."""

import torch.nn.functional as F
from torch import Tensor


def conv3x3(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.conv2d(x, weight, bias, padding=1)`, with autograd and autocast."""
    return F.conv2d(x, weight, bias, padding=1)
