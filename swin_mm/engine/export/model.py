"""A whole model, and what its user needs to know of it, as the bytes of an ONNX file."""

import json
from typing import Any

from mmdet.models import CascadeRCNN, FasterRCNN, MaskRCNN
from mmseg.models import EncoderDecoder
from torch.nn.modules.utils import _pair

from swin_mm.engine.config import nested_dicts
from swin_mm.engine.export.backbone import feature_maps
from swin_mm.engine.export.detector import add_detector
from swin_mm.engine.export.net import Net, Value, building, stock_type
from swin_mm.engine.export.segmentor import add_segmentor
from swin_mm.engine.trained import Trained


def describe(trained: Trained, backbone_only: bool) -> dict[str, Any]:
    """What a program needs in order to feed the file, and to read its results."""
    options = trained.cfg.model.get("data_preprocessor") or {}
    is_flipped = options.get("bgr_to_rgb") or options.get("rgb_to_bgr")  # files are read as BGR
    metadata = {
        "channel_order": "RGB" if is_flipped else "BGR",
        "mean": options.get("mean") or [0.0],
        "std": options.get("std") or [1.0],
    }
    for step in nested_dicts(trained.cfg.get("test_dataloader")):
        if scale := step.get("scale"):
            metadata |= {"scale": _pair(scale), "keep_ratio": bool(step.get("keep_ratio"))}
    keys = ["value_range", *(() if backbone_only else ("classes", "palette", "category_ids"))]
    return metadata | {
        key: trained.dataset_meta[key] for key in keys if key in trained.dataset_meta
    }


def to_onnx(model: Any, backbone_only: bool, metadata: dict[str, Any]) -> bytes:
    with building(model) as net:
        if backbone_only:
            _add_backbone(net, model.backbone, _images(net, model, "batch"))
        elif stock_type(model) is EncoderDecoder:
            add_segmentor(net, model, _images(net, model, "batch"))
        elif stock_type(model) in (MaskRCNN, FasterRCNN, CascadeRCNN):
            add_detector(net, model, _images(net, model, 1))
        else:
            known = "UperNet, Mask R-CNN and Cascade Mask R-CNN"
            net.refuse(model, f"is {type(model).__name__}, and export covers {known}")
    return net.serialise({key: json.dumps(value) for key, value in metadata.items()})


def _images(net: Net, model: Any, batch: int | str) -> Value:
    channels = getattr(model.backbone, "in_channels", 3)
    return net.input("images", (batch, channels, "height", "width"))


def _add_backbone(net: Net, backbone: Any, images: Value) -> None:
    maps = feature_maps(net, backbone, images)
    for index, x in zip(sorted(backbone.out_indices), maps, strict=True):
        shape = ("batch", backbone.num_features[index], f"height{index}", f"width{index}")
        net.output(f"stage{index}", x, shape)
