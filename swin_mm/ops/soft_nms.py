"""Soft-NMS (Bodla et al., 2017): overlapping boxes lose score instead of being dropped."""

import torch
from torch import Tensor
from torchvision.ops import box_iou


def soft_nms(
    boxes: Tensor, scores: Tensor, method: str, iou_threshold: float, sigma: float, min_score: float
) -> tuple[Tensor, Tensor]:
    """Indices of the kept `boxes` [N, 4], best first, and their lowered scores.

    `method` is 'linear', 'gaussian' or 'naive' (ordinary NMS).
    """
    kept = torch.empty(len(boxes), dtype=torch.long, device=boxes.device)
    kept_scores = torch.empty_like(scores)
    remaining = torch.arange(len(boxes), device=boxes.device)
    count = 0
    while len(remaining):
        best = scores.argmax()
        kept[count], kept_scores[count] = remaining[best], scores[best]
        count += 1
        overlap = box_iou(boxes[remaining[best]][None], boxes[remaining])[0].nan_to_num()
        if method == "gaussian":
            decay = torch.exp(-overlap.square() / sigma)
        else:
            decay = torch.where(overlap < iou_threshold, 1, (1 - overlap) * (method == "linear"))
        scores = scores * decay
        survives = scores >= min_score
        survives[best] = False
        remaining, scores = remaining[survives], scores[survives]
    return kept[:count], kept_scores[:count]
