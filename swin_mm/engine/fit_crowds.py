"""Raising a detector's caps for images with more objects than COCO's."""

from typing import Any

from mmengine.config import Config

from swin_mm.det.average_precision import COCO_MAX_DETECTIONS
from swin_mm.engine.config import nested_dicts

_PROPOSALS_PER_DETECTION = 4
_LEARNED_PROPOSALS = ("num_proposals", "num_queries")


def fit_crowds(cfg: Config, cap: int, trained_cap: int) -> int:
    """Let the model report `cap` objects. Returns how many it then can.

    Learned proposals are weights, so their number follows the cap of training.
    """
    parts = list(nested_dicts([cfg.model, cfg.get("tta_model")]))
    for part in parts:
        for key in part.keys() & _LEARNED_PROPOSALS:
            if trained_cap > COCO_MAX_DETECTIONS:
                _raise(part, key, trained_cap)
            cap = min(cap, part[key])
    for part in parts:
        _raise(part, "max_per_img", cap)
        _raise(part, "nms_pre", _PROPOSALS_PER_DETECTION * cap)
        for stage in ("rpn", "rpn_proposal"):
            _raise(part.get(stage) or {}, "max_per_img", _PROPOSALS_PER_DETECTION * cap)
    return cap


def _raise(part: dict[str, Any], key: str, least: int) -> None:
    if 0 < (part.get(key) or 0) < least:  # -1 is no cap
        part[key] = least
