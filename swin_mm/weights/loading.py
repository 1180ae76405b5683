"""Filling a backbone from pretrained weights: wholly, or not at all."""

import math
import re

import torch.nn.functional as F
from torch import Tensor, nn

from swin_mm.errors import UserError
from swin_mm.weights.files import fetch, read_checkpoint, weights_of
from swin_mm.weights.layouts import to_openmmlab

_STEM = "patch_embed.projection.weight"
# A classifier has none of these, so they may keep their initial values.
_OPTIONAL = re.compile(r"norm\d+\.\w+|absolute_pos_embed")


def load_pretrained(
    backbone: nn.Module, checkpoint: str, prefix: str | None = None, final_norm: bool = True
) -> str:
    """Load a path, URL or `hf://OWNER/NAME` into `backbone`, and return a one-line report.

    `prefix` picks the backbone out of a whole model. `final_norm` puts a classifier's last norm
    into `norm3`.
    """
    weights = _within(weights_of(read_checkpoint(fetch(checkpoint))), prefix)
    layout, weights = to_openmmlab(weights)
    if final_norm:
        weights = {re.sub(r"^norm\.", "norm3.", key): value for key, value in weights.items()}

    wanted = dict(backbone.named_parameters())
    fitted = {key: _adapt(key, weights[key], wanted[key]) for key in wanted if key in weights}
    fitted = {key: value for key, value in fitted.items() if value.shape == wanted[key].shape}
    unfilled = [key for key in wanted if key not in fitted]
    if needed := [key for key in unfilled if key in weights or not _OPTIONAL.fullmatch(key)]:
        raise UserError(
            f"{checkpoint} fills only {len(fitted)} of the backbone's {len(wanted)} tensors: "
            f"{_explain(needed[0], weights, wanted)}. It must hold a Swin (V1) of the same size, "
            "as saved by timm, Microsoft or OpenMMLab."
        )
    stages = tuple({key.partition("blocks.")[0] for key in wanted if ".blocks." in key})
    for key in weights:
        if key.startswith(stages) and ".blocks." in key and key not in wanted:
            raise UserError(f"{checkpoint} holds a deeper or different Swin: it also has {key}")
    backbone.load_state_dict(fitted, strict=False)

    report = f"Loaded {len(fitted)} of {len(wanted)} backbone tensors from {checkpoint}"
    report += f" ({layout} layout)"
    if adapted := sum(weights[key].shape != value.shape for key, value in fitted.items()):
        report += f"; {adapted} adapted to this window size or channel count"
    if unfilled:
        report += "; new: " + ", ".join(dict.fromkeys(key.partition(".")[0] for key in unfilled))
    return report


def _within(weights: dict[str, Tensor], prefix: str | None) -> dict[str, Tensor]:
    start = (prefix or "backbone").removesuffix(".") + "."
    inside = {k.removeprefix(start): value for k, value in weights.items() if k.startswith(start)}
    return inside if inside or prefix else weights


def _explain(key: str, weights: dict[str, Tensor], wanted: dict[str, nn.Parameter]) -> str:
    if key not in weights:
        return f"it has no {key}"
    return f"its {key} is {list(weights[key].shape)}, not {list(wanted[key].shape)}"


def _adapt(key: str, weight: Tensor, target: Tensor) -> Tensor:
    if key.endswith("relative_position_bias_table") and len(weight) != len(target):
        old_side, new_side = math.isqrt(len(weight)), math.isqrt(len(target))
        table = weight.float().T.reshape(1, -1, old_side, old_side)
        return F.interpolate(table, (new_side, new_side), mode="bicubic")[0].flatten(1).T
    if key == _STEM and weight.shape[1] != target.shape[1]:
        have, want = weight.shape[1], target.shape[1]
        if want == 1:  # a grey image then gives the features of its RGB copy
            return weight.sum(dim=1, keepdim=True)
        return weight.repeat(1, math.ceil(want / have), 1, 1)[:, :want] * (have / want)
    return weight
