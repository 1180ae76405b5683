"""Fitting a model's heads to the labels that a dataset has."""

from pathlib import Path

from mmengine.config import Config

from swin_mm.engine.config import nested_dicts


def remove_mask_head(cfg: Config) -> None:
    if "roi_head" in cfg.model:
        cfg.model.roi_head.update(mask_head=None, mask_roi_extractor=None)
    for part in nested_dicts(cfg._cfg_dict):
        if part.get("with_mask"):
            part["with_mask"] = False
        if part.get("metric") == ["bbox", "segm"]:
            part["metric"] = ["bbox"]


def predicts_masks(cfg: Config) -> bool:
    return any(part.get("mask_head") for part in nested_dicts(cfg.model))


def set_class_count(cfg: Config, count: int) -> None:
    for part in nested_dicts(cfg.model):
        if "num_classes" in part:
            part["num_classes"] = count


def fit_semantic_branch(cfg: Config, root: Path) -> None:
    """Called once `cfg`'s dataloaders point at `root`."""
