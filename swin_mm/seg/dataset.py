"""The segmentation dataset."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmseg.datasets import ADE20KDataset, BaseSegDataset
from mmseg.registry import DATASETS

import swin_mm.compat.thin_images  # noqa: F401
from swin_mm.data.hold_out import Part
from swin_mm.data.label_maps import LabelCoding, pair_files, plain_coding, read_labels
from swin_mm.data.steps import with_our_readers
from swin_mm.errors import refuse_if_any


@DATASETS.register_module()
class LabelMapDataset(BaseSegDataset):
    """Images with label maps of the same names. The classes default to ADE20K's.

    `stored_labels` pairs each value in the maps with its label, where the two differ; with
    `by_colour`, the values are colours as 0xRRGGBB. `hold_out_part`, 'train' or 'val', takes one
    side of a folder that has to serve as both splits.
    """

    def __init__(
        self,
        metainfo: dict[str, Any] | None = None,
        pipeline: Sequence[Any] = (),
        reduce_zero_label: bool = False,
        stored_labels: Sequence[tuple[int, int]] | None = None,
        by_colour: bool = False,
        hold_out_part: Part | None = None,
        **options: Any,
    ) -> None:
        self.hold_out_part = hold_out_part
        metainfo = metainfo or ADE20KDataset.METAINFO
        coding = plain_coding(len(metainfo["classes"]), reduce_zero_label)
        if stored_labels:
            coding = LabelCoding(dict(stored_labels), by_colour)
        steps = with_our_readers(
            pipeline, metainfo, lambda _: {"type": LoadLabels, "coding": coding}
        )
        super().__init__(
            metainfo=metainfo, pipeline=steps, reduce_zero_label=reduce_zero_label, **options
        )

    def load_data_list(self) -> list[dict[str, Any]]:
        images = Path(self.data_prefix["img_path"])
        labels, listing = (
            Path(path) if path else None
            for path in (self.data_prefix.get("seg_map_path"), self.ann_file)
        )
        if listing and listing.is_dir():  # mmengine joins an empty name onto `data_root`
            listing = None
        pairs, faults, _ = pair_files(images, labels, listing, self.hold_out_part)
        refuse_if_any(faults, images)
        return [
            {
                "img_path": str(image),
                "seg_map_path": label_map and str(label_map),
                "reduce_zero_label": self.reduce_zero_label,
                "seg_fields": [],
            }
            for image, label_map in pairs
        ]


class LoadLabels:
    def __init__(self, coding: LabelCoding) -> None:
        self.coding = coding

    def __call__(self, sample: dict[str, Any]) -> dict[str, Any]:
        if not sample["seg_map_path"]:
            return sample
        return sample | {
            "gt_seg_map": read_labels(Path(sample["seg_map_path"]), self.coding),
            "seg_fields": [*sample["seg_fields"], "gt_seg_map"],
        }
