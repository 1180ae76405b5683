"""What detectors do with boxes [N, 4], in ONNX's operators. N may be 0."""

import math
from collections.abc import Sequence
from typing import Any

from mmcv.ops import RoIAlign
from mmdet.models import SingleRoIExtractor
from mmdet.models.task_modules import DeltaXYWHBBoxCoder

from swin_mm.engine.export.net import INT, Net, Value, stock_type

_MOST_GROWTH = math.log(1000 / 16)  # the default of mmdet's decoder, which no head changes
_NO_LIMIT = 2**31 - 1


def halves(net: Net, boxes: Value) -> tuple[Value, Value]:
    return net.Slice(boxes, [0], [2], [1]), net.Slice(boxes, [2], [4], [1])


def sides(net: Net, boxes: Value) -> Value:
    near, far = halves(net, boxes)
    return far - near


def limit(cfg: Any, key: str) -> int:
    return cfg[key] if cfg.get(key, -1) > 0 else _NO_LIMIT


def decode(net: Net, head: Any, boxes: Value, deltas: Value, far_corner: Value) -> Value:
    coder = head.bbox_coder
    if stock_type(coder) is not DeltaXYWHBBoxCoder or coder.add_ctr_clamp:
        net.refuse(head, "has another box coder than a plain DeltaXYWHBBoxCoder")
    stds, means = ([float(number) for number in four] for four in (coder.stds, coder.means))
    moves, growths = halves(net, deltas * stds + means)
    near, far = halves(net, boxes)
    size = far - near
    centres = (near + far) * 0.5 + size * moves
    reach = size * net.Exp(net.Clip(growths, -_MOST_GROWTH, _MOST_GROWTH)) * 0.5
    moved = net.Concat(centres - reach, centres + reach, axis=1)
    return net.Min(net.Relu(moved), far_corner) if coder.clip_border else moved


def suppress(net: Net, head: Any, boxes: Value, scores: Value, groups: Value) -> Value:
    """The indices that NMS keeps within each group, best first, by `head`'s test settings."""
    nms = head.test_cfg.get("nms") or {"type": None}
    options = nms.keys() - {"type", "iou_threshold", "class_agnostic", "split_thr"}
    if nms.get("type", "nms") != "nms" or options or "iou_threshold" not in nms:
        net.refuse(head, f"is tested with nms={dict(nms)}, and ONNX has plain NMS only")
    if not nms.get("class_agnostic"):
        apart = net.ReduceMax(boxes, keepdims=0) + 1.0
        boxes = boxes + net.Unsqueeze(net.as_float(groups), [1]) * apart
    rows = net.NonMaxSuppression(
        *(net.Unsqueeze(boxes, [0]), net.Unsqueeze(scores, [0, 1])),
        *([limit(head.test_cfg, "max_per_img")], [float(nms["iou_threshold"])]),
    )
    return net.Gather(rows, 2, axis=1)  # each row is (image, class, box)


def pool(net: Net, extractor: Any, maps: Sequence[Value], boxes: Value) -> Value:
    """[N, C, size, size]: each box's features, from the level that suits its size."""
    net.require(extractor, SingleRoIExtractor)
    box_sides = sides(net, boxes)
    scales = net.Sqrt(net.Gather(box_sides, 0, axis=1) * net.Gather(box_sides, 1, axis=1))
    ratios = net.Unsqueeze(scales / float(extractor.finest_scale) + 1e-6, [1])
    steps = [2.0**level for level in range(1, extractor.num_inputs)]
    is_past = net.Cast(net.GreaterOrEqual(ratios, [*steps, math.inf]), to=INT)
    levels = net.ReduceSum(is_past, [1], keepdims=0)

    parts, members = [], []
    for level, (features, layer) in enumerate(zip(maps, extractor.roi_layers, strict=False)):
        net.require(layer, RoIAlign)
        if layer.pool_mode != "avg":  # ONNX's maximum is over the corners, not over the samples
            net.refuse(layer, f"has pool_mode={layer.pool_mode!r}, and export needs 'avg'")
        members.append(net.indices_where(net.Equal(levels, level)))
        pooled = net.RoiAlign(
            *(features, net.Gather(boxes, members[-1]), members[-1] * 0),
            output_height=layer.output_size[0],
            output_width=layer.output_size[1],
            spatial_scale=layer.spatial_scale,
            sampling_ratio=layer.sampling_ratio,
            coordinate_transformation_mode="half_pixel" if layer.aligned else "output_half_pixel",
        )
        parts.append(pooled)
    numbers = net.count_to(net.length(boxes))
    in_given_order = net.ScatterElements(numbers, net.Concat(*members, axis=0), numbers)
    return net.Gather(net.Concat(*parts, axis=0), in_given_order)


def paste(
    net: Net, masks: Value, boxes: Value, height: Value, width: Value, threshold: float
) -> Value:
    """Probabilities [N, size, size] within the boxes → bool [N, height, width]."""
    left, top, right, bottom = (net.Gather(boxes, [edge], axis=1) for edge in range(4))
    rows = _stretch(net, top, bottom, net.length(masks, 1), height)
    columns = net.Transpose(_stretch(net, left, right, net.length(masks, 2), width), perm=[0, 2, 1])
    return net.GreaterOrEqual(net.MatMul(net.MatMul(rows, masks), columns), float(threshold))


def _stretch(net: Net, starts: Value, ends: Value, cells: Value, pixels: Value) -> Value:
    """[N, pixels, cells]: the bilinear weights that lay masks over their boxes, on one axis."""
    positions, centres = (net.as_float(net.count_to(count)) for count in (pixels, cells))
    shares = net.Where(net.Greater(ends, starts), (positions + 0.5 - starts) / (ends - starts), 0.5)
    distances = net.Abs(net.Unsqueeze(shares * net.as_float(cells) - 0.5, [2]) - centres)
    # mmdet pastes no further than this from a box.
    first, last = net.Floor(starts) - 1.0, net.Ceil(ends)
    is_near = net.And(net.GreaterOrEqual(positions, first), net.LessOrEqual(positions, last))
    return net.Relu(1.0 - distances) * net.Unsqueeze(net.as_float(is_near), [2])
