"""Fitting a file's tensors to a backbone: wholly, or not at all."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from swin_mm.weights.layouts import Weights
from swin_mm.weights.sizes import arch_of

STEM = "patch_embed.projection.weight"
_TABLE = "relative_position_bias_table"
_POSITION = "absolute_pos_embed"
_OUTPUT_NORM = re.compile(r"norm\d+\.\w+")
_ADAPTATIONS = {
    _TABLE: "bias tables resized to this window",
    STEM: "stem adapted to this channel count",
    _POSITION: "absolute position resized to this grid",
}


class MisfitError(Exception):
    """Why a file's tensors do not fit."""


class Fit(NamedTuple):
    weights: Weights
    notes: list[str]  # for the report: what was adapted, and what was left out
    new: list[str]  # the parameters that the file lacks


def learned(weights: Weights) -> Weights:
    """Without the index that follows from the window size, or batch norm's step count."""
    derived = ("relative_position_index", "num_batches_tracked")
    return {key: value for key, value in weights.items() if not key.endswith(derived)}


def fit_backbone(weights: Weights, backbone: nn.Module, adapt: bool) -> Fit:
    """With `adapt`, the window, channel count, outputs and position terms may differ."""
    weights, wanted = learned(weights), learned(backbone.state_dict())
    _check_size(weights, wanted)
    new = [key for key in wanted if key not in weights]
    for key in new:
        # A classifier has none of these.
        if not (adapt and (key == _POSITION or _OUTPUT_NORM.fullmatch(key))):
            raise MisfitError(f"it has no {key}")

    fitted, notes = {}, []
    for key, target in wanted.items():
        if key in new:
            continue
        weight = weights[key]
        check_values(key, weight)
        if key == _POSITION:
            fitted[key], is_adapted = _fit_position(weight, target, backbone, adapt)
        else:
            is_adapted = weight.shape != target.shape
            fitted[key] = _adapt(key, weight.float(), target) if is_adapted and adapt else weight
        if fitted[key].shape != target.shape:
            raise MisfitError(other_shape(key, weight, target))
        if is_adapted:
            notes += [note for name, note in _ADAPTATIONS.items() if key.endswith(name)]

    unused = [key for key in weights if key not in wanted and not _OUTPUT_NORM.fullmatch(key)]
    layers = tuple({key.partition("blocks.")[0] for key in wanted if ".blocks." in key})
    last_merge = f"stages.{len(layers) - 1}.downsample."
    for key in unused:
        is_in_use = key.startswith((*layers, "patch_embed.")) and not key.startswith(last_merge)
        if not adapt or (is_in_use and not key.endswith(_TABLE)):
            raise MisfitError(f"it also has {key}")
    if any(key.endswith(_TABLE) for key in unused if key.startswith(layers)):
        notes.append("its bias tables are not used, since this backbone has none")
        unused = [key for key in unused if not (key.endswith(_TABLE) and key.startswith(layers))]
    if unused:
        notes.append(f"not used: {name_parts(unused, weights)}")
    return Fit(fitted, list(dict.fromkeys(notes)), new)


def check_values(key: str, weight: Tensor) -> None:
    if not weight.is_floating_point() or weight.is_meta:
        raise MisfitError(f"its {key} holds no floating-point values (is it quantised?)")
    if not weight.float().isfinite().all():
        raise MisfitError(f"its {key} is not finite, as after training that diverged")


def other_shape(key: str, weight: Tensor, target: Tensor) -> str:
    cause = f"its {key} is {list(weight.shape)}, not {list(target.shape)}"
    if key.endswith(_TABLE) and (side := _table_side(weight, target)):
        cause += f". It was trained with window_size={(side + 1) // 2}"
    return cause


