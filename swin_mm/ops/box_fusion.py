"""Merging the detections from several views of one image."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.ops import box_iou


def fuse_boxes(
    views: Sequence[tuple[Tensor, Tensor, Tensor]], iou_threshold: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Each view's (boxes [N, 4], scores, labels) → those of the objects, best first.

    The best free box takes from each other view the best free one of its class that overlaps it.
    Their mean, weighted by score, is the object's box. Its score is the mean over all the views,
    with 0 for those that missed it. Boxes of one view never merge: the detector has already
    suppressed what it wanted to, and a second NMS would undo Soft-NMS and Sparse R-CNN.
    """
    boxes, scores, labels = (torch.cat(parts) for parts in zip(*views, strict=True))
    view_of = [number for number, view in enumerate(views) for _ in range(len(view[0]))]
    # An object is known by the index of its best box.
    leader_of = [-1] * len(boxes)
    order = scores.argsort(descending=True, stable=True)
    for label in labels.unique():
        members = order[labels[order] == label]
        overlaps = (box_iou(boxes[members], boxes[members]) >= iou_threshold).cpu()
        indices = members.tolist()
        for leader, row in zip(indices, overlaps, strict=True):
            if leader_of[leader] >= 0:
                continue
            taken = set()
            for index in (leader, *(indices[near] for near in row.nonzero()[:, 0].tolist())):
                if leader_of[index] < 0 and view_of[index] not in taken:
                    leader_of[index] = leader
                    taken.add(view_of[index])

    leaders, object_of = labels.new_tensor(leader_of).unique(return_inverse=True)

    def totals(values: Tensor) -> Tensor:
        return values.new_zeros(len(leaders), *values.shape[1:]).index_add_(0, object_of, values)

    weights = scores.clamp(min=torch.finfo(scores.dtype).tiny)
    fused = totals(boxes * (weights / totals(weights)[object_of])[:, None])
    fused_scores, ranks = (totals(scores) / len(views)).sort(descending=True, stable=True)
    return fused[ranks], fused_scores, labels[leaders][ranks]
