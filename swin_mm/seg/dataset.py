"""The segmentation dataset."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmseg.datasets import ADE20KDataset, BaseSegDataset
from mmseg.registry import DATASETS

from swin_mm.data.label_maps import IGNORE, pair_files, read_label_map


@DATASETS.register_module()
class LabelMapDataset(BaseSegDataset):
    """Images with PNG label maps of the same names. The classes default to ADE20K's.

    `white_is_foreground` reads 255 as class 1, for black and white masks, instead of ignoring it.
    """

    def __init__(
        self,
        metainfo: dict[str, Any] | None = None,
        pipeline: Sequence[Any] = (),
        white_is_foreground: bool = False,
        **options: Any,
    ) -> None:
        self.white_is_foreground = white_is_foreground
        # Configs keep the stock step's name, since mmseg's inference API drops it by that name.
        steps = [_load_labels if _is_stock_loader(step) else step for step in pipeline]
        super().__init__(metainfo=metainfo or ADE20KDataset.METAINFO, pipeline=steps, **options)

    def load_data_list(self) -> list[dict[str, Any]]:
        folders = (Path(self.data_prefix[key]) for key in ("img_path", "seg_map_path"))
        return [
            {
                "img_path": str(image),
                "seg_map_path": str(label_map),
                "reduce_zero_label": self.reduce_zero_label,
                "white_is_foreground": self.white_is_foreground,
                "seg_fields": [],
            }
            for image, label_map in pair_files(*folders)
        ]


def _is_stock_loader(step: object) -> bool:
    return isinstance(step, dict) and step.get("type") == "LoadAnnotations"


def _load_labels(sample: dict[str, Any]) -> dict[str, Any]:
    labels = read_label_map(Path(sample["seg_map_path"]))
    if sample["white_is_foreground"]:
        labels = np.minimum(labels, 1)
    if sample["reduce_zero_label"]:
        labels = np.where((labels == 0) | (labels == IGNORE), IGNORE, labels - 1)
    return sample | {
        "gt_seg_map": labels.astype(np.uint8),
        "seg_fields": [*sample["seg_fields"], "gt_seg_map"],
    }
