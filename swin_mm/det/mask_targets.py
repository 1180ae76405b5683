"""A mask head's targets, without a copy of the whole mask for each box."""

from typing import Any

import torch
from mmcv.ops import roi_align
from mmdet.models.task_modules import SamplingResult
from mmdet.structures import DetDataSample
from mmdet.structures.mask import BitmapMasks
from mmdet.structures.mask.mask_target import mask_target_single
from mmengine.structures import InstanceData
from torch import Tensor
from torch.nn.modules.utils import _pair

# More than the rounding error of RoIAlign's sums and of its samples' positions.
_DOUBT = 2e-4


def mask_targets(samples: list[SamplingResult], objects: list[InstanceData], cfg: Any) -> Tensor:
    """What `FCNMaskHead.get_targets` returns for the same arguments."""
    return torch.cat(
        [
            _image_targets(sample.pos_priors, sample.pos_assigned_gt_inds, image, cfg)
            for sample, image in zip(samples, objects, strict=True)
        ]
    )


def with_uploaded_masks(sample: DetDataSample) -> DetDataSample:
    """A shallow copy, from which several stages make targets without each uploading the masks."""
    objects = sample.gt_instances
    if not isinstance(objects.get("masks"), BitmapMasks):
        return sample
    objects = objects.clone()
    objects.uploaded_masks = _uploaded_masks(objects, objects.bboxes.device)
    sample = sample.clone()
    sample.gt_instances = objects
    return sample


def _uploaded_masks(objects: InstanceData, device: torch.device) -> Tensor:
    if "uploaded_masks" in objects:
        return objects.uploaded_masks
    return torch.from_numpy(objects.masks.masks).to(device, non_blocking=True)


def _image_targets(boxes: Tensor, owners: Tensor, objects: InstanceData, cfg: Any) -> Tensor:
    masks = objects.masks
    if not (isinstance(masks, BitmapMasks) and len(boxes)) or cfg.get("soft_mask_target"):
        return mask_target_single(boxes, owners, masks, cfg)

    size, bitmaps = _pair(cfg.mask_size), _uploaded_masks(objects, boxes.device)
    boxes = boxes.clamp(min=0)
    boxes[:, 0::2].clamp_(max=masks.width)
    boxes[:, 1::2].clamp_(max=masks.height)
    if not boxes.is_cpu:
        return (_roi_align(bitmaps, owners, boxes, size) >= 0.5).float()

    with torch.autocast("cpu", enabled=False):
        shares = _covered_shares(bitmaps, owners, boxes, size)
    # A bin that is half covered falls either way by rounding, so there RoIAlign decides.
    doubtful = ((shares - 0.5).abs() < _DOUBT).flatten(1).any(1)
    if doubtful.any():
        shares[doubtful] = _roi_align(bitmaps, owners[doubtful], boxes[doubtful], size)
    return (shares >= 0.5).float()


def _roi_align(bitmaps: Tensor, owners: Tensor, boxes: Tensor, size: tuple[int, int]) -> Tensor:
    if len(bitmaps) > len(boxes):
        bitmaps, owners = bitmaps[owners], torch.arange(len(boxes), device=boxes.device)
    rois = torch.cat([owners[:, None], boxes], dim=1)
    return roi_align(bitmaps[:, None].to(rois.dtype), rois, size, 1.0, 0, "avg", True)[:, 0]


def _covered_shares(
    bitmaps: Tensor, owners: Tensor, boxes: Tensor, size: tuple[int, int]
) -> Tensor:
    """`_roi_align` to rounding, as two matrix products with the pixels in each box."""
    rows = _weights(boxes[:, 1], boxes[:, 3], size[0], bitmaps.shape[1])
    columns = _weights(boxes[:, 0], boxes[:, 2], size[1], bitmaps.shape[2])
    return torch.stack(
        [
            down @ bitmaps[owner, ys, xs].to(boxes.dtype) @ across.T
            for owner, (ys, down), (xs, across) in zip(owners.tolist(), rows, columns, strict=True)
        ]
    )


def _weights(low: Tensor, high: Tensor, bins: int, limit: int) -> list[tuple[slice, Tensor]]:
    """For each box, along one axis: the pixels that it reads, and their weights [bins, pixels]."""
    start, end = low[:, None, None] - 0.5, high[:, None, None] - 0.5
    side = (end - start) / bins
    samples = side.ceil().clamp(min=1)
    steps = torch.arange(int(samples.max()))
    share = ((steps < samples) & (side > 0)) / samples
    offsets = (steps.minimum(samples - 1) + 0.5) * side / samples
    points = (start + torch.arange(bins)[:, None] * side + offsets).clamp(0, limit - 1)

    pixels = points.long()
    firsts = pixels.amin((1, 2))
    pixels -= firsts[:, None, None]
    lengths = pixels.amax((1, 2)) + 2
    weights = points.new_zeros(len(low), bins, int(lengths.max()))
    weights.scatter_add_(2, pixels, (1 - points.frac()) * share)
    weights.scatter_add_(2, pixels + 1, points.frac() * share)
    lengths = lengths.minimum(limit - firsts)
    return [
        (slice(first, first + length), box_weights[:, :length])
        for first, length, box_weights in zip(
            firsts.tolist(), lengths.tolist(), weights, strict=True
        )
    ]
