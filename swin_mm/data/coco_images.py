"""Matching the images that a COCO file lists with the files in a folder."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from swin_mm.data.coco_objects import Record
from swin_mm.data.images import ImageFacts, inspect_images, list_images


def complete_images(images: list[Record], folder: Path) -> list[str]:
    """Correct each `file_name` and supply missing sizes, in place. Returns faults."""
    faults = list(_find_files(images, folder))
    unsized = [image for image in images if min(image["width"], image["height"]) <= 0]
    for image, facts in zip(unsized, _inspect(unsized, folder), strict=True):
        if isinstance(facts, ImageFacts):
            image.update(width=facts.width, height=facts.height)
    return faults


def check_images(images: list[Record], folder: Path) -> tuple[list[ImageFacts], list[str]]:
    """The facts of the readable images, and faults."""
    readable, faults = [], []
    for image, facts in zip(images, _inspect(images, folder), strict=True):
        if isinstance(facts, str):
            faults.append(f"image {image['id']}: {facts}")
            continue
        readable.append(facts)
        listed = (image["width"], image["height"])
        if (facts.width, facts.height) != listed:
            is_turned = (facts.height, facts.width) == listed
            faults.append(
                f"image {image['id']}: {folder / image['file_name']} is "
                f"{facts.width}×{facts.height}, but is listed as {listed[0]}×{listed[1]}"
                + ". Labels must fit the image as displayed, after EXIF rotation."
                * is_turned
            )
    return readable, faults


def _inspect(images: list[Record], folder: Path) -> list[ImageFacts | str]:
    paths = [_path(image, folder) for image in images]
    return inspect_images(paths, folder) if paths else []


def _find_files(images: list[Record], folder: Path) -> Iterator[str]:
    """Tools write paths from their own machine, where case and Unicode form may not count."""
    lost = [image for image in images if not os.path.isfile(_path(image, folder))]  # noqa: PTH113
    if not lost:
        return
    files: dict[str, list[str]] = {}
    for path in list_images(folder):
        name = path.relative_to(folder).as_posix()
        files.setdefault(_loosely(name), []).append(name)
    listed_as = {image["file_name"]: image["file_name"] for image in images}
    for image in lost:
        listed = image["file_name"]
        parts = _loosely(listed).split("/")
        tails = ("/".join(parts[start:]) for start in range(len(parts)))
        match next((files[tail] for tail in tails if tail in files), []):
            case [name] if listed_as.setdefault(name, listed) != listed:
                yield f"{listed} and {listed_as[name]} would both be {folder / name}"
            case [name]:
                image["file_name"] = name
            case [] if len(parts) > 1 and parts[0] == _loosely(folder.name):
                image["file_name"] = listed.partition("/")[2]  # to report the right path as missing


def _path(image: Record, folder: Path) -> str:
    """As text: making a `Path` costs more than asking the disk about it."""
    return os.path.join(folder, image["file_name"])  # noqa: PTH118


def _loosely(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
