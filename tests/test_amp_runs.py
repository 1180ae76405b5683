"""Whole runs with --amp."""

import math
import os
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from signal import SIGINT

import pytest
import torch
from mmengine.model import BaseModel
from mmengine.optim.optimizer import amp_optimizer_wrapper
from small_models import FAMILIES, write_small
from tiny_runs import (
    MASK_RCNN,
    UPERNET,
    assert_same_run,
    read,
    run_apart,
    scores,
    train,
    train_command,
    watching,
)

from swin_mm.backbone.swin import SwinBackbone
from swin_mm.cli import main
from swin_mm.engine import precision
from swin_mm.engine.config import find_config

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
PASS = (BaseModel, "parse_losses")
RESUME = ["train", UPERNET, "--work-dir", "run", "--resume"]


@pytest.fixture
def pretend(monkeypatch):
    """Makes a type the one that --amp chooses. mmengine scales losses only on a GPU."""
    if not torch.cuda.is_available():
        monkeypatch.setattr(amp_optimizer_wrapper, "is_cuda_available", lambda: True)
        scaler = partial(torch.amp.GradScaler, "cpu")
        monkeypatch.setattr(amp_optimizer_wrapper, "GradScaler", scaler)
    return lambda dtype: monkeypatch.setattr(precision, "feature_dtype", lambda _: dtype)


@contextmanager
def backbone_types():
    """The types that the backbone is asked to compute in."""
    found = set()

    def note(call, backbone, images):
        device = images.device.type
        found.add(torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else FP32)

    with watching(SwinBackbone, "forward", note):
        yield found


def adam_steps(checkpoint):
    return {int(state["step"]) for state in checkpoint["optimizer"]["state"].values()}


def scaled_by(value):
    return ["optim_wrapper.type=AmpOptimWrapper", f"optim_wrapper.loss_scale.init_scale={value}"]


def train_and_test(name, dtype, data):
    command = ["train", write_small(name), "--data", str(data), "--work-dir", "run"]
    command += ["--image-size", "64", "--batch-size", "4", "--iters", "1", "--seed", "0"]
    amp = ["--amp"] * (dtype != FP32)
    # At the usual first scale, the one step would overflow and be skipped.
    options = ["--cfg-options", *scaled_by(2.0)] * (dtype == FP16)
    with backbone_types() as types:
        assert main([*command, *amp, *options]) == 0
        for work_dir, flags in (("plain", amp), ("merged", [*amp, "--tta"])):
            test = ["test", "run/config.py", "run/last.pth", "--work-dir", work_dir]
            assert main([*test, *flags]) == 0
    assert types == {dtype}
    checkpoint = read("run/last.pth")
    assert adam_steps(checkpoint) == {1}
    assert {each.dtype for each in checkpoint["state_dict"].values()} <= {FP32, torch.int64}
    score = "mIoU" if name == UPERNET else "coco/bbox_mAP"
    assert scores("plain")[score] == pytest.approx(scores("run")[score], abs=0.01)
    assert scores("merged")[score] >= 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@pytest.mark.parametrize("dtype", [FP32, BF16, FP16], ids=["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_trains_and_is_tested_on_cuda(name, dtype, pretend, scenes, stripes):
    pretend(dtype)
    train_and_test(name, dtype, stripes if name == UPERNET else scenes)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@pytest.mark.parametrize("amp", [[], ["--amp"]], ids=["fp32", "amp"])
def test_a_detector_with_workers_stops_and_resumes_on_cuda(amp, scenes):
    with watching(*PASS, lambda call, *_: call == 3 and os.kill(os.getpid(), SIGINT)):
        options = ["train_dataloader.num_workers=2"]
        assert train(MASK_RCNN, scenes, *amp, "--epochs", "3", options=options) == 130
    assert adam_steps(read("run/last.pth")) == {3}
    assert main(["train", MASK_RCNN, *RESUME[2:]]) == 0
    assert adam_steps(read("run/last.pth")) == {6}


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, BF16) for name in FAMILIES), (MASK_RCNN, FP16)], ids=str
)
def test_each_family_trains_and_is_tested_in_16_bits(name, dtype, pretend, scenes, stripes):
    pretend(dtype)
    train_and_test(name, dtype, stripes if name == UPERNET else scenes)


