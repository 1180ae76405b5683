"""Where a dataset folder keeps each split's images and labels."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple

from swin_mm.data.hold_out import Part
from swin_mm.errors import UserError

type Task = Literal["detection", "segmentation"]


class _Layout(NamedTuple):
    """Paths, with {} for the split's name."""

    labels: str
    images: tuple[str, ...]  # the first that exists
    listing: str | None = None


class Split(NamedTuple):
    root: Path
    labels: Path | None  # a COCO file, or a folder of label maps, which a test split may lack
    images: Path
    listing: Path | None = None  # names the split's images, where splits share a folder
    part: Part | None = None  # set where the validation images are held out of the training ones


_SPELLINGS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test-dev", "test", "testing"),
}
_ANY_FOLDER = ("images/{}", "{}", "images", ".")
_EXPORTS = ("_annotations.coco.json", "annotations.json", "result.json")
_LAYOUTS = {
    "detection": (
        _Layout("annotations/instances_{}2017.json", ("{}2017", "images/{}2017")),
        _Layout("annotations/instances_{}2014.json", ("{}2014", "images/{}2014")),
        _Layout("annotations/image_info_{}2017.json", ("test2017", "images/test2017")),
        _Layout("annotations/instances_{}.json", _ANY_FOLDER),
        _Layout("annotations/{}.json", _ANY_FOLDER),
        _Layout("{}.json", ("images/{}", "images", "{}", ".")),
        *(_Layout(f"{{}}/{name}", ("{}/images", "{}")) for name in _EXPORTS),
    ),
    "segmentation": (
        *(_Layout(f"{name}/{{}}", ("images/{}",)) for name in ("masks", "annotations", "labels")),
        _Layout("{}/masks", ("{}/images",)),
        _Layout("ann_dir/{}", ("img_dir/{}",)),
        _Layout("SegmentationClass", ("JPEGImages",), "ImageSets/Segmentation/{}.txt"),
    ),
}
_UNDIVIDED = {
    "detection": (
        _Layout("annotations/instances_default.json", ("images/default", "images")),
        *(_Layout(name, ("images", ".")) for name in _EXPORTS),
    ),
    "segmentation": (
        *(_Layout(name, ("images",)) for name in ("masks", "annotations", "labels")),
        _Layout("SegmentationClass", ("JPEGImages",)),
    ),
}
_EXAMPLES = {
    "detection": (
        "{}.json with images/",
        "annotations/instances_{}.json with images/{}/",
        "annotations/instances_{}2017.json with {}2017/",
        "{}/_annotations.coco.json beside its images",
    ),
    "segmentation": ("masks/{}/ with images/{}/", "annotations/{}/ with images/{}/"),
}
ADE20K_FOLDER = "ADEChallengeData2016"


def find_task(root: Path) -> Task:
    """Detection, where the folder has labels for both."""
    tasks: tuple[Task, ...] = ("detection", "segmentation")
    for task in tasks:
        if _is_divided(_enter(root), task) or _match(_enter(root), _UNDIVIDED[task], [""]):
            return task
    raise _no_split(root, tasks, "train")


def find_training_splits(root: Path, task: Task) -> dict[str, Split]:
    """'train' and 'val'. The second is held out of the first where the folder has none."""
    train = _find(_enter(root), task, "train") or _find_undivided(_enter(root), task)
    if not train:
        raise _no_split(root, [task], "train")
    if val := _find(train.root, task, "val"):
        return {"train": train, "val": val}
    return {"train": train._replace(part="train"), "val": train._replace(part="val")}


def find_test_split(root: Path, task: Task, name: str) -> Split:
    """The 'val' split that training would use, or the 'test' split."""
    root = _enter(root)
    if split := _find(root, task, name):
        return split
    undivided = _find_undivided(root, task)
    if name == "val" and (undivided or _find(root, task, "train")):
        return find_training_splits(root, task)["val"]
    if undivided:
        return undivided
    if name == "test" and task == "segmentation":
        folders = [_Layout(layout.images[0], layout.images) for layout in _LAYOUTS[task][:-1]]
        if split := _match(root, folders, _SPELLINGS[name]):
            return split._replace(labels=None)
    raise _no_split(root, [task], name)


def _enter(root: Path) -> Path:
    if not root.is_dir():
        raise UserError(f"{root}: there is no such folder")
    root = root.absolute()
    return root / ADE20K_FOLDER if (root / ADE20K_FOLDER).is_dir() else root


def _find(root: Path, task: Task, name: str) -> Split | None:
    spellings = [form for word in _SPELLINGS[name] for form in (word, word.title())]
    return _match(root, _LAYOUTS[task], spellings)


def _is_divided(root: Path, task: Task) -> bool:
    return any(_find(root, task, name) for name in _SPELLINGS)


def _find_undivided(root: Path, task: Task) -> Split | None:
    return None if _is_divided(root, task) else _match(root, _UNDIVIDED[task], [""])


def _match(root: Path, layouts: Iterable[_Layout], spellings: Iterable[str]) -> Split | None:
    for layout in layouts:
        for spelling in spellings:
            labels = root / layout.labels.format(spelling)
            listing = root / layout.listing.format(spelling) if layout.listing else None
            if not labels.exists() or (listing and not listing.exists()):
                continue
            folders = [root / folder.format(spelling) for folder in layout.images]
            if not (images := next(filter(Path.is_dir, folders), None)):
                raise UserError(f"{labels} needs its images in {folders[0]}")
            return Split(root, labels, images, listing)
    return None


def _no_split(root: Path, tasks: Iterable[Task], name: str) -> UserError:
    lines = [f"\n  {text.replace('{}', name)}" for task in tasks for text in _EXAMPLES[task]]
    return UserError(
        f"{root} has no {name} split for {' or '.join(tasks)}. Usual layouts are:{''.join(lines)}"
    )
