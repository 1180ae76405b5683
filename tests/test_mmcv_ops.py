"""mmcv's ops against independent versions. These pass on a compiled mmcv's CPU ops too."""

import mmcv._ext
import mmcv.ops
import numpy as np
import pytest
import torch
import torchvision
from helpers import assert_close
from mmcv.ops.multi_scale_deform_attn import (
    MultiScaleDeformableAttnFunction,
    multi_scale_deformable_attn_pytorch,
)
from mmdet.models.losses.focal_loss import py_sigmoid_focal_loss

stand_in_only = pytest.mark.skipif(
    not mmcv._ext.__file__.endswith(".py"), reason="a compiled mmcv is installed"
)


def random_boxes(count, seed):
    torch.manual_seed(seed)
    corners = torch.rand(count, 2) * 40
    return torch.cat([corners, corners + 2 + torch.rand(count, 2) * 30], dim=1), torch.rand(count)


def greedy_suppression(boxes, scores, decay, offset):
    def overlap(a, b):
        shared = np.prod((np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]) + offset).clip(0))
        return shared / (sum(np.prod(box[2:] - box[:2] + offset) for box in (a, b)) - shared)

    boxes, left, kept = boxes.numpy(), dict(enumerate(scores.tolist())), {}
    while left:
        best = max(left, key=left.get)
        kept[best] = left.pop(best)
        lowered = {i: score * decay(overlap(boxes[best], boxes[i])) for i, score in left.items()}
        left = {i: score for i, score in lowered.items() if score >= 1e-3}
    return kept


DECAYS = {
    "naive": lambda iou: iou < 0.4,
    "linear": lambda iou: 1 if iou < 0.4 else 1 - iou,
    "gaussian": lambda iou: np.exp(-(iou**2) / 0.5),
}


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("count", [0, 1, 60])
def test_nms(offset, count, device):
    boxes, scores = random_boxes(count, seed=offset)
    _, kept = mmcv.ops.nms(boxes.to(device), scores.to(device), 0.4, offset=offset)
    assert kept.tolist() == list(greedy_suppression(boxes, scores, DECAYS["naive"], offset))


@pytest.mark.parametrize("method", DECAYS)
@pytest.mark.parametrize("offset", [0, 1])
def test_soft_nms(method, offset):
    boxes, scores = random_boxes(60, seed=offset)
    detections, kept = mmcv.ops.soft_nms(boxes, scores, 0.4, method=method, offset=offset)
    expected = greedy_suppression(boxes, scores, DECAYS[method], offset)
    assert kept.tolist() == list(expected)
    assert torch.equal(detections[:, :4], boxes[kept])
    assert detections[:, 4].tolist() == pytest.approx(list(expected.values()), rel=1e-4)


def assert_same_function(ours, oracle, *inputs):
    inputs = [tensor.requires_grad_() for tensor in inputs]
    found, expected = ours(*inputs), oracle(*inputs)
    assert_close(found, expected)
    grad = torch.randn_like(expected)
    gradients = (torch.autograd.grad(output, inputs, grad) for output in (found, expected))
    for mine, theirs in zip(*gradients, strict=True):
        assert_close(mine, theirs)


@pytest.mark.parametrize(("sampling_ratio", "aligned"), [(0, True), (2, True), (0, False)])
def test_roi_align(sampling_ratio, aligned, device):
    rois = torch.cat([torch.randint(2, (20, 1)), random_boxes(20, 0)[0]], dim=1).to(device)
    assert_same_function(
        lambda x: mmcv.ops.roi_align(x, rois, (3, 5), 0.5, sampling_ratio, "avg", aligned),
        lambda x: torchvision.ops.roi_align(x, rois, (3, 5), 0.5, sampling_ratio, aligned),
        torch.randn(2, 4, 25, 31, device=device),
    )


@stand_in_only
@pytest.mark.parametrize("class_weights", [None, [0.5, 1.0, 2.0]])
def test_focal_loss(class_weights, device):
    labels = torch.tensor([0, 3, 2, 1, 3], device=device)  # 3 is the background
    targets = torch.nn.functional.one_hot(labels, 4)[:, :3]
    weights = torch.tensor([*(class_weights or [1.0] * 3), 1.0], device=device)
    given = class_weights and weights[:3]
    assert_same_function(
        lambda x: mmcv.ops.sigmoid_focal_loss(x, labels, 1.5, 0.3, given, "none"),
        lambda x: py_sigmoid_focal_loss(x, targets, weights[labels], 1.5, 0.3, "none"),
        4 * torch.randn(5, 3, device=device),
    )


@stand_in_only
def test_deformable_attention(device):
    shapes = torch.tensor([[6, 4], [3, 2]], device=device)
    starts = torch.tensor([0, 24], device=device)
    assert_same_function(
        lambda value, *rest: MultiScaleDeformableAttnFunction.apply(
            value, shapes, starts, *rest, 2
        ),
        lambda value, *rest: multi_scale_deformable_attn_pytorch(value, shapes, *rest),
        torch.randn(2, 30, 2, 4, device=device),
        torch.rand(2, 5, 2, 2, 3, 2, device=device),
        torch.rand(2, 5, 2, 2, 3, device=device),
    )


@stand_in_only
def test_other_ops_fail_only_when_called_and_name_the_cure():
    layer = mmcv.ops.DeformConv2dPack(4, 4, 3)
    with pytest.raises(NotImplementedError, match=r"deform_conv_forward.*compiled mmcv 2\.1\.0"):
        layer(torch.zeros(1, 4, 8, 8))
    with pytest.raises(NotImplementedError, match="pool_mode='max'"):
        mmcv.ops.roi_align(torch.zeros(1, 1, 4, 4), torch.zeros(1, 5), 2, 1.0, 0, "max")
