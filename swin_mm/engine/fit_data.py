"""Pointing a config at a dataset, and at that dataset's classes."""

import warnings
from pathlib import Path
from typing import Any

from mmdet.datasets import CocoDataset
from mmengine.config import Config, ConfigDict
from mmseg.datasets import ADE20KDataset

from swin_mm.data import label_maps
from swin_mm.data.coco import CocoFile, read_coco
from swin_mm.data.layouts import Split, find_split
from swin_mm.data.palette import make_palette
from swin_mm.engine.config import RECIPES, load_config, task_of
from swin_mm.engine.fit_heads import predicts_masks, remove_mask_head, set_class_count
from swin_mm.errors import UserError

_DEFAULT_DATA = {
    "detection": (
        "coco_3x.py",
        Path("data/coco"),
        "Download train2017.zip, val2017.zip and annotations_trainval2017.zip from "
        "https://cocodataset.org/#download",
    ),
    "segmentation": (
        "ade20k_160k.py",
        Path("data/ade"),
        "Download http://data.csail.mit.edu/places/ADEchallenge/ADEChallengeData2016.zip",
    ),
}


def default_data(cfg: Config) -> Path | None:
    """The folder of the recipe's own dataset, or None if `cfg` names other data."""
    base, folder, download = _DEFAULT_DATA[task_of(cfg)]
    recipe = load_config(RECIPES / "_base_" / base)
    for loader in ("train_dataloader", "val_dataloader", "test_dataloader"):
        for key in ("type", "data_root", "ann_file", "data_prefix", "metainfo"):
            if (cfg.get(loader) or {}).get("dataset", {}).get(key) != recipe[loader].dataset.get(
                key
            ):
                return None
    if not folder.is_dir():
        raise UserError(
            f"There is no dataset in {folder.absolute()}. {download} and unzip there, or pass "
            "--data DIR to use your own."
        )
    return folder


def fit_training_data(cfg: Config, root: Path) -> int:
    """Train on `root`'s train split and score on its val split. Returns the images per epoch."""
    task = task_of(cfg)
    train, val = find_split(root, task, "train"), find_split(root, task, "val")
    if task == "segmentation":
        splits = {"train": train, "val": val, "test": val}
        return _fit_label_maps(cfg, splits, trained_meta=None)

    file = read_coco(train.labels)
    meta = _detection_meta(file)
    if not file.has_masks:
        remove_mask_head(cfg)
    _fit_coco(cfg, ["train"], train, file, meta)
    _fit_coco(cfg, ["val", "test"], val, read_coco(val.labels), meta)
    if tuple(meta["classes"]) == CocoDataset.METAINFO["classes"]:
        return len({annotation["image_id"] for annotation in file.annotations})
    # The COCO recipe skips images without objects. In a user's data they teach what to leave.
    cfg.train_dataloader.dataset.filter_cfg = None
    return len(file.images)


def fit_test_data(cfg: Config, root: Path, trained_meta: dict[str, Any] | None, split: str) -> None:
    """Score on `root`'s val split, with the classes that the model was trained on."""
    task = task_of(cfg)
    val = find_split(root, task, "val")
    if task == "segmentation":
        _fit_label_maps(cfg, {"test": val}, trained_meta)
    else:
        file = read_coco(val.labels)
        _fit_coco(cfg, ["test"], val, file, trained_meta or _detection_meta(file))


def _detection_meta(file: CocoFile) -> dict[str, Any]:
    classes = tuple(file.categories.values())
    return {
        "classes": classes,
        "palette": make_palette(len(classes)),
        "category_ids": list(file.categories),
    }


def _fit_coco(
    cfg: Config, stages: list[str], split: Split, file: CocoFile, meta: dict[str, Any]
) -> None:
    file.check_classes(meta["classes"])
    file.check_images(split.images)
    if file.dropped:
        warnings.warn(
            f"{file.path}: {len(file.dropped)} objects are left out, since their polygons have "
            f"fewer than three points (annotation ids {file.dropped[:10]})",
            stacklevel=1,
        )
    # Boxes alone still score a mask model's boxes.
    with_masks = predicts_masks(cfg) and file.has_masks
    if with_masks:
        file.check_masks()
    ann_file = str(split.labels.absolute())
    for stage in stages:
        _dataset(cfg, stage).update(
            type="CheckedCocoDataset",
            data_root=None,
            ann_file=ann_file,
            data_prefix={"img": str(split.images.absolute())},
        )
        _dataset(cfg, stage).metainfo = meta
        if stage != "train":
            metric = ["bbox", "segm"] if with_masks else ["bbox"]
            evaluator = cfg[f"{stage}_evaluator"]
            evaluator.update(type="CheckedCocoMetric", ann_file=ann_file, metric=metric)
    set_class_count(cfg, len(meta["classes"]))


def _fit_label_maps(
    cfg: Config, splits: dict[str, Split], trained_meta: dict[str, Any] | None
) -> int:
    """Returns the number of images in the first split."""
    root = next(iter(splits.values())).root
    class_file = root / "classes.txt"
    is_ade20k = (root / "objectInfo150.txt").exists() and not class_file.exists()
    if is_ade20k:
        meta = dict(ADE20KDataset.METAINFO)
    else:
        classes = tuple(label_maps.read_classes(class_file))
        meta = {"classes": classes, "palette": make_palette(len(classes))}
    count = len(meta["classes"])
    if trained_meta and list(trained_meta["classes"]) != list(meta["classes"]):
        raise UserError(
            f"The {count} classes of {root} are not the checkpoint's {len(trained_meta['classes'])}"
            f", in the same order: {', '.join(trained_meta['classes'][:10])}"
        )

    pairs = {split: label_maps.pair_files(split.images, split.labels) for split in splits.values()}
    highest_label = count if is_ade20k else count - 1
    values = set().union(*(label_maps.check_label_maps(p, highest_label) for p in pairs.values()))
    for stage, split in splits.items():
        folders = {"img_path": split.images, "seg_map_path": split.labels}
        _dataset(cfg, stage).update(
            type="LabelMapDataset",
            data_root=None,
            data_prefix={key: str(folder.absolute()) for key, folder in folders.items()},
            reduce_zero_label=is_ade20k,
            white_is_foreground=count == 2 and values == {0, label_maps.IGNORE},
        )
        _dataset(cfg, stage).metainfo = meta
    set_class_count(cfg, count)
    return len(next(iter(pairs.values())))


def _dataset(cfg: Config, stage: str) -> ConfigDict:
    dataset = cfg[f"{stage}_dataloader"].dataset
    if "dataset" in dataset or "datasets" in dataset:
        raise UserError(
            f"--data cannot replace the {dataset.type} in {stage}_dataloader. Set its paths in "
            "the config instead."
        )
    return dataset
