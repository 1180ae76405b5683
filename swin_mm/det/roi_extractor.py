"""RoI features, faster."""

import torch
from mmcv.ops import RoIAlign
from mmdet.models import SingleRoIExtractor
from mmdet.registry import MODELS
from torch import Tensor

from swin_mm.backbone.paths import runs_on_kernels
from swin_mm.ops.eager import is_eager
from swin_mm.ops.linear import at_least_fp32
from swin_mm.ops.roi_align import roi_align


@MODELS.register_module()
class FastRoIExtractor(SingleRoIExtractor):
    """`SingleRoIExtractor`'s values, channels-last. The boxes stay fp32 under mixed precision."""

    def forward(
        self, feats: tuple[Tensor, ...], rois: Tensor, roi_scale_factor: float | None = None
    ) -> Tensor:
        first = self.roi_layers[0]
        is_usual = type(first) is RoIAlign and (
            (first.aligned, first.sampling_ratio, first.pool_mode) == (True, 0, "avg")
        )
        if is_usual and roi_scale_factor is None and len(rois):
            # A diverged model's boxes are not finite; the loss will say so.
            if rois.is_cpu and rois.isfinite().all():
                return self._level_by_level(feats, rois).permute(0, 3, 1, 2)
            if is_eager() and runs_on_kernels(feats[0], are_required=False):
                # Imported late: torch comes with Triton only on Linux.
                from swin_mm.ops.kernels.roi_align import MOST_LEVELS, pyramid_roi_align

                if len(feats) <= MOST_LEVELS:
                    levels = self.map_roi_levels(rois, len(feats))
                    scales = [layer.spatial_scale for layer in self.roi_layers]
                    bins = pyramid_roi_align(feats, rois, levels, first.output_size, scales)
                    return bins.permute(0, 3, 1, 2)
        # It would round the boxes to the maps' type, and a compiled mmcv misreads other layouts.
        exact = at_least_fp32(feats[0].dtype)
        maps = [level.to(exact).contiguous() for level in feats]
        return super().forward(maps, rois, roi_scale_factor)

    def _level_by_level(self, feats: tuple[Tensor, ...], rois: Tensor) -> Tensor:
        levels = self.map_roi_levels(rois, len(feats))
        parts = []
        for level, (features, layer) in enumerate(zip(feats, self.roi_layers, strict=False)):
            chosen = rois[levels == level]
            if len(chosen):
                parts.append(roi_align(features, chosen, layer.output_size, layer.spatial_scale))
            else:  # an empty slice keeps the level in the graph, as DDP requires
                empty = features[:0, :, :1, :1].permute(0, 2, 3, 1)
                parts.append(empty.expand(-1, *layer.output_size, -1))
        return torch.cat(parts).index_select(0, levels.argsort(stable=True).argsort())
