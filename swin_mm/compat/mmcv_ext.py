"""Imported as `mmcv._ext` where mmcv has no compiled extension.

The signatures are those that `mmcv.ops` calls: most results are written into a given tensor.
"""

from collections.abc import Callable
from typing import NoReturn

import torch
import torchvision
from torch import Tensor

import swin_mm.compat.patches  # noqa: F401  (so that stock configs train without our plugin)
from swin_mm.ops.focal_loss import sigmoid_focal_loss
from swin_mm.ops.soft_nms import soft_nms

_AVERAGE_POOLING = 1
_SOFT_NMS_METHODS = ("naive", "linear", "gaussian")


def _refuse(op: str) -> NoReturn:
    raise NotImplementedError(
        f"mmcv's compiled op {op} is not one that swin_mm supplies. This model needs a compiled "
        "mmcv 2.1.0: see 'Beside a compiled mmcv' in swin_mm's docs/install.md."
    )


def __getattr__(name: str) -> Callable[..., NoReturn]:
    # mmcv.ops asserts on import that every op exists, so a missing one may only fail when called.
    if name.startswith("__"):
        raise AttributeError(name)
    return lambda *args, **kwargs: _refuse(name)


def get_compiler_version() -> str:
    return "not compiled (ops from swin_mm)"


get_compiling_cuda_version = get_compiler_version


def _as_continuous(boxes: Tensor, offset: int) -> Tensor:
    """With offset 1, a box includes the pixel at its far corner."""
    return torch.cat([boxes[:, :2], boxes[:, 2:] + offset], dim=1) if offset else boxes


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    return torchvision.ops.nms(_as_continuous(boxes.float(), offset), scores.float(), iou_threshold)


def softnms(
    boxes: Tensor,
    scores: Tensor,
    dets: Tensor,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    method: int,
    offset: int,
) -> Tensor:
    kept, kept_scores = soft_nms(
        _as_continuous(boxes, offset),
        scores,
        _SOFT_NMS_METHODS[method],
        iou_threshold,
        sigma,
        min_score,
    )
    dets[: len(kept)] = torch.cat([boxes[kept], kept_scores[:, None]], dim=1)
    return kept


def roi_align_forward(
    features: Tensor,
    rois: Tensor,
    output: Tensor,
    *argmax: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    if pool_mode != _AVERAGE_POOLING:
        _refuse("roi_align with pool_mode='max'")
    size = (aligned_height, aligned_width)
    output.copy_(
        torchvision.ops.roi_align(features, rois, size, spatial_scale, sampling_ratio, aligned)
    )


def roi_align_backward(
    grad_output: Tensor,
    rois: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    grad_features: Tensor,
    *,
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
    **implied: int,
) -> None:
    sizes = (*grad_output.shape[2:], *grad_features.shape)
    grad_features.copy_(
        torch.ops.torchvision._roi_align_backward(
            grad_output, rois.to(grad_output.dtype), spatial_scale, *sizes, sampling_ratio, aligned
        )
    )


def _gradients(
    function: Callable[..., Tensor], inputs: list[Tensor], grad_output: Tensor
) -> tuple[Tensor, ...]:
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    with torch.enable_grad():
        output = function(*inputs)
    return torch.autograd.grad(output, inputs, grad_output)


def sigmoid_focal_loss_forward(
    logits: Tensor, labels: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    output.copy_(sigmoid_focal_loss(logits, labels, weight, gamma, alpha))


def sigmoid_focal_loss_backward(
    logits: Tensor, labels: Tensor, weight: Tensor, grad: Tensor, gamma: float, alpha: float
) -> None:
    def loss(logits: Tensor) -> Tensor:
        return sigmoid_focal_loss(logits, labels, weight, gamma, alpha)

    grad.copy_(_gradients(loss, [logits], torch.ones_like(logits))[0])


def ms_deform_attn_forward(
    value: Tensor,
    shapes: Tensor,
    level_starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    im2col_step: int,
) -> Tensor:
    # Imported late: that module imports this one.
    from mmcv.ops.multi_scale_deform_attn import multi_scale_deformable_attn_pytorch

    return multi_scale_deformable_attn_pytorch(value, shapes.tolist(), locations, weights)


def ms_deform_attn_backward(
    value: Tensor,
    shapes: Tensor,
    level_starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    grad_output: Tensor,
    *grads: Tensor,
    im2col_step: int,
) -> None:
    def attend(value: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
        return ms_deform_attn_forward(value, shapes, level_starts, locations, weights, im2col_step)

    results = _gradients(attend, [value, locations, weights], grad_output)
    for grad, result in zip(grads, results, strict=True):
        grad.copy_(result)
