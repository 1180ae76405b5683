"""Scoring saved results, without a model or torch."""

from pathlib import Path
from typing import NamedTuple

from swin_mm.data.coco import without_garbage_collection
from swin_mm.data.inputs import LABELS, RESULTS
from swin_mm.det.average_precision import rounded
from swin_mm.engine.score_label_maps import score_label_maps
from swin_mm.engine.score_objects import score_objects
from swin_mm.errors import UserError


class Report(NamedTuple):
    scores: dict[str, float]  # under `test`'s names, those of each class included
    notes: list[str]


def score_results(
    results: Path, data: Path, split: str = "val", max_detections: int | None = None
) -> Report:
    """`results` is a file of COCO results, a folder of label maps, or `predict`'s folder."""
    for path in (results, data):
        if not path.exists():
            raise UserError(f"{path} is missing")
    if (results / RESULTS).is_file():
        results /= RESULTS
    elif (results / LABELS).is_dir():
        results /= LABELS
    notes: list[str] = []
    if results.is_dir():
        return Report(score_label_maps(results, data, split, notes), notes)
    with without_garbage_collection():
        scores = rounded(score_objects(results, data, split, max_detections, notes))
    return Report({f"coco/{name}": score for name, score in scores.items()}, notes)