@pytest.mark.skipif(torch.cuda.is_available(), reason="only a CPU repeats a run exactly")
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_a_resumed_run_keeps_its_precision_loss_scale_and_average(dtype, pretend, stripes, capsys):
    def start(work_dir):
        Path("ema.py").write_text(
            f"_base_ = [{str(find_config(UPERNET))!r}]\n"
            "custom_hooks = [dict(type='EMAHook', momentum=0.3)]"
        )
        flags = ["--amp", "--iters", "4", "--batch-size", "4"]
        command = train_command(UPERNET, stripes, *flags, work_dir=work_dir)
        return main(["train", "ema.py", *command[2:]])

    pretend(dtype)
    assert start("alone") == 0
    with watching(*PASS, lambda call, *_: call == 5 and os.kill(os.getpid(), SIGINT)):
        assert start("run") == 130
    assert read("run/last.pth")["meta"]["iter"] == 2
    with backbone_types() as types:
        assert main(RESUME) == 0
    assert types == {dtype}
    assert capsys.readouterr().out.count(" in bf16: " if dtype == BF16 else " in fp16: ") == 3
    assert_same_run("run", "alone")
    found, expected = read("run/last.pth"), read("alone/last.pth")
    torch.testing.assert_close(found["ema_state_dict"], expected["ema_state_dict"], rtol=0, atol=0)
    assert found["optimizer"].get("loss_scaler") == expected["optimizer"].get("loss_scaler")
    assert ("loss_scaler" in found["optimizer"]) == (dtype == FP16)


@pytest.mark.parametrize(("first", "second"), [(FP16, BF16), (BF16, FP16), (FP16, FP32)], ids=str)
def test_a_run_resumes_in_another_precision(first, second, pretend, stripes):
    pretend(first)
    with watching(*PASS, lambda call, *_: call == 1 and os.kill(os.getpid(), SIGINT)):
        assert train(UPERNET, stripes, "--amp", "--iters", "2") == 130
    if second != FP32:
        pretend(second)  # a GPU of another age
    with backbone_types() as types:
        assert main(RESUME + ["--cfg-options", "amp=False"] * (second == FP32)) == 0
    assert types == {second}
    assert ("loss_scaler" in read("run/last.pth")["optimizer"]) == (second == FP16)


def overflowing(passes):
    """Leaves the loss of those passes finite, but not its gradient."""

    def spoil(call, model, terms):
        if call in passes:
            terms["decode.loss_ce"].register_hook(lambda gradient: gradient * math.inf)

    return watching(*PASS, spoil)


def test_fp16_overflows_lower_the_scale_and_are_not_divergence(pretend, stripes, capsys):
    pretend(FP16)
    with overflowing(range(1, 7)):
        assert train(UPERNET, stripes, "--amp", "--iters", "7", options=scaled_by(256.0)) == 0
    assert "not finite" not in capsys.readouterr().out
    checkpoint = read("run/last.pth")
    assert checkpoint["optimizer"]["loss_scaler"]["scale"] == 256 / 2**6
    assert adam_steps(checkpoint) == {1}


def test_a_gradient_that_no_scale_mends_stops_the_run(pretend, stripes, capsys):
    pretend(FP16)
    with overflowing(range(1, 99)):
        assert train(UPERNET, stripes, "--amp", "--iters", "9", options=scaled_by(4.0)) == 1
    message = capsys.readouterr().err
    assert all(words in message for words in ("diverged", "step 3", "a.jpg", "amp=False"))
    assert not list(Path("run").glob("*.pth"))


def test_fp16_refuses_a_wrapper_that_cannot_scale(pretend, stripes, capsys):
    pretend(FP16)
    options = ["optim_wrapper.type=ApexOptimWrapper"]
    assert train(UPERNET, stripes, "--amp", options=options) == 1
    assert "ApexOptimWrapper has none" in capsys.readouterr().err


def test_two_processes_learn_in_mixed_precision_what_one_does(stripes):
    options = ["model.backbone.drop_path_rate=0"]
    for head in ("decode_head", "auxiliary_head"):
        options += [f"model.{head}.dropout_ratio=0"]
    gradients, losses = [], []
    for processes in (1, 2):
        flags = ["--amp", "--iters", "1", "--batch-size", "8"]
        command = train_command(
            UPERNET, stripes, *flags, work_dir=f"on{processes}", options=options
        )
        assert run_apart(command, processes) == [0] * processes
        checkpoint = read(f"on{processes}/last.pth")
        states = checkpoint["optimizer"]["state"].values()
        gradients.append(torch.cat([each["exp_avg"].flatten() for each in states]))
        losses.append(checkpoint["message_hub"]["runtime_info"]["history"]["loss"])
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-6)
    assert losses[0] == pytest.approx(losses[1])
