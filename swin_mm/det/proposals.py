"""From an RPN's outputs to its proposals, for a whole batch at once."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.models.task_modules import DeltaXYWHBBoxCoder
from mmengine.structures import InstanceData
from torch import Tensor

from swin_mm.backbone.paths import runs_on_kernels
from swin_mm.ops.nms import group_survivors


def are_usual_settings(coder: Any, cfg: Any) -> bool:
    nms = {"type": "nms", **(cfg.get("nms") or {})}
    return (
        type(coder) is DeltaXYWHBBoxCoder
        and not coder.use_box_type
        and (nms.keys(), nms["type"]) == ({"type", "iou_threshold"}, "nms")
        and cfg.get("nms_pre", -1) > 0
        and (cfg.get("max_per_img") or -1) > 0
    )


def proposals(
    logits: Sequence[Tensor],
    deltas: Sequence[Tensor],
    anchors: Tensor,
    image_shapes: Sequence[Sequence[int]],
    coder: DeltaXYWHBBoxCoder,
    cfg: Any,
) -> list[InstanceData]:
    """What `RPNHead.predict_by_feat` makes of each level's `logits` and `deltas`."""
    scores = _by_anchor(logits).sigmoid()
    counts = [level.shape[1:].numel() for level in logits]
    sizes = [min(count, cfg.nms_pre) for count in counts]
    best = _best_of_each_level(scores, counts, sizes)
    scores = scores.gather(1, best)
    moves = _by_anchor(deltas).unflatten(1, (-1, 4)).take_along_dim(best[..., None], 1)
    boxes = coder.decode(anchors[best.flatten()], moves.flatten(0, 1)).view_as(moves)
    if coder.clip_border:
        limits = torch.tensor([[shape[1], shape[0]] * 2 for shape in image_shapes]).float()
        boxes = boxes.clamp_(min=0).minimum(limits.to(boxes.device, non_blocking=True)[:, None])

    kept = _survivors(boxes, sizes, cfg)
    scores, order = scores.where(kept, -1).sort(descending=True, stable=True)
    boxes = boxes.take_along_dim(order[:, : cfg.max_per_img, None], 1)
    labels = order.new_zeros(boxes.shape[:2])
    return [
        InstanceData(bboxes=boxes[i, :count], scores=scores[i, :count], labels=labels[i, :count])
        for i, count in enumerate(kept.sum(1).clamp(max=cfg.max_per_img).tolist())
    ]


def _by_anchor(maps: Sequence[Tensor]) -> Tensor:
    return torch.cat([level.detach().permute(0, 2, 3, 1).flatten(1) for level in maps], 1).float()


def _best_of_each_level(scores: Tensor, counts: list[int], sizes: list[int]) -> Tensor:
    """The indices [B, sum(sizes)] in `scores` [B, sum(counts)] of each level's best, in order."""
    # A sort puts the first of equal scores first, and topk any. So the keys end with the position,
    # after the score's bits: those of positive floats are in the order of their values.
    positions = torch.arange(scores.shape[1], device=scores.device)
    keys = positions.sub(scores.view(torch.int32), alpha=2**32).split(counts, dim=1)
    best = [level.topk(size, largest=False).values for level, size in zip(keys, sizes, strict=True)]
    return torch.cat(best, dim=1) % 2**32


def _survivors(boxes: Tensor, sizes: list[int], cfg: Any) -> Tensor:
    smallest = cfg.get("min_bbox_size", -1)
    usable = (boxes[..., 2:] - boxes[..., :2] > smallest).all(2)
    if smallest < 0:
        usable.fill_(True)
    # mmcv moves the levels apart, which rounds the boxes. That decides IoUs near the threshold.
    levels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    gaps = boxes.where(usable[..., None], 0).amax((1, 2), keepdim=True) + 1
    boxes = boxes + gaps * levels.to(boxes.device, non_blocking=True)[:, None]

    arguments = (boxes, usable, sizes, cfg.nms["iou_threshold"], cfg.max_per_img)
    if runs_on_kernels(boxes, are_required=False):
        from swin_mm.ops.kernels import nms  # torch comes with Triton only on Linux

        if max(sizes) <= nms.LARGEST_GROUP:
            return nms.group_survivors(*arguments)
    return group_survivors(*arguments)
