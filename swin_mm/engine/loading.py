"""Filling a whole model from a checkpoint."""

from pathlib import Path
from typing import Any

from torch import Tensor, nn

from swin_mm.engine.checkpoints import FORMAT_VERSION
from swin_mm.errors import UserError
from swin_mm.weights.files import fetch, read_checkpoint, weights_of


def open_checkpoint(source: str | Path) -> dict[str, Any]:
    checkpoint = read_checkpoint(fetch(source))
    meta = checkpoint.get("meta") or {}
    if meta.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
        raise UserError(f"{source} was written by a later swin_mm. Upgrade to open it.")
    meta.pop("config", None)  # Runner.resume would run this as Python
    return checkpoint | {"meta": meta, "state_dict": weights_of(checkpoint)}


def load_model(model: nn.Module, weights: dict[str, Tensor], source: str, is_new_run: bool) -> str:
    """Every tensor must fit, except that a new run may start with new heads. Returns a report."""
    wanted = model.state_dict()
    fitting = {
        key: weights[key]
        for key, tensor in wanted.items()
        if key in weights and weights[key].shape == tensor.shape
    }
    unfilled = [key for key in wanted if key not in fitting]
    surplus = [key for key in weights if key not in wanted]
    faults = [key for key in unfilled + surplus if not is_new_run or key.startswith("backbone.")]
    if faults:
        raise UserError(
            f"{source} does not fit this config's model: {len(faults)} tensors are missing, "
            f"extra or of another shape, such as {faults[0]}"
        )
    model.load_state_dict(fitting, strict=False)

    report = f"Loaded {len(fitting)} of {len(wanted)} tensors from {source}"
    if layers := list(dict.fromkeys(key.rpartition(".")[0] for key in unfilled)):
        report += f"; new: {', '.join(layers[:8])}{', ...' if layers[8:] else ''}"
    return report
