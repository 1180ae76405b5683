"""Reading a COCO instances file into the strict form that mmdet and pycocotools assume."""

import gc
import json
import os
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from swin_mm.data.coco_images import complete_images
from swin_mm.data.coco_objects import Record, fit_to_image, pack_polygons, parse_object
from swin_mm.data.faults import repeats
from swin_mm.data.hold_out import Part, choose_part
from swin_mm.data.inspection import file_stamp
from swin_mm.data.limits import MOST_COCO_BYTES, read_bytes
from swin_mm.errors import UserError

MALFORMED = (KeyError, ValueError, TypeError, AttributeError, OverflowError)


@dataclass
class CocoFile:
    path: Path
    folder: Path | None  # of its images
    stamp: list[int] | None  # from before it was read
    categories: dict[int, str] = field(default_factory=dict)  # id → name, in label order
    images: list[Record] = field(default_factory=list)
    annotations: list[Record] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # the file is unusable if it has any
    notes: list[str] = field(default_factory=list)  # what was not taken as written

    def part(self, part: Part | None) -> "CocoFile":
        """One side of the hold-out, or the whole file."""
        if part is None:
            return self
        # Images with and without objects are divided separately, so that both sides get objects.
        labelled = {found["image_id"] for found in self.annotations}
        names = {image["file_name"] for image in self.images if image["id"] in labelled}
        others = {image["file_name"] for image in self.images} - names
        chosen = choose_part(names, part) | choose_part(others, part)
        images = [image for image in self.images if image["file_name"] in chosen]
        ids = {image["id"] for image in images}
        annotations = [found for found in self.annotations if found["image_id"] in ids]
        return replace(self, images=images, annotations=annotations)

    def class_counts(self) -> Counter[str]:
        counts = Counter(found["category_id"] for found in self.annotations)
        return Counter({self.categories[category]: count for category, count in counts.items()})

    def most_objects(self) -> int:
        """In one image."""
        return max(Counter(found["image_id"] for found in self.annotations).values(), default=0)

    def unknown_classes(self, classes: Sequence[str]) -> list[str]:
        """As faults."""
        known = ", ".join(classes[:10]) + ", ..." * (len(classes) > 10)
        return [
            f"class {name!r} is not one of the model's ({known})"
            for name in sorted(self.class_counts().keys() - set(classes))
        ]


