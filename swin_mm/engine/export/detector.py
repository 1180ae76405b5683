"""Mask R-CNN and Cascade Mask R-CNN in ONNX's operators, for one image."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet import models
from mmdet.models.task_modules import AnchorGenerator
from torch import nn

from swin_mm.engine.export.backbone import feature_maps
from swin_mm.engine.export.boxes import decode, limit, paste, pool, sides, suppress
from swin_mm.engine.export.layers import apply, apply_all, pad_to_multiple, resize
from swin_mm.engine.export.net import Net, Value, stock_type

SCORE_THRESHOLD = "score_threshold"  # a constant in the file, which the check overrides

_BOX_HEADS = (models.ConvFCBBoxHead, models.Shared2FCBBoxHead, models.Shared4Conv1FCBBoxHead)


def add_detector(net: Net, model: Any, images: Value) -> None:
    roi_head, preprocessor = model.roi_head, model.data_preprocessor
    net.require(preprocessor, models.DetDataPreprocessor)
    net.require(roi_head, models.StandardRoIHead, models.CascadeRoIHead)
    if roi_head.with_shared_head:
        net.refuse(roi_head.shared_head, "is not part of Mask R-CNN with an FPN")

    height, width = net.size(images)
    far_corner = net.as_float(net.vector(width, height, width, height))
    padded = pad_to_multiple(net, images, preprocessor.pad_size_divisor, preprocessor.pad_value)
    maps = feature_maps(net, model.backbone, padded)
    if model.with_neck:
        maps = _pyramid(net, model.neck, maps)
    proposals = _propose(net, model.rpn_head, maps, far_corner)
    boxes, scores, labels = _detect(net, roi_head, maps, proposals, far_corner)
    net.output("boxes", boxes, ("objects", 4))
    net.output("scores", scores, ("objects",))
    net.output("labels", labels, ("objects",))
    if roi_head.with_mask:
        if (threshold := roi_head.test_cfg.mask_thr_binary) < 0:
            net.refuse(roi_head, "is tested with a negative mask_thr_binary, for grey masks")
        small = _small_masks(net, roi_head, maps, boxes, labels)
        masks = paste(net, small, boxes, height, width, threshold)
        net.output("masks", masks, ("objects", "height", "width"))


def _pyramid(net: Net, neck: Any, maps: Sequence[Value]) -> list[Value]:
    net.require(neck, models.FPN)
    if neck.add_extra_convs or neck.upsample_cfg != {"mode": "nearest"}:
        net.refuse(neck, "sets add_extra_convs or upsample_cfg")
    used = maps[neck.start_level : neck.backbone_end_level]
    merged = [apply(net, conv, x) for conv, x in zip(neck.lateral_convs, used, strict=True)]
    for level in reversed(range(len(merged) - 1)):
        merged[level] = merged[level] + resize(net, merged[level + 1], merged[level], "nearest")
    levels = [apply(net, conv, x) for conv, x in zip(neck.fpn_convs, merged, strict=True)]
    while len(levels) < neck.num_outs:
        levels.append(net.MaxPool(levels[-1], kernel_shape=[1, 1], strides=[2, 2]))
    return levels


def _propose(net: Net, head: Any, maps: Sequence[Value], far_corner: Value) -> Value:
    net.require(head, models.RPNHead)
    if stock_type(head.prior_generator) is not AnchorGenerator or not head.use_sigmoid_cls:
        net.refuse(head, "has another anchor generator than AnchorGenerator, or no sigmoid")
    by_level = [_best_anchors(net, head, x, level) for level, x in enumerate(maps)]
    anchors, deltas, scores, levels = (
        net.Concat(*parts, axis=0) for parts in zip(*by_level, strict=True)
    )
    boxes = decode(net, head, anchors, deltas, far_corner)
    shorter_sides = net.ReduceMin(sides(net, boxes), [1], keepdims=0)
    is_large = net.Greater(shorter_sides, float(head.test_cfg.get("min_bbox_size", -1)))
    large = net.indices_where(is_large)
    boxes, scores, levels = (net.Gather(x, large) for x in (boxes, scores, levels))
    return net.Gather(boxes, suppress(net, head, boxes, scores, levels))


def _best_anchors(net: Net, head: Any, x: Value, level: int) -> tuple[Value, ...]:
    """Their boxes, deltas, scores and level."""
    hidden = net.Relu(apply(net, head.rpn_conv, x))
    logits, deltas = (
        net.Reshape(net.Transpose(apply(net, conv, hidden), perm=[0, 2, 3, 1]), shape)
        for conv, shape in ((head.rpn_cls, [-1]), (head.rpn_reg, [-1, 4]))
    )
    # ONNX Runtime's Sigmoid is too coarse near 0 to rank by.
    scores = net.Reciprocal(net.Exp(-logits) + 1.0)
    count = net.Min(net.Shape(scores), limit(head.test_cfg, "nms_pre"))
    scores, best = net.TopK(scores, count, _outputs=2)

    shapes = head.prior_generator.base_anchors[level]
    cells, width = net.Unsqueeze(best / len(shapes), [1]), net.length(x, 3)
    places = net.Concat(*2 * [net.Mod(cells, width), cells / width], axis=1)
    offsets = net.as_float(places) * (2 * list(map(float, head.prior_generator.strides[level])))
    anchors = net.Gather(net.weight(head, f"anchors{level}", shapes), net.Mod(best, len(shapes)))
    return anchors + offsets, net.Gather(deltas, best), scores, best * 0 + level


def _detect(
    net: Net, roi_head: Any, maps: Sequence[Value], boxes: Value, far_corner: Value
) -> list[Value]:
    """Boxes, scores and labels, best first."""

    def regress(head: Any, deltas: Value, rows: Value, labels: Value) -> Value:
        own = rows if head.reg_class_agnostic else rows * head.num_classes + labels
        own_deltas = net.Gather(net.Reshape(deltas, [-1, 4]), own)
        return decode(net, head, net.Gather(boxes, rows), own_deltas, far_corner)

    def foreground(by_class: Value) -> Value:
        return net.Slice(by_class, [0], [-1], [1])

    stages = _stages(roi_head.bbox_roi_extractor, roi_head.bbox_head)
    all_logits = []
    for extractor, head in stages:
        logits, deltas = _box_head(net, head, pool(net, extractor, maps, boxes))
        all_logits.append(logits)
        if len(all_logits) < len(stages):
            likeliest = net.ArgMax(foreground(logits), axis=1, keepdims=0)
            boxes = regress(head, deltas, net.count_to(net.length(boxes)), likeliest)

    scores = net.Reshape(foreground(net.Softmax(_mean(all_logits))), [-1])
    threshold = net.constant(SCORE_THRESHOLD, torch.tensor(float(roi_head.test_cfg.score_thr)))
    passed = net.indices_where(net.Greater(scores, threshold))
    scores, labels = net.Gather(scores, passed), net.Mod(passed, head.num_classes)
    boxes = regress(head, deltas, passed / head.num_classes, labels)
    kept = suppress(net, roi_head, boxes, scores, labels)
    return [net.Gather(x, kept) for x in (boxes, scores, labels)]


def _box_head(net: Net, head: Any, x: Value) -> tuple[Value, Value]:
    """Logits and deltas."""
    net.require(head, *_BOX_HEADS)
    if head.with_avg_pool or head.custom_cls_channels or not (head.with_cls and head.with_reg):
        net.refuse(head, "pools its input, scores without a softmax, or lacks a branch")

    def branch(convs: Any, fcs: Any, x: Value) -> Value:
        x = apply_all(net, convs, x)
        for fc in fcs:
            x = net.Relu(apply(net, fc, net.Flatten(x)))
        return x

    x = branch(head.shared_convs, head.shared_fcs, x)
    logits = apply(net, head.fc_cls, net.Flatten(branch(head.cls_convs, head.cls_fcs, x)))
    return logits, apply(net, head.fc_reg, net.Flatten(branch(head.reg_convs, head.reg_fcs, x)))


def _small_masks(
    net: Net, roi_head: Any, maps: Sequence[Value], boxes: Value, labels: Value
) -> Value:
    """[objects, size, size]: the probabilities within each box."""
    probabilities = []
    for extractor, head in _stages(roi_head.mask_roi_extractor, roi_head.mask_head):
        net.require(head, models.FCNMaskHead)
        x = apply_all(net, head.convs, pool(net, extractor, maps, boxes))
        if head.upsample is not None:
            x = net.Relu(apply(net, head.upsample, x))  # only the deconvolution is a known layer
        logits = apply(net, head.conv_logits, x)
        own = net.count_to(net.length(boxes))
        if not head.class_agnostic:
            own = own * head.num_classes + labels
        planes = net.Reshape(logits, net.vector(-1, *net.size(logits)))
        probabilities.append(net.Sigmoid(net.Gather(planes, own)))
    return _mean(probabilities)


def _stages(extractors: Any, heads: Any) -> list[tuple[Any, Any]]:
    if isinstance(heads, nn.ModuleList):
        return list(zip(extractors, heads, strict=True))
    return [(extractors, heads)]


def _mean(values: Sequence[Value]) -> Value:
    first, *others = values
    return sum(others, first) / float(len(values)) if others else first
