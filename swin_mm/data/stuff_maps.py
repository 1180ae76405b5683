"""Checking the COCO-Stuff maps that HTC's semantic branch learns from."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from swin_mm.data.label_maps import IGNORE, MapFacts, inspect_maps
from swin_mm.errors import refuse_if_any


class StuffMap(NamedTuple):
    """Where an image's map should be, and its size."""

    path: Path
    image: str
    width: int
    height: int


def check_stuff_maps(maps: Sequence[StuffMap], folder: Path, class_count: int) -> None:
    missing = [f"{m.image} has no map {m.path}" for m in maps if not m.path.is_file()]
    refuse_if_any(missing, f"{folder}, with maps for only some of the training images,")
    findings = inspect_maps([stuff.path for stuff in maps], folder)
    faults = (_fault(*pair, class_count) for pair in zip(maps, findings, strict=True))
    refuse_if_any([fault for fault in faults if fault], folder)


def _fault(stuff: StuffMap, facts: MapFacts | str, class_count: int) -> str | None:
    if isinstance(facts, str):
        return facts
    if (facts.width, facts.height) != (stuff.width, stuff.height):
        sizes = f"{facts.width}×{facts.height}, but its image is {stuff.width}×{stuff.height}"
        return f"{stuff.path} is {sizes}"
    with Image.open(stuff.path) as image:
        # COCO's own stuff pixel maps have a palette, and number their classes in another way.
        if image.mode != "L":
            return f"{stuff.path} is not 8-bit grey, as the maps in stuffthingmaps are"
    for label, *_ in facts.shades:
        if label and class_count <= label != IGNORE:
            return f"{stuff.path} holds label {label}, but the classes end at {class_count - 1}"
    return None
