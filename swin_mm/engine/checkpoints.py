"""Checkpoints in mmengine's layout that hold only what `weights_only=True` accepts."""

import math
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.dist import is_main_process
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from swin_mm.engine.files import replacing
from swin_mm.engine.processes import unwrapped
from swin_mm.engine.signals import deferred_signals
from swin_mm.errors import UserError

FORMAT_VERSION = 1
LAST = "last.pth"
BEST = "best.pth"

# What this hook, the loop and the plot keep in the message hub.
_KEPT = ("best_score", "scored_at", "steps_into_epoch", "history")
_PROBE_SIDE = 64


@HOOKS.register_module()
class SafeCheckpointHook(Hook):
    """Keeps `last.pth` and, by the score that `save_best` names, `best.pth`.

    `last.pth` is saved every `interval` epochs or iterations, around each validation, on stopping,
    and after `minutes` without any of those. Neither file is ever replaced by a partial one, by
    ruined weights or by another run's.
    """

    priority = "VERY_LOW"

    def __init__(
        self,
        interval: int = 1,
        by_epoch: bool = True,
        save_best: str | None = None,
        minutes: float = math.inf,
    ) -> None:
        self.interval = interval
        self.by_epoch = by_epoch
        self.save_best = save_best
        self.minutes = minutes
        self._saved_place: tuple[int, int] | None = None
        self._saved_time = time.monotonic()
        self._channels: int | None = None

    def before_run(self, runner: Runner) -> None:
        # The stock runner would look for a pointer file, which goes wrong when a folder moves.
        if runner._resume and runner._load_from is None:
            runner._load_from = str(checkpoint_to_resume(Path(runner.work_dir)))

    def before_train(self, runner: Runner) -> None:
        if not runner._resume:
            refuse_used_work_dir(Path(runner.work_dir))

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        self._channels = len(data_batch["inputs"][0])
        due = self.every_n_train_iters(runner, self.interval) or self.is_last_train_iter(runner)
        is_overdue = time.monotonic() - self._saved_time > 60 * self.minutes
        if is_overdue or (due and not self.by_epoch):
            self._save(runner, [LAST], runner.epoch, runner.iter + 1)

    def after_train_epoch(self, runner: Runner) -> None:
        due = self.every_n_epochs(runner, self.interval) or self.is_last_train_epoch(runner)
        if due and self.by_epoch:
            self._save(runner, [LAST], runner.epoch + 1, runner.iter)

    def before_pause(self, runner: Runner) -> None:
        if self._saved_place != (runner.epoch, runner.iter):
            self._save(runner, [LAST], runner.epoch, runner.iter)

    def after_val_epoch(self, runner: Runner, metrics: dict[str, float] | None = None) -> None:
        if runner._train_loop is None or isinstance(runner._train_loop, dict):  # only scoring
            return
        names = [LAST]  # again, so that a resumed run knows the scores and need not repeat them
        score = float((metrics or {}).get(self.save_best or "", math.nan))
        if score > runner.message_hub.get_info("best_score", -math.inf):
            runner.message_hub.update_info("best_score", score)
            names.insert(0, BEST)
        self._save(runner, names, runner.epoch, runner.iter)

    def _save(self, runner: Runner, names: list[str], epoch: int, iteration: int) -> None:
        if not is_main_process():
            return
        if not _is_sound(unwrapped(runner.model), self._channels):
            raise UserError(
                f"Training diverged: after step {iteration} the weights or their output are not "
                "finite. No checkpoint was replaced. Try a lower --lr."
            )
        checkpoint = _gather(runner, epoch, iteration)
        with deferred_signals():
            for name in names:
                _write(checkpoint, Path(runner.work_dir, name))
        self._saved_place, self._saved_time = (epoch, iteration), time.monotonic()


def checkpoint_to_resume(work_dir: Path) -> Path:
    for path in (work_dir / LAST, work_dir / BEST):
        if path.exists():
            return path
    raise UserError(
        f"There is nothing to resume: {work_dir / LAST} does not exist. Start without --resume."
    )


def refuse_used_work_dir(work_dir: Path) -> None:
    if (work_dir / LAST).exists() or (work_dir / BEST).exists():
        raise UserError(
            f"{work_dir} holds another run's checkpoints. Pass --resume to continue that run, or "
            "another --work-dir."
        )


@torch.no_grad()
def _is_sound(model: Any, channels: int | None) -> bool:
    """One bad step can leave weights that are finite, but so large that no output is."""
    if not all(tensor.isfinite().all() for tensor in model.state_dict().values()):
        return False
    if channels is None:  # no step has been made
        return True
    weight = next(model.parameters())
    ramp = torch.linspace(-1, 1, _PROBE_SIDE, device=weight.device)
    was_training = model.training
    model.eval()
    maps = model.extract_feat(ramp.repeat(1, channels, _PROBE_SIDE, 1))
    model.train(was_training)
    return all(level.isfinite().all() for level in maps)


def _gather(runner: Runner, epoch: int, iteration: int) -> dict[str, Any]:
    kept = {key: value for key, value in runner.message_hub.runtime_info.items() if key in _KEPT}
    checkpoint = {
        "state_dict": unwrapped(runner.model).state_dict(),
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
    return _plain(checkpoint)


def _write(checkpoint: dict[str, Any], path: Path) -> None:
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
