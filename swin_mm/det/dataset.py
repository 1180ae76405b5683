"""The detection dataset."""

from typing import Any

from mmdet.datasets import CocoDataset
from mmdet.datasets.api_wrappers import COCO
from mmdet.registry import DATASETS

from swin_mm.det.index import index_coco


@DATASETS.register_module()
class CheckedCocoDataset(CocoDataset):
    """`CocoDataset` on a checked file. Labels follow the classes, not the file's order."""

    def COCOAPI(self, ann_file: str) -> COCO:  # the stock class's hook for opening the file
        return index_coco(ann_file, self.metainfo)

    def load_data_list(self) -> list[dict[str, Any]]:
        images = super().load_data_list()
        self._metainfo["category_ids"] = list(self.cat_ids)
        return images
