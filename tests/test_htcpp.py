"""The parts of HTC++ that mmdet lacks."""

import copy

import numpy as np
import pytest
import torch
from helpers import assert_close, randomised
from mmdet.datasets.transforms import LoadAnnotations
from mmdet.models import ConvFCBBoxHead
from mmdet.structures import DetDataSample
from mmdet.structures.mask import BitmapMasks
from mmengine.config import ConfigDict
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODELS, init_default_scope
from mmengine.structures import InstanceData
from pycocotools import mask as rle
from small_models import small_config

from swin_mm.det.global_attention import GlobalAttention
from swin_mm.det.instaboost import BitmapInstaBoost
from swin_mm.det.soft_nms_head import SoftNMSBBoxHead
from swin_mm.engine.fit_heads import remove_mask_head, remove_semantic_branch


@pytest.fixture(autouse=True)
def in_mmdet():
    init_default_scope("mmdet")


def test_global_attention_is_torchs_pre_norm_encoder_layer():
    ours = randomised(GlobalAttention(64, 0.2)).eval()
    oracle = torch.nn.TransformerEncoderLayer(64, 2, 256, 0, "gelu", 1e-5, True, norm_first=True)
    oracle.self_attn.in_proj_weight, oracle.self_attn.in_proj_bias = ours.qkv.parameters()
    oracle.self_attn.out_proj, oracle.linear1, oracle.linear2 = ours.proj, *ours.mlp[::2]
    oracle.norm1, oracle.norm2 = ours.norm1, ours.norm2
    features = torch.randn(2, 64, 3, 5)
    found = ours(features)
    assert found.is_contiguous()
    assert_close(found.flatten(2).mT, ours.out_norm(oracle(features.flatten(2).mT)))


@pytest.mark.parametrize("method", ["linear", "gaussian"])
@pytest.mark.parametrize(("proposals", "split_above"), [(3, 10_000), (60, 10_000), (60, 50)])
def test_stopping_soft_nms_early_gives_stocks_detections(method, proposals, split_above):
    torch.manual_seed(proposals)
    corners = torch.rand(proposals, 2) * 30
    rois = torch.cat([torch.zeros(proposals, 1), corners, corners + 40], dim=1)
    outputs = ([rois], [torch.randn(proposals, 5)], [torch.randn(proposals, 4)])
    nms = dict(type="soft_nms", iou_threshold=0.5, method=method, split_thr=split_above)
    cfg = ConfigDict(score_thr=0.001, nms=nms, max_per_img=30)
    [found], [expected] = (
        kind(num_shared_fcs=1, in_channels=2, num_classes=4, reg_class_agnostic=True)
        .predict_by_feat(*outputs, [dict(img_shape=(90, 90))], rcnn_test_cfg=cfg)
        for kind in (SoftNMSBBoxHead, ConvFCBBoxHead)
    )  # fmt: skip
    assert len(found) == min(4 * proposals, 30)
    torch.testing.assert_close(dict(found.items()), dict(expected.items()))


def test_without_masks_each_stage_still_refines_the_last_ones_boxes():
    cfg = small_config("htcpp_swin_b_coco")
    remove_mask_head(cfg)
    remove_semantic_branch(cfg)
    model = revert_sync_batchnorm(MODELS.build(cfg.model))
    seen = []
    for assigner in model.roi_head.bbox_assigner:
        assigner.assign = lambda found, *rest, assign=assigner.assign: (
            seen.append(found.priors) or assign(found, *rest)
        )
    sample = DetDataSample(metainfo=dict(img_shape=(64, 64), pad_shape=(64, 64)))
    sample.gt_instances = InstanceData(
        bboxes=torch.tensor([[5.0, 5, 40, 40]]), labels=torch.tensor([0])
    )
    model.loss(torch.randn(1, 3, 64, 64), [sample])
    assert len({boxes.sum().item() for boxes in seen}) == 3


HEIGHT, WIDTH, BACKGROUND = 120, 160, 20


def rectangle(x1, y1, x2, y2):
    return [x1, y1, x2, y1, x2, y2, x1, y2]


def encoded(*box):
    [mask] = rle.frPyObjects([rectangle(*box)], HEIGHT, WIDTH)
    return {**mask, "counts": mask["counts"].decode()}


def uncompressed(x1, y1, x2, y2):
    counts = [x1 * HEIGHT + y1, *[y2 - y1, HEIGHT - y2 + y1] * (x2 - x1)]
    counts[-1] += HEIGHT * WIDTH - sum(counts)
    return dict(size=[HEIGHT, WIDTH], counts=counts)


