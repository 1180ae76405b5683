"""Checks on `SwinBackbone`'s arguments, with errors that say what to write instead."""

from collections.abc import Iterable, Sequence
from typing import Any

from mmcv.cnn import build_norm_layer
from torch import nn

from swin_mm.errors import UserError
from swin_mm.weights.sizes import SIZES, Size

BACKENDS = ("auto", "torch", "triton")
_ORIGINAL_NAMES = {
    "embed_dim": "embed_dims",
    "ape": "use_abs_pos_embed",
    "use_checkpoint": "with_cp",
    "in_chans": "in_channels",
    "norm_layer": "norm_cfg",
}


def refuse_unknown(names: Iterable[str]) -> None:
    advice = [
        f"{name!r} is the original repository's name: write {_ORIGINAL_NAMES[name]!r}"
        if name in _ORIGINAL_NAMES
        else f"there is no argument {name!r} (if it is inherited from another backbone's config, "
        "add _delete_=True)"
        for name in names
    ]
    if advice:
        raise UserError("SwinBackbone: " + "; ".join(advice))


def check_backend(backend: str) -> None:
    if backend not in BACKENDS:
        raise UserError(f"SwinBackbone: backend must be one of {BACKENDS}, not {backend!r}")


def check_norm(norm_cfg: dict[str, Any]) -> None:
    """Tokens keep their channels last, where batch, group and instance norms expect a width."""
    channels_first = (nn.modules.batchnorm._NormBase, nn.GroupNorm)
    kind = norm_cfg.get("type")
    if kind in ("GN", "LN2d") or isinstance(build_norm_layer(norm_cfg, 96)[1], channels_first):
        raise UserError(
            f"SwinBackbone cannot normalise tokens with {kind}: write norm_cfg=dict(type='LN') "
            f"for the backbone. The neck and heads can still use {kind}."
        )


def resolve_size(
    arch: str | None,
    embed_dims: int | None,
    depths: Sequence[int] | None,
    num_heads: Sequence[int] | None,
) -> Size:
    """`arch`'s row of the table (Swin-T's by default), with any explicit value in its place."""
    if arch is not None and arch not in SIZES:
        raise UserError(f"SwinBackbone: arch must be one of {tuple(SIZES)}, not {arch!r}")
    named = SIZES[arch or "tiny"]
    size = Size(
        embed_dims or named.embed_dims,
        tuple(depths or named.depths),
        tuple(num_heads or named.num_heads),
    )
    widths = [size.embed_dims << stage for stage in range(len(size.depths))]
    if len(size.num_heads) < len(widths) or any(
        width % heads for width, heads in zip(widths, size.num_heads, strict=False)
    ):
        raise UserError(
            f"SwinBackbone: num_heads={size.num_heads} must divide the stages' widths {widths}"
        )
    return size


def check_geometry(
    stages: int, patch_size: int, window_size: int, strides: Sequence[int], outputs: Sequence[int]
) -> None:
    if not isinstance(window_size, int) or window_size < 1:
        raise UserError(f"SwinBackbone: window_size must be a positive int, not {window_size!r}")
    if len(strides) < stages or strides[0] != patch_size:
        raise UserError(
            f"SwinBackbone: strides={strides} needs one entry for each of {stages} stages, "
            f"starting with patch_size={patch_size}"
        )
    if not outputs or not set(outputs) <= set(range(stages)):
        raise UserError(f"SwinBackbone: out_indices={outputs} must be among 0 to {stages - 1}")


def pretrained_options(init_cfg: object) -> dict[str, Any]:
    """`init_cfg` as the keyword arguments of `load_pretrained`."""
    if isinstance(init_cfg, list) and len(init_cfg) == 1:
        init_cfg = init_cfg[0]
    options = dict(init_cfg) if isinstance(init_cfg, dict) else {}
    options.pop("map_location", None)
    if (
        options.pop("type", None) != "Pretrained"
        or not options.get("checkpoint")
        or not set(options) <= {"checkpoint", "prefix", "final_norm"}
    ):
        raise UserError(
            "SwinBackbone: write init_cfg=dict(type='Pretrained', checkpoint=...), optionally "
            f"with prefix or final_norm, or None for random weights; got {init_cfg}"
        )
    return options
