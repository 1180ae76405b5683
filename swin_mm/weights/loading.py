"""Filling a backbone from pretrained weights."""

from torch import nn

from swin_mm.errors import UserError
from swin_mm.weights.files import read_checkpoint, weights_of
from swin_mm.weights.fitting import MisfitError, fit_backbone, name_parts
from swin_mm.weights.layouts import find_swin, under


def load_pretrained(
    backbone: nn.Module, checkpoint: str, prefix: str | None = None, final_norm: bool = True
) -> str:
    """Load a path, URL or `hf://OWNER/NAME` into `backbone`, and return a one-line report.

    `prefix` picks one Swin out of a file that holds several. `final_norm` puts a classifier's last
    norm into `norm3`.
    """
    stored = weights_of(read_checkpoint(checkpoint))
    start = f"{prefix.removesuffix('.')}." if prefix else ""
    swin = find_swin(under(stored, start), checkpoint)
    if swin is None:
        where = f" under {start!r}" if start else ""
        keys = (
            f"Its first keys are {', '.join(list(stored)[:3])}" if stored else "It has no tensors"
        )
        raise UserError(f"{checkpoint} holds no Swin Transformer{where}. {keys}")

    weights = swin.without_final_norm()
    if final_norm:  # transformers' SwinBackbone has a norm3 as well, which is the one it uses
        last = under(swin.backbone, "norm.")
        weights = {f"norm{swin.last_stage()}.{key}": value for key, value in last.items()} | weights
    try:
        fit = fit_backbone(weights, backbone, adapt=True)
    except MisfitError as error:
        raise UserError(f"{checkpoint} does not fit the backbone: {error}") from None
    backbone.load_state_dict(fit.weights, strict=False)

    wanted = [*fit.weights, *fit.new]
    loaded = f"Loaded {len(fit.weights)} of {len(wanted)} backbone tensors from {checkpoint}"
    new = [f"new: {name_parts(fit.new, wanted)}"] if fit.new else []
    return "; ".join([f"{loaded} ({swin.layout} layout)", *fit.notes, *new])
