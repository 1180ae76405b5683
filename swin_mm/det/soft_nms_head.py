"""A box head whose Soft-NMS stops early."""

import math
from typing import Any

import torch
from mmdet.registry import MODELS
from mmengine.config import ConfigDict
from torch import Tensor

from swin_mm.det.bbox_head import FastBBoxHead
from swin_mm.ops.soft_nms import soft_nms


@MODELS.register_module()
class SoftNMSBBoxHead(FastBBoxHead):
    """`ConvFCBBoxHead`'s weights and detections.

    Stock rescores every box of every class, up to 80,000, and then keeps `max_per_img` of them.
    This head stops when it has that many.
    """

    def predict_by_feat(self, *args: Any, rcnn_test_cfg: Any = None, **kwargs: Any) -> Any:
        cfg = rcnn_test_cfg
        is_soft = cfg and cfg.nms and cfg.nms.get("type") == "soft_nms"
        if is_soft and cfg.max_per_img > 0 and not cfg.nms.get("offset"):
            # mmcv's batched_nms takes a function as the type, and splits by class above split_thr.
            nms = {**cfg.nms, "type": _first_boxes, "limit": cfg.max_per_img, "split_thr": math.inf}
            cfg = ConfigDict({**cfg, "nms": nms})
        return super().predict_by_feat(*args, rcnn_test_cfg=cfg, **kwargs)


def _first_boxes(
    boxes: Tensor,
    scores: Tensor,
    limit: int,
    iou_threshold: float = 0.3,
    sigma: float = 0.5,
    min_score: float = 1e-3,
    method: str = "linear",
    offset: int = 0,
) -> tuple[Tensor, Tensor]:
    """The first `limit` results of `mmcv.ops.soft_nms`, whose defaults these are."""
    # On the CPU, as in mmcv: a GPU would wait for the host at every box.
    found = soft_nms(boxes.cpu(), scores.cpu(), method, iou_threshold, sigma, min_score, limit)
    kept, kept_scores = (tensor.to(boxes.device) for tensor in found)
    return torch.cat([boxes[kept], kept_scores[:, None]], dim=1), kept
