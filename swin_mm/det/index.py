"""A checked COCO file as the index that mmdet's dataset and metric work from."""

import contextlib
import io
from pathlib import Path
from typing import Any

from mmdet.datasets.api_wrappers import COCO

from swin_mm.data.coco import read_coco


def index_coco(ann_file: str, dataset_meta: dict[str, Any]) -> COCO:
    index = COCO()
    file = read_coco(Path(ann_file))
    index.dataset = file.with_classes(dataset_meta["classes"], dataset_meta.get("category_ids"))
    with contextlib.redirect_stdout(io.StringIO()):
        index.createIndex()
    # mmdet's aliases still point at the empty index.
    index.img_ann_map, index.cat_img_map = index.imgToAnns, index.catToImgs
    return index
