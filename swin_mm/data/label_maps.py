"""Label map files: pairing them with images, and reading them."""

import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ImageOps

from swin_mm.data.class_files import read_lines
from swin_mm.data.hold_out import Part, choose_part
from swin_mm.data.images import list_images, opening
from swin_mm.data.inspection import inspect_files
from swin_mm.errors import UserError

IGNORE = 255
_LOSSLESS = (".tiff", ".tif", ".bmp", ".png")  # of two with one name, the later wins
_MOST_SHADES = 512  # more than any sound map has
_GREY = 0x010101


class Pairing(NamedTuple):
    pairs: list[tuple[Path, Path | None]]  # image and label map
    faults: list[str]
    spare_maps: list[Path]  # those without an image


class Shade(NamedTuple):
    """The pixels of a map that are alike."""

    value: int | None  # None in a map of colours
    colour: int | None  # 0xRRGGBB; None for a value past 255
    pixels: int


class MapFacts(NamedTuple):
    width: int
    height: int
    shades: list[Shade]  # the commonest first


class LabelCoding(NamedTuple):
    """What the pixels of a dataset's maps stand for."""

    labels: dict[int, int]  # value or 0xRRGGBB → label
    by_colour: bool = False


def plain_coding(class_count: int, reduce_zero_label: bool) -> LabelCoding:
    labels = {label + reduce_zero_label: label for label in range(class_count)}
    return LabelCoding({0: IGNORE, IGNORE: IGNORE} | labels)


def pair_files(
    images: Path, labels: Path | None, listing: Path | None = None, part: Part | None = None
) -> Pairing:
    """Each image with the label map of the same name, whatever their suffixes."""
    found: dict[str, Path] = {}
    faults = []
    for image in list_images(images):
        if (first := found.setdefault(_name(image, images), image)) != image:
            faults.append(f"{image} and {first} would share one label map")
    maps = {}
    if labels:
        files = list_images(labels)
        maps = {_name(f, labels): f for end in _LOSSLESS for f in files if f.suffix.lower() == end}
    spare_maps = [path for name, path in maps.items() if name not in found]

    names = set(found)
    if listing:
        names = {unicodedata.normalize("NFC", line) for line in read_lines(listing)}
        faults += [f"{listing} lists {name}, which is missing" for name in sorted(names - {*found})]
    if not names:
        faults.append("it holds no images")
    elif part and not (names := choose_part(names, part)):
        faults.append("with no validation split, it needs two images, to hold one out")
    pairs = []
    for name in sorted(names & found.keys(), key=found.__getitem__):
        if labels and name not in maps:
            faults.append(f"{found[name]} has no label map {labels / name}.png")
        else:
            pairs.append((found[name], maps.get(name)))
    return Pairing(pairs, faults, spare_maps)


def read_labels(path: Path, coding: LabelCoding) -> NDArray[np.uint8]:
    """[height, width]: each pixel's class, or IGNORE."""
    stored, colours = _read(path)
    if coding.by_colour and colours is not None:
        stored = colours[np.minimum(stored, len(colours) - 1)]
    # One higher, so that 0 marks what is not listed.
    table = np.zeros(max(*coding.labels, int(stored.max())) + 1, np.uint16)
    table[list(coding.labels)] = np.add(list(coding.labels.values()), 1)
    labels = table[stored]
    if not labels.all():
        raise UserError(f"{path} holds {stored[labels == 0][0]}, which stands for no class")
    return (labels - 1).astype(np.uint8)


def inspect_maps(paths: Sequence[Path], folder: Path) -> list[MapFacts | str]:
    """Each map's facts, or why it cannot be read."""

    def restored(width: int, height: int, shades: list[list]) -> MapFacts:
        return MapFacts(width, height, [Shade(*shade) for shade in shades])

    findings = inspect_files(paths, _facts, folder, "label maps")
    return [found if isinstance(found, str) else restored(*found) for found in findings]


def pack_colour(channels: Iterable[int]) -> int:
    return int.from_bytes(bytes(channels))


def unpack_colour(colour: int) -> tuple[int, ...]:
    return tuple(colour.to_bytes(3))


def _name(path: Path, folder: Path) -> str:
    return unicodedata.normalize("NFC", path.relative_to(folder).with_suffix("").as_posix())


def _read(path: Path) -> tuple[NDArray[np.integer], NDArray[np.integer] | None]:
    """Values and the colour of each up to 255; or, for a map in colour, 0xRRGGBB and None."""
    with opening(path) as (image, _):
        ImageOps.exif_transpose(image, in_place=True)
        values, palette = np.asarray(image), image.getpalette() if image.mode[0] == "P" else None
        if values.dtype.kind == "f" or not 0 <= values.min() <= values.max() < 2**16:
            raise ValueError("its values are not whole numbers from 0 to 65535")
    if values.dtype == bool:
        return values.astype(np.uint8), np.array([0, 255 * _GREY])
    if values.ndim == 3:
        channels = values[..., : 3 if values.shape[2] >= 3 else 1]
        if (channels != channels[..., :1]).any():
            return _packed(channels), None
        values = values[..., 0]
    if palette:
        return values, _packed(np.reshape(palette + [0] * (768 - len(palette)), (256, 3)))
    return values, np.arange(256) * _GREY


def _packed(channels: NDArray[np.integer]) -> NDArray[np.integer]:
    red, green, blue = np.moveaxis(channels.astype(np.int32), -1, 0)
    return red << 16 | green << 8 | blue


def _facts(path: Path) -> MapFacts:
    stored, colours = _read(path)
    if colours is None:
        values, counts = np.unique(stored, return_counts=True)
    else:
        values = np.flatnonzero(counts := np.bincount(stored.ravel()))
        counts = counts[values]
    shades = []
    for index in np.argsort(-counts, kind="stable")[:_MOST_SHADES]:
        value, pixels = int(values[index]), int(counts[index])
        if colours is None:
            shades.append(Shade(None, value, pixels))
        else:
            shades.append(Shade(value, int(colours[value]) if value < 256 else None, pixels))
    return MapFacts(stored.shape[1], stored.shape[0], shades)
