"""PyTorch's and mmcv's layers in ONNX's operators."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from mmcv.cnn import ConvModule
from mmengine.model.utils import _BatchNormXd
from torch import nn
from torch.nn.modules.utils import _pair

from swin_mm.engine.export.net import Net, Value, stock_type


def apply(net: Net, layer: Any, x: Value) -> Value:
    if (translate := _LAYERS.get(stock_type(layer))) is None:
        net.refuse(layer, f"is {type(layer).__name__}, a layer that export does not know")
    return translate(net, layer, x)


def apply_all(net: Net, layers: Iterable[Any], x: Value) -> Value:
    for layer in layers:
        x = apply(net, layer, x)
    return x


def pad_to_multiple(net: Net, images: Value, multiple: int, fill: float = 0.0) -> Value:
    bottom, right = (net.Mod(-side, multiple) for side in net.size(images))
    return net.Pad(images, net.vector(0, 0, 0, 0, 0, 0, bottom, right), float(fill))


def resize(net: Net, x: Value, like: Value, mode: str, align_corners: bool | None = None) -> Value:
    """`F.interpolate` to the height and width of `like`."""
    positions = "align_corners" if align_corners else "half_pixel"
    return net.Resize(
        *(x, None, None, net.Concat(net.Shape(x, end=2), net.Shape(like, start=2), axis=0)),
        mode=mode.removeprefix("bi"),
        coordinate_transformation_mode="asymmetric" if mode == "nearest" else positions,
        nearest_mode="floor",
    )


def _convolution(net: Net, layer: Any, x: Value) -> Value:
    if layer.padding_mode != "zeros" or isinstance(layer.padding, str):
        net.refuse(layer, "pads in another way than with a given number of zeros")
    options = {"output_padding": layer.output_padding} if layer.transposed else {}
    return (net.ConvTranspose if layer.transposed else net.Conv)(
        *(x, net.weight(layer, "weight"), net.weight(layer, "bias")),
        kernel_shape=layer.kernel_size,
        strides=layer.stride,
        pads=2 * layer.padding,
        dilations=layer.dilation,
        group=layer.groups,
        **options,
    )


def _conv_module(net: Net, module: Any, x: Value) -> Value:
    steps = {
        "conv": [*([module.padding_layer] if module.with_explicit_padding else []), module.conv],
        "norm": [module.norm] if module.with_norm else [],
        "act": [module.activate] if module.with_activation else [],
    }
    return apply_all(net, (layer for step in module.order for layer in steps[step]), x)


def _linear(net: Net, layer: Any, x: Value) -> Value:
    x = net.MatMul(x, net.weight(layer, "weight", layer.weight.T))
    return x if layer.bias is None else x + net.weight(layer, "bias")


def _gain_and_bias(net: Net, norm: Any, channels: int) -> tuple[Value, Value]:
    gain = torch.ones(channels) if norm.weight is None else norm.weight
    bias = torch.zeros(channels) if norm.bias is None else norm.bias
    return net.weight(norm, "weight", gain), net.weight(norm, "bias", bias)


def _layer_norm(net: Net, norm: Any, x: Value) -> Value:
    weights = _gain_and_bias(net, norm, norm.normalized_shape[-1])
    return net.LayerNormalization(x, *weights, epsilon=norm.eps)


def _batch_norm(net: Net, norm: Any, x: Value) -> Value:
    if norm.running_mean is None:
        net.refuse(norm, "keeps no running statistics")
    statistics = net.weight(norm, "running_mean"), net.weight(norm, "running_var")
    weights = _gain_and_bias(net, norm, norm.num_features)
    return net.BatchNormalization(x, *weights, *statistics, epsilon=norm.eps)


def _group_norm(net: Net, norm: Any, x: Value) -> Value:
    height, width = net.size(x)
    members = norm.num_channels // norm.num_groups
    groups = net.Reshape(x, net.vector(0, norm.num_groups, height * width * members))
    unchanged = [1.0] * norm.num_groups, [0.0] * norm.num_groups
    groups = net.InstanceNormalization(groups, *unchanged, epsilon=norm.eps)
    gain, bias = (net.Unsqueeze(w, [1, 2]) for w in _gain_and_bias(net, norm, norm.num_channels))
    return net.Reshape(groups, net.Shape(x)) * gain + bias


def _adaptive_average_pool(net: Net, pool: Any, x: Value) -> Value:
    """Two matrix products, since ONNX's pooling has a fixed kernel."""

    def averages(bins: int, length: Value) -> Value:
        """[bins, length]: each bin takes every cell that it overlaps."""
        cells = net.count_to(length) * bins
        starts = net.Unsqueeze(net.Mul(list(range(bins)), length), [1])
        overlaps = net.And(net.Greater(cells + bins, starts), net.Less(cells, starts + length))
        shares = net.as_float(overlaps)
        return shares / net.ReduceSum(shares, [1])

    rows, columns = map(averages, _pair(pool.output_size), net.size(x))
    return net.MatMul(rows, net.MatMul(x, net.Transpose(columns)))


_LAYERS: dict[type, Callable[[Net, Any, Value], Value]] = {
    nn.Sequential: apply_all,
    ConvModule: _conv_module,
    nn.Conv2d: _convolution,
    nn.ConvTranspose2d: _convolution,
    nn.Linear: _linear,
    nn.LayerNorm: _layer_norm,
    nn.BatchNorm2d: _batch_norm,
    _BatchNormXd: _batch_norm,  # what mmengine turns SyncBN into
    nn.GroupNorm: _group_norm,
    nn.AdaptiveAvgPool2d: _adaptive_average_pool,
    nn.ReLU: lambda net, _, x: net.Relu(x),
    nn.LeakyReLU: lambda net, layer, x: net.LeakyRelu(x, alpha=float(layer.negative_slope)),
    nn.SiLU: lambda net, _, x: x * net.Sigmoid(x),
    nn.GELU: lambda net, layer, x: net.Gelu(x, approximate=layer.approximate),
    nn.Dropout: lambda net, _, x: x,
    nn.Identity: lambda net, _, x: x,
}
