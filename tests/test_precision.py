"""Mixed precision, against the same model in fp32."""

import copy

import pytest
import torch
from mmdet.testing import demo_mm_inputs
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODELS, init_default_scope
from mmengine.structures import PixelData
from mmseg.structures import SegDataSample
from small_models import FAMILIES, small_config
from torch.utils._python_dispatch import TorchDispatchMode

from swin_mm.engine import precision
from swin_mm.engine.config import nested_dicts
from swin_mm.engine.precision import feature_dtype, use_mixed_precision

MASK_RCNN, UPERNET = "mask_rcnn_swin_t_coco", "upernet_swin_t_ade20k"
HALVES = (torch.bfloat16, torch.float16)
HEIGHT, WIDTH = 64, 517  # bf16 has no 517


@pytest.fixture(autouse=True)
def bf16_on_any_cpu(monkeypatch):
    monkeypatch.setattr(precision, "_CPU_BFLOAT16", ["architecture"])


def build(name, device, stock=False):
    cfg = small_config(name)
    init_default_scope(cfg.default_scope)
    registry = MODELS.children[cfg.default_scope]
    for part in nested_dicts(cfg.model):
        if stock and str(part.get("type")).endswith(("Head", "Extractor")):
            kinds = registry.get(part["type"]).__mro__
            part["type"] = next(k for k in kinds if not k.__module__.startswith("swin_mm"))
    torch.manual_seed(0)
    return revert_sync_batchnorm(MODELS.build(cfg.model)).to(device)


def batch(name, count=2):
    torch.manual_seed(0)
    if name != UPERNET:
        data = demo_mm_inputs(count, (3, HEIGHT, WIDTH), [3] * count, 10, 183, with_mask=True)
        for sample in data["data_samples"]:
            sample.set_metainfo({"ori_shape": (HEIGHT, WIDTH), "scale_factor": (1.0, 1.0)})
            sample.gt_sem_seg = PixelData(sem_seg=torch.randint(183, (1, HEIGHT, WIDTH)))
        return data
    sample = SegDataSample(metainfo=dict.fromkeys(("ori_shape", "img_shape"), (HEIGHT, HEIGHT)))
    sample.gt_sem_seg = PixelData(data=torch.randint(150, (1, HEIGHT, HEIGHT)))
    images = list(torch.randint(256, (count, 3, HEIGHT, HEIGHT), dtype=torch.uint8))
    return {"inputs": images, "data_samples": [sample.clone() for _ in images]}


def learn(model, name):
    model.data_preprocessor.size = (HEIGHT, HEIGHT)
    data = model.data_preprocessor(batch(name), True)
    loss, terms = model.train().parse_losses(model(**data, mode="loss"))
    loss.backward()
    return {key: value for key, value in terms.items() if "loss" in key}


class Rounded(TorchDispatchMode):
    """The largest value that was put into 16 bits, outside feature maps and gradients."""

    largest = 0.0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        is_cast = op in (torch.ops.aten._to_copy.default, torch.ops.aten.lift_fresh.default)
        is_watched = is_cast and torch._C._current_graph_task_id() < 0
        if is_watched and result.dtype in HALVES and result.ndim < 4 and result.numel():
            self.largest = max(self.largest, result.nan_to_num(neginf=0).max().item())
        return result


@pytest.mark.parametrize(
    ("name", "stock"), [*((name, False) for name in FAMILIES), (MASK_RCNN, True), (UPERNET, True)]
)
def test_features_have_16_bits_and_coordinates_scores_and_losses_32(name, stock, device):
    exact = build(name, device, stock)
    mixed = copy.deepcopy(exact)
    assert use_mixed_precision(mixed) == feature_dtype(torch.device(device))
    with Rounded() as rounded:
        with torch.no_grad():
            [sample] = mixed.eval().test_step(batch(name, 1))
        found = learn(mixed, name)
    assert 0 < rounded.largest < WIDTH / 2
    if name == UPERNET:
        assert sample.seg_logits.data.dtype == torch.float32
    else:
        assert sample.pred_instances.bboxes.dtype == torch.float32
        assert sample.pred_instances.scores.dtype == torch.float32

    expected = learn(exact, name)
    assert {value.dtype for value in found.values()} == {torch.float32}
    assert found["loss"] != expected["loss"]
    torch.testing.assert_close(found["loss"], expected["loss"], rtol=0.05, atol=0)
    for ours, theirs in zip(mixed.parameters(), exact.parameters(), strict=True):
        assert ours.dtype == torch.float32
        assert (ours.grad is None) == (theirs.grad is None)
        assert ours.grad is None or ours.grad.isfinite().all()


@pytest.mark.parametrize("name", [MASK_RCNN, "htcpp_swin_b_coco", UPERNET])
@torch.no_grad()
def test_tta_on_one_view_is_the_plain_test(name, device):
    model = build(name, device).eval()
    use_mixed_precision(model)
    merger = "SegmentorTTA" if name == UPERNET else "DetectorTTA"
    views = {key: [values] for key, values in batch(name, 1).items()}
    [merged] = MODELS.build({"type": merger, "module": model}).test_step(views)
    [plain] = model.test_step(batch(name, 1))
    if name == UPERNET:
        assert merged.pred_sem_seg.data.equal(plain.pred_sem_seg.data)
    else:
        torch.testing.assert_close(merged.pred_instances.bboxes, plain.pred_instances.bboxes)
        assert merged.pred_instances.masks.equal(plain.pred_instances.masks)


@torch.no_grad()
def test_a_copy_runs_its_own_weights_in_the_same_precision():
    model = build(UPERNET, "cpu").eval()
    use_mixed_precision(model)
    twin, images = copy.deepcopy(model), torch.randn(1, 3, 32, 32)
    expected = model(images)
    model.decode_head.conv_seg.bias += 1
    assert twin(images).equal(expected)
    assert not model(images).equal(expected)


def test_a_cpu_without_bf16_stays_in_fp32(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True})
    model = build(UPERNET, "cpu")
    with pytest.warns(UserWarning, match="stays in fp32"):
        assert use_mixed_precision(model) == torch.float32
    assert model.decode_head.conv_seg(torch.ones(1, 16, 1, 1)).dtype == torch.float32


@pytest.mark.parametrize(("gpu", "dtype"), [((7, 5), torch.float16), ((8, 0), torch.bfloat16)])
def test_gpus_before_ampere_get_fp16(gpu, dtype, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: gpu)
    assert feature_dtype(torch.device("cuda")) == dtype
