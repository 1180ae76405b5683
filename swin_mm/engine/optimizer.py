"""Building the optimizer, and stepping it."""

import math
from typing import Any

import torch
from mmengine.optim import AmpOptimWrapper, DefaultOptimWrapperConstructor, OptimWrapper
from mmengine.registry import OPTIM_WRAPPER_CONSTRUCTORS, OPTIM_WRAPPERS
from torch import Tensor, nn

from swin_mm.errors import UserError


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class GroupedOptimWrapperConstructor(DefaultOptimWrapperConstructor):
    """One parameter group per distinct setting. Stock's one per tensor defeats fused AdamW."""

    def add_params(
        self, params: list[dict[str, Any]], module: nn.Module, prefix: str = "", **options: Any
    ) -> None:
        super().add_params(params, module, prefix, **options)
        if prefix:  # the stock method calls itself for each submodule
            return
        groups: dict[str, dict[str, Any]] = {}
        for single in params:
            tensors = single.pop("params")
            group = groups.setdefault(repr(sorted(single.items())), {**single, "params": []})
            group["params"] += tensors
        params[:] = groups.values()


def with_loss_scaling(wrapper: dict[str, Any]) -> dict[str, Any]:
    """An optimizer wrapper's config, made fit for float16."""
    kind = wrapper.get("type", OptimWrapper)
    kind = OPTIM_WRAPPERS.get(kind) if isinstance(kind, str) else kind
    if kind is OptimWrapper:
        return {**wrapper, "type": "AmpOptimWrapper"}
    if kind and not issubclass(kind, AmpOptimWrapper):
        raise UserError(
            f"On this GPU --amp means fp16, which needs a loss scale, and {kind.__name__} has "
            "none. Base it on AmpOptimWrapper, or train without --amp."
        )
    return wrapper


def gradient_norm(wrapper: OptimWrapper) -> Tensor:
    """Over all the weights, on their device, and without the loss scale."""
    weights = [weight for group in wrapper.optimizer.param_groups for weight in group["params"]]
    norm = nn.utils.get_total_norm([each.grad for each in weights if each.grad is not None])
    if _scales_loss(wrapper):
        return norm / wrapper.loss_scaler.scale(torch.ones_like(norm))
    return norm


def _scales_loss(wrapper: OptimWrapper) -> bool:
    return hasattr(wrapper, "loss_scaler")


def accepts(wrapper: OptimWrapper, norm: float) -> bool:
    """A loss scaler has to see overflows: it skips the step and lowers its scale.

    With no scale left to lower, the fault lies elsewhere, and skipping would hide it for ever.
    """
    return math.isfinite(norm) or (_scales_loss(wrapper) and wrapper.loss_scaler.get_scale() > 1)


def update_weights(wrapper: OptimWrapper, norm: Tensor, read_norm: float) -> None:
    """Stock clipping would find the gradient's norm again, and wait for the device to log it."""

    def clip(weights: list[Tensor], max_norm: float, **unused: Any) -> float:
        nn.utils.clip_grads_with_norm_(weights, max_norm, norm)
        return read_norm

    stock = getattr(wrapper, "clip_func", None)
    if stock is nn.utils.clip_grad_norm_ and wrapper.clip_grad_kwargs.get("norm_type", 2) == 2:
        wrapper.clip_func = clip
    try:
        wrapper.step()
    finally:
        wrapper.clip_func = stock
