"""Our neck, RPN, sampling and RoI heads, against mmdet's from the same seed."""

import copy
import socket
import weakref
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import assert_close, assert_same_results, randomised
from mmdet.models import FPN, FCNMaskHead
from mmdet.models.task_modules import MaxIoUAssigner, RandomSampler
from mmdet.registry import MODELS, TASK_UTILS
from mmdet.structures import DetDataSample
from mmdet.structures.mask import BitmapMasks
from mmengine.config import ConfigDict
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import init_default_scope
from mmengine.structures import InstanceData
from small_models import small_config
from torch.nn.parallel import DistributedDataParallel

from swin_mm.det import masks, neck, sampling
from swin_mm.det.mask_targets import mask_targets
from swin_mm.det.sampling import FastMaxIoUAssigner, FastRandomSampler
from swin_mm.engine.config import find_config, load_config, nested_dicts
from swin_mm.engine.precision import use_mixed_precision
from swin_mm.ops.early_backward import early_backward
from swin_mm.ops.nms import group_survivors

HEIGHT, WIDTH = 96, 128
MASK_RCNN, CASCADE = "mask_rcnn_swin_t_coco", "cascade_swin_t_coco"


@pytest.fixture(autouse=True)
def seeded_in_mmdet(monkeypatch):
    monkeypatch.setattr(masks, "_ROIS_TRAINED_AT_ONCE", 3)
    monkeypatch.setattr(masks, "_ROIS_UPSAMPLED_AT_ONCE", 2)
    init_default_scope("mmdet")
    torch.manual_seed(0)


def random_boxes(count, height=HEIGHT, width=WIDTH):
    corners = torch.rand(count, 2, 2).sort(dim=1).values * torch.tensor([width - 2, height - 2])
    return corners.flatten(1) + torch.tensor([0, 0, 2, 2])


