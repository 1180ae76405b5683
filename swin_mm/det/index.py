"""A checked COCO file as the index that mmdet's dataset and metric work from."""

import contextlib
import io
from pathlib import Path
from typing import Any

from mmdet.datasets.api_wrappers import COCO

from swin_mm.data.coco import read_coco
from swin_mm.data.hold_out import Part
from swin_mm.errors import refuse_if_any


def index_coco(
    ann_file: str, image_folder: str | None, dataset_meta: dict[str, Any], part: Part | None = None
) -> COCO:
    """Its categories are the classes of `dataset_meta`, in order, matched to the file's by name."""
    file = read_coco(Path(ann_file), Path(image_folder) if image_folder else None).part(part)
    classes = dataset_meta["classes"]
    refuse_if_any(file.faults + file.unknown_classes(classes), file.path)
    if not (ids := dataset_meta.get("category_ids")):
        own_ids = {name: category for category, name in file.categories.items()}
        spare = max(file.categories, default=0) + 1
        ids = [own_ids.get(name, spare + label) for label, name in enumerate(classes)]
    new_ids = dict(zip(classes, ids, strict=True))
    for annotation in file.annotations:
        annotation["category_id"] = new_ids[file.categories[annotation["category_id"]]]

    index = COCO()
    index.dataset = {
        "info": {},
        "categories": [{"id": category, "name": name} for name, category in new_ids.items()],
        "images": file.images,
        "annotations": file.annotations,
    }
    with contextlib.redirect_stdout(io.StringIO()):
        index.createIndex()
    # mmdet's aliases still point at the empty index.
    index.img_ann_map, index.cat_img_map = index.imgToAnns, index.catToImgs
    return index
