"""Reading a COCO instances file into the strict form that mmdet and pycocotools assume."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pycocotools import mask as coco_mask

from swin_mm.data.images import displayed_size
from swin_mm.errors import UserError, refuse_if_any

type Record = dict[str, Any]


@dataclass
class CocoFile:
    path: Path
    categories: dict[int, str]  # id → name, in label order
    images: list[Record]
    annotations: list[Record]
    dropped: list[object]  # the ids of objects whose outline encloses nothing

    @property
    def has_masks(self) -> bool:
        return any("segmentation" in annotation for annotation in self.annotations)

    def with_classes(self, classes: Sequence[str], ids: Sequence[int] | None = None) -> Record:
        """The file as a COCO dict whose categories are `classes`, matched by name, in order."""
        if ids is None:
            own_ids = {name: category for category, name in self.categories.items()}
            spare = max(self.categories, default=0) + 1
            ids = [own_ids.get(name, spare + label) for label, name in enumerate(classes)]
        new_ids = dict(zip(classes, ids, strict=True))
        self.check_classes(classes)
        return {
            "info": {},
            "categories": [{"id": category, "name": name} for name, category in new_ids.items()],
            "images": self.images,
            "annotations": [
                annotation | {"category_id": new_ids[self.categories[annotation["category_id"]]]}
                for annotation in self.annotations
            ],
        }

    def check_classes(self, classes: Sequence[str]) -> None:
        used = {self.categories[annotation["category_id"]] for annotation in self.annotations}
        unknown = sorted(used - set(classes))
        refuse_if_any([f"class {name!r} is not one of the model's" for name in unknown], self.path)

    def check_images(self, folder: Path) -> None:
        """Every listed image must exist and have its listed size."""
        faults = []
        for image in self.images:
            path = folder / image["file_name"]
            try:
                width, height = displayed_size(path)
            except UserError as error:
                faults.append(str(error))
                continue
            if (width, height) != (image["width"], image["height"]):
                faults.append(
                    f"{path} is {width}×{height}, but is listed as "
                    f"{image['width']}×{image['height']}"
                )
        refuse_if_any(faults, self.path)

    def check_masks(self) -> None:
        names = {image["id"]: image["file_name"] for image in self.images}
        faults = [
            f"an object at {annotation['bbox']} in {names[annotation['image_id']]} has no mask"
            for annotation in self.annotations
            if "segmentation" not in annotation
        ]
        refuse_if_any(faults, f"{self.path}, for a model that predicts masks,")


def read_coco(path: Path) -> CocoFile:
    try:
        raw = json.loads(path.read_bytes())
        return _parse(path, raw["categories"], raw["images"], raw["annotations"])
    except UserError:
        raise
    except KeyError as error:
        raise UserError(f"{path} is not a COCO instances file: {error} is missing") from None
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is not a readable COCO instances file: {error}") from None


def _parse(
    path: Path, raw_categories: list[Record], raw_images: list[Record], raw_objects: list[Record]
) -> CocoFile:
    used = {int(raw["category_id"]) for raw in raw_objects}
    listed = [raw for raw in raw_categories if not _is_unused_parent(raw, raw_categories, used)]
    categories = dict(sorted((int(raw["id"]), str(raw["name"])) for raw in listed))
    faults = [
        *_repeats("category id", [int(raw["id"]) for raw in listed]),
        *_repeats("category name", list(categories.values())),
        *_repeats("image id", [str(raw["id"]) for raw in raw_images]),
    ]
    # Results are reported under the file's own image ids where they can be: as integers.
    numbered = all(str(raw["id"]).isdecimal() for raw in raw_images)
    images = {
        str(raw["id"]): {
            "id": int(raw["id"]) if numbered else number,
            "file_name": str(raw["file_name"]).replace("\\", "/"),
            "width": int(float(raw["width"])),
            "height": int(float(raw["height"])),
        }
        for number, raw in enumerate(raw_images, 1)
    }

    annotations: list[Record] = []
    dropped = []
    for raw in raw_objects:
        try:
            if int(raw["category_id"]) not in categories:
                raise ValueError(f"category_id {raw['category_id']} is not listed")
            if str(raw["image_id"]) not in images:
                raise ValueError(f"image_id {raw['image_id']} is not listed")
            annotation = _parse_object(raw, images[str(raw["image_id"])])
        except (KeyError, ValueError, TypeError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            faults.append(f"annotation {raw.get('id')}: {cause}")
            continue
        if annotation is None:
            dropped.append(raw.get("id"))
        else:
            # pycocotools takes the id 0 for "unmatched", and needs ids to be unique.
            annotations.append(annotation | {"id": len(annotations) + 1})

    if not raw_objects:
        faults.append("it has no annotations")
    elif annotations and all(max(annotation["bbox"]) <= 1 for annotation in annotations):
        faults.append("its boxes are fractions of the image, and COCO's are in pixels")
    refuse_if_any(faults, path)
    return CocoFile(path, categories, list(images.values()), annotations, dropped)


def _is_unused_parent(category: Record, categories: list[Record], used: set[int]) -> bool:
    """Roboflow lists the project itself as a category."""
    return int(category["id"]) not in used and any(
        other is not category and other.get("supercategory") == category["name"]
        for other in categories
    )


def _repeats(what: str, values: Sequence[object]) -> list[str]:
    return [f"{what} {value} is used {n} times" for value, n in Counter(values).items() if n > 1]


def _parse_object(raw: Record, image: Record) -> Record | None:
    x, y, width, height = map(float, raw["bbox"])
    if not math.isfinite(x + y + width + height) or width < 0 or height < 0:
        raise ValueError(f"bbox {raw['bbox']} is not [x, y, width, height]")
    x, width = _clip(x, width, image["width"])
    y, height = _clip(y, height, image["height"])
    annotation = {
        "image_id": image["id"],
        "category_id": int(raw["category_id"]),
        "bbox": [x, y, width, height],
        "iscrowd": int(raw.get("iscrowd") or 0),
    }
    outline = raw.get("segmentation")
    if isinstance(outline, dict):
        if list(outline["size"]) != [image["height"], image["width"]]:
            raise ValueError(f"its mask's size {outline['size']} is not {image['file_name']}'s")
        annotation["segmentation"] = outline
    elif outline and any(outline):
        polygons = [list(map(float, part)) for part in outline if len(part) >= 6]
        if any(len(polygon) % 2 for polygon in polygons):
            raise ValueError("a polygon has an odd number of coordinates")
        if not polygons:
            return None
        annotation["segmentation"] = polygons
    area = float(raw.get("area") or 0)
    return annotation | {"area": area if area > 0 else _area(annotation, image)}


def _clip(start: float, length: float, limit: int) -> tuple[float, float]:
    if start >= 0 and start + length <= limit:
        return start, length
    low, high = (min(max(edge, 0), limit) for edge in (start, start + length))
    return low, high - low


def _area(annotation: Record, image: Record) -> float:
    outline = annotation.get("segmentation")
    if outline is None:
        return annotation["bbox"][2] * annotation["bbox"][3]
    if isinstance(outline, list):
        outline = coco_mask.merge(coco_mask.frPyObjects(outline, image["height"], image["width"]))
    elif isinstance(outline["counts"], list):
        return float(sum(outline["counts"][1::2]))
    return float(coco_mask.area(outline))