def random_objects(count, height=HEIGHT, width=WIDTH):
    blocks = torch.rand(count, HEIGHT // 8, WIDTH // 8) > 0.5
    bitmaps = blocks.numpy().repeat(8, axis=1).repeat(8, axis=2).astype(np.uint8)
    return InstanceData(
        bboxes=random_boxes(count, height, width),
        labels=torch.randint(3, (count,)),
        masks=BitmapMasks(bitmaps, HEIGHT, WIDTH),
    )


def batch(device, object_counts):
    """The neck's maps, and the samples of a whole image and a padded one."""
    samples = []
    shapes = [((HEIGHT, WIDTH), (HEIGHT, WIDTH)), ((60, 90), (64, 96))]
    for count, (shape, padded) in zip(object_counts, shapes, strict=True):
        meta = dict(img_shape=shape, pad_shape=padded, scale_factor=(0.8, 0.5))
        meta["ori_shape"] = (2 * shape[0], round(shape[1] / 0.8))
        objects = random_objects(count, *shape)
        samples.append(DetDataSample(metainfo=meta, gt_instances=objects).to(device))
    sizes = [(-(-HEIGHT // stride), WIDTH // stride) for stride in (4, 8, 16, 32, 64)]
    return [torch.randn(2, 16, *size).to(device) for size in sizes], samples


def detector_pair(name, device="cpu", **changes):
    """Ours and stock, each from the same seed. They take the neck's maps in place of images."""
    cfg = small_config(name)
    cfg.merge_from_dict({f"model.{key}": value for key, value in changes.items()})
    cfg.model.train_cfg.rpn.sampler.num = 64
    for part in nested_dicts(cfg.model):
        if "num_classes" in part:
            part["num_classes"] = 3
    stock = copy.deepcopy(cfg.model)
    for part in nested_dicts(stock):
        if str(part.get("type")).startswith("Fast"):
            kinds = (MODELS.get(part["type"]) or TASK_UTILS.get(part["type"])).__mro__
            part["type"] = next(k.__name__ for k in kinds if "swin_mm" not in k.__module__)
    models = []
    for options in (cfg.model, stock):
        torch.manual_seed(0)
        model = revert_sync_batchnorm(MODELS.build(options))
        model.backbone = model.neck = torch.nn.Identity()
        model.rpn_head.init_weights()
        model.roi_head.bbox_head.init_weights()
        for layer in list(model.modules()):
            if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm):
                layer.running_mean.normal_(std=0.2), layer.running_var.uniform_(0.5, 2)
            if hasattr(layer, "activate"):  # near 0, rounding would switch a ReLU's gradient
                layer.activate = torch.nn.GELU()
        models.append(randomised(model).to(device))
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)
    return models


def training_results(model, maps, samples, weights=None):
    maps = [level.clone().requires_grad_() for level in maps]
    torch.manual_seed(1)
    total, losses = model.parse_losses(model.loss(maps, samples))
    total = total + sum(losses[name] * weight for name, weight in (weights or {}).items())
    (total / 3).backward()
    return {
        **{name: loss.detach() for name, loss in losses.items()},
        **{f"level {index}": level.grad for index, level in enumerate(maps)},
        **{name: parameter.grad for name, parameter in model.named_parameters()},
        **{name: buffer.float() for name, buffer in model.named_buffers()},
        "next random number": torch.rand(1),
    }


@pytest.mark.parametrize(
    ("name", "object_counts", "changes"),
    [
        (MASK_RCNN, (12, 3), {}),
        (MASK_RCNN, (0, 0), {}),
        (CASCADE, (0, 4), {}),
        (CASCADE, (0, 0), {}),
        (MASK_RCNN, (2, 2), {"roi_head.mask_head.class_agnostic": True}),
        (MASK_RCNN, (2, 2), {"roi_head.mask_head.norm_cfg": dict(type="BN")}),
        (
            MASK_RCNN,
            (2, 2),
            {"roi_head.mask_head.upsample_cfg": dict(type="bilinear", scale_factor=2)},
        ),
        (MASK_RCNN, (2, 2), {"rpn_head.reg_decoded_bbox": True, "rpn_head.feat_channels": 8}),
        (MASK_RCNN, (2, 2), {"roi_head.bbox_head.reg_class_agnostic": True}),
        (MASK_RCNN, (2, 2), {"train_cfg.rpn.pos_weight": 2, "train_cfg.rcnn.pos_weight": 3}),
        (MASK_RCNN, (2, 2), {"rpn_head.num_convs": 2, "train_cfg.rcnn.sampler.neg_pos_ub": 1}),
    ],
)
def test_losses_and_gradients_are_stocks(device, name, object_counts, changes):
    assert_same_training(detector_pair(name, device, **changes), *batch(device, object_counts))


def test_a_cascades_losses_can_be_weighted_afterwards(device):
    weights = {"s0.loss_cls": 2, "s1.loss_bbox": -1, "s2.loss_mask": 3}
    assert_same_training(detector_pair(CASCADE, device), *batch(device, (3, 3)), weights)


def test_frozen_layers_get_no_gradient():
    models = detector_pair(CASCADE)
    for model in models:
        model.roi_head.bbox_head[0].requires_grad_(False)
        model.roi_head.mask_head[1].convs.requires_grad_(False)
    assert_same_training(models, *batch("cpu", (3, 3)))


def test_hooks_on_layers_still_act():
    models = detector_pair(MASK_RCNN)
    for model in models:
        for layer in (model.rpn_head.rpn_conv, model.roi_head.mask_head.conv_logits):
            layer.register_forward_hook(lambda layer, inputs, output: output / 2)
    assert_same_training(models, *batch("cpu", (3, 3)))


@pytest.mark.parametrize("name", [MASK_RCNN, CASCADE])
def test_ddp_accumulates_stocks_gradients_over_passes_with_and_without_objects(name, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # loopback
    passes = [batch("cpu", counts) for counts in ((3, 0), (0, 0), (2, 2))]
    models = detector_pair(name)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        for model in models:
            wrapped = DistributedDataParallel(model)
            torch.manual_seed(1)
            for number, inputs in enumerate(passes):
                with wrapped.no_sync() if number == 0 else nullcontext():
                    model.parse_losses(wrapped(*inputs, mode="loss"))[0].backward()
    finally:
        dist.destroy_process_group()
    for (key, found), expected in zip(
        models[0].named_parameters(), models[1].parameters(), strict=True
    ):
        assert_close(found.grad, expected.grad, name=key)


def test_a_loss_scale_saves_small_float16_gradients(device):
    layer, x = torch.nn.Linear(4, 1).to(device), torch.ones(2, 4, device=device)
    with torch.autocast(device, torch.float16):
        (loss,) = early_backward(lambda x: [layer(x).float().sum() * 2**-30], x, layer)
    (loss * 2**30).backward()
    assert layer.bias.grad.item() == 2


def assert_same_training(models, *inputs):
    found, expected = (training_results(model, *inputs) for model in models)
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        if value is None:
            assert found[key] is None, key
        else:
            assert_close(found[key], value, name=key)


@pytest.mark.parametrize(("name", "threshold"), [(MASK_RCNN, 0.2), (MASK_RCNN, 1), (CASCADE, 0.2)])
@torch.no_grad()
def test_detections_are_stocks(device, name, threshold):
    maps, samples = batch(device, (0, 0))
    changes = {"test_cfg.rcnn.score_thr": threshold}
    found, expected = (
        [dict(s.pred_instances.items()) for s in model.eval().predict(maps, copy.deepcopy(samples))]
        for model in detector_pair(name, device, **changes)
    )
    assert bool(len(expected[0]["scores"])) == (threshold < 1)
    for ours, stock in zip(found, expected, strict=True):
        pixels, stock_pixels = ours.pop("masks"), stock.pop("masks")
        assert (pixels != stock_pixels).sum() <= 2 + 1e-3 * stock_pixels.sum()
        torch.testing.assert_close(ours.pop("bboxes"), stock.pop("bboxes"), rtol=0, atol=0.02)
        torch.testing.assert_close(ours, stock, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    "settings",
    [
        dict(nms_pre=5),
        dict(nms_pre=50, min_bbox_size=-1),
        dict(nms_pre=2000, max_per_img=1000, min_bbox_size=0),
        dict(nms_pre=10**4),
        dict(nms_pre=50, min_bbox_size=1000),
        dict(nms_pre=50, nms=dict(type="nms", iou_threshold=0.5, score_threshold=0.8)),
    ],
)
def test_proposals_are_stocks(device, settings):
    maps, samples = batch(device, (0, 0))
    logits, deltas = [level[:, :3] for level in maps], [level[:, 4:] / 4 for level in maps]
    metas = [sample.metainfo for sample in samples]
    cfg = ConfigDict(max_per_img=150, min_bbox_size=4, nms=dict(type="nms", iou_threshold=0.5))
    cfg.update(settings)
    found, expected = (
        [dict(r.items()) for r in model.rpn_head.predict_by_feat(logits, deltas, None, metas, cfg)]
        for model in detector_pair(MASK_RCNN, device)
    )
    torch.testing.assert_close(found, expected, check_dtype=len(expected[0]["labels"]) > 0)


@pytest.mark.triton
@pytest.mark.parametrize("most", [3, 1000])
def test_the_nms_kernel_keeps_what_torchvision_does(device, most):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton's interpreter is off")
    kernel = pytest.importorskip("swin_mm.ops.kernels.nms")
    sizes = [1, 300, 17] if device == "cpu" else [kernel.LARGEST_GROUP, 1, 2000, 17]
    # Whole numbers, so that no IoU is rounded. Some boxes are equal, and some are empty.
    boxes = (random_boxes(2 * sum(sizes)) / 8).round().view(2, -1, 4)
    usable = torch.rand(boxes.shape[:2]) > 0.2
    usable[1, -17:] = False
    found = kernel.group_survivors(boxes.to(device), usable.to(device), sizes, 0.25, most)
    assert torch.equal(found.cpu(), group_survivors(boxes, usable, sizes, 0.25, most))


def test_a_cascade_keeps_under_half_as_much_for_backward():
    maps, samples = batch("cpu", (30, 30))
    totals = []
    for model in detector_pair(CASCADE):
        for sampler in model.roi_head.bbox_sampler:
            sampler.num = 40
        saved = []

        def note(tensor, saved=saved):
            saved.append(weakref.ref(box := Saved(tensor.detach())))
            return box

        with torch.autograd.graph.saved_tensors_hooks(note, lambda box: box.tensor):
            losses = model.loss([level.requires_grad_() for level in maps], samples)
        kept = [box().tensor.untyped_storage() for box in saved if box()]
        totals.append(sum({memory.data_ptr(): memory.nbytes() for memory in kept}.values()))
        del losses
    assert totals[0] < 0.5 * totals[1]


@dataclass
class Saved:
    tensor: torch.Tensor


@pytest.mark.parametrize("name", [MASK_RCNN, CASCADE])
def test_in_mixed_precision_all_layers_learn_and_boxes_are_float32(device, name):
    maps, samples = batch(device, (3, 3))
    model, stock = detector_pair(name, device)
    dtype = use_mixed_precision(model)
    with torch.autocast(device, dtype, enabled=dtype != torch.float32):
        losses = model.loss([level.to(dtype) for level in maps], samples)
        with torch.no_grad():
            found = model.eval().predict([level.to(dtype) for level in maps], samples)[0]
    total = model.parse_losses(losses)[0]
    total.backward()
    assert {value.dtype for value in (*losses.values(), found.pred_instances.bboxes)} == {
        torch.float32
    }
    assert all(p.grad.any() and p.grad.isfinite().all() for p in model.parameters())
    assert total.item() == pytest.approx(
        stock.parse_losses(stock.loss(maps, samples))[0].item(), rel=0.3
    )


@pytest.mark.parametrize(
    ("size", "options"),
    [
        ((16, 24), {}),
        ((13, 22), {}),
        ((16, 24), dict(norm_cfg=dict(type="BN"))),
        ((16, 24), dict(add_extra_convs="on_lateral")),
        ((16, 24), dict(act_cfg=dict(type="ReLU"))),
    ],
)
def test_the_neck_is_stocks(device, size, options):
    ours, stock = (kind([4, 6, 8], 8, 4, **options).to(device) for kind in (neck.FastFPN, FPN))
    stock.load_state_dict(randomised(ours.cpu()).to(device).state_dict())
    sizes = [[-(-side // 2**level) for side in size] for level in range(3)]
    maps = [torch.randn(2, 4 + 2 * level, *sizes[level], device=device) for level in range(3)]
    assert_same_results(ours, stock, maps)


@pytest.mark.parametrize("name", [MASK_RCNN, "sparse_rcnn_swin_t_coco"])
@torch.no_grad()
def test_a_compiled_mmcv_gets_contiguous_maps(name, monkeypatch):
    monkeypatch.setattr(neck, "get_compiler_version", lambda: "GCC 12.2")
    pyramid = MODELS.build(load_config(find_config(name)).model.neck)
    # Large enough for Winograd's method.
    maps = pyramid([torch.ones(1, 96 << level, 64 >> level, 64 >> level) for level in range(4)])
    assert all(level.is_contiguous() for level in maps)


@pytest.mark.parametrize("seed", range(8))
def test_matches_and_samples_are_stocks(device, seed, monkeypatch):
    monkeypatch.setattr(sampling, "_PAIRS_AT_ONCE", 900 if seed % 2 else 10**6)
    torch.manual_seed(seed)
    objects, priors = random_objects(1 + 3 * seed), random_boxes(300)
    if seed < 6:  # on a coarse grid many IoUs are equal, and some boxes are empty
        objects.bboxes, priors = ((boxes / 20).round() for boxes in (objects.bboxes, priors))
    objects, candidates = objects.to(device), InstanceData(priors=priors.to(device))
    results = []
    for assigner, sampler in (
        (FastMaxIoUAssigner, FastRandomSampler),
        (MaxIoUAssigner, RandomSampler),
    ):
        torch.manual_seed(seed)
        matches = assigner(0.6, 0.3, seed % 3 / 4, match_low_quality=seed != 3).assign(
            candidates, objects
        )
        sample = sampler(64, 0.25, add_gt_as_proposals=seed > 2).sample(
            matches, candidates, objects
        )
        results.append([matches.gt_inds, matches.max_overlaps, matches.labels, vars(sample)])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("size", [28, (7, 12)])
@pytest.mark.parametrize("object_count", [3, 70])
def test_mask_targets_are_stocks(device, size, object_count):
    objects = random_objects(object_count)
    boxes = random_boxes(60) * 1.2 - 10  # some cross the border
    boxes[:20] = (boxes[:20] / 4).round() * 4  # these have bins that are exactly half covered
    boxes[0] = torch.tensor([WIDTH + 1, 0, WIDTH + 9, 9])
    boxes[1] = torch.tensor([0, 0, WIDTH, HEIGHT])
    owners = torch.randint(object_count, (60,))
    sample = InstanceData(pos_priors=boxes, pos_assigned_gt_inds=owners).to(device)
    arguments = [sample, sample[:0]], [objects, objects], ConfigDict(mask_size=size)
    with torch.autocast(device, torch.bfloat16):
        found = mask_targets(*arguments)
    assert torch.equal(found, FCNMaskHead.get_targets(None, *arguments))
