"""Passing a COCO file from the check to the dataset and the metric, so that it is parsed once."""

from collections.abc import Iterable
from pathlib import Path

from swin_mm.data.coco import CocoFile, read_coco
from swin_mm.data.inspection import file_stamp

_waiting: dict[Path, CocoFile] = {}  # one job's files at most


def hand_over(files: Iterable[CocoFile]) -> None:
    _waiting.clear()
    _waiting.update({file.path: file for file in files})


def take_coco(ann_file: str, image_folder: str | None, is_last_use: bool) -> CocoFile:
    """What `read_coco` gives, to be left unchanged. The last use lets go of its memory."""
    path, folder = Path(ann_file), Path(image_folder) if image_folder else None
    file = _waiting.pop(path, None)
    if not (file and folder in (None, file.folder) and file.stamp == file_stamp(ann_file)):
        _waiting.clear()  # they are another job's
        file = read_coco(path, folder)
    if not is_last_use:
        _waiting[path] = file
    return file
