"""What `check-data` finds."""

from pathlib import Path
from typing import Any

from swin_mm.data.detection import DetectionData, read_detection
from swin_mm.data.layouts import Task, find_task, find_training_splits
from swin_mm.data.semantic import SemanticData, read_semantic


def read_dataset(root: Path, task: Task | None = None) -> DetectionData | SemanticData:
    """The train and val splits, read and checked as `--data` does."""
    task = task or find_task(root)
    splits = find_training_splits(root, task)
    return read_detection(splits) if task == "detection" else read_semantic(splits)


def summarise(data: DetectionData | SemanticData) -> dict[str, Any]:
    summary: dict[str, Any] = {"classes": data.classes}
    for split in data.splits:
        counts = data.class_counts(split)
        totals = (
            {"instances": sum(counts)} if isinstance(data, DetectionData) else {"pixels": counts}
        )
        summary[split] = {"images": data.image_count(split), **totals}
    return summary
