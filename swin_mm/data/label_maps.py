"""Semantic datasets: class names, and one label map per image."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from swin_mm.data.images import displayed_size, list_images
from swin_mm.errors import UserError, refuse_if_any

IGNORE = 255


def read_classes(path: Path) -> list[str]:
    """One name per line; the first names label 0."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except FileNotFoundError:
        raise UserError(f"{path} is missing. List one class per line, from label 0 on.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    classes = [line.strip() for line in lines if line.strip()]
    if not 2 <= len(classes) <= IGNORE:
        raise UserError(
            f"{path} must list 2 to {IGNORE} classes, one per line, with the background if the "
            f"label maps have one; it lists {len(classes)}"
        )
    return classes


def pair_files(images: Path, labels: Path) -> list[tuple[Path, Path]]:
    """Each image with the label map of the same name, whatever their suffixes."""
    maps = {
        path.relative_to(labels).with_suffix(""): path
        for path in list_images(labels)
        if path.suffix.lower() == ".png"
    }
    pairs: dict[Path, tuple[Path, Path]] = {}
    faults = []
    for image in list_images(images):
        name = image.relative_to(images).with_suffix("")
        if name in pairs:
            faults.append(f"{image} and {pairs[name][0]} would share one label map")
        elif name in maps:
            pairs[name] = (image, maps[name])
        else:
            faults.append(f"{image} has no label map {labels / name}.png")
    refuse_if_any(faults or ([] if pairs else ["it holds no images"]), images)
    return list(pairs.values())


def read_label_map(path: Path) -> NDArray[np.integer]:
    """[height, width]: the values as stored, or a palette image's indices."""
    try:
        with Image.open(path) as image:
            values = np.array(image)
    except (OSError, Image.DecompressionBombError) as error:
        raise UserError(f"{path} is not a readable image: {error}") from None
    if values.ndim == 3:
        colours = values[..., :3] if values.shape[2] >= 3 else values[..., :1]
        if (colours != colours[..., :1]).any():
            raise UserError(f"{path} holds colours, not class numbers. Save it as grey or palette.")
        values = values[..., 0]
    return values.astype(np.uint8) if values.dtype == bool else values


def check_label_maps(pairs: list[tuple[Path, Path]], highest_label: int) -> set[int]:
    """Check every pair's size and range, and return all the values that the maps hold."""

    def inspect(pair: tuple[Path, Path]) -> set[int] | str:
        image, label_map = pair
        try:
            width, height = displayed_size(image)
            labels = read_label_map(label_map)
        except UserError as error:
            return str(error)
        if labels.shape != (height, width):
            map_height, map_width = labels.shape
            return f"{label_map} is {map_width}×{map_height}, but {image} is {width}×{height}"
        values = set(np.flatnonzero(np.bincount(labels.ravel())).tolist())
        if beyond := sorted(value for value in values - {IGNORE} if value > highest_label):
            return f"{label_map} holds label {beyond[0]}, but the classes end at {highest_label}"
        return values

    with ThreadPoolExecutor() as pool:
        findings = list(pool.map(inspect, pairs))
    refuse_if_any([found for found in findings if isinstance(found, str)], pairs[0][1].parent)
    return set().union(*(found for found in findings if isinstance(found, set)))
