"""The images that a user points at, and the names of the files that are made from them."""

import glob
import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from swin_mm.data.images import IMAGE_SUFFIXES, list_images

RESULTS, LABELS, PICTURES = "predictions.json", "labels", "pictures"
_MOST_NAME_BYTES = 255


class Inputs(NamedTuple):
    images: dict[str, Path]  # by their paths below the folder that holds all the inputs
    faults: list[str]


def find_inputs(given: Iterable[str | Path]) -> Inputs:
    """Files, folders with all that is below them, and glob patterns. Each image comes once."""
    images, folders, faults = [], [], []
    for text in map(str, given):
        if os.path.lexists(text):  # a file's own name may look like a pattern
            found = list_images(Path(text)) if Path(text).is_dir() else [Path(text)]
            folder = Path(text) if Path(text).is_dir() else Path(text).parent
            fault = f"{text} holds no images"
        elif glob.escape(text) == text:
            found, folder, fault = [], Path(), f"{text} is missing"
        else:
            found, folder = _matches(text)
            fault = f"No image matches {text}"
        images += found
        if found:
            folders.append(folder)
        else:
            faults.append(fault)
    return Inputs(name_images(images, folders) if images else {}, faults)


def name_images(images: Sequence[Path], folders: Iterable[Path] = ()) -> dict[str, Path]:
    """Each image by its path below the deepest folder that holds them all, and `folders`."""
    holders = {*folders, *(image.parent for image in images)}
    # abspath leaves no "..", which would lead out of the folder that is written to.
    root = os.path.commonpath(list(map(os.path.abspath, holders)))
    return {Path(os.path.relpath(image, root)).as_posix(): image for image in images}


def picture_name(name: str) -> str:
    """The added suffix keeps a picture from ever replacing an image."""
    return _with_suffix(name, ".predicted.jpg")


def label_map_names(names: Sequence[str]) -> list[str]:
    """As in a dataset, a.png for a.jpg. Beside an a.tif, they get a.jpg.png and a.tif.png."""
    stems = [str(PurePosixPath(name).with_suffix("")) for name in names]
    # Some file systems ignore case.
    uses = Counter(text.casefold() for pair in zip(stems, names, strict=True) for text in {*pair})
    return [
        _with_suffix(stem if uses[stem.casefold()] == 1 else name, ".png")
        for stem, name in zip(stems, names, strict=True)
    ]


def _matches(pattern: str) -> tuple[list[Path], Path]:
    """Its images, and the folder that it starts from."""
    whole = Path(pattern).expanduser()
    images = []
    # Unlike Path.glob, this skips hidden files as a shell does.
    for path in map(Path, sorted(glob.glob(str(whole), recursive=True))):  # noqa: PTH207
        if path.is_dir():
            images += list_images(path)
        elif path.suffix.lower() in IMAGE_SUFFIXES:
            images.append(path)
    plain = (folder for folder in whole.parents if glob.escape(str(folder)) == str(folder))
    return images, next(plain)


def _with_suffix(name: str, suffix: str) -> str:
    path = PurePosixPath(name + suffix)
    if len(encoded := os.fsencode(path.name)) <= _MOST_NAME_BYTES:
        return str(path)
    digest = hashlib.sha256(encoded).hexdigest()[:16]
    return str(path.with_name(f"{encoded[:200].decode(errors='ignore')}-{digest}{suffix}"))
