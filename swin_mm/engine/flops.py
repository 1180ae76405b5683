"""Counting a model's parameters and multiply-adds, from shapes alone."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from mmdet.models import DIIHead, HTCMaskHead, SingleStageDetector, TwoStageDetector
from mmengine.config import Config
from mmengine.registry import MODELS, init_default_scope
from mmseg.models import EncoderDecoder
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

import swin_mm.plugin  # noqa: F401
from swin_mm.engine.config import task_of
from swin_mm.engine.fit_image_size import size_at_test
from swin_mm.errors import UserError

# The authors count detectors at these.
_DETECTION_SHAPE = (800, 1280)
_PROPOSALS = 1000
_MASKS = 100


class Cost(NamedTuple):
    parameters: int
    flops: int
    # Products of two activations in an RoI head: Sparse R-CNN's attention and dynamic convolutions.
    # The authors' counter hooks layers, so it does not see them.
    unseen_flops: int


def count_costs(
    cfg: Config, shape: Sequence[int] | None = None
) -> tuple[Sequence[int], dict[str, Cost]]:
    """The input's (height, width), and the cost of each part of the model in a test on it.

    FLOPs are the multiply-adds of convolutions and matrix products.
    """
    shape = shape or (
        _DETECTION_SHAPE if task_of(cfg) == "detection" else sorted(size_at_test(cfg))
    )
    init_default_scope(cfg.default_scope)
    with torch.device("meta"):
        model = MODELS.build(cfg.model).eval().requires_grad_(False)
    if not isinstance(model, SingleStageDetector | TwoStageDetector | EncoderDecoder):
        raise UserError(f"flops cannot count a {type(model).__name__}")

    flops: dict[str, tuple[int, int]] = {}

    def run(part: str, x: Any, forward: Callable[..., Any] | None = None) -> Any:
        with FlopCounterMode(display=False) as counter:
            result = (forward or getattr(model, part))(x)
        by_op = counter.get_flop_counts().get("Global", {})
        unseen = by_op.get(torch.ops.aten.bmm, 0) if part == "roi_head" else 0
        flops[part] = ((sum(by_op.values()) - unseen) // 2, unseen // 2)
        return result

    channels = getattr(model.backbone, "in_channels", 3)
    features = run("backbone", torch.empty(1, channels, *shape, device="meta"))
    if model.with_neck:
        features = run("neck", features)
    if isinstance(model, TwoStageDetector):
        # Sparse R-CNN's proposals are parameters, and cost nothing.
        learned_proposals = getattr(model.rpn_head, "num_proposals", None)
        if not learned_proposals:
            run("rpn_head", features)
        proposals = learned_proposals or _PROPOSALS
        run("roi_head", features, lambda x: _run_roi_head(model.roi_head, x, proposals))
    else:
        run("decode_head" if isinstance(model, EncoderDecoder) else "bbox_head", features)
    return shape, {
        name: Cost(parameters, *flops.get(name, (0, 0)))
        for name, part in model.named_children()
        if (parameters := sum(tensor.numel() for tensor in part.parameters()))
    }


def _run_roi_head(head: Any, features: Sequence[Tensor], proposals: int) -> None:
    """Each stage on RoI features of the right shape; which boxes they are from doesn't matter."""
    if getattr(head, "with_semantic", False):
        head.semantic_head(features)
    for stage in _stages(head.bbox_head):
        rois = _roi_features(head.bbox_roi_extractor, proposals)
        if isinstance(stage, DIIHead):
            stage(rois, rois.new_empty(1, proposals, rois.shape[1]))
        else:
            stage(rois)
    for stage in _stages(head.mask_head) if head.with_mask else ():
        rois = _roi_features(head.mask_roi_extractor, _MASKS)
        if isinstance(stage, HTCMaskHead) and stage.with_conv_res:
            stage(rois, rois.new_empty(_MASKS, stage.conv_out_channels, *rois.shape[2:]))
        else:
            stage(rois)


def _stages(module: nn.Module) -> list[Any]:
    return list(module) if isinstance(module, nn.ModuleList) else [module]


def _roi_features(extractors: nn.Module, count: int) -> Tensor:
    extractor = _stages(extractors)[0]
    size = extractor.roi_layers[0].output_size
    return torch.empty(count, extractor.out_channels, *size, device="meta")
