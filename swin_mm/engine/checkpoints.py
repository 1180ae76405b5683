"""Checkpoints in mmengine's layout that hold only what `weights_only=True` accepts."""

import math
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.dist import is_main_process
from mmengine.hooks import Hook
from mmengine.model import is_model_wrapper
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from swin_mm.engine.files import replacing
from swin_mm.errors import UserError

FORMAT_VERSION = 1
LAST = "last.pth"
BEST = "best.pth"


@HOOKS.register_module()
class SafeCheckpointHook(Hook):
    """Keeps `last.pth`, every `interval` epochs or iterations, and `best.pth` by `save_best`.

    Neither is ever replaced by a partial file, by non-finite weights or by another run's.
    """

    priority = "VERY_LOW"

    def __init__(
        self, interval: int = 1, by_epoch: bool = True, save_best: str | None = None
    ) -> None:
        self.interval = interval
        self.by_epoch = by_epoch
        self.save_best = save_best

    def before_run(self, runner: Runner) -> None:
        # The stock runner would look for a pointer file, which goes wrong when a folder moves.
        last = Path(runner.work_dir, LAST)
        if runner._resume and runner._load_from is None and last.exists():
            runner._load_from = str(last)

    def before_train(self, runner: Runner) -> None:
        if not runner._resume:
            refuse_used_work_dir(Path(runner.work_dir))

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        due = self.every_n_train_iters(runner, self.interval) or self.is_last_train_iter(runner)
        if due and not self.by_epoch:
            _save(runner, LAST, runner.epoch, runner.iter + 1)

    def after_train_epoch(self, runner: Runner) -> None:
        due = self.every_n_epochs(runner, self.interval) or self.is_last_train_epoch(runner)
        if due and self.by_epoch:
            _save(runner, LAST, runner.epoch + 1, runner.iter)

    def after_val_epoch(self, runner: Runner, metrics: dict[str, float] | None = None) -> None:
        if self.save_best is None or not metrics or self.save_best not in metrics:
            return
        score = float(metrics[self.save_best])
        if score > runner.message_hub.get_info("best_score", -math.inf):
            runner.message_hub.update_info("best_score", score)
            _save(runner, BEST, runner.epoch, runner.iter)
            # A resumed run must know the score to beat.
            _save(runner, LAST, runner.epoch, runner.iter)


def refuse_used_work_dir(work_dir: Path) -> None:
    if (work_dir / LAST).exists() or (work_dir / BEST).exists():
        raise UserError(
            f"{work_dir} holds another run's checkpoints. Pass --resume to continue that run, or "
            "another --work-dir."
        )


def _save(runner: Runner, name: str, epoch: int, iteration: int) -> None:
    model = runner.model.module if is_model_wrapper(runner.model) else runner.model
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        raise UserError(
            f"Training diverged: the weights are not finite at iteration {iteration}, and were not "
            "saved. Try a lower --lr."
        )
    if not is_main_process():
        return
    hub = runner.message_hub
    kept = {key: value for key, value in hub.runtime_info.items() if key == "best_score"}
    checkpoint = {
        "state_dict": model.state_dict(),
        "optimizer": runner.optim_wrapper.state_dict(),
        "param_schedulers": [scheduler.state_dict() for scheduler in runner.param_schedulers or ()],
        "message_hub": {
            "log_scalars": {},
            "runtime_info": kept,
            "resumed_keys": dict.fromkeys(kept, True),
        },
        "meta": {
            "format_version": FORMAT_VERSION,
            "epoch": epoch,
            "iter": iteration,
            "seed": runner.seed,
            "cfg": runner.cfg.pretty_text,
            "image_size": runner.cfg.get("image_size"),
            "dataset_meta": runner.train_dataloader.dataset.metainfo,
        },
    }
    runner.call_hook("before_save_checkpoint", checkpoint=checkpoint)  # EMA adds its weights here
    checkpoint = _plain(checkpoint)
    path = Path(runner.work_dir, name)
    try:
        with replacing(path) as file:
            torch.save(checkpoint, file)
    except (OSError, RuntimeError) as error:  # torch reports a failed write as a RuntimeError
        raise UserError(f"Could not write {path}; is the disk full? {error}") from error


def _plain(value: Any) -> Any:
    """`value` with built-in containers and CPU tensors in place of mmengine's and NumPy's types."""
    match value:
        case torch.Tensor():
            return value.cpu()
        case np.ndarray() | np.generic():
            return value.tolist()
        case Counter():  # MultiStepLR's milestones
            return value
        case dict():
            return {key: _plain(item) for key, item in value.items()}
        case list():
            return [_plain(item) for item in value]
        case tuple():
            return tuple(_plain(item) for item in value)
    return value
