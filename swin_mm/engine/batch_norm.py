"""Batch norms on small batches, and on steps that are taken back."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


class RunningStatistics:
    """A copy of a model's, to go back to."""

    def __init__(self, model: nn.Module) -> None:
        buffers = [buffer for norm in _batch_norms(model) for buffer in norm.buffers()]
        # A GPU copies a list in one launch only if it is all of one type.
        types = {buffer.dtype for buffer in buffers}
        self._live = [[each for each in buffers if each.dtype == dtype] for dtype in types]
        self._noted = [[each.clone() for each in group] for group in self._live]

    def note(self) -> None:
        for noted, live in zip(self._noted, self._live, strict=True):
            torch._foreach_copy_(noted, live)

    def restore(self) -> None:
        for noted, live in zip(self._noted, self._live, strict=True):
            torch._foreach_copy_(live, noted)


@contextmanager
def lone_values_allowed(model: nn.Module) -> Iterator[None]:
    """One value per channel has no variance, so a norm that gets one uses its running statistics.

    That is what UperNet's map pooled to 1×1 is, for one image. SyncBN has other devices' values.
    """
    paused = set()

    def pause(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if norm.training and inputs[0].numel() == inputs[0].shape[1]:
            paused.add(norm.eval())

    def resume(*unused: Any) -> None:
        while paused:
            paused.pop().train()

    with ExitStack() as hooks:
        for norm in _batch_norms(model):
            if not isinstance(norm, nn.SyncBatchNorm):
                hooks.enter_context(norm.register_forward_pre_hook(pause))
                hooks.enter_context(norm.register_forward_hook(resume, always_call=True))
        yield


def _batch_norms(model: nn.Module) -> list[_BatchNorm]:
    return [module for module in model.modules() if isinstance(module, _BatchNorm)]
