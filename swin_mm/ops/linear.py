"""Linear layers on the CPU's fastest matrix library.

`F.linear` sends float32 to MKL, which is half as fast as oneDNN on recent AMD processors.
oneDNN also applies a GELU while the product is still in registers. The weights are
read in place: packing them first gains nothing, and a packed copy could go stale.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.backends.cpu import get_cpu_capability


@functools.cache
def _onednn_dtypes() -> tuple[torch.dtype, ...]:
    if not torch.backends.mkldnn.is_available():
        return ()
    has_bfloat16 = torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return (torch.float32, torch.bfloat16) if has_bfloat16 else (torch.float32,)


def on_onednn(x: Tensor) -> bool:
    return x.is_cpu and x.dtype in _onednn_dtypes() and bool(torch.backends.mkldnn.enabled)


def _onednn_is_faster(x: Tensor) -> bool:
    """In float32 its lead is AVX-512, which MKL does not use on AMD processors."""
    return on_onednn(x) and (x.dtype != torch.float32 or get_cpu_capability() == "AVX512")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if _onednn_is_faster(x):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if _onednn_is_faster(x):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "gelu", [], "none")
    return F.gelu(F.linear(x, weight, bias))


def input_gradient(grad: Tensor, weight: Tensor) -> Tensor:
    return linear(grad, weight.T)


def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """`grad` [N, out] and `x` [N, in] → [out, in]."""
    if x.dtype != torch.float32 or not _onednn_is_faster(x):
        return grad.T @ x
    # oneDNN copies its first operand into row order, so that should be the narrower one.
    if grad.shape[1] <= x.shape[1]:
        return linear(grad.T, x.T)
    return linear(x.T, grad.T).T


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return linear(x, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        grad = grad.contiguous()
        return input_gradient(grad, weight), weight_gradient(grad, x)


def differentiable_linear(x: Tensor, weight: Tensor) -> Tensor:
    """`F.linear(x, weight)`, with autograd and autocast."""
    dtype = compute_dtype(x)
    rows = x.flatten(0, -2).to(dtype)
    return _Linear.apply(rows, weight.to(dtype)).unflatten(0, x.shape[:-1])


def compute_dtype(x: Tensor) -> torch.dtype:
    """The type in which torch would multiply `x` by a matrix."""
    device = x.device.type
    autocasts = torch.is_autocast_enabled(device) and x.dtype != torch.float64
    return torch.get_autocast_dtype(device) if autocasts else x.dtype
