"""Reading and checking a whole semantic dataset."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path

from swin_mm.data.class_files import IGNORED_CLASS, ClassFile, Colour, read_class_file
from swin_mm.data.faults import Faults, repeats
from swin_mm.data.hold_out import describe_hold_out
from swin_mm.data.images import ImageFacts, find_value_range, inspect_images
from swin_mm.data.label_maps import (
    IGNORE,
    LabelCoding,
    Shade,
    inspect_maps,
    pack_colour,
    pair_files,
    unpack_colour,
)
from swin_mm.data.layouts import Split
from swin_mm.data.palette import make_palette
from swin_mm.errors import refuse_if_any

type _Shades = dict[Path, list[Shade]]  # by label map

_MOST_COLOURS_SHOWN = 40


@dataclass
class SemanticData:
    classes: list[str]
    palette: list[Colour]
    splits: dict[str, Split]
    pairs: dict[str, list[tuple[Path, Path | None]]]
    coding: LabelCoding
    is_ade20k: bool
    pixels: dict[str, Counter[int]]  # by split and label
    value_range: tuple[int, int] | None  # of its 16-bit images
    notes: list[str]

    def image_count(self, split: str) -> int:
        return len(self.pairs[split])

    def class_counts(self, split: str) -> list[int]:
        return [self.pixels[split][label] for label in range(len(self.classes))]


def read_semantic(splits: dict[str, Split]) -> SemanticData:
    """Refuses with every fault at once."""
    faults, pairs, shades, notes = Faults(), {}, {}, []
    images: list[ImageFacts] = []
    for name, split in splits.items():
        pairing = pair_files(split.images, split.labels, split.listing, split.part)
        pairs[name] = pairing.pairs
        faults.add(pairing.faults, split.images)
        readable, shades[name] = _inspect(split, pairing.pairs, faults)
        images += readable
        if spare := pairing.spare_maps:
            notes.append(
                f"{len(spare)} label maps have no image and are unused, such as {spare[0]}"
            )
        if split.part == "val":
            total = len(pair_files(split.images, split.labels, split.listing).pairs)
            notes.append(describe_hold_out(len(pairing.pairs), total, split.root))

    root = next(iter(splits.values())).root
    every_map = {path: found for maps in shades.values() for path, found in maps.items()}
    file = ClassFile(root / "classes.txt", [], None)
    with faults.collecting():
        file = read_class_file(root)
    with faults.collecting():
        coding = _choose_coding(file, shades, every_map)
        if file.names:
            refuse_if_any(list(_unlisted(file, coding, every_map)), root)
    faults.refuse_if_any()

    pixels = {name: _count_pixels(maps, coding) for name, maps in shades.items()}
    for name, counts in pixels.items():
        labels = counts.keys() - {IGNORE}
        if name == "train" and len(labels) < 2:
            faults.add(["its training maps hold fewer than two classes (255 is ignored)"], root)
        elif shades[name] and not labels:
            faults.add([f"every pixel of its {name} maps is ignored"], root)
    faults.refuse_if_any()

    kept = [index for index, name in enumerate(file.names) if name != IGNORED_CLASS]
    classes = [file.names[index] for index in kept]
    palette = [file.colours[index] for index in kept] if file.colours else make_palette(len(kept))
    if not coding.by_colour and coding.labels[IGNORE] != IGNORE:
        notes.append(f"The label maps are black and white, so 255 is read as {classes[1]}")
    notes = list(dict.fromkeys(notes))
    value_range = find_value_range(images)
    return SemanticData(
        classes, palette, splits, pairs, coding, file.is_ade20k, pixels, value_range, notes
    )


def _inspect(
    split: Split, pairs: list[tuple[Path, Path | None]], faults: Faults
) -> tuple[list[ImageFacts], _Shades]:
    paths = [image for image, _ in pairs]
    images = dict(zip(paths, inspect_images(paths, split.images), strict=True))
    faults.add([found for found in images.values() if isinstance(found, str)], split.images)
    shades, unusable = {}, []
    if split.labels:
        maps = {label_map: image for image, label_map in pairs if label_map}
        for path, found in zip(maps, inspect_maps(list(maps), split.labels), strict=True):
            if isinstance(found, str):
                unusable.append(found)
                continue
            shades[path] = found.shades
            if not isinstance(image := images[maps[path]], str) and image[:2] != found[:2]:
                unusable.append(
                    f"{path} is {found.width}×{found.height}, but {maps[path]} is "
                    f"{image.width}×{image.height}"
                )
        faults.add(unusable, split.labels)
    return [found for found in images.values() if not isinstance(found, str)], shades


def _choose_coding(file: ClassFile, splits: dict[str, _Shades], maps: _Shades) -> LabelCoding:
    numbers = count()
    labels = [IGNORE if name == IGNORED_CLASS else next(numbers) for name in file.names]
    if file.colours and not file.is_ade20k and _are_colours_meant(file.colours, maps):
        refuse_if_any(repeats("colour", file.colours), file.path)
        return LabelCoding(dict(zip(map(pack_colour, file.colours), labels, strict=True)), True)
    if coloured := {path: found for path, found in maps.items() if found[0].value is None}:
        first = next(iter(coloured))
        refuse_if_any(
            [
                f"{first} holds colours, not class numbers. Give each class a line "
                f"`name r g b` in {file.path.with_name('classes.txt')}. The colours found are "
                + _list_colours(list(chain(*coloured.values())))
            ],
            first.parent,
        )

    values = [{shade.value for shade in chain(*split.values())} for split in splits.values()]
    is_white_a_class = (
        labels == [0, 1]
        and any(IGNORE in found for found in values)
        and not any({1, IGNORE} <= found for found in values)
    )
    return LabelCoding(dict(enumerate(labels)) | {IGNORE: 1 if is_white_a_class else IGNORE})


def _are_colours_meant(colours: list[Colour], maps: _Shades) -> bool:
    """Listed colours may be only for display, beside maps whose values are the labels."""
    lines = {pack_colour(colour): line for line, colour in enumerate(colours)}
    shades = {shade[:2] for shade in chain(*maps.values())}
    return all(colour in lines for _, colour in shades) or any(
        # An image editor numbers a palette in its own order. Black may just be a grey map's 0.
        value is None or (colour and lines.get(colour, value) != value and value != IGNORE)
        for value, colour in shades
    )


def _unlisted(file: ClassFile, coding: LabelCoding, maps: _Shades) -> Iterator[str]:
    for path, shades in maps.items():
        unknown = [shade for shade in shades if _code(shade, coding) not in coding.labels]
        if not unknown:
            continue
        if coding.by_colour and all(shade.colour is not None for shade in unknown):
            yield f"{path} holds colours that {file.path.name} lacks: {_list_colours(unknown)}"
            continue
        value = min(shade.value or 0 for shade in unknown)
        fault = f"{path} holds label {value}, but the classes end at {len(file.names) - 1}"
        if value == len(file.names):
            fault += f". If 0 is the background or unlabelled, add its name or {IGNORED_CLASS} "
            fault += f"as the first line of {file.path.name}."
        yield fault


def _code(shade: Shade, coding: LabelCoding) -> int:
    code = shade.colour if coding.by_colour else shade.value
    return -1 if code is None else code


def _list_colours(shades: list[Shade]) -> str:
    pixels: Counter[int] = Counter()
    for shade in shades:
        pixels[shade.colour or 0] += shade.pixels
    shown = [unpack_colour(colour) for colour, _ in pixels.most_common(_MOST_COLOURS_SHOWN)]
    text = ", ".join(" ".join(map(str, colour)) for colour in shown)
    return text + " and more, as if smoothed or compressed" * (len(pixels) > len(shown))


def _count_pixels(maps: _Shades, coding: LabelCoding) -> Counter[int]:
    pixels: Counter[int] = Counter()
    for shade in chain(*maps.values()):
        pixels[coding.labels[_code(shade, coding)]] += shade.pixels
    return pixels
