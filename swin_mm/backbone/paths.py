"""Which fast path, if any, a layer can take with a given input."""

import functools
import os
import subprocess
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from swin_mm.backbone.block import FeedForward, ShiftedWindowAttention, WindowAttention
from swin_mm.errors import UserError
from swin_mm.ops.eager import is_hooked, is_inspected
from swin_mm.ops.linear import compute_dtype

_KNOWN_LAYERS = {ShiftedWindowAttention, WindowAttention, FeedForward, nn.Sequential, nn.Conv2d}
_FIRST_SUPPORTED_GPU = (8, 0)  # Triton's own limit


def can_be_fused(x: Tensor, layers: Iterable[Any]) -> bool:
    return (
        not is_inspected()
        and (x.is_cpu or x.is_cuda)
        and x.numel() > 0
        and _can_be_bypassed(layers)
    )


def _can_be_bypassed(layers: Iterable[Any]) -> bool:
    """The tuned path reads layers' weights without calling them, or calls them once per band.

    That would skip a hook, an active dropout, or a replacement such as a LoRA or quantised layer.
    """
    for layer in layers:
        if is_hooked(layer):
            return False
        if (kind := type(layer)) is nn.Linear:
            is_plain = type(layer.weight) in (nn.Parameter, Tensor)
        elif kind is nn.Dropout:
            is_plain = not (layer.training and layer.p)
        elif kind is nn.LayerNorm:
            is_plain = layer.bias is not None
        elif kind is nn.GELU:
            is_plain = layer.approximate == "none"
        else:
            is_plain = kind in _KNOWN_LAYERS and _can_be_bypassed(layer._modules.values())
        if not is_plain:
            return False
    return True


def runs_on_kernels(x: Tensor, are_required: bool) -> bool:
    if not are_required:
        return x.is_cuda and x.dtype != torch.float64 and _kernels_work(x.device.index)

    interpreted = _triton_interprets()
    if not (x.is_cuda or interpreted):
        raise UserError(
            "SwinBackbone: backend='triton' needs CUDA tensors. On the CPU write "
            "backend='auto', or set TRITON_INTERPRET=1 to debug the kernels."
        )
    dtype = compute_dtype(x)
    if dtype == torch.float64 or (interpreted and dtype == torch.bfloat16):
        where = "Triton's interpreter" if interpreted else "backend='triton'"
        raise UserError(f"SwinBackbone: {where} cannot compute in {dtype}")
    return True


@torch.compiler.assume_constant_result
def _triton_interprets() -> bool:
    from triton import knobs  # torch comes with Triton only on Linux

    return knobs.runtime.interpret


@torch.compiler.assume_constant_result
def _kernels_work(device: int) -> bool:
    # Asked for by name until the kernels have passed their tests on a real GPU.
    return os.environ.get("SWIN_MM_TRITON") == "1" and _try_triton(device)


@functools.cache
def _try_triton(device: int) -> bool:
    if torch.version.hip or torch.cuda.get_device_capability(device) < _FIRST_SUPPORTED_GPU:
        return False
    try:
        from triton.runtime import driver

        driver.active.get_current_target()  # builds Triton's launcher, the first time
    except (
        ImportError,
        OSError,
        RuntimeError,
        AssertionError,
        subprocess.SubprocessError,
    ) as error:
        warnings.warn(
            f"SwinBackbone takes its slower PyTorch path, since Triton does not start: {error}. "
            "Triton needs a C compiler and Python's headers.",
            stacklevel=1,
        )
        return False
    return not _triton_interprets()
