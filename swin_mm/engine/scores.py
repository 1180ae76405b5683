"""Recording scores."""

import json
import math
from pathlib import Path

from mmengine.dist import is_main_process
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from swin_mm.engine.files import replacing

_HEADLINES = {"coco/bbox_mAP": "box AP", "coco/segm_mAP": "mask AP", "mIoU": "mIoU"}


def headline(metrics: dict[str, float]) -> str:
    """Such as 'box AP 0.46, mask AP 0.416'."""
    return ", ".join(
        f"{name} {metrics[key]:g}" for key, name in _HEADLINES.items() if key in metrics
    )


@HOOKS.register_module()
class ScoreFileHook(Hook):
    """Writes the latest scores to `metrics.json` in the work dir."""

    def after_val_epoch(self, runner: Runner, metrics: dict[str, float] | None = None) -> None:
        if not metrics or not is_main_process():
            return
        # JSON has no NaN.
        scores = {
            key: float(value) if math.isfinite(value) else None for key, value in metrics.items()
        }
        with replacing(Path(runner.work_dir, "metrics.json")) as file:
            file.write(json.dumps(scores, indent=2).encode() + b"\n")

    after_test_epoch = after_val_epoch
