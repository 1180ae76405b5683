"""What a person watching a run sees."""

import math
import time
from datetime import timedelta
from statistics import fmean
from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner

from swin_mm.engine.scores import headline

_SECONDS_BETWEEN_LINES = 10


class ProgressHook(Hook):
    """A line every few seconds, whether a step takes 50 ms on a GPU or 30 s on a CPU."""

    priority = "BELOW_NORMAL"

    def __init__(self) -> None:
        self._losses: list[float] = []
        self._last_line = -math.inf

    def before_train(self, runner: Runner) -> None:
        if runner.iter:
            runner.logger.info(f"Resuming after step {runner.iter} of {runner.max_iters}")

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        self._losses.append(runner.message_hub.get_scalar("train/loss").current())
        if not (self._line_is_due() or self.is_last_train_iter(runner)):
            return
        step, steps = runner.iter + 1, runner.max_iters
        epoch = f"epoch {runner.epoch + 1}/{runner.max_epochs}  " if runner.max_epochs > 1 else ""
        rate = runner.message_hub.get_scalar("train/lr").current()
        runner.logger.info(
            f"{epoch}step {step}/{steps}  loss {fmean(self._losses):.3f}  lr {rate:.1e}  "
            f"{_time_left(runner)} left"
        )
        self._losses.clear()

    def after_val_iter(self, runner: Runner, batch_idx: int, **unused: Any) -> None:
        self._report_scoring(runner, batch_idx + 1, len(runner.val_dataloader))

    def after_test_iter(self, runner: Runner, batch_idx: int, **unused: Any) -> None:
        self._report_scoring(runner, batch_idx + 1, len(runner.test_dataloader))

    def after_val_epoch(self, runner: Runner, metrics: dict[str, float] | None = None) -> None:
        if metrics:
            runner.logger.info(headline(metrics) or metrics)

    after_test_epoch = after_val_epoch

    def _report_scoring(self, runner: Runner, done: int, total: int) -> None:
        if self._line_is_due():
            runner.logger.info(f"scoring {done}/{total}  {_time_left(runner)} left")

    def _line_is_due(self) -> bool:
        now = time.monotonic()
        if now - self._last_line < _SECONDS_BETWEEN_LINES:
            return False
        self._last_line = now
        return True


def _time_left(runner: Runner) -> timedelta:
    return timedelta(seconds=round(runner.message_hub.get_info("eta", 0)))
