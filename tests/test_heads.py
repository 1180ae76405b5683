"""Our faster heads against the stock ones that they replace."""

import pytest
import torch
from helpers import assert_same_results, randomised
from mmdet.models import SingleRoIExtractor
from mmseg.models import UPerHead

from swin_mm.det.roi_extractor import FastRoIExtractor
from swin_mm.seg.uper_head import FastUPerHead


def extractors(size, **layer):
    layer = dict(type="RoIAlign", output_size=size, **{"sampling_ratio": 0} | layer)
    return [kind(layer, 4, [4, 8, 16, 32]) for kind in (FastRoIExtractor, SingleRoIExtractor)]


def pyramid(height, width, channels=(4, 4, 4, 4), batch=2):
    sizes = [(-(-height // stride), -(-width // stride)) for stride in (4, 8, 16, 32)]
    return [torch.randn(batch, count, *size) for count, size in zip(channels, sizes, strict=True)]


@pytest.mark.parametrize("seed", range(8))
def test_roi_features_match_stock(seed):
    torch.manual_seed(seed)
    height, width = torch.randint(8, 700, (2,)).tolist()
    # Tiny, huge, thin and empty boxes, some partly or wholly outside the image.
    corners = torch.rand(200, 2) * torch.tensor([width + 80, height + 80]) - 40
    sides = torch.rand(200, 2) ** 3 * 900 * (torch.rand(200, 2) > 0.05)
    rois = torch.cat([torch.randint(2, (200, 1)), corners, corners + sides], dim=1)
    size = [7, 14, (3, 5), 1][seed % 4]
    assert_same_results(*extractors(size), pyramid(height, width), rois)


@pytest.mark.parametrize("layer", [{}, {"sampling_ratio": 2}, {"aligned": False}])
def test_unused_levels_and_other_roi_settings_match_stock(layer):
    rois = torch.tensor([[1, 4.0, 8, 30, 40]])
    assert_same_results(*extractors(7, **layer), pyramid(64, 64), rois)


def test_no_rois_give_no_features():
    assert extractors(7)[0](pyramid(64, 64), torch.zeros(0, 5)).shape == (0, 4, 7, 7)


@pytest.mark.parametrize("size", [(64, 64), (97, 203), (5, 130), (1, 1)])
@pytest.mark.parametrize("norm_cfg", [None, dict(type="BN")])
def test_uper_head_matches_stock(size, norm_cfg):
    torch.manual_seed(0)
    channels = [4, 8, 12, 16]
    options = dict(in_channels=channels, in_index=[0, 1, 2, 3], channels=8, num_classes=5)
    ours, stock = (kind(**options, norm_cfg=norm_cfg).double() for kind in (FastUPerHead, UPerHead))
    stock.load_state_dict(randomised(ours).state_dict())
    maps = [feature.double() for feature in pyramid(*size, channels, batch=4)]
    assert_same_results(ours, stock, maps, tolerance=1e-7)
