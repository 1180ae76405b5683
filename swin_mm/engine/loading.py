"""Filling a whole model from a checkpoint."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from swin_mm.engine.checkpoints import FORMAT_VERSION
from swin_mm.errors import UserError
from swin_mm.weights.files import read_checkpoint, weights_of
from swin_mm.weights.fitting import (
    MisfitError,
    check_values,
    fit_backbone,
    learned,
    name_parts,
    other_shape,
)
from swin_mm.weights.layouts import Weights, find_swin, under

_BACKBONE = "backbone."
# mmdet's and mmseg's names for the layers that have outputs for each class.
_CLASSIFIERS = re.compile(r"(_cls|\.conv_seg|\.cls_embed|\.cls_branches\.\d+)$")
_PER_CLASS_UNLESS = {"fc_reg": "reg_class_agnostic", "conv_logits": "class_agnostic"}


class ModelWeights(dict[str, Tensor]):
    """A state dict with our keys, which remembers its file's layout and class names."""

    layout = "OpenMMLab"
    classes: tuple[str, ...] = ()

    def has_heads(self) -> bool:
        return not all(key.startswith(_BACKBONE) for key in self)


def open_checkpoint(source: str | Path) -> dict[str, Any]:
    """Any library's file, as if we had written it. The weights are `ModelWeights`."""
    checkpoint = read_checkpoint(source)
    meta = _dict(checkpoint.get("meta"))
    version = meta.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(f"{source} was written by a later swin_mm. Upgrade to open it.")
    meta.pop("config", None)  # Runner.resume would run this as Python

    weights = ModelWeights(weights_of(checkpoint))
    if not weights:
        raise UserError(f"{source} holds no weights")
    if swin := find_swin(weights, source):
        # The recipes discard a classifier's last norm.
        backbone = {_BACKBONE + key: value for key, value in swin.without_final_norm().items()}
        weights = ModelWeights(backbone | swin.heads)
        weights.layout = swin.layout

    dataset = _dict(meta.pop("dataset_meta", None))
    # mmdet 2 and mmseg 0 wrote CLASSES, and so did the first releases on mmengine.
    names = dataset.get("classes") or dataset.get("CLASSES") or meta.get("CLASSES")
    names = [names] if isinstance(names, str) else names  # from classes=('balloon')
    is_list = isinstance(names, list | tuple) and all(isinstance(n, str | int) for n in names)
    if is_list and names and weights.has_heads():
        weights.classes = tuple(map(str, names))
        meta["dataset_meta"] = dataset | {"classes": weights.classes}
    return checkpoint | {"meta": meta, "state_dict": weights}


def _dict(value: object) -> dict[str, Any]:
    return dict(value) if isinstance(value, dict) else {}


def load_model(
    model: nn.Module,
    weights: ModelWeights,
    source: str,
    is_new_run: bool,
    classes: Sequence[str] = (),
) -> str:
    """Every tensor must fit, unless a new run starts from them. Returns a one-line report.

    A new run adapts the backbone, and keeps those layers of the heads that fit. `classes` are the
    ones that it will be trained on.
    """
    if not is_new_run and not weights.has_heads():
        raise UserError(
            f"{source} holds only a backbone or an image classifier, with no trained heads. Start "
            "a new run from it with swin-mm train --load-from."
        )
    wanted = learned(model.state_dict())
    heads, our_heads = (
        {key: value for key, value in part.items() if not key.startswith(_BACKBONE)}
        for part in (learned(weights), wanted)
    )
    try:
        fit = fit_backbone(under(weights, _BACKBONE), model.get_submodule("backbone"), is_new_run)
        if not is_new_run:
            _check_same_tensors(heads, our_heads)
        for key in heads.keys() & dict(model.named_parameters()).keys():
            check_values(key, heads[key])
    except MisfitError as error:
        raise UserError(f"{source} does not fit this config's model: {error}") from None

    misfits = {
        _layer(key)
        for key in heads.keys() & our_heads.keys()
        if heads[key].shape != our_heads[key].shape
    }
    if weights.classes and classes:
        has_other_classes = weights.classes != tuple(map(str, classes))
    else:
        has_other_classes = any(_is_resized_classifier(layer, heads, wanted) for layer in misfits)
    for_classes = [
        key
        for key in our_heads
        if is_new_run and has_other_classes and key in heads and _is_per_class(_layer(key), model)
    ]
    # A layer is kept whole or not at all, even if its bias would fit.
    dropped = misfits | set(map(_layer, for_classes))
    fitted = {_BACKBONE + key: value for key, value in fit.weights.items()}
    fitted |= {key: heads[key] for key in our_heads if key in heads and _layer(key) not in dropped}
    counts = {
        key: value
        for key, value in weights.items()
        if key.endswith(".num_batches_tracked") and f"{_layer(key)}.running_mean" in fitted
    }
    model.load_state_dict(fitted | counts, strict=False)

    report = [f"Loaded {len(fitted)} of {len(wanted)} tensors from {source}"]
    report[0] += f" ({weights.layout} layout)"
    if not heads:
        report.append("it holds only a backbone")
    report += fit.notes
    if unused := [key for key in heads if key not in wanted]:
        report.append(f"not used: {name_parts(unused, heads)}")
    if new := [key for key in wanted if key not in fitted and key not in for_classes]:
        report.append(f"new: {name_parts(new, wanted)}")
    if for_classes:
        report.append(f"it has other classes, so these are new: {name_parts(for_classes, wanted)}")
    return "; ".join(report)


def _check_same_tensors(heads: Weights, wanted: Weights) -> None:
    if missing := [key for key in wanted if key not in heads]:
        raise MisfitError(f"it has no {name_parts(missing, wanted)}")
    if surplus := [key for key in heads if key not in wanted]:
        raise MisfitError(f"it also has {name_parts(surplus, heads)}")
    for key, target in wanted.items():
        if heads[key].shape != target.shape:
            is_for_classes = _is_resized_classifier(_layer(key), heads, wanted)
            hint = ". It was trained on another number of classes" if is_for_classes else ""
            raise MisfitError(other_shape(key, heads[key], target) + hint)


def _layer(key: str) -> str:
    return key.rpartition(".")[0]


def _is_classifier(layer: str) -> bool:
    # The RPN's one class is 'object'.
    return bool(_CLASSIFIERS.search(layer)) and not layer.startswith("rpn_head.")


def _is_resized_classifier(layer: str, heads: Weights, wanted: Weights) -> bool:
    key = f"{layer}.weight"
    is_in_both = key in heads and key in wanted
    return _is_classifier(layer) and is_in_both and heads[key].shape[:1] != wanted[key].shape[:1]


def _is_per_class(layer: str, model: nn.Module) -> bool:
    head, _, name = layer.rpartition(".")
    if name in _PER_CLASS_UNLESS:
        # HTC's semantic head has a conv_logits too, but for COCO-Stuff's classes, and no such flag.
        return not getattr(model.get_submodule(head), _PER_CLASS_UNLESS[name], True)
    return _is_classifier(layer)
