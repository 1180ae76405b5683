"""Our faster heads against the stock ones that they replace."""

import pytest
import torch
from helpers import assert_close, assert_same_results, outputs_and_gradients, randomised
from mmdet.models import SingleRoIExtractor
from mmseg.models import UPerHead

from swin_mm.det.roi_extractor import FastRoIExtractor
from swin_mm.engine.batch_norm import lone_values_allowed
from swin_mm.ops import upsampled_conv
from swin_mm.seg.uper_head import FastUPerHead


def extractors(size, **layer):
    layer = dict(type="RoIAlign", output_size=size, **{"sampling_ratio": 0} | layer)
    return [kind(layer, 4, [4, 8, 16, 32]) for kind in (FastRoIExtractor, SingleRoIExtractor)]


def pyramid(height, width, channels=(4, 4, 4, 4), batch=2):
    sizes = [(-(-height // stride), -(-width // stride)) for stride in (4, 8, 16, 32)]
    return [torch.randn(batch, count, *size) for count, size in zip(channels, sizes, strict=True)]


def maps_and_boxes(seed, count, device):
    torch.manual_seed(seed)
    height, width = torch.randint(8, 700, (2,)).tolist()
    # Tiny, huge, thin and empty boxes, some partly or wholly outside the image.
    corners = torch.rand(count, 2) * torch.tensor([width + 80, height + 80]) - 40
    sides = torch.rand(count, 2) ** 3 * 900 * (torch.rand(count, 2) > 0.05)
    rois = torch.cat([torch.randint(2, (count, 1)), corners, corners + sides], dim=1)
    return [level.to(device) for level in pyramid(height, width)], rois.to(device)


@pytest.mark.parametrize("seed", range(8))
def test_roi_features_match_stock(seed, device):
    size = [7, 14, (3, 5), 1][seed % 4]
    assert_same_results(*extractors(size), *maps_and_boxes(seed, 200, device))


@pytest.mark.skipif(torch.cuda.is_available(), reason="the test above runs it")
def test_the_roi_kernel_matches_stock_in_the_interpreter():
    kernel = pytest.importorskip("swin_mm.ops.kernels.roi_align").pyramid_roi_align
    ours, stock = extractors((2, 3))
    ours.forward = lambda maps, rois: kernel(
        maps, rois, ours.map_roi_levels(rois, 4), (2, 3), [1 / 4, 1 / 8, 1 / 16, 1 / 32]
    ).permute(0, 3, 1, 2)
    maps = pyramid(60, 500)
    boxes = [[-9, -9, 11, 6], [3, 50, 3, 70], [100, 20, 330, 76], [430, 30, 700, 230]]
    rois = torch.tensor([[index % 2, *box] for index, box in enumerate(boxes)]).float()
    assert_same_results(ours, stock, maps, torch.cat([rois, torch.tensor([[1, 0, 0, 450, 450]])]))


@pytest.mark.parametrize("layer", [{}, {"sampling_ratio": 2}])
def test_boxes_are_not_rounded_to_the_type_of_the_maps(layer, device):
    maps, rois = maps_and_boxes(0, 50, device)
    ours, stock = extractors(7, **layer)
    found = ours([level.bfloat16() for level in maps], rois)
    assert_close(found.float(), stock(maps, rois), 1e-2)


@pytest.mark.parametrize("layer", [{}, {"sampling_ratio": 2}, {"aligned": False}])
def test_unused_levels_and_other_roi_settings_match_stock(layer):
    rois = torch.tensor([[1, 4.0, 8, 30, 40]])
    assert_same_results(*extractors(7, **layer), pyramid(64, 64), rois)


def test_no_rois_give_no_features():
    assert extractors(7)[0](pyramid(64, 64), torch.zeros(0, 5)).shape == (0, 4, 7, 7)


UPER_CHANNELS = [4, 8, 12, 16]


def uper_heads(**options):
    torch.manual_seed(0)
    options |= dict(in_channels=UPER_CHANNELS, in_index=[0, 1, 2, 3], channels=8, num_classes=5)
    ours, stock = (kind(**options).double() for kind in (FastUPerHead, UPerHead))
    stock.load_state_dict(randomised(ours).state_dict())
    return ours, stock


def uper_maps(size, device="cpu"):
    return [feature.to(device, torch.float64) for feature in pyramid(*size, UPER_CHANNELS, batch=4)]


@pytest.mark.parametrize("size", [(64, 64), (97, 203), (5, 130), (1, 1)])
@pytest.mark.parametrize("options", [{}, dict(norm_cfg=dict(type="BN")), dict(align_corners=True)])
@pytest.mark.filterwarnings("ignore:When align_corners")
def test_uper_head_matches_stock(size, options, device, monkeypatch):
    monkeypatch.setattr(upsampled_conv, "_CPU_TAP_BYTES", 0)
    monkeypatch.setattr(upsampled_conv, "_CHANNEL_STEP", 3)
    heads = (head.to(device) for head in uper_heads(**options))
    assert_same_results(*heads, uper_maps(size, device), tolerance=1e-7)


def test_the_uper_heads_gpu_arithmetic_matches_stock_on_a_cpu(monkeypatch):
    monkeypatch.setattr(upsampled_conv, "_is_sparse", lambda _: False)
    heads, maps = uper_heads(), uper_maps((37, 90))
    with torch.inference_mode():  # what this caches must serve training too
        heads[0](maps)
    assert_same_results(*heads, maps, tolerance=1e-7)


@pytest.mark.parametrize(
    "layer",
    ["fpn_bottleneck", "bottleneck.conv", "dropout", "psp_modules", "lateral_convs.0.conv"],
)
def test_hooks_in_the_uper_head_see_stocks_values(layer):
    seen, maps = [], uper_maps((40, 40))
    for head in uper_heads():
        head.get_submodule(layer).register_forward_hook(lambda *call: seen.append(call[2][0] + 0))
        head.eval()(maps).sum().backward()
    torch.testing.assert_close(*seen)


def test_the_uper_head_keeps_its_shortcut_when_it_trains_on_one_image():
    ours, stock = uper_heads(norm_cfg=dict(type="BN"))
    ours.fpn_bottleneck.forward = None
    with lone_values_allowed(ours), lone_values_allowed(stock):
        assert_same_results(ours, stock, [x[:1] for x in uper_maps((70, 70))], tolerance=1e-7)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())


def test_a_retained_graph_of_the_uper_head_counts_its_batch_once():
    heads = uper_heads(norm_cfg=dict(type="BN"))
    maps = uper_maps((40, 40))
    for head in heads:
        torch.manual_seed(0)
        loss = head(maps).square().sum()
        loss.backward(retain_graph=True)
        loss.backward()
    torch.testing.assert_close(*(head.state_dict() for head in heads))
    torch.testing.assert_close(*(head.lateral_convs[0].conv.weight.grad for head in heads))


def test_the_uper_head_under_autocast_is_as_exact_as_stock(device):
    ours, stock = (head.to(device).float() for head in uper_heads(dropout_ratio=0))
    maps = [feature.float() for feature in uper_maps((97, 203), device)]
    exact = outputs_and_gradients(stock, maps)
    errors = []
    for head in (ours, stock):
        head.forward = torch.autocast(device, torch.bfloat16)(head.forward)
        found = outputs_and_gradients(head, maps)
        errors.append(sum((found[key] - x).norm() / x.norm() for key, x in exact.items()))
    assert errors[0] < 2 * errors[1]
