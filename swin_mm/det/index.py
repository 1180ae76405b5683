"""A checked COCO file as the index that mmdet's dataset works from."""

import contextlib
import io
from typing import Any

from mmdet.datasets.api_wrappers import COCO

from swin_mm.data.coco import CocoFile
from swin_mm.errors import refuse_if_any


def category_ids(file: CocoFile, dataset_meta: dict[str, Any]) -> dict[str, int]:
    """The classes of `dataset_meta`, in order, with their ids. Refuses a file that has others."""
    classes = dataset_meta["classes"]
    refuse_if_any(file.faults + file.unknown_classes(classes), file.path)
    if not (ids := dataset_meta.get("category_ids")):
        own_ids = {name: category for category, name in file.categories.items()}
        spare = max(file.categories, default=0) + 1
        ids = [own_ids.get(name, spare + label) for label, name in enumerate(classes)]
    return dict(zip(classes, ids, strict=True))


def index_coco(file: CocoFile, dataset_meta: dict[str, Any]) -> COCO:
    """Its categories are the classes of `dataset_meta`, in order, matched to the file's by name."""
    new_ids = category_ids(file, dataset_meta)
    annotations = file.annotations
    if any(new_ids.get(name, category) != category for category, name in file.categories.items()):
        annotations = [  # copies, since the metric may get the same file
            found | {"category_id": new_ids[file.categories[found["category_id"]]]}
            for found in annotations
        ]

    index = COCO()
    index.dataset = {
        "info": {},
        "categories": [{"id": category, "name": name} for name, category in new_ids.items()],
        "images": file.images,
        "annotations": annotations,
    }
    with contextlib.redirect_stdout(io.StringIO()):
        index.createIndex()
    # mmdet's aliases still point at the empty index.
    index.img_ann_map, index.cat_img_map = index.imgToAnns, index.catToImgs
    return index
