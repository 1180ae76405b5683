"""UperNet's loss, predictions and augmentations, against mmseg's."""

import copy
import pickle

import numpy as np
import pytest
import torch
from helpers import assert_close, randomised
from mmengine.config import ConfigDict
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import init_default_scope
from mmengine.structures import PixelData
from mmseg.datasets import PhotoMetricDistortion, RandomCrop
from mmseg.models import EncoderDecoder, FCNHead
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from small_models import small_config

from swin_mm.ops import resampling
from swin_mm.seg.augment import FastSegCrop, FastSegDistortion
from swin_mm.seg.fused_loss import FastFCNHead
from swin_mm.seg.segmentor import FastEncoderDecoder

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:mmseg")
CROSS_ENTROPY = dict(type="CrossEntropyLoss")


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    init_default_scope("mmseg")
    monkeypatch.setattr(resampling, "_CPU_TILE_COLUMNS", 16)
    monkeypatch.setattr(resampling, "_GPU_TILE_COLUMNS", 16)


def losses(kind, logits, labels, **options):
    head = kind(in_channels=1, channels=1, num_classes=logits.shape[1], **options)
    samples = [SegDataSample(gt_sem_seg=PixelData(data=label[None])) for label in labels]
    logits = logits.clone().requires_grad_()
    terms = head.loss_by_feat(logits, samples)
    (3 * sum(value for name, value in terms.items() if "loss" in name)).backward()
    return terms | {"gradient": logits.grad}


def assert_same_losses(logits, labels, **options):
    found, expected = (losses(kind, logits, labels, **options) for kind in (FastFCNHead, FCNHead))
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert_close(found[name], value, 1e-5, name)


@pytest.mark.parametrize("seed", range(12))
def test_loss_accuracy_and_gradient_match_stock(seed, device):
    torch.manual_seed(seed)
    batch, classes = 1 + seed % 3, [2, 11, 150, 19][seed % 4]
    small, large = torch.randint(1, 30, (2,)).tolist(), torch.randint(1, 100, (2,)).tolist()
    logits = torch.randn(batch, classes, *small) * [1, 30][seed % 2]
    labels = torch.randint(classes, (batch, *large))
    ignored = [255, 0, -1][seed % 3]
    labels[torch.rand(labels.shape) < 0.3] = ignored
    loss = dict(CROSS_ENTROPY, loss_weight=0.4, avg_non_ignore=seed > 5, loss_name="loss_own")
    options = dict(loss_decode=loss, ignore_index=ignored, align_corners=seed % 5 == 0)
    assert_same_losses(logits.to(device), labels.to(device), **options)


@pytest.mark.parametrize("avg_non_ignore", [False, True])
def test_an_unlabelled_batch_costs_nothing(avg_non_ignore):
    loss = dict(CROSS_ENTROPY, avg_non_ignore=avg_non_ignore)
    assert_same_losses(torch.randn(2, 3, 4, 4), torch.full((2, 9, 9), 255), loss_decode=loss)


def test_a_label_past_the_classes_is_refused():
    with pytest.raises(RuntimeError, match="out of bounds"):
        losses(FastFCNHead, torch.randn(1, 3, 4, 4), torch.full((1, 9, 9), 3))


@pytest.mark.parametrize(
    "options",
    [
        dict(loss_decode=dict(CROSS_ENTROPY, class_weight=[1, 2, 3])),
        dict(loss_decode=dict(CROSS_ENTROPY, use_sigmoid=True)),
        dict(loss_decode=[CROSS_ENTROPY, dict(type="DiceLoss")]),
        dict(sampler=dict(type="OHEMPixelSampler", min_kept=20)),
    ],
)
def test_other_losses_and_samplers_match_stock(options):
    torch.manual_seed(0)
    assert_same_losses(torch.randn(2, 3, 4, 5), torch.randint(3, (2, 16, 20)), **options)


def test_the_loss_saves_no_more_than_the_small_logits():
    logits, saved = torch.randn(2, 20, 16, 16), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        losses(FastFCNHead, logits, torch.randint(20, (2, 64, 64)))
    assert sum(x.numel() for x in saved) < 1.01 * logits.numel()


class Strided(torch.nn.Conv2d):
    def __init__(self):
        super().__init__(3, 8, 5, stride=4, padding=2)

    def forward(self, images):
        return [super().forward(images)]


def segmentors(test_cfg, **head):
    head = dict(type="FCNHead", in_channels=8, channels=8, num_classes=7, num_convs=0) | head
    torch.manual_seed(0)
    ours, stock = (
        kind(dict(type=Strided), head, test_cfg=ConfigDict(test_cfg)).eval()
        for kind in (FastEncoderDecoder, EncoderDecoder)
    )
    stock.load_state_dict(randomised(ours).state_dict())
    return ours, stock


@torch.no_grad()
def predictions(model, images, **meta):
    meta = dict.fromkeys(("img_shape", "ori_shape"), tuple(images.shape[2:])) | meta
    return model.predict(images, [SegDataSample(metainfo=meta) for _ in images])


