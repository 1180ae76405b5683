"""A box head that decodes only the boxes that it needs."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmcv.cnn import ConvModule
from mmcv.ops import batched_nms
from mmdet.models import ConvFCBBoxHead, Shared2FCBBoxHead
from mmdet.models.losses import accuracy
from mmdet.models.task_modules import SamplingResult
from mmdet.registry import MODELS
from mmdet.structures.bbox import scale_boxes
from mmengine.structures import InstanceData
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils import fuse_conv_bn_weights

from swin_mm.layers import FastConv2d
from swin_mm.ops.conv import conv3x3
from swin_mm.ops.eager import is_eager, is_hooked
from swin_mm.ops.linear import compute_dtype, differentiable_linear


class _FastLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and compute_dtype(x) == torch.float32 and is_eager() and len(x):
            return differentiable_linear(x, self.weight) + self.bias
        return super().forward(x)


class _FoldingConvModule(ConvModule):
    """In a test on the CPU, scales the weights in place of the far larger output."""

    def forward(self, x: Tensor, activate: bool = True, norm: bool = True) -> Tensor:
        conv, bn = self.conv, self.norm
        if not (activate and norm and x.is_cpu and self._can_fold()):
            return super().forward(x, activate, norm)
        statistics = (bn.running_mean, bn.running_var, bn.eps)
        folded = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics, bn.weight, bn.bias)
        return self.activate(conv3x3(x, *(tensor.detach() for tensor in folded)))

    def _can_fold(self) -> bool:
        return (
            is_eager()
            and not torch.is_grad_enabled()
            and type(self.conv) is FastConv2d
            and isinstance(self.norm, _BatchNorm)
            and self.norm.track_running_stats
            and not (self.norm.training or is_hooked(self.conv) or is_hooked(self.norm))
        )


@MODELS.register_module()
class FastBBoxHead(ConvFCBBoxHead):
    """`ConvFCBBoxHead`'s weights, losses and detections."""

    def _add_conv_fc_branch(self, *args: Any, **kwargs: Any) -> tuple[nn.Module, nn.Module, int]:
        convs, fcs, width = super()._add_conv_fc_branch(*args, **kwargs)
        # Building the layers again would draw random numbers, and a seed would give other weights.
        for conv in convs:
            conv.__class__ = _FoldingConvModule
        for fc in fcs:
            fc.__class__ = _FastLinear
        return convs, fcs, width

    def loss_and_target(
        self,
        cls_score: Tensor,
        bbox_pred: Tensor,
        rois: Tensor,
        sampling_results: list[SamplingResult],
        rcnn_train_cfg: Any,
        **options: Any,
    ) -> dict[str, Any]:
        """Of the targets it returns only the labels, which are all that a cascade reads."""
        counts = [(len(sample.pos_inds), len(sample.neg_inds)) for sample in sampling_results]
        # Each image's positives come before its negatives, so the host knows their rows.
        found = np.flatnonzero(np.repeat([True, False] * len(counts), np.ravel(counts)))
        if options or rcnn_train_cfg.pos_weight > 0 or not (len(found) and self.is_usual()):
            return super().loss_and_target(
                cls_score, bbox_pred, rois, sampling_results, rcnn_train_cfg, **options
            )

        rows = torch.from_numpy(found).to(rois.device, non_blocking=True)
        classes = torch.cat([sample.pos_gt_labels for sample in sampling_results])
        labels = classes.new_full((len(rois),), self.num_classes).index_copy_(0, rows, classes)
        targets = torch.cat([sample.pos_gt_bboxes for sample in sampling_results])
        priors, predicted = rois[rows, 1:], self._deltas(bbox_pred, rows, classes)
        if self.reg_decoded_bbox:
            predicted = self.bbox_coder.decode(priors, predicted)
        else:
            targets = self.bbox_coder.encode(priors, targets)
        losses = dict(
            loss_cls=self.loss_cls(cls_score.float(), labels, avg_factor=len(rois)),
            acc=accuracy(cls_score, labels),
            loss_bbox=self.loss_bbox(predicted, targets, avg_factor=len(rois)),
        )
        return dict(loss_bbox=losses, bbox_targets=(labels,))

    def refine_bboxes(
        self,
        sampling_results: list[SamplingResult],
        bbox_results: dict[str, Any],
        batch_img_metas: list[dict[str, Any]],
    ) -> list[InstanceData] | None:
        rois, labels = bbox_results["rois"], bbox_results["bbox_targets"][0]
        counts = [len(sample.pos_inds) + len(sample.neg_inds) for sample in sampling_results]
        if not (self.is_usual() and all(counts)):
            return super().refine_bboxes(sampling_results, bbox_results, batch_img_metas)

        guesses = bbox_results["cls_score"][:, :-1].argmax(1)
        classes = torch.where(labels == self.num_classes, guesses, labels)
        rows = torch.arange(len(rois), device=rois.device)
        deltas = self._deltas(bbox_results["bbox_pred"], rows, classes)
        images = zip(rois[:, 1:].split(counts), deltas.split(counts), batch_img_metas, strict=True)
        refined = []
        for sample, (priors, moves, meta) in zip(sampling_results, images, strict=True):
            boxes = self.bbox_coder.decode(priors, moves, max_shape=meta["img_shape"])
            is_object = F.pad(sample.pos_is_gt, (0, len(sample.neg_inds)))
            refined.append(InstanceData(bboxes=boxes[is_object == 0]))
        return refined

    def _predict_by_feat_single(
        self,
        roi: Tensor,
        cls_score: Tensor,
        bbox_pred: Tensor,
        img_meta: dict[str, Any],
        rescale: bool = False,
        rcnn_test_cfg: Any = None,
    ) -> InstanceData:
        cfg = rcnn_test_cfg
        if cfg is None or self.reg_class_agnostic or not (len(roi) and self.is_usual()):
            return super()._predict_by_feat_single(
                roi, cls_score, bbox_pred, img_meta, rescale, cfg
            )

        scores = cls_score.float().softmax(-1)[:, :-1]
        rows, labels = (scores > cfg.score_thr).nonzero(as_tuple=True)
        scores, deltas = scores[rows, labels], self._deltas(bbox_pred, rows, labels)
        boxes = self.bbox_coder.decode(roi[rows, 1:], deltas, max_shape=img_meta["img_shape"])
        if not len(boxes):
            return InstanceData(bboxes=boxes, scores=scores, labels=labels)
        if rescale:
            boxes = scale_boxes(boxes, [1 / factor for factor in img_meta["scale_factor"]])
        found, kept = batched_nms(boxes, scores, labels, cfg.nms)
        best = slice(cfg.max_per_img if cfg.max_per_img > 0 else None)
        return InstanceData(
            bboxes=found[best, :-1], scores=found[best, -1], labels=labels[kept[best]]
        )

    def is_usual(self) -> bool:
        return (
            is_eager()
            and self.with_cls
            and self.with_reg
            and not (self.custom_cls_channels or self.custom_activation)
            and not self.bbox_coder.use_box_type
        )

    def _deltas(self, bbox_pred: Tensor, rows: Tensor, classes: Tensor) -> Tensor:
        if not self.reg_class_agnostic:
            rows = classes.add(rows, alpha=self.num_classes)
        return bbox_pred.reshape(-1, self.bbox_coder.encode_size).index_select(0, rows).float()


@MODELS.register_module()
class FastShared2FCBBoxHead(FastBBoxHead, Shared2FCBBoxHead):
    """The same for `Shared2FCBBoxHead`."""
