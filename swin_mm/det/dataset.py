"""The detection dataset."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from mmdet.datasets import CocoDataset
from mmdet.datasets.api_wrappers import COCO
from mmdet.datasets.transforms import LoadAnnotations
from mmdet.registry import DATASETS

import swin_mm.compat.thin_images  # noqa: F401
from swin_mm.data.coco_handover import take_coco
from swin_mm.data.coco_objects import encode_mask
from swin_mm.data.hold_out import Part
from swin_mm.data.patches import as_text, patch_of
from swin_mm.data.steps import with_our_readers
from swin_mm.det.index import index_coco
from swin_mm.det.patch_masks import PatchMasks

_MOST_BITMAP_BYTES = 500_000_000


@DATASETS.register_module()
class CheckedCocoDataset(CocoDataset):
    """`CocoDataset` on a checked file. Labels follow the classes, not the file's order.

    `hold_out_part`, 'train' or 'val', takes one side of a file that has to serve as both splits.
    """

    def __init__(
        self,
        metainfo: dict[str, Any] | None = None,
        pipeline: Sequence[Any] = (),
        hold_out_part: Part | None = None,
        **options: Any,
    ) -> None:
        self.hold_out_part = hold_out_part
        steps = with_our_readers(pipeline, metainfo, lambda step: step | {"type": LoadObjects})
        super().__init__(metainfo=metainfo, pipeline=steps, **options)

    def COCOAPI(self, ann_file: str) -> COCO:  # the stock class's hook for opening the file
        is_scored = self.test_mode or self.hold_out_part is not None
        file = take_coco(ann_file, self.data_prefix["img"], is_last_use=not is_scored)
        return index_coco(file.part(self.hold_out_part), self.metainfo)

    def load_data_list(self) -> list[dict[str, Any]]:
        images = super().load_data_list()
        self._metainfo["category_ids"] = list(self.cat_ids)
        return images

    def filter_data(self) -> list[dict[str, Any]]:
        images = super().filter_data()
        del self.cat_img_map  # an entry per object, which each worker would copy
        return images

    def get_data_info(self, idx: int) -> dict[str, Any]:
        image = super().get_data_info(idx)
        for instance in image["instances"]:
            if isinstance(instance.get("mask"), list):  # stored as arrays
                instance["mask"] = [list(polygon) for polygon in instance["mask"]]
        return image

    def __getstate__(self) -> dict[str, Any]:
        """Workers that are spawned, not forked, share a tensor but would each copy an array."""
        state = dict(vars(self))
        shared = state.pop("_shared", None)
        if (records := state.get("data_bytes")) is not None:
            if shared is None or shared[0] is not records:
                shared = self._shared = (records, torch.from_numpy(records))
            state["data_bytes"] = shared[1]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if "data_bytes" in state:
            self.data_bytes = state["data_bytes"].numpy()


class LoadObjects(LoadAnnotations):
    """`LoadAnnotations` that picks polygons or bitmaps for each image, where only one will do."""

    def _load_masks(self, results: dict[str, Any]) -> None:
        objects, preferred = results.get("instances", []), self.poly2mask
        # As polygons, run-length objects would be ignored. As bitmaps, hundreds fill the memory.
        has_runs = any(isinstance(o["mask"], dict) and not o["ignore_flag"] for o in objects)
        fits = len(objects) * math.prod(results["ori_shape"]) <= _MOST_BITMAP_BYTES
        self.poly2mask: bool = has_runs or (preferred and fits)
        try:
            if self.poly2mask:
                self._load_patches(results)
            else:
                super()._load_masks(results)
        finally:
            self.poly2mask = preferred

    def _load_patches(self, results: dict[str, Any]) -> None:
        height, width = results["ori_shape"]
        encoded = (
            encode_mask({"segmentation": outline}, {"height": height, "width": width})
            for outline in self._process_masks(results)
        )
        patches = [patch_of(as_text(runs)) for runs in encoded]
        results["gt_masks"] = PatchMasks.in_image(patches, height, width)
