"""Whether a fast path may hide its work from torch."""

import torch


@torch.compiler.assume_constant_result  # traced, torch 2.11 answers True for torch.compile too
def _is_exporting() -> bool:
    return torch.compiler.is_exporting()


def is_inspected() -> bool:
    """Exporters, tracers and FLOP counters need to see ordinary operators."""
    if torch.compiler.is_compiling():
        return _is_exporting()
    return (
        torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack() > 0
    )


def is_eager() -> bool:
    """Neither inspected nor compiled."""
    return not (torch.compiler.is_compiling() or is_inspected())


def is_hooked(layer: torch.nn.Module) -> bool:
    """Then it must be called, not just read. Pruning, for one, sets the weights in a hook."""
    return bool(layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks)
