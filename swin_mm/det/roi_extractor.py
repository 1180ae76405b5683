"""RoI features, faster on the CPU."""

import torch
from mmcv.ops import RoIAlign
from mmdet.models import SingleRoIExtractor
from mmdet.registry import MODELS
from torch import Tensor

from swin_mm.ops.roi_align import roi_align


@MODELS.register_module()
class FastRoIExtractor(SingleRoIExtractor):
    """`SingleRoIExtractor`'s values, in the layout in which CPU convolutions run twice as fast."""

    def forward(
        self, feats: tuple[Tensor, ...], rois: Tensor, roi_scale_factor: float | None = None
    ) -> Tensor:
        layer = self.roi_layers[0]
        is_usual = type(layer) is RoIAlign and (
            (layer.aligned, layer.sampling_ratio, layer.pool_mode) == (True, 0, "avg")
        )
        # A diverged model's boxes are not finite; the loss will say so.
        if not (is_usual and rois.is_cpu and roi_scale_factor is None and rois.isfinite().all()):
            return super().forward(feats, rois, roi_scale_factor)

        levels = self.map_roi_levels(rois, len(feats))
        parts = []
        for level, (features, layer) in enumerate(zip(feats, self.roi_layers, strict=False)):
            chosen = rois[levels == level]
            if len(chosen):
                parts.append(roi_align(features, chosen, layer.output_size, layer.spatial_scale))
            else:  # an empty slice keeps the level in the graph, as DDP requires
                empty = features[:0, :, :1, :1].permute(0, 2, 3, 1)
                parts.append(empty.expand(-1, *layer.output_size, -1))
        in_given_order = levels.argsort(stable=True).argsort()
        return torch.cat(parts).index_select(0, in_given_order).permute(0, 3, 1, 2)
