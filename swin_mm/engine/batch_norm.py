"""Batch norms on small batches, and on steps that are taken back."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


def note_statistics(model: nn.Module) -> Callable[[], None]:
    """Returns a function that puts the running statistics back as they are now."""
    noted = [(buffer, buffer.clone()) for norm in _batch_norms(model) for buffer in norm.buffers()]

    def restore() -> None:
        for buffer, value in noted:
            buffer.copy_(value)

    return restore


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
