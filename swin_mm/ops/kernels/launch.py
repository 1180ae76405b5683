"""Launching kernels with little of the host's time, which is what limits a single image."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from torch import Tensor

# Elsewhere, TF32 products are no faster than float32 ones.
_FAST_TF32 = ((8, 0), (9, 0), (10, 0), (10, 3))


class Kernel:
    """A kernel whose parameters are tensors (or None), then `sizes`, then constants.

    Triton inspects every argument of every launch, which takes longer than most of our kernels.
    Here it does so once for each set of tensor types and constants; `sizes` never recompile.
    """

    def __init__(self, function: Callable[..., None], sizes: Sequence[str]) -> None:
        self.function = triton.jit(function, do_not_specialize=sizes)
        self.compiled: dict[Any, Any] = {}

    def __call__(
        self,
        grid: tuple[int, int, int],
        tensors: Sequence[Tensor | None],
        sizes: Sequence[float],
        constants: tuple[Any, ...],
        warps: int = 4,
        stages: int = 1,
    ) -> None:
        key: list[Any] = [constants, warps, stages]
        pointers: list[int | None] = []
        for tensor in tensors:
            if tensor is None:
                pointers.append(None)
                key.append(None)
            else:
                pointers.append(pointer := tensor.data_ptr())
                key += (tensor.dtype, device := tensor.get_device(), pointer % 16)
        if compiled := self.compiled.get(found := tuple(key)):
            stream = torch._C._cuda_getCurrentRawStream(device)
            compiled[grid](*pointers, *sizes, *constants, stream=stream)
            return
        compiled = self.function[grid](
            *tensors, *sizes, *constants, num_warps=warps, num_stages=stages, enable_fp_fusion=True
        )
        if isinstance(compiled, triton.compiler.CompiledKernel):  # the interpreter has none
            self.compiled[found] = compiled


def kernel(*sizes: str) -> Callable[[Callable[..., None]], Kernel]:
    return functools.partial(Kernel, sizes=sizes)


def product_precision(x: Tensor) -> str:
    """How `tl.dot` should multiply matrices like `x`."""
    if x.dtype != torch.float32 or torch.backends.cuda.matmul.fp32_precision == "tf32":
        return "tf32"
    return _exact_precision(x.get_device())


@functools.cache
def _exact_precision(device: int) -> str:
    """Three TF32 products make up one of float32's accuracy."""
    is_faster = device < 0 or torch.cuda.get_device_capability(device) in _FAST_TF32
    return "tf32x3" if is_faster else "ieee"


def power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()
