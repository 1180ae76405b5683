"""One annotation of a COCO file: its box, outline and flags."""

import math
import re
from array import array
from contextlib import suppress
from typing import Any

from pycocotools import mask as coco_mask

type Record = dict[str, Any]

_FARTHEST = 1e8  # pycocotools walks a polygon's whole outline, inside the image or not
_COMPRESSED_RUNS = re.compile(r"[0-o]*[0-O]")  # five bits a character; P to o mean "more follow"


def pack_polygons(record: Record) -> Record:
    """For the JSON parser: as arrays, COCO's polygons take a quarter of the memory."""
    if type(outline := record.get("segmentation")) is list:
        with suppress(TypeError, OverflowError):  # left to `_polygons`
            record["segmentation"] = [array("d", part) for part in outline]
    return record


def parse_object(raw: Record, image: Record) -> Record | None:
    """Its `bbox`, `iscrowd`, `area` (0 if unknown) and any `segmentation`; None if empty."""
    found: Record = {"iscrowd": _is_crowd(raw), "area": float(raw.get("area") or 0)}
    outline = raw.get("segmentation")
    if outline and isinstance(outline, dict):
        found["segmentation"] = _runs(outline, image)
        if not coco_mask.area(encode_mask(found, image)):
            return None
    elif outline and any(outline):
        found["segmentation"] = _polygons(outline)
        if not found["segmentation"]:
            return None

    box = raw.get("bbox")
    if box and any(box := list(map(float, box))):
        if len(box) != 4 or not math.isfinite(sum(box)) or box[2] < 0 or box[3] < 0:
            raise ValueError(f"bbox {raw['bbox']} is not [x, y, width, height]")
        if degrees := _attribute(raw, "rotation"):
            box = _around_turned(box, math.radians(float(degrees)))
    elif "segmentation" in found:
        box = coco_mask.toBbox(encode_mask(found, image)).tolist()
    elif not box:
        raise ValueError("it has neither a bbox nor a segmentation")
    found["bbox"] = box
    return found


def fit_to_image(annotation: Record, image: Record) -> bool:
    """Clip the box and supply a missing area. Returns whether any of the box is left."""
    x, y, width, height = annotation["bbox"]
    if x < 0 or y < 0 or x + width > image["width"] or y + height > image["height"]:
        x, width = _clip(x, width, image["width"])
        y, height = _clip(y, height, image["height"])
        annotation["bbox"] = [x, y, width, height]
    if not 0 < annotation["area"] < math.inf:
        has_mask = "segmentation" in annotation
        mask_area = float(coco_mask.area(encode_mask(annotation, image))) if has_mask else 0
        annotation["area"] = mask_area or width * height
    return width > 0 and height > 0


def encode_mask(annotation: Record, image: Record) -> Record:
    """As compressed runs, whatever its form."""
    outline, size = annotation["segmentation"], (image["height"], image["width"])
    if isinstance(outline, list):
        return coco_mask.merge(coco_mask.frPyObjects(outline, *size))
    return outline if isinstance(outline["counts"], str) else coco_mask.frPyObjects(outline, *size)


def encode_outline(outline: Any, image: Record) -> Record:
    """Any form of `segmentation`, checked, as compressed RLE."""
    checked = _runs(outline, image) if isinstance(outline, dict) else _polygons(outline or [[]])
    area = image["height"] * image["width"]
    empty = {"size": [image["height"], image["width"]], "counts": [area]}
    return encode_mask({"segmentation": checked or empty}, image)


def _attribute(raw: Record, name: str) -> Any:
    attributes = raw.get("attributes")
    return attributes.get(name) if isinstance(attributes, dict) else None


def _is_crowd(raw: Record) -> int:
    if (ignore := raw.get("ignore")) and _flag(ignore):
        return 1
    if not (crowd := raw.get("iscrowd")):
        return 0
    # CVAT, which writes `occluded`, sets the flag on every brush mask, to mean run-length coded.
    is_brush = isinstance(raw.get("segmentation"), dict) and _attribute(raw, "occluded") is not None
    return 0 if is_brush else _flag(crowd)


def _flag(value: object) -> int:
    text = str(value).strip().lower()
    return int(text == "true" if text in ("true", "false") else float(text) != 0)


def _polygons(outline: list[Any]) -> list[array]:
    """Those that have three points or more."""
    if not isinstance(outline, list):
        raise ValueError("its segmentation is neither polygons nor a run-length mask")
    if not isinstance(outline[0], list | array):  # one polygon, without the list around it
        outline = [outline]
    polygons = [
        part if isinstance(part, array) else array("d", map(float, part)) for part in outline
    ]
    if len(polygons) > 2 and all(len(point) == 2 for point in polygons):  # one, as [x, y] pairs
        polygons = [sum(polygons, array("d"))]
    polygons = [polygon for polygon in polygons if len(polygon) >= 6]
    for polygon in polygons:
        if len(polygon) % 2:
            raise ValueError("a polygon has an odd number of coordinates")
        if not math.hypot(*polygon) < _FARTHEST:
            raise ValueError("a polygon has a coordinate that is huge or not a number")
    return polygons


def _runs(outline: Record, image: Record) -> Record:
    size, counts = [int(float(side)) for side in outline["size"]], outline["counts"]
    if size != [image["height"], image["width"]]:
        raise ValueError(f"its mask's size {size} is not {image['file_name']}'s [height, width]")
    if isinstance(counts, str):
        is_sound = _COMPRESSED_RUNS.fullmatch(counts) is not None
        is_sound = is_sound and coco_mask.area({"size": size, "counts": counts}) <= math.prod(size)
    else:
        counts = list(map(int, counts))
        is_sound = sum(counts) == math.prod(size) and min(counts) >= 0
    if not is_sound:
        raise ValueError("its mask's counts are damaged")
    return {"size": size, "counts": counts}


def _around_turned(box: list[float], angle: float) -> list[float]:
    """CVAT stores a turned rectangle as it was before turning about its centre."""
    x, y, width, height = box
    cos, sin = abs(math.cos(angle)), abs(math.sin(angle))
    across, down = width * cos + height * sin, width * sin + height * cos
    return [x + (width - across) / 2, y + (height - down) / 2, across, down]


def _clip(start: float, length: float, limit: int) -> tuple[float, float]:
    low, high = (min(max(edge, 0), limit) for edge in (start, start + length))
    return low, high - low
