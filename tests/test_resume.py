"""Runs that are stopped, killed or spread over processes."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from signal import SIGINT, SIGKILL, SIGTERM

import pytest
import torch
from mmengine.model import BaseModel
from mmengine.runner import ValLoop
from PIL import Image
from tiny_runs import (
    CASCADE,
    MASK_RCNN,
    UPERNET,
    assert_same_run,
    read,
    run_apart,
    train,
    train_command,
    watching,
)

from swin_mm.cli import main
from swin_mm.data.scenes import draw_dataset
from swin_mm.engine.checkpoints import SafeCheckpointHook
from swin_mm.seg.dataset import LabelMapDataset

PASS = (BaseModel, "parse_losses")
VALIDATION = (ValLoop, "run")
ONE_WORKER = ["train_dataloader.num_workers=1"]


def resume(recipe, *options):
    return ["train", recipe, "--work-dir", "run", "--resume", *options]


def saved_step():
    return read("run/last.pth")["meta"]["iter"]


def test_a_detector_stopped_in_every_way_ends_with_the_same_weights(scenes):
    # Four images in steps of two passes: three epochs of two steps.
    def command(work_dir, *options):
        options = ["train_dataloader.batch_size=1", *options]
        return train_command(CASCADE, scenes, "--epochs", "3", work_dir=work_dir, options=options)

    assert run_apart(command("alone")) == [0]
    assert run_apart(command("run", *ONE_WORKER), signal_at=(*PASS, 3, SIGTERM)) == [-SIGTERM]
    assert saved_step() == 1  # in the middle of an epoch, and half of the next step is taken back
    for mishap, code, step in [
        ((*VALIDATION, 1, SIGKILL), -SIGKILL, 2),
        ((*PASS, 3, SIGKILL), -SIGKILL, 2),  # from the save after that validation
        ((*PASS, 4, SIGINT), 130, 4),  # as an epoch ends
    ]:
        assert run_apart(resume(CASCADE), signal_at=mishap) == [code]
        assert saved_step() == step
    assert run_apart(resume(CASCADE, "--cfg-options", "train_dataloader.num_workers=2")) == [0]
    assert_same_run("run", "alone")


def test_upernet_stopped_in_every_way_ends_with_the_same_weights(stripes):
    def command(work_dir, *options):
        flags = ["--iters", "6", "--batch-size", "4"]
        options = ["train_cfg.val_interval=3", "default_hooks.checkpoint.interval=2", *options]
        return train_command(UPERNET, stripes, *flags, work_dir=work_dir, options=options)

    assert run_apart(command("alone")) == [0]
    assert run_apart(command("run", *ONE_WORKER), signal_at=(*PASS, 3, SIGINT)) == [130]
    assert saved_step() == 1
    for mishap, code, step in [
        ((*PASS, 4, SIGKILL), -SIGKILL, 2),
        ((SafeCheckpointHook, "after_val_epoch", 1, SIGKILL), -SIGKILL, 3),
        ((*PASS, 1, SIGTERM), -SIGTERM, 3),
    ]:
        assert run_apart(resume(UPERNET), signal_at=mishap) == [code]
        assert saved_step() == step
    assert run_apart(resume(UPERNET)) == [0]
    assert_same_run("run", "alone")


def test_resuming_reads_only_the_images_of_the_steps_that_are_left(stripes, capsys):
    def interrupt(call, *_):
        if call == 9:
            os.kill(os.getpid(), SIGINT)

    with watching(*PASS, interrupt):
        assert train(UPERNET, stripes, "--iters", "10") == 130
    read_images = []
    with watching(LabelMapDataset, "__getitem__", lambda _, data, __: read_images.append(data)):
        assert main(resume(UPERNET)) == 0
    assert "Resuming after step 9 of 10" in capsys.readouterr().out
    assert len(read_images) == 2 + 2  # one step, and the validation


@pytest.mark.parametrize("recipe", [CASCADE, UPERNET])
def test_two_processes_stop_together_and_resume_exactly(scenes, stripes, recipe):
    def command(work_dir):
        data = stripes if recipe == UPERNET else scenes
        options = ["model.backbone.frozen_stages=1", "model.backbone.with_cp=True"]
        flags = ["--iters", "2", "--batch-size", "8", "--launcher", "pytorch"]
        return train_command(recipe, data, *flags, work_dir=work_dir, options=options)

    assert run_apart(command("alone"), processes=2) == [0, 0]
    assert run_apart(command("run"), 2, signal_at=(*PASS, 3, SIGTERM)) == [-SIGTERM] * 2
    assert saved_step() == 1
    shutil.copytree("run", "fewer")
    assert main(["train", "fewer/config.py", "--resume"]) == 0
    states = read("fewer/last.pth")["optimizer"]["state"].values()
    assert {int(state["step"]) for state in states} == {2}
    assert run_apart(resume(recipe), processes=2) == [0, 0]
    assert_same_run("run", "alone")


@pytest.mark.parametrize("recipe", [MASK_RCNN, UPERNET])
def test_scores_do_not_depend_on_the_number_of_processes(stripes, recipe):
    # Two processes on three images: one image is scored twice, and must count once.
    shutil.copy(stripes / "images/val/a.jpg", stripes / "images/val/c.jpg")
    Image.new("L", (60, 40), 1).save(stripes / "masks/val/c.png")
    draw_dataset(Path("three"), train_images=4, val_images=3)
    data = stripes if recipe == UPERNET else "three"
    assert train(recipe, data, "--iters", "1") == 0
    results = []
    for processes in (1, 2):
        folder = f"on{processes}"
        command = ["test", "run/config.py", "run/last.pth", "--work-dir", folder]
        if recipe == MASK_RCNN:  # whose AP is still 0, so compare what it found
            command += ["--cfg-options", f"test_evaluator.outfile_prefix={folder}/found"]
        assert run_apart(command, processes) == [0] * processes
        name = "found.segm.json" if recipe == MASK_RCNN else "metrics.json"
        results.append(json.loads(Path(folder, name).read_text()))
    assert results[0] == results[1]
    assert len(results[0]) == 15 if recipe == MASK_RCNN else results[0]["mIoU"] > 0


def test_torchrun_learns_what_one_process_does(stripes):
    # Without random layers or batch statistics, only the order of the sums differs.
    options = ["model.backbone.drop_path_rate=0", "train_dataloader.batch_size=1"]
    for head in ("decode_head", "auxiliary_head"):
        options += [f"model.{head}.dropout_ratio=0", f"model.{head}.norm_cfg=None"]

    def command(work_dir, *flags):
        flags = ["--iters", "1", "--batch-size", "5", *flags]
        return train_command(UPERNET, stripes, *flags, work_dir=work_dir, options=options)

    assert main(command("one")) == 0
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    torchrun += ["--local-addr", "127.0.0.1", "-m", "swin_mm.cli"]
    result = subprocess.run(
        [*torchrun, *command("two", "--launcher", "pytorch")],
        capture_output=True,
        text=True,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("1 steps of 5 images in 2 passes on 2 processes") == 1
    one, two = (read(f"{run}/last.pth")["optimizer"]["state"] for run in ("one", "two"))
    gradients = [torch.cat([each["exp_avg"].flatten() for each in s.values()]) for s in (one, two)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-6)
