"""Test-time augmentation for detectors, masks included."""

from typing import Any, NamedTuple

import torch
from mmdet.models import CascadeRoIHead, HybridTaskCascadeRoIHead, StandardRoIHead
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox2roi, bbox_flip
from mmengine.structures import InstanceData
from torch import Tensor, nn

from swin_mm.data.views import ViewMerger
from swin_mm.det.roi_heads import FastCascadeRoIHead, FastStandardRoIHead
from swin_mm.errors import UserError
from swin_mm.ops.box_fusion import fuse_boxes

_MASK_FLIPS = {None: (), "horizontal": (-1,), "vertical": (-2,), "diagonal": (-2, -1)}


class _View(NamedTuple):
    """What the detector made of one resized and perhaps flipped copy of an image."""

    sample: DetDataSample
    # Its boxes have the image's own scale. They are float64, so that scaling back is exact.
    found: InstanceData
    features: tuple[Tensor, ...] = ()
    semantic_features: Tensor | None = None

    @property
    def flip(self) -> str | None:
        return self.sample.flip_direction if self.sample.get("flip") else None

    def mirrored(self, boxes: Tensor) -> Tensor:
        return bbox_flip(boxes, self.sample.ori_shape, self.flip) if self.flip else boxes


@MODELS.register_module()
class DetectorTTA(ViewMerger):
    """Fuses the boxes of all the views, then averages the views' masks for each fused box.

    The masks are averaged at the mask head's resolution and pasted into the image once.
    """

    def __init__(self, module: nn.Module, iou_threshold: float = 0.55) -> None:
        super().__init__(module)
        self.iou_threshold = iou_threshold

    def predict(self, images: list[Tensor], samples: list[DetDataSample]) -> DetDataSample:
        views = [self._detect(*view) for view in zip(images, samples, strict=True)]
        boxes, scores, labels = fuse_boxes(
            [(v.mirrored(v.found.bboxes), v.found.scores, v.found.labels) for v in views],
            self.iou_threshold,
        )
        test_cfg = self.module.test_cfg or {}
        limit = test_cfg.get("rcnn", test_cfg).get("max_per_img", -1)
        best = slice(limit if limit > 0 else None)
        found = InstanceData(bboxes=boxes[best].float(), scores=scores[best], labels=labels[best])
        sample = views[0].sample
        if self._predicts_masks:
            found = self._add_masks(found, boxes[best], views)
        sample.pred_instances = found
        return sample

    @property
    def _predicts_masks(self) -> bool:
        return hasattr(self.module, "roi_head") and self.module.roi_head.with_mask

    def _detect(self, image: Tensor, sample: DetDataSample) -> _View:
        data = {"inputs": [image], "data_samples": [sample]}
        if not self._predicts_masks:
            [sample] = self.module.test_step(data)
            found = sample.pred_instances
            if "masks" in found:
                raise UserError(f"--tta cannot merge the masks of {type(self.module).__name__}")
            found.bboxes = found.bboxes.double()
            return _View(sample, found)

        data = self.module.data_preprocessor(data, False)
        [sample], head = data["data_samples"], self.module.roi_head
        features = self.module.extract_feat(data["inputs"])
        proposals = self.module.rpn_head.predict(features, [sample], rescale=False)
        semantic = {}
        if getattr(head, "with_semantic", False):
            semantic["semantic_feat"] = head.semantic_head(features)[1]
        [found] = head.predict_bbox(
            features, [sample.metainfo], proposals, head.test_cfg, **semantic
        )
        found.bboxes = found.bboxes.double() / _box_scale(sample, found.bboxes)
        return _View(sample, found, features, semantic.get("semantic_feat"))

    def _add_masks(self, found: InstanceData, boxes: Tensor, views: list[_View]) -> InstanceData:
        head = self.module.roi_head
        mean = None
        if len(found):
            total = sum(_mask_probabilities(head, view, boxes, found.labels) for view in views)
            mean = total / len(views)
        paster = head.mask_head[-1] if isinstance(head, CascadeRoIHead) else head.mask_head
        meta = {"ori_shape": views[0].sample.ori_shape, "scale_factor": (1.0, 1.0)}
        return paster.predict_by_feat(
            [mean], [found], [meta], head.test_cfg, rescale=True, activate_map=True
        )[0]


def _box_scale(sample: DetDataSample, like: Tensor) -> Tensor:
    return torch.tensor(sample.scale_factor, dtype=torch.float32, device=like.device).repeat(2)


def _mask_probabilities(head: Any, view: _View, boxes: Tensor, labels: Tensor) -> Tensor:
    """[boxes, classes or 1, height, width], the right way round."""
    rois = bbox2roi([(view.mirrored(boxes) * _box_scale(view.sample, boxes)).float()])
    x = view.features
    # By method, since a subclass with its own (PointRend, SCNet) makes its masks in another way.
    match type(head).predict_mask:
        case FastStandardRoIHead.predict_mask | FastCascadeRoIHead.predict_mask if (
            head.has_own_logits(rois)
        ):
            logits = head.own_logits(x, rois, labels)
        case StandardRoIHead.predict_mask | FastStandardRoIHead.predict_mask:
            logits = [head._mask_forward(x, rois)["mask_preds"]]
        case CascadeRoIHead.predict_mask | FastCascadeRoIHead.predict_mask:
            logits = [head._mask_forward(i, x, rois)["mask_preds"] for i in range(head.num_stages)]
        case HybridTaskCascadeRoIHead.predict_mask:
            logits = head._mask_forward(-1, x, rois, view.semantic_features, False)["mask_preds"]
        case _:
            raise UserError(f"--tta cannot merge the masks of {type(head).__name__}")
    return torch.stack([stage.sigmoid() for stage in logits]).mean(0).flip(_MASK_FLIPS[view.flip])
