"""The recipes at a size where a run takes a second."""

import atexit
import gc
import json
import multiprocessing
import os
import signal
import socket
import sys
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from unittest.mock import patch

import torch

import swin_mm.engine.training  # noqa: F401
from swin_mm.cli import main

# Each dataset that is built collects garbage, and walking the libraries would take half a run.
gc.freeze()
atexit.register(gc.unfreeze)  # or Triton reports leaks

MASK_RCNN, CASCADE, UPERNET = (
    "mask_rcnn_swin_t_coco",
    "cascade_swin_t_coco",
    "upernet_swin_t_ade20k",
)
_WIDTHS = "8,16,32,64"
_BACKBONE = ["embed_dims=8", "depths=1,1,2,1", "num_heads=1,1,2,2"]


def _detector(box_heads, samplers):
    narrow = [
        "neck.out_channels",
        *("rpn_head.in_channels", "rpn_head.feat_channels"),
        *(f"roi_head.{kind}_roi_extractor.out_channels" for kind in ("bbox", "mask")),
        *("roi_head.mask_head.in_channels", "roi_head.mask_head.conv_out_channels"),
        *(f"{head}.{key}_channels" for head in box_heads for key in ("in", "conv_out", "fc_out")),
    ]
    return [
        *(f"{key}=8" for key in narrow),
        *(f"{sampler}.num=8" for sampler in samplers),
        f"neck.in_channels={_WIDTHS}",
        "rpn_head.anchor_generator.scales=[2]",
        "train_cfg.rpn_proposal.nms_pre=20",
        "test_cfg.rpn.max_per_img=5",
        "test_cfg.rcnn.max_per_img=5",
        "test_cfg.rcnn.score_thr=0",
    ]


_HEADS = {
    MASK_RCNN: _detector(["roi_head.bbox_head"], ["train_cfg.rcnn.sampler"]),
    CASCADE: _detector(
        [f"roi_head.bbox_head.{stage}" for stage in range(3)],
        [f"train_cfg.rcnn.{stage}.sampler" for stage in range(3)],
    ),
    UPERNET: [
        *(f"decode_head.in_channels={_WIDTHS}", "decode_head.channels=8"),
        *("auxiliary_head.in_channels=32", "auxiliary_head.channels=8"),
    ],
}


def tiny(recipe):
    """Values for --cfg-options."""
    model = [*(f"backbone.{option}" for option in _BACKBONE), *_HEADS[recipe]]
    workers = [f"{stage}_dataloader.num_workers=0" for stage in ("train", "val", "test")]
    return [*(f"model.{option}" for option in model), *workers]


def train_command(recipe, data, *flags, work_dir="run", options=()):
    return [
        *("train", recipe, "--data", str(data), "--work-dir", work_dir, "--no-pretrained"),
        *("--image-size", "64", "--batch-size", "2", "--seed", "0", *flags),
        *("--cfg-options", *tiny(recipe), *options),
    ]


def train(*arguments, **options):
    return main(train_command(*arguments, **options))


def scores(work_dir):
    return json.loads(Path(work_dir, "metrics.json").read_text())


def read(path):
    return torch.load(path, weights_only=True)


def assert_same_run(work_dir, expected_dir):
    for name in ("last.pth", "best.pth"):
        found, expected = read(Path(work_dir, name)), read(Path(expected_dir, name))
        torch.testing.assert_close(found["state_dict"], expected["state_dict"], rtol=0, atol=0)
        assert found["message_hub"] == expected["message_hub"]
    assert scores(work_dir) == scores(expected_dir)


@contextmanager
def watching(owner, name, watcher):
    """Calls `watcher(call number, *arguments)` ahead of each call of a function."""
    original, calls = getattr(owner, name), count(1)

    def watched(*arguments, **options):
        watcher(next(calls), *arguments)
        return original(*arguments, **options)

    with patch.object(owner, name, watched):
        yield


def run_apart(command, processes=1, signal_at=None):
    """Run a command in new processes, as torchrun would if several, and return their exit codes.

    `signal_at` is (owner, function name, call number, signal). The last process and its workers
    get the signal as that call begins.
    """
    context = multiprocessing.get_context("forkserver")
    # Imports take ten times as long as a run, and this way are made once.
    context.set_forkserver_preload(["swin_mm.engine.training", "mmdet.engine", "torch._dynamo"])
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    children = []
    for rank in range(processes):
        group = dict(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=processes)
        group |= dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
        mishap = signal_at if rank == processes - 1 else None
        arguments = (command, Path.cwd(), group if processes > 1 else {}, mishap)
        children.append(context.Process(target=_run, args=arguments))
        children[-1].start()
    for child in children:
        child.join(timeout=300)
        child.kill()
    return [child.exitcode for child in children]


def _run(command, folder, environment, signal_at):
    os.chdir(folder)
    os.setpgrp()
    os.environ.update({key: str(value) for key, value in environment.items()})
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs start without it
    torch.set_num_threads(1)
    if signal_at is None:
        sys.exit(main(command))
    owner, name, call, number = signal_at
    with watching(owner, name, lambda made, *_: made == call and os.killpg(os.getpid(), number)):
        sys.exit(main(command))
