"""Building the optimizer."""

from typing import Any

from mmengine.optim import DefaultOptimWrapperConstructor
from mmengine.registry import OPTIM_WRAPPER_CONSTRUCTORS
from torch import nn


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
