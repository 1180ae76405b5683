"""A config of ours in stock OpenMMLab's own types, for an environment without swin_mm."""

from copy import deepcopy
from typing import Any

import mmdet.registry
import mmseg.registry
from mmengine.config import Config

import swin_mm.plugin  # noqa: F401
from swin_mm.engine.config import RunConfig, nested_dicts
from swin_mm.weights.sizes import SIZES

_LIBRARIES = {"mmdet": mmdet.registry, "mmseg": mmseg.registry}
_DATASET_KEYS = ("ann_file", "data_prefix", "filter_cfg", "indices", "pipeline", "test_mode")
_METRIC_KEYS = ("ann_file", "metric", "iou_metrics")


def as_stock(cfg: Config) -> RunConfig:
    """Its model and pipelines: each class of ours becomes the stock one that it extends."""
    values = deepcopy(cfg.to_dict())
    values.pop("custom_imports", None)
    if loader := values.get("train_dataloader"):
        loader.setdefault("num_workers", 2)  # our loop chooses; stock's does not
    library = _LIBRARIES[cfg.default_scope]
    for part in nested_dicts(values):
        name = part.get("type")
        if name == "SwinBackbone":
            _as_stock_backbone(part)
        elif isinstance(name, str) and (
            found := library.MODELS.get(name)
            or library.TRANSFORMS.get(name)
            or library.TASK_UTILS.get(name)
        ):
            stock = next(base for base in found.__mro__ if "swin_mm" not in base.__module__)
            if stock is not found:
                part["type"] = stock.__name__
    return RunConfig(values)


def as_stock_run(cfg: Config, imports: list[str]) -> RunConfig:
    """Also its datasets, metric, optimizer and loop. For COCO or ADE20K, counted in steps."""
    stock, is_coco = as_stock(cfg), cfg.default_scope == "mmdet"
    stock.custom_imports = {"imports": imports}
    stock.val_dataloader = stock.val_evaluator = stock.val_cfg = None
    for loader in (stock.train_dataloader, stock.test_dataloader):
        dataset = {key: value for key, value in loader.dataset.items() if key in _DATASET_KEYS}
        dataset["metainfo"] = {key: loader.dataset.metainfo[key] for key in ("classes", "palette")}
        loader.dataset = {**dataset, "type": "CocoDataset" if is_coco else "ADE20KDataset"}
    stock.train_dataloader.sampler.type = "InfiniteSampler"
    metric = {key: value for key, value in cfg.test_evaluator.items() if key in _METRIC_KEYS}
    stock.test_evaluator = {**metric, "type": "CocoMetric" if is_coco else "IoUMetric"}
    stock.train_cfg.type = "IterBasedTrainLoop"
    del stock.optim_wrapper.constructor, stock.optim_wrapper.optimizer.fused
    stock.default_hooks = {"checkpoint": None, "logger": cfg.default_hooks.logger}
    return stock


def _as_stock_backbone(backbone: dict[str, Any]) -> None:
    size = SIZES[backbone.pop("arch", "tiny")]
    backbone.update(size._asdict() | backbone, type="SwinTransformer", init_cfg=None)
