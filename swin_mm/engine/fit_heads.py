"""Fitting a model's heads to the labels that a dataset has."""

import warnings
from pathlib import Path

from mmengine.config import Config
from mmengine.registry import DATASETS, init_default_scope

from swin_mm.engine.config import nested_dicts
from swin_mm.errors import refuse_if_any

_STUFF_FOLDER = "stuffthingmaps"


def remove_mask_head(cfg: Config) -> None:
    if roi_head := cfg.model.get("roi_head"):
        roi_head.update(mask_head=None, mask_roi_extractor=None)
        if "HybridTaskCascade" in roi_head.type:
            # When interleaved, HTC passes refined boxes to the next stage only in its mask step.
            roi_head.interleaved = False
    for part in nested_dicts(cfg._cfg_dict):
        if part.get("with_mask"):
            part["with_mask"] = False
        if part.get("metric") == ["bbox", "segm"]:
            part["metric"] = ["bbox"]
        if part.get("pipeline"):
            part["pipeline"] = [
                step for step in part["pipeline"] if "InstaBoost" not in str(step["type"])
            ]


def predicts_masks(cfg: Config) -> bool:
    return any(part.get("mask_head") for part in nested_dicts(cfg.model))


def set_class_count(cfg: Config, count: int) -> None:
    semantic_head = _semantic_head(cfg)  # its classes are COCO-Stuff's, whatever the objects are
    for part in nested_dicts(cfg.model):
        if "num_classes" in part and part is not semantic_head:
            part["num_classes"] = count


def remove_semantic_branch(cfg: Config) -> None:
    if not _semantic_head(cfg):
        return
    cfg.model.roi_head.update(semantic_head=None, semantic_roi_extractor=None)
    for part in nested_dicts(cfg._cfg_dict):
        if part.get("with_seg"):
            part["with_seg"] = False
        part.get("data_prefix", {}).pop("seg", None)


def fit_semantic_branch(cfg: Config, root: Path) -> None:
    """Train HTC's semantic branch on `root`'s stuff maps or, if it has none, remove the branch.

    Called once `cfg`'s dataloaders point at `root`.
    """
    if not _semantic_head(cfg):
        return
    dataset = cfg.train_dataloader.dataset
    folder = (root / _STUFF_FOLDER / Path(dataset.data_prefix.img).name).absolute()
    dataset.data_prefix.seg = str(folder)
    pairs = _images_and_maps(cfg) if folder.is_dir() else []
    missing = [f"{image} has no map {stuff}" for image, stuff in pairs if not stuff.is_file()]
    if len(missing) == len(pairs):
        remove_semantic_branch(cfg)
        warnings.warn(
            f"Training without the semantic branch: there are no stuff maps of the training "
            f"images in {folder}",
            stacklevel=1,
        )
        return
    refuse_if_any(missing, f"{folder}, with maps for only some of the training images,")


def _semantic_head(cfg: Config) -> dict | None:
    return (cfg.model.get("roi_head") or {}).get("semantic_head")


def _images_and_maps(cfg: Config) -> list[tuple[Path, Path]]:
    init_default_scope(cfg.default_scope)
    dataset = DATASETS.build(cfg.train_dataloader.dataset)
    records = map(dataset.get_data_info, range(len(dataset)))
    return [(Path(record["img_path"]), Path(record["seg_map_path"])) for record in records]
