"""Linear layers on the CPU's fastest matrix routine.

`F.linear` sends float32 to MKL. On AMD processors oneDNN beats it: twofold with AVX-512, and by a
quarter with AVX2, where only its 1×1 convolution comes near the processor's peak. Without
instructions for bfloat16, torch multiplies it at a tenth of float32's speed, so it is widened.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.backends.cpu import get_cpu_capability

_WIDEST_CONVOLUTION = 4096  # with more input channels, MKL is the faster
_FEWEST_ROWS = 256  # that repay packing the weights for a convolution
_POINTWISE = ([0, 0], [1, 1], [1, 1])  # padding, stride and dilation

type _Routine = Literal["torch", "inner product", "convolution", "widened"]


@functools.cache
def _onednn_routines() -> dict[torch.dtype, _Routine]:
    if not torch.backends.mkldnn.is_available():
        return {}
    by_capability: dict[str, _Routine] = {"AVX512": "inner product", "AVX2": "convolution"}
    has_bfloat16 = torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return {
        torch.float32: by_capability.get(get_cpu_capability(), "torch"),
        torch.bfloat16: "inner product" if has_bfloat16 else "widened",
    }


def on_onednn(x: Tensor) -> bool:
    return x.is_cpu and x.dtype in _onednn_routines() and bool(torch.backends.mkldnn.enabled)


def _routine(x: Tensor) -> _Routine:
    return _onednn_routines()[x.dtype] if on_onednn(x) and x.numel() else "torch"


def working_dtype(x: Tensor) -> torch.dtype:
    """The type in which `x` is multiplied fastest, of those that hold it exactly."""
    return torch.float32 if _routine(x) == "widened" else x.dtype


class Linear:
    """For one pass over matrices [rows, in], outside autograd. Kept longer, it could go stale."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.dtype, working = weight.dtype, working_dtype(weight)
        self.weight, self.bias = weight.to(working), bias if bias is None else bias.to(working)
        self.routine = _routine(self.weight)
        self.convolve = None
        if self.routine == "convolution" and weight.shape[1] <= _WIDEST_CONVOLUTION:
            self.convolve = pointwise_convolution(self.weight, self.bias)

    def __call__(self, x: Tensor, gelu: bool = False) -> Tensor:
        if self.routine == "inner product":
            return _inner_product(x, self.weight, self.bias, gelu)
        x = x.to(self.weight.dtype)
        if self.convolve and len(x) >= _FEWEST_ROWS:
            y = self.convolve(x)
        else:
            y = F.linear(x, self.weight, self.bias)
        return (torch.ops.aten.gelu_(y) if gelu else y).to(self.dtype)

    def input_gradient(self, grad: Tensor) -> Tensor:
        if self.routine == "inner product":
            return _inner_product(grad, self.weight.T)
        grad = grad.to(self.weight.dtype)
        if self.routine != "convolution" or len(grad) < _FEWEST_ROWS:
            return (grad @ self.weight).to(self.dtype)
        padding, stride, dilation = _POINTWISE
        unread = _as_image(grad.new_empty(len(grad), self.weight.shape[1]))
        of_input, _, _ = torch.ops.aten.convolution_backward(
            *(_as_image(grad), unread, self.weight[..., None, None], None),
            *(stride, padding, dilation, False, [0, 0], 1, [True, False, False]),
        )
        return _as_rows(of_input).to(self.dtype)


def weight_gradient(grad: Tensor, x: Tensor, total: Tensor | None = None) -> Tensor:
    """`grad` [N, out] and `x` [N, in] → [out, in], as a share of any `total`."""
    grad, x = grad.to(working_dtype(x)), x.to(working_dtype(x))
    if x.dtype == torch.float32 and _routine(x) == "inner product":
        # oneDNN copies its first operand into row order, so that should be the narrower one.
        is_narrower = grad.shape[1] <= x.shape[1]
        share = _inner_product(grad.T, x.T) if is_narrower else _inner_product(x.T, grad.T).T
    elif total is not None and total.dtype == x.dtype == at_least_fp32(x.dtype):
        return total.addmm_(grad.T, x)
    else:
        share = grad.T @ x
    return add_share(total, share)


def add_share(total: Tensor | None, share: Tensor) -> Tensor:
    """A running sum, widened once a second share comes: half precision would lose later ones."""
    return share if total is None else total.to(at_least_fp32(share.dtype)).add_(share)


def pointwise_convolution(
    weight: Tensor, bias: Tensor | None = None, groups: int = 1
) -> Callable[[Tensor], Tensor]:
    """From [rows, groups · in] to [rows, groups · out] by oneDNN, for [groups · out, in]."""

    @functools.cache
    def packed(rows: int) -> Tensor:
        """oneDNN's layout depends on the rows. Repacking a wrong one takes ten products' time."""
        shape = [1, groups * weight.shape[1], rows, 1]
        return torch.ops.mkldnn._reorder_convolution_weight(
            weight[..., None, None], *_POINTWISE, groups, shape
        )

    def convolve(x: Tensor) -> Tensor:
        return _as_rows(
            torch.ops.mkldnn._convolution_pointwise.default(
                _as_image(x), packed(len(x)), bias, *_POINTWISE, groups, "none", [], ""
            )
        )

    return convolve


def _as_image(rows: Tensor) -> Tensor:
    return rows.contiguous().view(1, len(rows), 1, -1).permute(0, 3, 1, 2)


def _as_rows(image: Tensor) -> Tensor:
    return image[0, :, :, 0].T.contiguous()


def _inner_product(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, gelu: bool = False
) -> Tensor:
    """The weights are read in place, since packing them gains nothing here."""
    activation, algorithm = ("gelu", "none") if gelu else ("none", "")
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, activation, [], algorithm)


class _DifferentiableLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        with torch.autocast(x.device.type, enabled=False):
            return Linear(weight)(x).detach()  # autograd would refuse to change a view in place

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        grad = grad.contiguous()
        with torch.autocast(x.device.type, enabled=False):
            return Linear(weight).input_gradient(grad), weight_gradient(grad, x)


def differentiable_linear(x: Tensor, weight: Tensor) -> Tensor:
    """`F.linear(x, weight)`, with autograd and autocast."""
    dtype = compute_dtype(x)
    rows = x.flatten(0, -2).to(dtype)
    return _DifferentiableLinear.apply(rows, weight.to(dtype)).unflatten(0, x.shape[:-1])


def compute_dtype(x: Tensor) -> torch.dtype:
    """The type in which torch would multiply `x` by a matrix."""
    device = x.device.type
    autocasts = torch.is_autocast_enabled(device) and x.dtype != torch.float64
    return torch.get_autocast_dtype(device) if autocasts else x.dtype


def at_least_fp32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
