"""RoI heads that make each box's mask only for its own class, and train in less memory."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from mmdet.models import CascadeRoIHead, StandardRoIHead
from mmdet.models.task_modules import SamplingResult
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox2roi
from mmengine.structures import InstanceData
from torch import Tensor, nn

from swin_mm.det.bbox_head import FastBBoxHead
from swin_mm.det.mask_targets import with_uploaded_masks
from swin_mm.det.masks import FastMaskHead
from swin_mm.det.roi_extractor import FastRoIExtractor
from swin_mm.ops.early_backward import early_backward

type Maps = Sequence[Tensor]


class _OwnMasks:
    """Mask prediction for a head with `own_logits` and `has_own_logits`."""

    def predict_mask(
        self: Any,
        x: Maps,
        batch_img_metas: list[dict[str, Any]],
        results_list: list[InstanceData],
        rescale: bool = False,
    ) -> list[InstanceData]:
        rois = bbox2roi([found.bboxes for found in results_list])
        if not self.has_own_logits(rois):
            return super().predict_mask(x, batch_img_metas, results_list, rescale)  # type: ignore[misc]
        logits = self.own_logits(x, rois, torch.cat([found.labels for found in results_list]))
        by_image = torch.stack(logits).sigmoid().mean(0).split([*map(len, results_list)])
        last = self.mask_head[-1] if isinstance(self, CascadeRoIHead) else self.mask_head
        return last.predict_by_feat(
            by_image, results_list, batch_img_metas, self.test_cfg, rescale, activate_map=True
        )


@MODELS.register_module()
class FastStandardRoIHead(_OwnMasks, StandardRoIHead):
    """`StandardRoIHead`'s weights, losses and predictions."""

    def mask_loss(
        self,
        x: Maps,
        sampling_results: list[SamplingResult],
        bbox_feats: Tensor,
        batch_gt_instances: list[InstanceData],
    ) -> dict[str, Any]:
        rois = bbox2roi([sample.pos_priors for sample in sampling_results])
        if not self.has_own_logits(rois):
            return super().mask_loss(x, sampling_results, bbox_feats, batch_gt_instances)
        features = _pool(self.mask_roi_extractor, x, rois)
        loss = self.mask_head.loss(features, sampling_results, batch_gt_instances, self.train_cfg)
        return dict(loss_mask=loss)

    def own_logits(self, x: Maps, rois: Tensor, labels: Tensor) -> list[Tensor]:
        return [self.mask_head.own_logits(_pool(self.mask_roi_extractor, x, rois), labels)]

    def has_own_logits(self, rois: Tensor) -> bool:
        shares = self.share_roi_extractor or self.with_shared_head
        return not shares and _have_own_logits([self.mask_head], rois)


@MODELS.register_module()
class FastCascadeRoIHead(_OwnMasks, CascadeRoIHead):
    """`CascadeRoIHead`'s weights, losses and predictions, with one stage in memory at a time."""

    def loss(
        self, x: Maps, rpn_results_list: list[InstanceData], batch_data_samples: list[DetDataSample]
    ) -> dict[str, Tensor]:
        if self.with_mask:
            batch_data_samples = list(map(with_uploaded_masks, batch_data_samples))
        return super().loss(x, rpn_results_list, batch_data_samples)

    def bbox_loss(
        self, stage: int, x: Maps, sampling_results: list[SamplingResult]
    ) -> dict[str, Any]:
        head = self.bbox_head[stage]
        rois = bbox2roi([sample.priors for sample in sampling_results])
        if not (isinstance(head, FastBBoxHead) and head.is_usual() and len(rois)):
            return super().bbox_loss(stage, x, sampling_results)

        results: dict[str, Any] = dict(rois=rois)

        def losses_of(features: Tensor) -> list[Tensor]:
            scores, deltas = head(features)
            results.update(cls_score=scores.detach(), bbox_pred=deltas.detach())
            results.update(
                head.loss_and_target(scores, deltas, rois, sampling_results, self.train_cfg[stage])
            )
            return [results["loss_bbox"].pop(name) for name in ("loss_cls", "loss_bbox")]

        pool = partial(_pool, self.bbox_roi_extractor[stage], x, rois)
        loss_cls, loss_bbox = early_backward(losses_of, pool(), head, remake_x=pool)
        terms = dict(loss_cls=loss_cls, **results["loss_bbox"], loss_bbox=loss_bbox)
        return {**results, "loss_bbox": terms}

    def mask_loss(
        self,
        stage: int,
        x: Maps,
        sampling_results: list[SamplingResult],
        batch_gt_instances: list[InstanceData],
    ) -> dict[str, Any]:
        head, cfg = self.mask_head[stage], self.train_cfg[stage]
        rois = bbox2roi([sample.pos_priors for sample in sampling_results])
        if not _have_own_logits([head], rois):
            return super().mask_loss(stage, x, sampling_results, batch_gt_instances)
        features = _pool(self.mask_roi_extractor[stage], x, rois)
        return dict(loss_mask=head.loss(features, sampling_results, batch_gt_instances, cfg))

    def own_logits(self, x: Maps, rois: Tensor, labels: Tensor) -> list[Tensor]:
        """Each stage's. Their extractors are usually alike, and then only one runs."""
        pooled: dict[Any, Tensor] = {}
        logits = []
        for extractor, head in zip(self.mask_roi_extractor, self.mask_head, strict=True):
            settings = extractor
            if type(extractor) is FastRoIExtractor:
                settings = repr(extractor), extractor.finest_scale
            if settings not in pooled:
                pooled[settings] = _pool(extractor, x, rois)
            logits.append(head.own_logits(pooled[settings], labels))
        return logits

    def has_own_logits(self, rois: Tensor) -> bool:
        return _have_own_logits(self.mask_head, rois)


def _have_own_logits(heads: Sequence[nn.Module], rois: Tensor) -> bool:
    return len(rois) > 0 and all(isinstance(h, FastMaskHead) and h.is_usual() for h in heads)


def _pool(extractor: Any, x: Maps, rois: Tensor) -> Tensor:
    return extractor(x[: extractor.num_inputs], rois)
