"""What models.py adds to each job's config, so that jobs take turns on the same images.

Run as `python turns.py train|test CONFIG`, this is also the job of stock OpenMMLab.
"""

import os
import resource
import sys
import time
import zlib
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.registry import HOOKS, TRANSFORMS
from mmengine.runner import Runner


@TRANSFORMS.register_module(force=True)
class SeedByImage:
    def __call__(self, sample: dict[str, Any]) -> dict[str, Any]:
        np.random.seed(zlib.crc32(Path(sample["img_path"]).name.encode()))
        return sample


@HOOKS.register_module(force=True)
class TakeTurns(Hook):
    """After each turn of `steps` steps or images, reports and waits. Scoring is the last turn."""

    priority = "LOWEST"

    def __init__(self, steps: int) -> None:
        self.steps, self.done, self.first_loss = steps, 0, None
        self.driver = Connection(int(os.environ["TURNS_SOCKET"]))

    def before_run(self, runner: Runner) -> None:
        def seed(*_: object) -> None:  # for stochastic depth and the samplers
            torch.manual_seed(self.done)

        runner.model.backbone.patch_embed.register_forward_pre_hook(seed)
        self._report(None)

    def after_train_iter(self, runner: Runner, *, outputs: dict[str, Any], **_: object) -> None:
        self.first_loss = self.first_loss or float(outputs["loss"])
        self._count(self.first_loss)

    def after_test_iter(self, runner: Runner, **_: object) -> None:
        self._count(None)

    def after_test_epoch(self, runner: Runner, metrics: dict[str, float]) -> None:
        self._report([value for name, value in metrics.items() if name.endswith(("mAP", "mIoU"))])

    def _count(self, result: object) -> None:
        self.done += 1
        if self.done % self.steps == 0:
            self._report(result)

    def _report(self, result: object) -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated()
        self.driver.send((time.perf_counter(), peak, result))
        self.driver.recv()


if __name__ == "__main__":
    getattr(Runner.from_cfg(Config.fromfile(sys.argv[2])), sys.argv[1])()
