"""The fast 3×3 convolution, against torch's own in float64."""

import random

import pytest
import torch
import torch.nn.functional as F

from swin_mm.layers import FastConv2d
from swin_mm.ops import conv


def results(function, x, weight, bias):
    inputs = [t if t is None else t.detach().requires_grad_() for t in (x, weight, bias)]
    output = function(*inputs)
    grad = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    output.mul_(2).backward(grad.to(output.dtype))  # in place, as activations are
    return [output.detach(), *(t.grad for t in inputs if t is not None)]


def assert_matches_torch(function, x, weight, bias, tolerance):
    exact = [t if t is None else t.double() for t in (x, weight, bias)]
    expected = results(lambda *given: F.conv2d(*given, padding=1), *exact)
    for found, wanted in zip(results(function, x, weight, bias), expected, strict=True):
        limit = tolerance * wanted.abs().max()
        torch.testing.assert_close(found.double(), wanted, rtol=0, atol=limit)


@pytest.fixture
def always_winograd(monkeypatch):
    monkeypatch.setattr(conv, "_suits_winograd", lambda x, weight: True)


@pytest.mark.parametrize("seed", range(12))
def test_any_shape_matches_torch(seed, always_winograd):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shapes = [(1, 1, 1), (150, 7, 7), (40, 14, 14), (1, 3, 1100), (2, 131, 90), (1, 2100, 2)]
    batch, height, width = shapes[seed % len(shapes)]
    inputs, outputs = rng.randint(1, 20), rng.randint(1, 20)
    layout = rng.choice([torch.channels_last, torch.contiguous_format])
    x = torch.randn(batch, inputs, height, width).contiguous(memory_format=layout)
    weight = torch.randn(outputs, inputs, 3, 3).contiguous(memory_format=layout)
    bias = torch.randn(outputs) if seed % 3 else None
    assert_matches_torch(conv.conv3x3, x, weight, bias, 1e-5)


def test_autocast_gives_bfloat16():
    x, weight = torch.randn(256, 128, 1, 1), torch.randn(128, 128, 3, 3)
    assert conv._suits_winograd(x, weight)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(conv.conv3x3(x, weight), F.conv2d(x, weight, padding=1))


def test_a_layer_of_a_real_size_trains_after_inference():
    layer, x = FastConv2d(256, 128, 3, padding=1), torch.randn(1, 256, 62, 65).relu()
    assert conv._suits_winograd(x, layer.weight)
    with torch.inference_mode():
        assert layer(x).is_contiguous()  # mmcv's RoIAlign misreads any other layout
        torch.testing.assert_close(layer(x), F.conv2d(x, layer.weight, layer.bias, padding=1))
    assert_matches_torch(conv.conv3x3, x, layer.weight, layer.bias, 1e-5)
