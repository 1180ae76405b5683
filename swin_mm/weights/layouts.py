"""Finding the Swin in another library's state dict, and putting it in OpenMMLab's layout."""

import re
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from swin_mm.errors import UserError

Weights = dict[str, Tensor]
_Renames = tuple[tuple[str, str | Callable[[re.Match[str]], str]], ...]

# Each library's name for the first block's first norm. What precedes it is the backbone's prefix.
_LANDMARKS = {
    "OpenMMLab": r"stages\.0\.blocks\.0\.norm1",
    "Microsoft": r"layers[._]0\.blocks\.0\.norm1",
    "torchvision": r"features\.1\.0\.norm1",
    "transformers": r"(swin\.)?encoder\.layers\.0\.blocks\.0\.layernorm_before",
}
# Where a file holds two, the one that was trained. MoBY's other one is `encoder_k.`.
_USUAL_PREFIXES = ("backbone.", "encoder.")
_RELATIVES = {
    "Swin V2": re.compile(r"blocks\..*\.logit_scale$|^features\..*\.logit_scale$"),
    "Swin-MLP": re.compile(r"blocks\..*\.spatial_mlp\."),
}
_OF_PRETRAINING = re.compile(r"^(head|classifier|decoder)\.|mask_token$|attn_mask$")

_MICROSOFT: _Renames = (
    (r"^layers[._]", "stages."),
    (r"^patch_embed\.proj\.", "patch_embed.projection."),
    (r"\.attn\.", ".attn.w_msa."),
    (r"\.mlp\.fc1\.", ".ffn.layers.0.0."),
    (r"\.mlp\.fc2\.", ".ffn.layers.1."),
)
# The others go by way of Microsoft's names.
_TO_MICROSOFT: dict[str, _Renames] = {
    "Microsoft": (),
    "timm": ((r"^layers[._](\d+)\.downsample", lambda m: f"layers.{int(m[1]) - 1}.downsample"),),
    "torchvision": (
        (r"^features\.0\.0\.", "patch_embed.proj."),
        (r"^features\.0\.2\.", "patch_embed.norm."),
        (r"^features\.(\d+)\.(?=\d)", lambda m: f"layers.{int(m[1]) // 2}.blocks."),
        (r"^features\.(\d+)\.", lambda m: f"layers.{int(m[1]) // 2 - 1}.downsample."),
        (r"\.mlp\.0\.", ".mlp.fc1."),
        (r"\.mlp\.3\.", ".mlp.fc2."),
    ),
    # Its files and its live models name a block's layers differently.
    "transformers": (
        (r"^(swin\.)?(encoder\.)?", ""),
        (r"^embeddings\.position_embeddings", "absolute_pos_embed"),
        (r"^embeddings\.(patch_embeddings\.)?", "patch_embed."),
        (r"^layernorm\.", "norm."),
        (r"^hidden_states_norms\.stage(\d+)", lambda m: f"norm{int(m[1]) - 1}"),
        (r"\.layernorm_before\.", ".norm1."),
        (r"\.layernorm_after\.", ".norm2."),
        (r"\.attention\.(output\.dense|o_proj)\.", ".attn.proj."),
        (r"\.attention\.(?:self\.)?([qkv])(uery|ey|alue|_proj)\.", r".attn.\1."),
        (r"\.attention\.(self|relative_position_bias)\.", ".attn."),
        (r"\.intermediate\.dense\.", ".mlp.fc1."),
        (r"\.output\.dense\.", ".mlp.fc2."),
    ),
}


class Swin(NamedTuple):
    """A file's tensors. In `backbone`, a classifier's last norm is called `norm`."""

    layout: str
    backbone: Weights
    heads: Weights

    def without_final_norm(self) -> Weights:
        return {key: value for key, value in self.backbone.items() if not key.startswith("norm.")}

    def last_stage(self) -> int:
        return len({key.split(".")[1] for key in self.backbone if key.startswith("stages.")}) - 1


def find_swin(weights: Weights, source: object) -> Swin | None:
    found = {
        match[1]: layout
        for key in weights
        for layout, landmark in _LANDMARKS.items()
        if (match := re.fullmatch(rf"((?:.+?\.)??){landmark}\.weight", key))
    }
    if not found:
        return None
    prefixes = [prefix for prefix in _USUAL_PREFIXES if prefix in found] or list(found)
    if len(prefixes) > 1:
        raise UserError(
            f"{source} holds several Swins, under {' and '.join(prefixes)} Choose one with "
            f"init_cfg=dict(type='Pretrained', checkpoint=..., prefix={prefixes[0]!r})"
        )
    prefix, layout = prefixes[0], found[prefixes[0]]
    backbone = under(weights, prefix)
    for relative, sign in _RELATIVES.items():
        if any(map(sign.search, backbone)):
            raise UserError(f"{source} holds a {relative}, whose weights do not fit a Swin (V1)")

    heads = {}
    if prefix.endswith("backbone."):
        model = under(weights, prefix.removesuffix("backbone."))
        heads = {key: value for key, value in model.items() if not key.startswith("backbone.")}
    if heads and all(key.startswith("head.") for key in heads) and "norm2.weight" not in backbone:
        heads, backbone = {}, _renamed(backbone, ((r"^norm3\.", "norm."),))  # mmpretrain's
    backbone = {key: value for key, value in backbone.items() if not _OF_PRETRAINING.search(key)}

    # Microsoft puts each merge at the end of a stage, as we do; timm at the start of the next.
    if layout == "Microsoft" and "layers.0.downsample.reduction.weight" not in backbone:
        layout = "timm"
    if layout != "OpenMMLab":
        backbone = _to_openmmlab(_renamed(backbone, _TO_MICROSOFT[layout] + _MICROSOFT))
    return Swin(layout, backbone, heads)


def under(weights: Weights, prefix: str) -> Weights:
    return {k.removeprefix(prefix): value for k, value in weights.items() if k.startswith(prefix)}


def _renamed(weights: Weights, renames: _Renames) -> Weights:
    for pattern, replacement in renames:
        weights = {re.sub(pattern, replacement, key): value for key, value in weights.items()}
    return weights


def _to_openmmlab(weights: Weights) -> Weights:
    """What renaming cannot do. A tensor of an impossible shape is left for the fitting to name."""
    converted = {}
    for key, value in weights.items():
        if split := re.fullmatch(r"(.+\.w_msa\.)[qkv](\.\w+)", key):
            parts = [weights.get(f"{split[1]}{name}{split[2]}") for name in "qkv"]
            alike = [part for part in parts if part is not None and part.shape == value.shape]
            if len(alike) == len(parts) and value.ndim:
                converted[f"{split[1]}qkv{split[2]}"] = torch.cat(alike)
        elif ".downsample." in key and value.ndim and value.shape[-1] % 4 == 0:
            # (column, row, channel) → (channel, row, column). The shape is the same either way.
            converted[key] = value.unflatten(-1, (2, 2, -1)).transpose(-1, -3).flatten(-3)
        elif not key.endswith("relative_position_index"):
            converted[key] = value
    return converted
