"""UperNet in ONNX's operators."""

from typing import Any

from mmseg.models import SegDataPreProcessor, UPerHead

from swin_mm.engine.export.backbone import feature_maps
from swin_mm.engine.export.layers import apply, resize
from swin_mm.engine.export.net import INT, Net, Value


def add_segmentor(net: Net, model: Any, images: Value) -> None:
    head = model.decode_head
    net.require(head, UPerHead)
    net.require(model.data_preprocessor, SegDataPreProcessor)
    if model.with_neck:
        net.refuse(model.neck, "is not part of UperNet")
    if model.data_preprocessor.test_cfg:
        net.refuse(model.data_preprocessor, "pads test images. Set its test_cfg to None")
    if (model.test_cfg or {}).get("mode") == "slide":
        net.refuse(model, "tests in sliding windows. Set its test_cfg.mode to 'whole'")

    maps = feature_maps(net, model.backbone, images)
    coarse = _decode(net, head, [maps[index] for index in head.in_index])
    logits = resize(net, coarse, images, "bilinear", head.align_corners)
    if head.out_channels == 1:
        logits = net.Sigmoid(logits)  # as in mmseg's seg_logits
        labels = net.Cast(net.Greater(net.Squeeze(logits, [1]), float(head.threshold)), to=INT)
    else:
        labels = net.ArgMax(logits, axis=1, keepdims=0)
    net.output("logits", logits, ("batch", head.out_channels, "height", "width"))
    net.output("labels", labels, ("batch", "height", "width"))


def _decode(net: Net, head: Any, maps: list[Value]) -> Value:
    def scaled(x: Value, like: Value) -> Value:
        return resize(net, x, like, "bilinear", head.align_corners)

    top = maps[-1]
    pooled = [scaled(apply(net, branch, top), top) for branch in head.psp_modules]
    merged = apply(net, head.bottleneck, net.Concat(top, *pooled, axis=1))
    pyramid = [merged]
    for level in reversed(range(len(maps) - 1)):
        merged = apply(net, head.lateral_convs[level], maps[level]) + scaled(merged, maps[level])
        pyramid.insert(0, apply(net, head.fpn_convs[level], merged))
    finest, *coarser = pyramid
    stacked = net.Concat(finest, *(scaled(level, finest) for level in coarser), axis=1)
    return apply(net, head.conv_seg, apply(net, head.fpn_bottleneck, stacked))
