"""Fitting a model's heads to the labels that a dataset has."""

from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.registry import DATASETS, init_default_scope

from swin_mm.data.stuff_maps import StuffMap, check_stuff_maps
from swin_mm.engine.config import nested_dicts
from swin_mm.engine.processes import is_first_process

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
            _resize_class_weights(part, part["num_classes"], count)
            part["num_classes"] = count
        elif part.get("num_stuff_classes") == 0:  # MaskFormer's heads, for instances
            _resize_class_weights(part, part["num_things_classes"], count)
            part["num_things_classes"] = count


def _resize_class_weights(head: dict[str, Any], before: int, count: int) -> None:
    """MaskFormer weighs all classes alike, and then "no object"."""
    loss = head.get("loss_cls") or {}
    weights = loss.get("class_weight")
    if isinstance(weights, list) and len(weights) == before + 1 and len(set(weights[:-1])) == 1:
        loss["class_weight"] = [weights[0]] * count + weights[-1:]


def allow_small_images(cfg: Config) -> None:
    """Cascade's RPN learns only from anchors inside the image, and fails if there are none."""
    if rpn := (cfg.model.get("train_cfg") or {}).get("rpn"):
        rpn["allowed_border"] = -1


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
    if not (head := _semantic_head(cfg)):
        return
    dataset = cfg.train_dataloader.dataset
    folder = (root / _STUFF_FOLDER / Path(dataset.data_prefix.img).name).absolute()
    dataset.data_prefix.seg = str(folder)
    maps = _wanted_maps(cfg) if folder.is_dir() else []
    if any(stuff.path.is_file() for stuff in maps):
        check_stuff_maps(maps, folder, head["num_classes"])
        return
    remove_semantic_branch(cfg)
    if is_first_process():
        print(f"{folder} has no maps, so the model is trained without its semantic branch")


def _semantic_head(cfg: Config) -> dict[str, Any] | None:
    return (cfg.model.get("roi_head") or {}).get("semantic_head")


def _wanted_maps(cfg: Config) -> list[StuffMap]:
    init_default_scope(cfg.default_scope)
    dataset = DATASETS.build(cfg.train_dataloader.dataset)
    return [
        StuffMap(Path(image["seg_map_path"]), image["img_path"], image["width"], image["height"])
        for image in map(dataset.get_data_info, range(len(dataset)))
    ]
