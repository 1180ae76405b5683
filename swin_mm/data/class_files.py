"""The class names and colours of a semantic dataset."""

import json
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

from swin_mm.data.faults import repeats
from swin_mm.data.layouts import ADE20K_FOLDER
from swin_mm.data.limits import MOST_TEXT_BYTES, read_bytes
from swin_mm.errors import UserError, refuse_if_any

type Colour = tuple[int, ...]

IGNORED_CLASS = "(ignore)"
_MOST_LINES = 255  # the next value means "ignore"
_COLOURED = re.compile(r"(.*?[^\s,;:])[\s,;:]+(\d{1,3})[\s,;]+(\d{1,3})[\s,;]+(\d{1,3})")
_CVAT = re.compile(r"(.+):\s*(\d+),\s*(\d+),\s*(\d+)\s*(?::[^:]*){0,2}")
_NUMBERED = re.compile(r"(\d{1,3})[\s,;:]+(.+)")


class ClassFile(NamedTuple):
    path: Path
    names: list[str]  # the first is for the value 0; any may be IGNORED_CLASS
    colours: list[Colour] | None
    is_ade20k: bool = False


def read_lines(path: Path) -> list[str]:
    """Stripped, and without the blank ones."""
    contents = read_bytes(path, MOST_TEXT_BYTES)
    try:
        text = contents.decode(json.detect_encoding(contents))
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    return [line for line in map(str.strip, text.splitlines()) if line]


def read_class_file(root: Path) -> ClassFile:
    ade20k_list = root / "objectInfo150.txt"
    is_ade20k = ade20k_list.exists() or root.name == ADE20K_FOLDER
    for path, pattern in ((root / "classes.txt", _COLOURED), (root / "labelmap.txt", _CVAT)):
        if path.exists():
            file = _parse(path, pattern)
            if not (is_ade20k and len(file.names) == 150):
                return file
    if is_ade20k:
        from mmseg.datasets import ADE20KDataset  # slow, and only needed here

        meta = ADE20KDataset.METAINFO
        colours = [(0, 0, 0), *map(tuple, meta["palette"])]
        return ClassFile(ade20k_list, [IGNORED_CLASS, *meta["classes"]], colours, is_ade20k=True)
    raise UserError(f"{root / 'classes.txt'} is missing. List one class per line, from label 0 on.")


def _parse(path: Path, coloured: re.Pattern[str]) -> ClassFile:
    lines = [unicodedata.normalize("NFC", line) for line in read_lines(path)]
    # labelme's list starts with a name for -1.
    lines = [line for line in lines if not re.match(r"#(\s|$)|#label:|__ignore__$", line)]
    numbered = {int(found[1]): found[2] for found in map(_NUMBERED.fullmatch, lines) if found}
    if sorted(numbered) == list(range(len(lines))):
        lines = [numbered[label] for label in sorted(numbered)]

    matches = [coloured.fullmatch(line) for line in lines]
    names = [
        found[1].strip() if found else line for found, line in zip(matches, lines, strict=True)
    ]
    colours = [tuple(map(int, found.groups()[1:])) for found in matches if found]
    classes = [name for name in names if name != IGNORED_CLASS]
    faults = repeats("class", classes)
    faults += [f"{colour} is not a colour" for colour in colours if max(colour) > 255]
    if colours:
        plain = (line for found, line in zip(matches, lines, strict=True) if not found)
        faults += [f"{line!r} has no colour, and other lines do" for line in plain]
    if len(classes) < 2 or len(names) > _MOST_LINES:
        faults.append(
            f"it must list 2 to {_MOST_LINES} classes, one per line, with the background if the "
            f"label maps have one; it lists {len(classes)}"
        )
    refuse_if_any(faults, path)
    return ClassFile(path, names, colours or None)
