"""Turning other libraries' state dicts into OpenMMLab's layout, which is ours."""

import re

from torch import Tensor

# Buffers that follow from the window size, and the classifier.
_UNUSED = re.compile(r"relative_position_index$|attn_mask$|^head\.")
_RENAMES = (
    (r"^layers[._]", "stages."),
    (r"^patch_embed\.proj\.", "patch_embed.projection."),
    (r"\.attn\.", ".attn.w_msa."),
    (r"\.mlp\.fc1\.", ".ffn.layers.0.0."),
    (r"\.mlp\.fc2\.", ".ffn.layers.1."),
)


def to_openmmlab(weights: dict[str, Tensor]) -> tuple[str, dict[str, Tensor]]:
    """The name of the layout that `weights` are in, and the same weights in ours."""
    weights = {key: value for key, value in weights.items() if not _UNUSED.search(key)}
    if "patch_embed.proj.weight" not in weights:
        return "OpenMMLab", weights

    renamed = {_rename(key): value for key, value in weights.items()}
    # Microsoft puts each merge at the end of a stage, as we do; timm at the start of the next.
    is_timm = "stages.0.downsample.reduction.weight" not in renamed
    converted = {}
    for key, value in renamed.items():
        if merge := re.fullmatch(r"stages\.(\d+)(\.downsample\..+)", key):
            key = f"stages.{int(merge[1]) - is_timm}{merge[2]}"
            value = _reorder_merged_channels(value)
        converted[key] = value
    return "timm" if is_timm else "Microsoft", converted


def _rename(key: str) -> str:
    for pattern, replacement in _RENAMES:
        key = re.sub(pattern, replacement, key)
    return key


def _reorder_merged_channels(weight: Tensor) -> Tensor:
    """(column, row, channel) → (channel, row, column). The shapes are the same either way."""
    return weight.unflatten(-1, (2, 2, -1)).transpose(-1, -3).flatten(-3)
