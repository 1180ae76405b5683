"""Recording scores."""

import csv
import io
import json
import math
import re
from collections import defaultdict
from pathlib import Path

from mmengine.dist import is_main_process
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from swin_mm.engine.files import replacing

_HEADLINES = {"coco/bbox_mAP": "box AP", "coco/segm_mAP": "mask AP", "mIoU": "mIoU"}
_CLASS_KEY = re.compile(r"(?:^|/)class/(?P<metric>[^/]+)/(?P<name>.*)", re.DOTALL)
# A spreadsheet runs a cell that starts like this, even in quotes.
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r\n]")


def headline_scores(metrics: dict[str, float]) -> dict[str, float]:
    return {name: float(metrics[key]) for key, name in _HEADLINES.items() if key in metrics}


def headline(metrics: dict[str, float]) -> str:
    """Such as 'box AP 0.46, mask AP 0.416'."""
    return ", ".join(f"{name} {score:g}" for name, score in headline_scores(metrics).items())


@HOOKS.register_module()
class ScoreFileHook(Hook):
    """Writes the latest scores to `metrics.json` in the work dir.

    Those named `class/METRIC/NAME` go to `class_scores.csv` instead, and no other hook sees them.
    """

    priority = "HIGHEST"  # RuntimeInfoHook is next, and passes every key to the log and TensorBoard

    def after_val_epoch(self, runner: Runner, metrics: dict[str, float] | None = None) -> None:
        if not metrics:
            return
        classes: dict[str, dict[str, float | None]] = defaultdict(dict)
        for key in list(metrics):
            if found := _CLASS_KEY.search(key):
                classes[found["name"]][found["metric"]] = _number(metrics.pop(key))
        if not is_main_process():
            return
        scores = {key: _number(value) for key, value in metrics.items()}
        with replacing(Path(runner.work_dir, "metrics.json")) as file:
            file.write(json.dumps(scores, indent=2).encode() + b"\n")
        if classes:
            with replacing(Path(runner.work_dir, "class_scores.csv")) as file:
                file.write(_table(classes).encode("utf-8-sig"))  # Excel needs the BOM

    after_test_epoch = after_val_epoch


def _number(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None  # JSON has no NaN


def _table(classes: dict[str, dict[str, float | None]]) -> str:
    columns = list(dict.fromkeys(metric for scores in classes.values() for metric in scores))
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_STRINGS)
    writer.writerow(["class", *columns])
    for name, scores in classes.items():
        writer.writerow([f"'{name}" if _FORMULA.match(name) else name, *map(scores.get, columns)])
    return text.getvalue()
