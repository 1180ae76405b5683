"""Where a dataset folder keeps each split's images and labels."""

from pathlib import Path
from typing import Literal, NamedTuple

from swin_mm.errors import UserError

type Task = Literal["detection", "segmentation"]
type SplitName = Literal["train", "val"]

_SPELLINGS = {"train": ("train", "training"), "val": ("val", "valid", "validation")}
# (labels, images), with {} for the split's name.
_LAYOUTS = {
    "detection": (
        ("annotations/instances_{}2017.json", "{}2017"),
        ("annotations/instances_{}.json", "images/{}"),
        ("{}.json", "images"),
        ("{}/_annotations.coco.json", "{}"),
    ),
    "segmentation": (("masks/{}", "images/{}"), ("annotations/{}", "images/{}")),
}
_ADE20K_ARCHIVE_FOLDER = "ADEChallengeData2016"


class Split(NamedTuple):
    root: Path
    labels: Path  # a COCO file, or a folder of label maps
    images: Path


def find_split(root: Path, task: Task, name: SplitName) -> Split:
    if not root.is_dir():
        raise UserError(f"{root}: there is no such folder")
    if (root / _ADE20K_ARCHIVE_FOLDER).is_dir():
        root /= _ADE20K_ARCHIVE_FOLDER
    for labels, images in _LAYOUTS[task]:
        for spelling in _SPELLINGS[name]:
            split = Split(root, root / labels.format(spelling), root / images.format(spelling))
            if not split.labels.exists():
                continue
            if not split.images.is_dir():
                raise UserError(f"{split.labels} needs its images in {split.images}")
            return split
    expected = "".join(
        f"\n  {labels.format(name)} with {images.format(name)}/"
        for labels, images in _LAYOUTS[task]
    )
    raise UserError(f"{root} has no {name} split for {task}. It needs one of:{expected}")
