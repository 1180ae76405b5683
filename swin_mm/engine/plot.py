"""The picture of a run."""

import math
import time
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from mmengine.dist import is_main_process
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from swin_mm.engine.files import replacing
from swin_mm.engine.scores import headline_scores

_SECONDS_BETWEEN_PLOTS = 120
_MOST_POINTS = 200


@HOOKS.register_module()
class PlotHook(Hook):
    """Keeps `progress.png` in the work dir up to date. Its history is saved in checkpoints."""

    def before_train(self, runner: Runner) -> None:
        history = runner.message_hub.get_info("history", {"loss": [], "scores": {}})
        runner.message_hub.update_info("history", history)
        self._drawn_at = time.monotonic()

    def after_train_iter(self, runner: Runner, outputs: Any = None, **unused: Any) -> None:
        runner.message_hub.get_info("history")["loss"].append(outputs["loss"].item())
        if time.monotonic() - self._drawn_at > _SECONDS_BETWEEN_PLOTS:
            self._draw(runner)

    def after_val_epoch(self, runner: Runner, metrics: dict[str, float] | None = None) -> None:
        if history := runner.message_hub.get_info("history"):  # not when only scoring
            for name, score in headline_scores(metrics or {}).items():
                history["scores"].setdefault(name, []).append((runner.iter, score))
            self._draw(runner)

    def after_train(self, runner: Runner) -> None:
        if runner.val_loop is None:
            self._draw(runner)

    def _draw(self, runner: Runner) -> None:
        self._drawn_at = time.monotonic()
        history = runner.message_hub.get_info("history")
        if is_main_process() and history["loss"]:
            with replacing(Path(runner.work_dir, "progress.png")) as file:
                plot_history(**history, steps=runner.max_iters).savefig(file, format="png")


def plot_history(
    loss: list[float], scores: dict[str, list[tuple[int, float]]], steps: int
) -> Figure:
    figure = Figure(figsize=(8, 6))
    figure.subplots_adjust(left=0.1, right=0.97, bottom=0.09, top=0.97, hspace=0.08)
    above, below = figure.subplots(2, sharex=True)
    window = math.ceil(len(loss) / _MOST_POINTS)
    starts = range(0, len(loss), window)
    ends = [min(start + window, len(loss)) for start in starts]
    above.plot(ends, [np.mean(loss[start : start + window]) for start in starts], color="0.25")
    above.set_ylabel("training loss" + f", mean of {window} steps" * (window > 1))
    for name, points in scores.items():
        below.plot(*zip(*points, strict=True), marker=".", label=name, clip_on=False)
    if scores:
        below.legend(loc="lower right")
    below.set(xlabel="optimizer step", ylabel="validation score", xlim=(0, steps))
    below.xaxis.set_major_locator(MaxNLocator(integer=True))
    for axes in (above, below):
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
        axes.grid(alpha=0.3)
    return figure
