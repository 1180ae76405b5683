"""Masks pasted and encoded within their boxes, against mmdet's and pycocotools'."""

import copy
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from mmdet.apis import DetInferencer
from mmdet.evaluation import DumpDetResults
from mmdet.models import FCNMaskHead, HTCMaskHead
from mmdet.structures import DetDataSample
from mmdet.structures.mask import encode_mask_results
from mmdet.visualization import DetLocalVisualizer
from mmengine.config import ConfigDict
from mmengine.evaluator import Evaluator
from mmengine.structures import InstanceData

from swin_mm.det.masks import FastHTCMaskHead, FastMaskHead, encode_masks
from swin_mm.det.metric import CheckedCocoMetric

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=NEEDS_GPU)]
SMALL = dict(num_convs=1, in_channels=8, conv_out_channels=8, num_classes=3)


def predict(kind, seed=0, device="cpu", threshold=0.5, agnostic=False, cast=None, **options):
    torch.manual_seed(seed)
    height, width = torch.randint(5, 300, (2,)).tolist()
    corners = (torch.rand(30, 2, 2) * torch.tensor([width, height])).sort(1).values
    boxes = corners.flatten(1)
    boxes[0] = boxes[1] = torch.tensor([0, 0, width, height])
    boxes[2, 2], boxes[3, 3] = boxes[2, 0], boxes[3, 1]  # no width, no height
    boxes[4] = torch.tensor([-9.3, -7.1, width + 5.2, height + 8.4])
    logits = torch.randn(30, 1 if agnostic else 3, 28, 28) * 4
    logits[1], logits[5] = 9, -9  # all of the image, and none
    scale = torch.tensor([1.3, 1.7, 1.3, 1.7])
    found = InstanceData(bboxes=boxes * scale, labels=torch.randint(3, (30,)))
    found.scores = torch.rand(30)
    maps = logits.sigmoid() if options.get("activate_map") else logits
    meta = dict(ori_shape=(height, width), scale_factor=(1.3, 1.7))
    return kind(**SMALL, class_agnostic=agnostic).predict_by_feat(
        [(cast(maps) if cast else maps).to(device)],
        [found.to(device)],
        [meta],
        ConfigDict(mask_thr_binary=threshold),
        **{"rescale": True} | options,
    )[0]


def stock_rle(masks):
    return [rle | {"counts": rle["counts"].decode()} for rle in encode_mask_results(masks.numpy())]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("seed", "options"),
    list(
        enumerate(
            [
                *[{}] * 4,
                dict(rescale=False),
                dict(activate_map=True),
                dict(agnostic=True),
                dict(threshold=0.2),
                dict(threshold=0.8),
            ]
        )
    ),
)
def test_masks_and_their_runs_are_mmdets(device, seed, options):
    expected = predict(FCNMaskHead, seed, **options)
    found = predict(FastMaskHead, seed, device, **options)
    assert encode_masks(found.masks) == stock_rle(expected.masks)
    assert found.masks.shape == expected.masks.shape
    assert found.masks.pasted is None
    assert torch.equal(found.masks.cpu(), expected.masks)
    torch.testing.assert_close(found.bboxes.cpu(), expected.bboxes)


def test_evaluation_pastes_no_mask():
    found = predict(FastMaskHead)
    _, height, width = found.masks.shape
    truth = dict(
        images=[dict(id=1, file_name="a.jpg", height=height, width=width)],
        categories=[dict(id=1, name="a")],
        annotations=[dict(image_id=1, category_id=1, segmentation=encode_masks(found.masks)[1])],
    )
    Path("truth.json").write_text(json.dumps(truth))
    evaluator = Evaluator(CheckedCocoMetric("truth.json", metric="segm"))
    evaluator.dataset_meta = dict(classes=["a"])
    found.labels[:], found.scores[1] = 0, 1
    evaluator.process([DetDataSample(metainfo=dict(img_id=1), pred_instances=found)])
    assert evaluator.evaluate(1)["coco/segm_mAP"] == 1
    assert found.masks.pasted is None


def test_a_negative_threshold_gives_grey_levels():
    expected, found = (predict(kind, threshold=-1) for kind in (FCNMaskHead, FastMaskHead))
    assert torch.equal(found.masks, expected.masks)


@pytest.mark.parametrize("device", DEVICES)
def test_bf16_logits_are_pasted_in_fp32(device):
    expected = predict(FCNMaskHead, cast=lambda logits: logits.bfloat16().float())
    with torch.autocast(device, torch.bfloat16):
        found = predict(FastMaskHead, device=device, cast=torch.Tensor.bfloat16)
        assert encode_masks(found.masks) == stock_rle(expected.masks)


@pytest.mark.parametrize(
    "use",
    [
        lambda found: found[found.scores > 0.5].masks,
        lambda found: found.numpy().masks,
        lambda found: found.to("cpu").detach().masks,
        lambda found: InstanceData.cat([found, found]).masks,
        lambda found: np.asarray(found.masks),
        lambda found: torch.stack(list(found.masks)),
        lambda found: torch.as_tensor(found.masks).sum((1, 2)),
        lambda found: torch.ones(found.masks.shape)[found.masks],
        lambda found: copy.deepcopy(found).masks,
        lambda found: pickle.loads(pickle.dumps(found.masks)),
    ],
)
def test_users_code_sees_a_plain_tensor(use):
    expected, found = use(predict(FCNMaskHead)), use(predict(FastMaskHead))
    assert type(found) is type(expected)
    assert np.array_equal(found, expected)


def test_edited_masks_are_encoded_as_edited():
    expected, found = predict(FCNMaskHead).masks, predict(FastMaskHead).masks
    expected[:, 3], found[:, 3] = True, True
    assert encode_masks(found) == encode_masks(expected) == stock_rle(expected)


def test_mmdets_own_readers_get_the_same():
    def read(kind):
        def sample():
            return DetDataSample(pred_instances=predict(kind))

        dump = DumpDetResults("unwritten.pkl")
        dump.process({}, [sample().to_dict()])
        visualizer = DetLocalVisualizer()
        np.random.seed(0)  # it varies the colours
        image = np.zeros((*sample().pred_instances.masks.shape[1:], 3), np.uint8)
        visualizer.add_datasample("image", image, sample(), pred_score_thr=0.9)
        return (
            dump.results[0]["pred_instances"]["masks"],
            DetInferencer.pred2dict(None, sample()),
            visualizer.get_image().tobytes(),
        )

    assert read(FastMaskHead) == read(FCNMaskHead)


@pytest.mark.parametrize(
    ("ours", "stock"), [(FastMaskHead, FCNMaskHead), (FastHTCMaskHead, HTCMaskHead)]
)
def test_weights_pass_both_ways(ours, stock):
    head, expected = ours(**SMALL), stock(**SMALL)
    head.load_state_dict(expected.state_dict())
    features = torch.randn(2, 8, 14, 14)
    torch.testing.assert_close(head(features), expected(features))


@pytest.mark.parametrize("classes", [1, 5, 80, 320])
def test_few_classes_start_like_eighty(classes):
    torch.manual_seed(0)
    head = FastMaskHead(num_convs=0, num_classes=classes)
    head.init_weights()
    spread = (2 / max(classes, 80)) ** 0.5
    assert head.conv_logits.weight.std().item() == pytest.approx(spread, rel=0.15)
