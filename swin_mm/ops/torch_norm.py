"""The residual sum and layer norm of a `BlockPass`, in PyTorch."""

from dataclasses import dataclass

import torch
from torch import Tensor


def add_branch(x: Tensor, branch: Tensor, factors: Tensor | None) -> Tensor:
    return (x + branch if factors is None else torch.addcmul(x, branch, factors)).to(x.dtype)


@dataclass
class TorchNorm:
    weight: Tensor
    bias: Tensor
    eps: float
    dtype: torch.dtype

    def forward(
        self, x: Tensor, branch: Tensor | None = None, factors: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        if branch is not None:
            x = add_branch(x, branch, factors)
        normed, *self._statistics = torch.native_layer_norm(
            self._readable(x), x.shape[1:], self.weight, self.bias, self.eps
        )
        return x, normed.to(self.dtype)

    def backward(self, x: Tensor, grad: Tensor, residual: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x = self._readable(x)
        grad, grad_weight, grad_bias = torch.ops.aten.native_layer_norm_backward(
            grad.to(x.dtype), x, x.shape[1:], *self._statistics, self.weight, self.bias, [True] * 3
        )
        return grad.add_(residual).to(residual.dtype), grad_weight, grad_bias

    def _readable(self, x: Tensor) -> Tensor:
        """Only the CPU's kernel takes half-precision tokens with float32 weights."""
        return x if x.is_cpu else x.to(self.weight.dtype)
