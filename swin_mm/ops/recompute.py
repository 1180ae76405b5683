"""Running a layer a second time, in backward, in place of keeping its activations."""

from contextlib import nullcontext

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


def recomputed(layer: nn.Module, x: Tensor) -> Tensor:
    """`layer(x)`, keeping only `x`."""
    contexts = nullcontext(), SameBuffers(layer)
    return checkpoint(layer, x, use_reentrant=False, context_fn=lambda: contexts)


class SameBuffers:
    """A batch norm must not count its batch twice. A retained graph enters this again."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __enter__(self) -> None:
        self.before = [(buffer, buffer.clone()) for buffer in self.module.buffers()]

    def __exit__(self, *_: object) -> None:
        for buffer, value in self.before:
            buffer.copy_(value)