def name_parts(keys: Iterable[str], among: Collection[str]) -> str:
    """The largest modules that consist only of `keys`, as a short list."""
    keys = list(keys)
    mixed = {part for key in set(among).difference(keys) for part in _enclosing(key)}
    parts = [next(part for part in _enclosing(key) if part not in mixed) for key in keys]
    parts = list(dict.fromkeys(parts))
    return ", ".join(parts[:12]) + (f" and {len(parts) - 12} more" if parts[12:] else "")


def _enclosing(key: str) -> list[str]:
    names = key.split(".")
    return [".".join(names[: count + 1]) for count in range(len(names))]


def _check_size(weights: Weights, wanted: Weights) -> None:
    if STEM not in wanted:  # another kind of backbone, which has to match key for key
        return
    if STEM not in weights or weights[STEM].ndim != wanted[STEM].ndim:
        raise MisfitError("it holds no Swin Transformer for images")
    (width, depths), (our_width, our_depths) = _size(weights), _size(wanted)
    if (width, depths[: len(our_depths)]) != (our_width, our_depths):
        arch = arch_of(width, depths)
        cure = f"arch={arch!r}" if arch else f"embed_dims={width}, depths={depths}"
        raise MisfitError(
            f"it holds {_name(width, depths)}, not {_name(our_width, our_depths)}. Use a config "
            f"whose backbone has {cure}, or weights of this size"
        )


def _size(weights: Weights) -> tuple[int, tuple[int, ...]]:
    blocks = (re.match(r"stages\.(\d+)\.blocks\.(\d+)\.", key) for key in weights)
    depths = Counter(int(stage) for stage, _ in {block.groups() for block in blocks if block})
    return len(weights[STEM]), tuple(depths[stage] for stage in sorted(depths))


def _name(width: int, depths: tuple[int, ...]) -> str:
    arch = arch_of(width, depths)
    return f"Swin-{arch[0].upper()}" if arch else f"a Swin of width {width} and depths {depths}"


def _table_side(table: Tensor, target: Tensor) -> int | None:
    """2 × window - 1, if `table` is one for a square window and `target`'s heads."""
    if table.shape[1:] != target.shape[1:]:
        return None
    side = math.isqrt(len(table))
    return side if side**2 == len(table) and side % 2 else None


def _adapt(key: str, weight: Tensor, target: Tensor) -> Tensor:
    if key.endswith(_TABLE) and (side := _table_side(weight, target)):
        new_side = math.isqrt(len(target))
        table = weight.T.reshape(1, -1, side, side)
        return F.interpolate(table, (new_side, new_side), mode="bicubic")[0].flatten(1).T
    if key == STEM and weight.shape[1]:
        have, want = weight.shape[1], target.shape[1]
        if want == 1:  # a grey image then gives the features of its RGB copy
            return weight.sum(dim=1, keepdim=True)
        return weight.repeat(1, math.ceil(want / have), 1, 1)[:, :want] * (have / want)
    return weight


def _fit_position(
    weight: Tensor, target: Tensor, backbone: nn.Module, adapt: bool
) -> tuple[Tensor, bool]:
    """[1, H × W, C], or the authors' [1, C, H, W] → `target`'s shape, and whether resized."""
    if weight.shape == target.shape or weight.ndim not in (3, 4):
        return weight, False
    if weight.ndim == 3:
        side = math.isqrt(weight.shape[1])
        if side**2 != weight.shape[1]:
            raise MisfitError(
                f"its {_POSITION} has {weight.shape[1]} positions, and the sides of their grid are "
                "not stored. Set pretrain_img_size to the size that it was trained with"
            )
        table = weight.unflatten(1, (side, side)).permute(0, 3, 1, 2)
    else:
        table = weight
    # mmdet's and mmseg's own backbones do not keep their grid.
    grid = getattr(backbone, "pretrain_grid", (math.isqrt(target.shape[1]),) * 2)
    is_resized = table.shape[2:] != grid
    if is_resized and not adapt:
        return weight, False
    return F.interpolate(table.float(), grid, mode="bicubic").flatten(2).mT, is_resized
