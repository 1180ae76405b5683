"""Soft-NMS (Bodla et al., 2017): overlapping boxes lose score instead of being dropped."""

import math

import torch
from torch import Tensor


def soft_nms(
    boxes: Tensor,
    scores: Tensor,
    method: str,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    limit: float = math.inf,
) -> tuple[Tensor, Tensor]:
    """Indices of the kept `boxes` [N, 4], best first, and their lowered scores.

    `method` is 'linear', 'gaussian' or 'naive' (ordinary NMS). A box's score depends only on those
    kept before it, so stopping at `limit` boxes gives the start of the full result.
    """
    starts, ends = boxes.T.contiguous().split(2)  # each [2, N]
    areas = (ends - starts).prod(0)
    kept: list[int] = []
    kept_scores: list[float] = []
    while len(kept) < min(limit, len(boxes)):
        score, index = scores.max(0)
        if score == -math.inf:
            break
        best = int(index)
        kept.append(best)
        kept_scores.append(float(score))
        sides = ends.minimum(ends[:, best, None]) - starts.maximum(starts[:, best, None])
        shared = sides.clamp_(min=0)[0] * sides[1]
        overlap = (shared / (areas[best] + areas - shared)).nan_to_num_()
        if method == "gaussian":
            decay = torch.exp(-overlap.square() / sigma)
        else:
            decay = 1 - (overlap >= iou_threshold) * (overlap if method == "linear" else 1)
        scores = scores * decay
        scores = scores.where(scores >= min_score, -math.inf)
        scores[best] = -math.inf
    return scores.new_tensor(kept, dtype=torch.long), scores.new_tensor(kept_scores)