@pytest.mark.parametrize(
    "test_cfg",
    [
        dict(mode="whole"),
        dict(mode="slide", crop_size=(24, 30), stride=(17, 20)),
        dict(mode="slide", crop_size=(64, 35), stride=(40, 35)),
    ],
)
@pytest.mark.parametrize(
    "meta",
    [
        {},
        dict(ori_shape=(131, 150), flip=True, flip_direction="horizontal"),
        dict(ori_shape=(5, 1), flip=True, flip_direction="vertical"),
        dict(ori_shape=(60, 99), pad_shape=(45, 70), img_padding_size=(1, 6, 2, 5)),
    ],
)
@pytest.mark.parametrize("align_corners", [False, True])
def test_predictions_match_stock(test_cfg, meta, align_corners, device):
    models = segmentors(test_cfg, align_corners=align_corners)
    images = torch.randn(2, 3, 45, 70, device=device)
    results = (predictions(model.to(device), images, **meta) for model in models)
    for found, expected in zip(*results, strict=True):
        logits, labels = expected.seg_logits.data, found.pred_sem_seg.data
        assert_close(found.seg_logits.data, logits, 1e-5)
        assert labels.equal(found.seg_logits.data.argmax(0, keepdim=True))
        assert (labels != expected.pred_sem_seg.data).sum() <= 1


def test_one_output_channel_is_thresholded_as_in_stock():
    models = segmentors(dict(mode="whole"), num_classes=2, out_channels=1, threshold=0.5)
    images = torch.randn(1, 3, 20, 30)
    [found], [expected] = (predictions(model, images) for model in models)
    assert found.pred_sem_seg.data.equal(expected.pred_sem_seg.data)


@pytest.mark.parametrize(
    "read",
    [
        lambda sample: sample.to_dict()["seg_logits"]["data"],
        lambda sample: sample.cpu().seg_logits.data,
        lambda sample: sample.seg_logits.clone().data,
        lambda sample: sample.seg_logits[:, :].data,
        lambda sample: torch.from_numpy(sample.numpy().seg_logits.data),
        lambda sample: copy.deepcopy(sample).seg_logits.data,
        lambda sample: pickle.loads(pickle.dumps(sample)).seg_logits.data,
        lambda sample: sample.seg_logits.pop("data"),
    ],
)
def test_logits_are_computed_only_for_those_who_read_them(read, monkeypatch):
    images = torch.randn(1, 3, 20, 30)
    with monkeypatch.context() as patch:
        patch.delattr(resampling.ResampledLogits, "compute")
        [found], [expected] = (predictions(m, images) for m in segmentors(dict(mode="whole")))
        assert list(found.to_dict()["seg_logits"]) == ["data"]  # as an evaluator does
    assert_close(read(found), expected.seg_logits.data)


def test_unread_logits_can_be_deleted():
    [sample] = predictions(segmentors(dict(mode="whole"))[0], torch.randn(1, 3, 20, 30))
    del sample.seg_logits.data
    assert not hasattr(sample.seg_logits, "data")


def test_the_whole_recipe_learns_and_predicts_as_stock_does(device):
    cfg = small_config("upernet_swin_t_ade20k").model
    torch.manual_seed(0)
    ours = MODELS.build(cfg)
    cfg.type = "EncoderDecoder"
    cfg.decode_head.update(type="UPerHead", conv_cfg=None)
    cfg.auxiliary_head.update(type="FCNHead", conv_cfg=None)
    stock = MODELS.build(cfg)
    stock.load_state_dict(ours.state_dict())

    images = torch.randn(3, 3, 72, 100, dtype=torch.float64, device=device)
    labels = torch.randint(150, (3, 1, 72, 100), device=device)
    labels[..., 80:] = 255
    results = []
    for model in (ours, stock):
        model = revert_sync_batchnorm(model).to(device, torch.float64)
        model.backbone.eval()
        torch.manual_seed(0)
        samples = [SegDataSample(gt_sem_seg=PixelData(data=label)) for label in labels]
        loss, terms = model.parse_losses(model.loss(images, samples))
        loss.backward()
        [sample] = predictions(model.eval(), images[:1], ori_shape=(50, 131))
        gradients = {name: value.grad for name, value in model.named_parameters()}
        predicted = dict(logits=sample.seg_logits.data, labels=sample.pred_sem_seg.data)
        results.append(terms | gradients | predicted)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("ratio", [0.5, 0.75, 1.0])
def test_augmentations_draw_stocks_pixels(dtype, ratio):
    pipelines = [
        (crop((24, 32), ratio), distortion())
        for crop, distortion in [
            (FastSegCrop, FastSegDistortion),
            (RandomCrop, PhotoMetricDistortion),
        ]
    ]
    for seed in range(60):
        random = np.random.default_rng(seed)
        height, width = random.integers(1, 90, 2)
        patches = random.choice(np.uint8([0, 0, 3, 149, 255]), (5, 5))
        sample = dict(
            img=random.integers(256, size=(height, width, 3)).astype(dtype)[:, ::-1],
            gt_seg_map=patches.repeat(18, 0).repeat(18, 1)[:height, :width],
            seg_fields=["gt_seg_map"],
        )
        results = []
        for crop, distortion in pipelines:
            np.random.seed(seed)
            results.append(distortion(crop(dict(sample))) | {"next draw": np.random.rand()})
        np.testing.assert_equal(*results)