def painted(*objects):
    """Object i has label i, and is the grey 100 + 20 i in the image and i in the stuff map."""
    instances = [
        dict(bbox=box, mask=mask, bbox_label=label, ignore_flag=int(crowd))
        for label, (box, mask, crowd) in enumerate(objects)
    ]
    results = LoadAnnotations(with_mask=True)(dict(instances=instances, ori_shape=(HEIGHT, WIDTH)))
    results["img"] = np.full((HEIGHT, WIDTH, 3), BACKGROUND, np.uint8)
    results["gt_seg_map"] = np.full((HEIGHT, WIDTH), 99, np.uint8)
    for label, mask in enumerate(results["gt_masks"].masks.astype(bool)):
        results["img"][mask], results["gt_seg_map"][mask] = 100 + 20 * label, label
    return results


@pytest.fixture
def objects():
    split = [rectangle(15, 15, 35, 50), [45, 15, 70, 15, 70, 50, 58, 40, 45, 50]]
    return painted(
        ([15, 15, 70, 50], split, False),
        ([72, 15, 110, 55], encoded(72, 15, 110, 55), False),
        ([20, 70, 60, 105], uncompressed(20, 70, 60, 105), False),
        ([130, 60, 160, 100], [rectangle(130, 60, 160, 100)], False),
        ([80, 80, 110, 105], encoded(80, 80, 110, 105), True),
    )


@pytest.mark.parametrize("seed", range(20))
def test_instaboost_moves_pixels_masks_boxes_and_stuff_together(objects, seed):
    np.random.seed(seed)
    before = objects["gt_masks"].masks.copy()
    results = BitmapInstaBoost(prob=1, color_prob=0)(objects)
    masks = results["gt_masks"].masks
    assert results["gt_bboxes_labels"].tolist() == list(range(5))
    assert masks.sum(0).max() == 1  # what one covers, another no longer claims
    assert torch.equal(results["gt_bboxes"].tensor, results["gt_masks"].get_bboxes("hbox").tensor)
    for label, mask in enumerate(masks.astype(bool)):
        assert (results["img"][mask] == 100 + 20 * label).mean() > 0.8  # edges are blended
        assert np.array_equal(results["gt_seg_map"] == label, mask)
        assert 0.55 < mask.sum() / before[label].sum() < 1.55
    assert np.abs(results["img"][~masks.any(0)].astype(int) - BACKGROUND).max() < 30
    assert not np.array_equal(masks[:3], before[:3])
    assert masks[3, :, -1].any()  # the image's edge still cuts this one
    assert np.array_equal(masks[4], before[4])  # the crowd stays


def test_instaboost_moves_overlapping_objects_as_one():
    halves = ((30, 30, 70, 80), (60, 30, 100, 80))
    np.random.seed(0)
    for _ in range(10):
        results = painted(*((box, [rectangle(*box)], False) for box in halves))
        left, right = BitmapInstaBoost(prob=1)(results)["gt_masks"].masks
        assert (left & right).sum() / left.sum() == pytest.approx(0.25, abs=0.04)


def test_instaboost_changes_half_the_images_and_the_colours_of_half_of_those(objects):
    np.random.seed(0)
    images = [BitmapInstaBoost()(copy.deepcopy(objects))["img"] for _ in range(120)]
    assert np.mean([(image != objects["img"]).any() for image in images]) == pytest.approx(
        0.5, abs=0.1
    )
    assert np.mean([image[0, 0, 0] != BACKGROUND for image in images]) == pytest.approx(
        0.25, abs=0.1
    )


@pytest.mark.parametrize("shape", [(1, 700), (700, 1), (3, 3), (30, 900)])
def test_instaboost_keeps_labels_in_step_on_odd_images(shape):
    random = np.random.default_rng(0)
    np.random.seed(0)
    for density in (0, 0.002, 0.5, 1):
        masks = BitmapMasks((random.random((3, *shape)) < density).astype(np.uint8), *shape)
        results = BitmapInstaBoost(prob=1)(
            dict(
                img=random.integers(256, size=(*shape, 3), dtype=np.uint8),
                gt_masks=masks,
                gt_bboxes=masks.get_bboxes("hbox"),
                gt_bboxes_labels=np.arange(3),
                gt_ignore_flags=np.zeros(3, bool),
            )
        )
        assert results["img"].shape == (*shape, 3)
        assert len(results["gt_bboxes_labels"]) == len(results["gt_masks"])
        expected = results["gt_masks"].get_bboxes("hbox").tensor
        assert torch.equal(results["gt_bboxes"].tensor, expected)


def test_instaboost_leaves_an_image_without_objects():
    assert (BitmapInstaBoost(prob=1)(painted())["img"] == BACKGROUND).all()