def read_coco(path: Path, folder: Path | None) -> CocoFile:
    """With `folder`, file names are those of the files there, and missing sizes are filled in."""
    file = CocoFile(path, folder, file_stamp(str(path)))
    with without_garbage_collection():
        try:
            raw = json.loads(read_bytes(path, MOST_COCO_BYTES), object_hook=pack_polygons)
            if not isinstance(raw, dict):
                raise ValueError("it is not an object with images, annotations and categories")
            raw_images, raw_objects = list(raw["images"]), list(raw.get("annotations") or ())
            raw_categories = list(raw["categories"] if raw_objects else raw.get("categories") or ())
        except UserError:
            raise
        except (*MALFORMED, RecursionError) as error:
            raise UserError(
                f"{path} is not a readable COCO file: {describe_error(error)}"
            ) from None
        images = _parse_images(file, raw_images)
        if folder:
            file.faults += complete_images(file.images, folder)
        _parse_objects(file, raw_objects, images, _parse_categories(file, raw_categories))
        _drop_placeholders(file, raw_categories)
    return file


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """It would walk millions of new objects again and again, and find no cycles."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def describe_error(error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError):
        return f"byte {error.start} is not UTF-8. Save the file as UTF-8."
    return f"{error} is missing" if isinstance(error, KeyError) else str(error)


def _fault(kind: str, raw: object, error: Exception) -> str:
    name = raw.get("id", "without an id") if isinstance(raw, dict) else repr(raw)[:40]
    return f"{kind} {name}: {describe_error(error)}"


def parse_id(value: Any) -> int | str:
    """7, 7.0 and "7" are one id."""
    if type(value) is not int:
        value = str(value).strip()
        with suppress(ValueError):
            value = value if "_" in value else int(value.removesuffix(".0"))
    # pycocotools puts ids into a NumPy array.
    return value if type(value) is int and abs(value) < 2**63 else str(value)


def _parse_categories(file: CocoFile, raws: Iterable[Record]) -> set[int | str]:
    listed = []
    for raw in raws:
        try:
            name = "" if raw.get("name") is None else str(raw["name"]).strip()
            listed.append((int(parse_id(raw["id"])), unicodedata.normalize("NFC", name)))
            if not name:
                raise KeyError("name")
        except MALFORMED as error:
            file.faults.append(_fault("category", raw, error))
    file.faults += repeats("category id", [category for category, _ in listed])
    file.categories = dict(sorted(listed))
    return set(file.categories)


def _drop_placeholders(file: CocoFile, raws: list[Record]) -> None:
    """Roboflow lists the project itself as a category, and labelme the background."""
    if file.faults:
        return
    used = {found["category_id"] for found in file.annotations}
    parents = [(parse_id(raw["id"]), str(raw.get("supercategory"))) for raw in raws]
    for category, name in list(file.categories.items()):
        if category not in used and (
            name in ("_background_", "__background__")
            or any(parent == name and child != category for child, parent in parents)
        ):
            del file.categories[category]
    file.faults += repeats("category name", file.categories.values())


def _parse_images(file: CocoFile, raws: Iterable[Record]) -> dict[int | str, Record]:
    for raw in raws:
        try:
            if not raw["file_name"] or "\0" in str(raw["file_name"]):
                raise KeyError("file_name")
            # Names on disk are UTF-8 even where the locale is ASCII.
            name = os.fsdecode(str(raw["file_name"]).replace("\\", "/").encode())
            image: Record = {"id": parse_id(raw["id"]), "file_name": name}
            for side in ("width", "height"):
                image[side] = max(int(float(raw.get(side) or 0)), 0)
            file.images.append(image)
        except MALFORMED as error:
            file.faults.append(_fault("image", raw, error))
    file.faults += repeats("image id", [image["id"] for image in file.images])
    images: dict[int | str, Any] = {image["id"]: image for image in file.images}
    if any(isinstance(key, str) for key in images):  # pycocotools sorts them
        for image in file.images:
            image["id"] = str(image["id"])
    return images


def _parse_objects(
    file: CocoFile, raws: list[Record], images: dict[int | str, Record], categories: set[int | str]
) -> None:
    parsed, empty = [], []
    for raw in raws:
        try:
            if (category := parse_id(raw["category_id"])) not in categories:
                raise ValueError(f"category_id {category} is not listed")
            if (image := images.get(parse_id(raw["image_id"]))) is None:
                raise ValueError(f"image_id {raw['image_id']} is not listed")
            if min(image["width"], image["height"]) <= 0:
                raise ValueError(f"the size of {image['file_name']} is unknown")
            if found := parse_object(raw, image):
                found.update(image_id=image["id"], category_id=category, id=raw.get("id"))
                parsed.append((found, image))
            else:
                empty.append(raw.get("id"))
        except MALFORMED as error:
            file.faults.append(_fault("annotation", raw, error))
    file.faults += _other_box_formats(parsed)

    thin = []
    for found, image in parsed:
        if not fit_to_image(found, image):
            empty.append(found["id"])
            continue
        if found["bbox"][2] < 1 or found["bbox"][3] < 1:  # mmdet's rule
            thin.append(found["id"])
        file.annotations.append(found)
        # pycocotools takes the id 0 for "unmatched", and needs ids to be unique.
        found["id"] = len(file.annotations)
    for ids, fate in (
        (empty, "cover none of their image, and are left out"),
        (thin, "are thinner than a pixel, and are scored but not trained on"),
    ):
        if ids:
            file.notes.append(f"{file.path}: {len(ids)} objects {fate} (ids {ids[:10]})")
    if file.annotations and all(found["iscrowd"] for found in file.annotations):
        file.notes.append(f"{file.path}: every object has iscrowd set, so that flag is disregarded")
        for found in file.annotations:
            found["iscrowd"] = 0


def _other_box_formats(parsed: list[tuple[Record, Record]]) -> list[str]:
    if parsed and all(max(found["bbox"]) <= 1 for found, _ in parsed):
        return ["its boxes are fractions of the image, and COCO's are in pixels"]
    far_outside = 0
    for found, image in parsed:
        (x, y, third, fourth), width, height = found["bbox"], image["width"], image["height"]
        if not (x < third <= width + 1 and y < fourth <= height + 1):
            return []
        far_outside += x + third > 1.1 * width or y + fourth > 1.1 * height
    if far_outside >= max(3, len(parsed) / 5):
        return ["its boxes look like [x1, y1, x2, y2], and COCO's are [x, y, width, height]"]
    return []
