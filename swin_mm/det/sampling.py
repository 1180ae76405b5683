"""Choosing the boxes that a head learns from, with few operators and few waits for the device."""

from typing import Any

import torch
import torch.nn.functional as F
from mmdet.models.task_modules import (
    AssignResult,
    BboxOverlaps2D,
    MaxIoUAssigner,
    RandomSampler,
    SamplingResult,
)
from mmdet.registry import TASK_UTILS
from mmengine.structures import InstanceData
from torch import Tensor

_PAIRS_AT_ONCE = 4_000_000  # of an object and a prior; bounds the memory on crowded images


@TASK_UTILS.register_module()
class FastMaxIoUAssigner(MaxIoUAssigner):
    """`MaxIoUAssigner`'s matches, without its loop over the objects."""

    def assign(
        self,
        pred_instances: InstanceData,
        gt_instances: InstanceData,
        gt_instances_ignore: InstanceData | None = None,
        **kwargs: Any,
    ) -> AssignResult:
        priors, objects = pred_instances.priors, gt_instances.bboxes
        if not (self._is_usual() and _are_plain_boxes(priors, objects)):
            return super().assign(pred_instances, gt_instances, gt_instances_ignore, **kwargs)

        edges = priors.T.contiguous()
        numbers = torch.arange(1, len(objects) + 1, dtype=torch.int32, device=priors.device)
        step = max(_PAIRS_AT_ONCE // len(priors), 1)
        best, nearest, claimant = self._match(objects[:step], numbers[:step], edges)
        for start in range(step, len(objects), step):
            part = slice(start, start + step)
            iou, index, claim = self._match(objects[part], numbers[part], edges)
            nearest = torch.where(iou > best, index + start, nearest)
            best = torch.maximum(best, iou)
            if claim is not None:
                claimant = claim.maximum(claimant)

        # Objects count from 1; 0 is the background, and -1 is neither.
        unmatched = (best < self.neg_iou_thr).long() - 1
        matches = torch.where(best >= self.pos_iou_thr, nearest + 1, unmatched)
        if claimant is not None:
            matches = torch.where(claimant > 0, claimant, matches)
        labels = F.pad(gt_instances.labels, (1, 1), value=-1)[matches]
        return AssignResult(len(objects), matches, best, labels)

    def _is_usual(self) -> bool:
        return (
            type(self.iou_calculator) is BboxOverlaps2D
            and self.iou_calculator.dtype is None
            and isinstance(self.neg_iou_thr, float)
            and self.gt_max_assign_all
            and self.ignore_iof_thr <= 0
            and self.perm_repeat_gt_cfg is None
        )

    def _match(self, objects: Tensor, numbers: Tensor, edges: Tensor) -> tuple[Tensor, Tensor, Any]:
        """Per prior: its highest IoU, with which object, and the last object that it fits best."""
        ious = _ious(objects, edges)
        best, nearest = ious.max(0)
        if not self.match_low_quality:
            return best, nearest, None
        highest = ious.amax(1, keepdim=True)
        claims = (ious == highest) * (numbers[:, None] * (highest >= self.min_pos_iou))
        return best, nearest, claims.amax(0)


@TASK_UTILS.register_module()
class FastRandomSampler(RandomSampler):
    """`RandomSampler`'s choice from the same random numbers, with one wait for the device."""

    def sample(
        self,
        assign_result: AssignResult,
        pred_instances: InstanceData,
        gt_instances: InstanceData,
        **kwargs: Any,
    ) -> SamplingResult:
        priors, objects = pred_instances.priors, gt_instances.bboxes
        if self.neg_pos_ub >= 0 or not _are_plain_boxes(priors, objects):
            return super().sample(assign_result, pred_instances, gt_instances, **kwargs)

        is_object = priors.new_zeros(len(priors), dtype=torch.uint8)
        if self.add_gt_as_proposals:
            priors = torch.cat([objects, priors])
            is_object = F.pad(is_object, (len(objects), 0), value=1)
            assign_result.add_gt_(gt_instances.labels)
        # Number the positives and then the negatives, so that the host needs only their counts.
        matches = assign_result.gt_inds
        numbers = torch.cat([matches > 0, matches == 0]).cumsum(0)
        positives, both = numbers.view(2, -1)[:, -1].tolist()
        first = _draw(positives, int(self.num * self.pos_fraction))
        second = _draw(both - positives, self.num - len(first)) + positives
        drawn = (torch.cat([first, second]) + 1).to(priors.device, non_blocking=True)
        chosen = torch.searchsorted(numbers, drawn) % len(priors)
        return SamplingResult(
            chosen[: len(first)], chosen[len(first) :], priors, objects, assign_result, is_object
        )


def _are_plain_boxes(*sets: Any) -> bool:
    return all(isinstance(s, Tensor) and len(s) > 0 and s.shape[1:] == (4,) for s in sets)


def _ious(objects: Tensor, edges: Tensor) -> Tensor:
    """`objects` [G, 4] and the priors' `edges` [4, N] → [G, N].

    It rounds as mmdet's `bbox_overlaps` does, since priors whose IoUs are equal share an object.
    That function keeps the coordinates in the last dimension, which a CPU cannot vectorise.
    """
    low, high = objects[:, :, None].chunk(2, dim=1)
    prior_low, prior_high = edges.chunk(2)
    sides = torch.minimum(high, prior_high).sub_(torch.maximum(low, prior_low)).clamp_(min=0)
    shared = sides.prod(1)
    union = ((high - low).prod(1) + (prior_high - prior_low).prod(0)).sub_(shared)
    return shared.div_(union.clamp_(min=1e-6))


def _draw(count: int, limit: int) -> Tensor:
    return torch.arange(count) if count <= limit else torch.randperm(count)[:limit].sort().values
