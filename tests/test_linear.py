"""Each matrix routine, whichever this processor would choose, against float64."""

import random

import pytest
import torch
import torch.nn.functional as F

from swin_mm.ops import linear

FP32, BF16 = torch.float32, torch.bfloat16
ROUTINES = [
    (FP32, "torch"),
    (FP32, "inner product"),
    (FP32, "convolution"),
    (BF16, "torch"),
    (BF16, "inner product"),
    (BF16, "widened"),
]


@pytest.fixture(params=ROUTINES, ids=str)
def dtype(request, monkeypatch):
    dtype, routine = request.param
    routines = linear._onednn_routines()
    if not routines or (request.param == (BF16, "inner product") and routines[BF16] != routine):
        pytest.skip("oneDNN cannot do this here")
    monkeypatch.setitem(routines, dtype, routine)
    monkeypatch.setattr(linear, "_FEWEST_ROWS", 20)
    return dtype


def assert_near(found, expected, dtype):
    tolerance = (1e-5 if dtype == FP32 else 1e-2) * expected.abs().max().clamp(min=1)
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=float(tolerance))


@pytest.mark.parametrize("seed", range(8))
def test_one_layer_takes_matrices_of_any_height(dtype, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    inputs, outputs = rng.choice([1, 9, 96, 4100]), rng.choice([1, 24, 100])
    weight, bias = torch.randn(inputs, outputs).to(dtype).T, torch.randn(outputs).to(dtype)
    layer = linear.Linear(weight if seed % 2 else weight.contiguous(), bias)
    total, expected_total = None, 0
    for rows in (rng.randint(2, 300), 1, 49, 49):
        x, grad = torch.randn(rows, inputs).to(dtype), torch.randn(rows, outputs).to(dtype)
        expected = F.linear(x.double(), weight.double(), bias.double())
        results = layer(x), layer(x, gelu=True), layer.input_gradient(grad)
        references = expected, F.gelu(expected), grad.double() @ weight.double()
        for found, reference in zip(results, references, strict=True):
            assert found.dtype == dtype and found.is_contiguous()
            assert_near(found, reference, dtype)
        total = linear.weight_gradient(grad, x, total)
        expected_total += grad.double().T @ x.double()
    assert total.dtype == FP32
    assert_near(total, expected_total, dtype)


@pytest.mark.parametrize("rows", [0, 1, 35])
def test_differentiable_linear_is_autocast_like_torchs(dtype, rows):
    torch.manual_seed(0)
    x, weight = torch.randn(2, rows, 48).requires_grad_(), torch.randn(20, 48).requires_grad_()
    results = []
    for multiply in (linear.differentiable_linear, F.linear):
        with torch.autocast("cpu", BF16, enabled=dtype == BF16):
            output = multiply(x, weight).mul_(2)
        results.append([output, *torch.autograd.grad(output.square().sum(), (x, weight))])
    for found, expected in zip(*results, strict=True):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        if rows:
            assert_near(found.detach(), expected.detach().double(), dtype)
        else:
            assert not found.any()
