"""The Triton kernels: on a GPU if there is one, and in Triton's interpreter otherwise."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from helpers import assert_same_results, backbone_pair, outputs_and_gradients, relative_error

from swin_mm import SwinBackbone
from swin_mm.backbone import paths
from swin_mm.errors import UserError

triton = pytest.importorskip("triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="no CUDA device")
ONE_STAGE = dict(embed_dims=64, depths=(2,), num_heads=(2,), out_indices=(0,))


@pytest.fixture(autouse=True)
def unwritten_memory_is_nan(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)  # also fills torch.empty
    yield
    torch.use_deterministic_algorithms(False)


def pair(**options):
    return [model.to(DEVICE) for model in backbone_pair("triton", **options)]


def images(*shape):
    return torch.randn(*shape, device=DEVICE)


@pytest.mark.parametrize(
    ("window", "size"), [(7, (1, 1)), (7, (28, 56)), (7, (37, 61)), (7, (3, 90)), (12, (50, 17))]
)
def test_values_and_gradients_match_mmdet(window, size):
    batch = 2 if window == 7 else 1
    models = pair(window_size=window, drop_path_rate=0.5 * (batch - 1), **ONE_STAGE)
    assert_same_results(*models, images(batch, 3, *size))


@pytest.mark.parametrize("seed", range(5))
def test_any_window_and_head_width_match_mmdet(seed, monkeypatch):
    from swin_mm.ops.kernels import attention, norm

    # Few programs, so that each walks several windows and rows.
    for module, name in [(attention, "_FORWARD"), (attention, "_BACKWARD"), (norm, "_BACKWARD")]:
        monkeypatch.setattr(module, f"{name}_PROGRAMS", 3)
    rng = random.Random(seed)
    heads, window = rng.randint(1, 2), [2, 3, 5, 8, 9][seed]
    options = dict(
        ONE_STAGE,
        embed_dims=heads * rng.choice([5, 16, 24, 40]),
        num_heads=(heads,),
        window_size=window,
        qkv_bias=rng.random() < 0.6,
        qk_scale=rng.choice([None, 0.4]),
        with_cp=rng.random() < 0.4,
        drop_path_rate=0.0,
    )
    size = [rng.randint(4 * window + 1, 8 * window) for _ in range(2)]
    assert_same_results(*pair(**options), images(1, 3, *size))


@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=needs_gpu)])
@pytest.mark.parametrize("window", [7, 12])
def test_half_precision_is_as_accurate_as_mmdets(dtype, window):
    ours, stock = pair(window_size=window, drop_path_rate=0.0, **ONE_STAGE)
    x = images(1, 3, 37, 45)
    exact = outputs_and_gradients(stock, x)
    assert relative_error(ours, x, dtype, exact) < 1.25 * relative_error(stock, x, dtype, exact)


@pytest.mark.parametrize("size", [(1, 1), (19, 38), (32, 16)])
def test_the_layers_between_blocks_match_mmdet(size):
    shape = dict(embed_dims=12, depths=(1, 1), num_heads=(1, 2), out_indices=(0, 1))
    assert_same_results(*pair(window_size=4, mlp_ratio=1, **shape), images(2, 3, *size))


def test_compiles_into_one_graph():
    ours, stock = pair(drop_path_rate=0.0, **ONE_STAGE)
    ours.compile(backend="aot_eager" if DEVICE == "cpu" else "inductor", fullgraph=True)
    assert_same_results(ours, stock, images(1, 3, 30, 20))


@needs_gpu
@pytest.mark.parametrize("window", [7, 12])
def test_swin_t_matches_mmdet_at_800_by_1333(window):
    assert_same_results(*pair(window_size=window), images(2, 3, 800, 1333))


@needs_gpu
@pytest.mark.parametrize("window", [7, 12])
def test_a_gpu_without_triton_matches_mmdet(window, monkeypatch):
    monkeypatch.setattr("swin_mm.backbone.paths._try_triton", lambda device: False)
    monkeypatch.setattr("swin_mm.ops.kernels.launch.Kernel.__call__", None)
    models = [model.cuda() for model in backbone_pair(window_size=window)]
    assert_same_results(*models, images(2, 3, 203, 317))


@needs_gpu
def test_offsets_past_32_bits():
    model = SwinBackbone(backend="triton", **ONE_STAGE).to(DEVICE).half().eval()
    x = images(1, 3, 2048, 2048).half()
    with torch.no_grad():  # 45 × 512² tokens × 192 values
        torch.testing.assert_close(
            model(x.expand(45, -1, -1, -1))[0][-1:], model(x)[0], atol=0.02, rtol=0
        )


@pytest.mark.parametrize("asked", ["1", "0", ""])
def test_auto_takes_the_kernels_only_when_asked(asked, monkeypatch):
    monkeypatch.setattr(paths, "_try_triton", lambda device: True)
    monkeypatch.setenv("SWIN_MM_TRITON", asked)
    on_a_gpu = Mock(is_cuda=True, dtype=torch.float32)
    assert paths.runs_on_kernels(on_a_gpu, are_required=False) == (asked == "1")


def test_what_the_kernels_cannot_do_is_refused(monkeypatch):
    model = SwinBackbone(backend="triton", **ONE_STAGE)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(UserError, match=r"interpreter cannot compute in torch\.bfloat16"):
        model.bfloat16()(torch.zeros(1, 3, 8, 8).bfloat16())
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(UserError, match="needs CUDA tensors"):
        model.float()(torch.zeros(1, 3, 8, 8))


@pytest.mark.parametrize(
    ("capability", "dtype", "window"),
    [(90, "bfloat16", 7), (90, "bfloat16", 12), (80, "float16", 7), (80, "float32", 12)],
)
def test_kernels_compile_once_for_all_sizes_and_fit_the_gpu(capability, dtype, window):
    script = Path(__file__).with_name("compile_kernels.py")
    command = [sys.executable, script, str(capability), dtype, str(window)]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}, text=True)
    kernels = [json.loads(line) for line in output.splitlines()]
    assert len(kernels) == (19 if window == 7 else 21)
    # Consumer GPUs allow 99 KB.
    assert max(kernel["shared_bytes"] for kernel in kernels) <= 96 * 1024
    if dtype != "float32":
        assert max(kernel["spilled_bytes"] for kernel in kernels) <= 64
