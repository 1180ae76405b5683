"""Mixed precision: features in 16 bits; coordinates, scores and losses in fp32.

mmdet and mmseg make anchors, targets and boxes in the type of a head's outputs, and bf16 rounds a
coordinate of 1000 to a multiple of 4. So the boundary is there: whatever a head returns is fp32.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from mmdet.models import BaseRoIExtractor, EmbeddingRPNHead
from mmengine.model import BaseModel
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from swin_mm.det.roi_extractor import FastRoIExtractor

_CPU_BFLOAT16 = ("avx512_bf16", "amx_bf16", "bf16")  # the last is Arm's
_FIRST_BFLOAT16_GPU = (8, 0)
# Test-time augmentation calls a model's parts itself, so each of them starts autocast too.
_MODEL_ENTRIES = ("forward", "extract_feat")
_HEAD_ENTRIES = ("forward", "predict", "own_logits")
# These have no layers to run, and autocast would round their matrix products.
_HEAD_ARITHMETIC = ("loss_by_feat", "loss_and_target", "predict_by_feat")
# A box head's last layers cost next to nothing, and 16 bits would make ties of close scores.
_SCORING_LAYERS = ("fc_cls", "fc_reg")


def use_mixed_precision(model: nn.Module) -> torch.dtype:
    """From now on `model` trains and predicts in mixed precision, with no context around it.

    Call this once it is on its device. The weights stay fp32, and no other model changes. Returns
    the features' type; training in float16 needs loss scaling.
    """
    device = next(model.parameters()).device
    dtype = feature_dtype(device)
    if dtype == torch.float32:
        warnings.warn(
            f"This {device.type} device has no bf16 arithmetic, so --amp stays in fp32, which is "
            "faster here.",
            stacklevel=1,
        )
        return dtype
    mixed, exact = partial(_mixed, device.type, dtype), partial(_exact, device.type)
    for name, module in model.named_modules():
        if isinstance(module, BaseModel):
            _wrap(module, _MODEL_ENTRIES, mixed)
        elif isinstance(module, FastRoIExtractor):
            _wrap(module, ["forward"], mixed)
        elif isinstance(module, BaseRoIExtractor) or name.endswith(_SCORING_LAYERS):
            _wrap(module, ["forward"], exact)  # stock extractors give the rois the maps' type
        elif any(kind.__name__.endswith("Head") for kind in type(module).__mro__):
            _wrap(module, _HEAD_ENTRIES, mixed)
            _wrap(module, ["forward"], _returning_fp32)
            _wrap(module, _HEAD_ARITHMETIC, exact)
        if isinstance(module, EmbeddingRPNHead):
            _wrap(module, ["_decode_init_proposals"], _with_fp32_sizes)
    return dtype


def feature_dtype(device: torch.device) -> torch.dtype:
    """The 16-bit type that `device` has instructions for, or float32 if there is none."""
    if device.type == "cuda":
        is_recent = torch.cuda.get_device_capability(device) >= _FIRST_BFLOAT16_GPU
        return torch.bfloat16 if is_recent else torch.float16
    has_bfloat16 = device.type == "cpu" and any(
        map(torch.cpu.get_capabilities().get, _CPU_BFLOAT16)
    )
    return torch.bfloat16 if has_bfloat16 else torch.float32


def _wrap(module: nn.Module, methods: Sequence[str], wrapper: Callable[..., Any]) -> None:
    """With a partial, since a closure in a copy of the model would still call the original."""
    for name in methods:
        if hasattr(module, name):
            setattr(module, name, partial(wrapper, getattr(module, name)))


def _mixed(
    device: str, dtype: torch.dtype, method: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    with torch.autocast(device, dtype):
        return method(*args, **kwargs)


def _exact(device: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(device, enabled=False):
        return method(*_widened(args), **_widened(kwargs))


def _returning_fp32(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return _widened(method(*args, **kwargs))


def _with_fp32_sizes(method: Callable[..., Any], /, x: Sequence[Tensor], **kwargs: Any) -> Any:
    """Sparse R-CNN's proposals read the maps only for the type to give the image's size in."""
    return method([x[0].new_empty(0, dtype=torch.float32)], **kwargs)


def _widened(values: Any) -> Any:
    def widen(tensor: Tensor) -> Tensor:
        return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor

    return tree_map_only(Tensor, widen, values)
