"""Pointing a config at a dataset, and at that dataset's classes."""

from pathlib import Path
from typing import Any

from mmdet.datasets import CocoDataset
from mmengine.config import Config, ConfigDict

from swin_mm.data.coco import CocoFile
from swin_mm.data.detection import DetectionData, has_masks, objects_without_masks, read_detection
from swin_mm.data.faults import repeats
from swin_mm.data.label_maps import plain_coding
from swin_mm.data.layouts import find_test_split, find_training_splits
from swin_mm.data.palette import make_palette
from swin_mm.data.semantic import SemanticData, read_semantic
from swin_mm.det.average_precision import COCO_MAX_DETECTIONS, detection_cap
from swin_mm.engine.config import RECIPES, load_config, task_of
from swin_mm.engine.fit_crowds import fit_crowds
from swin_mm.engine.fit_heads import (
    allow_small_images,
    predicts_masks,
    remove_mask_head,
    set_class_count,
)
from swin_mm.engine.processes import is_first_process
from swin_mm.errors import UserError, refuse_if_any

type Meta = dict[str, Any]

_TRAINING_STAGES = {"train": "train", "val": "val", "test": "val"}  # the split of each dataloader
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
    if any(_source(cfg, stage) != _source(recipe, stage) for stage in _TRAINING_STAGES):
        return None
    if not folder.is_dir():
        raise UserError(
            f"There is no dataset in {folder.absolute()}. {download} and unzip there, or pass "
            "--data DIR to use your own."
        )
    return folder


def _source(cfg: Config, stage: str) -> list[object]:
    dataset = (cfg.get(f"{stage}_dataloader") or {}).get("dataset", {})
    # HTC++'s stuff maps come on top of the same data.
    folders = {key: path for key, path in dataset.get("data_prefix", {}).items() if key != "seg"}
    return [folders, *map(dataset.get, ("type", "data_root", "ann_file", "metainfo"))]


def fit_training_data(cfg: Config, root: Path) -> int:
    """Train on `root`'s train split and score on its val split. Returns the images per epoch."""
    splits = find_training_splits(root, task_of(cfg))
    cfg.data_folder = str(root.absolute())  # where `test` finds the other splits
    if task_of(cfg) == "segmentation":
        maps = read_semantic(splits)
        _fit_label_maps(cfg, maps, _TRAINING_STAGES, {})
        return maps.image_count("train")

    data = read_detection(splits)
    file = data.files["train"]
    if predicts_masks(cfg) and not has_masks(file):
        data.notes.append("The labels are boxes, so the model is trained without its mask head")
    if not has_masks(file) or ("roi_head" in cfg.model and not predicts_masks(cfg)):
        remove_mask_head(cfg)
    meta = _own_meta(file)
    if (cap := detection_cap(data.most_objects())) > COCO_MAX_DETECTIONS:
        meta["max_detections"] = cap
    _fit_coco(cfg, data, _TRAINING_STAGES, meta)
    is_coco = meta["classes"] == CocoDataset.METAINFO["classes"] and file.path.stem[-4:].isdigit()
    if is_coco:
        return len({annotation["image_id"] for annotation in file.annotations})
    # The COCO recipe skips images without objects. In a user's data they teach what to leave.
    cfg.train_dataloader.dataset.filter_cfg = None
    allow_small_images(cfg)
    return len(file.images)


def fit_test_data(cfg: Config, root: Path, trained_meta: Meta | None, split: str) -> None:
    """Test on `root`'s 'val' or 'test' split, with the classes that the model was trained on.

    Where it has no labels, the predictions are written to the work dir instead of being scored.
    """
    splits = {split: find_test_split(root, task_of(cfg), split)}
    if task_of(cfg) == "segmentation":
        _fit_label_maps(cfg, read_semantic(splits), {"test": split}, trained_meta or {})
    else:
        data = read_detection(splits, trained_meta["classes"] if trained_meta else None)
        _fit_coco(cfg, data, {"test": split}, trained_meta or _own_meta(data.files[split]))


def _own_meta(file: CocoFile) -> Meta:
    classes = tuple(file.categories.values())
    refuse_if_any([] if classes else ["it lists no categories"], file.path)
    return {
        "classes": classes,
        "palette": make_palette(len(classes)),
        "category_ids": list(file.categories),
    }


