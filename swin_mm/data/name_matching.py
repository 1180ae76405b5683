"""Matching the file names in results with a split's images, however much of the path each has."""

import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from swin_mm.errors import refuse_if_any

type _Parts = tuple[str, ...]


def match_names(
    names: Iterable[str], images: Sequence[str], folder: Path | None, source: Path
) -> dict[str, int]:
    """Each name's index in `images`, which lie in `folder`. Names of other images are left out.

    Paths are compared from their ends, and only the names that agree furthest count. So among
    results for a whole dataset, train/1.jpg is not taken for val/1.jpg.
    """
    own = [_parts(image) for image in images]
    above = _parts(str(folder.absolute())) if folder else ()
    endings = defaultdict(list)
    for index, parts in enumerate(own):
        whole = above + parts
        for start in range(len(whole)):
            endings[whole[start:]].append(index)

    matches: dict[tuple[bool, int], dict[str, list[int]]] = defaultdict(dict)  # by how well
    for name in names:
        parts = _parts(name)
        tails = (parts[start:] for start in range(len(parts)))
        if not (shared := next((tail for tail in tails if tail in endings), None)):
            continue
        candidates = endings[shared]
        for closer in (parts, shared):
            candidates = [index for index in candidates if own[index] == closer] or candidates
        beyond = len(shared) - len(own[candidates[0]])
        matches[beyond >= 0 or shared == parts, max(beyond, 0)][name] = candidates
    best = matches[max(matches)] if matches else {}

    faults, takers = [], dict[int, str]()
    for name, (index, *others) in best.items():
        if others:
            faults.append(f"{name} could be {images[index]} or {images[others[0]]}")
        elif _parts(first := takers.setdefault(index, name)) != _parts(name):
            faults.append(f"{first} and {name} could both be {images[index]}")
    refuse_if_any(faults, source)
    return {name: index for name, (index, *_) in best.items()}


def _parts(name: str) -> _Parts:
    with suppress(UnicodeError):  # in an ASCII locale, names from the disk hold escaped UTF-8
        name = name.encode(errors="surrogateescape").decode()
    path = posixpath.normpath(unicodedata.normalize("NFC", name).replace("\\", "/"))
    return tuple(part for part in path.split("/") if part not in ("", ".", ".."))