def _fit_coco(cfg: Config, data: DetectionData, stages: dict[str, str], meta: Meta) -> None:
    trained_cap = meta.get("max_detections", COCO_MAX_DETECTIONS)
    most_objects = data.most_objects()
    own_cap = detection_cap(most_objects)
    cap = max(own_cap, trained_cap)
    if cap > COCO_MAX_DETECTIONS:
        crowds = f"{most_objects} objects in one" if cap == own_cap else "as in training"
        data.notes.append(
            f"For crowded images ({crowds}), the model reports up to "
            f"{fit_crowds(cfg, cap, trained_cap)} objects and AP counts up to {cap}, not COCO's 100"
        )
    for stage, name in stages.items():
        split, file = data.splits[name], data.files[name]
        # Boxes alone still score a mask model's boxes.
        with_masks = predicts_masks(cfg) and has_masks(file)
        if with_masks:
            _require_masks(file)
        _dataset(cfg, stage).update(type="CheckedCocoDataset", ann_file=str(file.path))
        _dataset(cfg, stage).data_prefix = {"img": str(split.images)}
        if stage == "train":
            continue
        evaluator = cfg[f"{stage}_evaluator"]
        evaluator.update(
            type="CheckedCocoMetric",
            ann_file=str(file.path),
            image_folder=str(split.images),
            metric=["bbox", "segm"] if with_masks else ["bbox"],
            max_detections=cap,
        )
        if not file.annotations:
            evaluator.update(format_only=True, outfile_prefix=str(Path(cfg.work_dir, "results")))
            data.notes.append(f"{file.path} has no labels, so results are written but not scored")
    _fit_shared(cfg, data, stages, meta)


def _require_masks(file: CocoFile) -> None:
    names = {image["id"]: image["file_name"] for image in file.images}
    faults = [
        f"an object at {found['bbox']} in {names[found['image_id']]} has no mask"
        for found in objects_without_masks(file)
    ]
    advice = "--cfg-options model.roi_head.mask_head=None trains on boxes alone"
    refuse_if_any(faults, f"{file.path}, for a model that predicts masks ({advice}),")


def _fit_label_maps(cfg: Config, data: SemanticData, stages: dict[str, str], trained: Meta) -> None:
    count = len(data.classes)
    if trained and list(trained["classes"]) != data.classes:
        raise UserError(
            f"The {count} classes of {data.splits[stages['test']].root} are not the checkpoint's "
            f"{len(trained['classes'])}, in the same order: {', '.join(trained['classes'][:10])}"
        )
    is_plain = data.coding == plain_coding(count, data.is_ade20k)
    for stage, name in stages.items():
        split = data.splits[name]
        _dataset(cfg, stage).update(
            type="LabelMapDataset",
            ann_file=str(split.listing or ""),
            reduce_zero_label=data.is_ade20k,
            stored_labels=None if is_plain else list(data.coding.labels.items()),
            by_colour=data.coding.by_colour,
        )
        folders = {"img_path": str(split.images), "seg_map_path": str(split.labels or "")}
        _dataset(cfg, stage).data_prefix = folders
        if not split.labels:
            stems = (image.stem for image, _ in data.pairs[name])
            refuse_if_any(
                repeats("image name", stems), split.images
            )  # mmseg writes one flat folder
            results = str(Path(cfg.work_dir, "results"))
            cfg.test_evaluator.update(format_only=True, output_dir=results)
            data.notes.append(
                f"{split.images} has no labels, so results are written but not scored"
            )
    meta = trained | {"classes": tuple(data.classes), "palette": list(map(list, data.palette))}
    _fit_shared(cfg, data, stages, meta)


def _fit_shared(
    cfg: Config, data: DetectionData | SemanticData, stages: dict[str, str], meta: Meta
) -> None:
    if data.value_range:
        meta = {"value_range": data.value_range} | meta  # that of training, if it is known
        data.notes.append("16-bit images are scaled from {} to {}".format(*meta["value_range"]))
    for stage, name in stages.items():
        dataset = _dataset(cfg, stage)
        dataset.data_root, dataset.metainfo = None, meta
        dataset.pop("hold_out_part", None)
        if part := data.splits[name].part:
            dataset.hold_out_part = part
    set_class_count(cfg, len(meta["classes"]))
    # There is no log yet.
    if data.notes and is_first_process():
        print(*data.notes, sep="\n", flush=True)


def _dataset(cfg: Config, stage: str) -> ConfigDict:
    dataset = cfg[f"{stage}_dataloader"].dataset
    if "dataset" in dataset or "datasets" in dataset:
        raise UserError(
            f"--data cannot replace the {dataset.type} in {stage}_dataloader. Set its paths in "
            "the config instead."
        )
    return dataset
