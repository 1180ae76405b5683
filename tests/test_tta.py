"""Test-time augmentation."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from mmengine.dataset import Compose, pseudo_collate
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODELS, init_default_scope
from mmseg.models import SegTTAModel
from PIL import Image
from small_models import small_config

from swin_mm.engine.fit_heads import remove_mask_head, set_class_count
from swin_mm.engine.fit_image_size import fit_image_size, size_at_test
from swin_mm.engine.fit_tta import fit_tta
from swin_mm.errors import UserError
from swin_mm.ops.box_fusion import fuse_boxes

MASK_RCNN, UPERNET = "mask_rcnn_swin_t_coco", "upernet_swin_t_ade20k"
DETECTORS = [
    *(MASK_RCNN, "cascade_swin_t_coco", "htcpp_swin_b_coco"),
    *("atss_swin_t_coco", "sparse_rcnn_swin_t_coco"),
]


class Trial:
    """A small model with random weights, and one image."""

    def __init__(self, name, change=None, size=120):
        self.cfg = cfg = small_config(name)
        set_class_count(cfg, 3)
        fit_image_size(cfg, size)
        if change:
            change(cfg)
        init_default_scope(cfg.default_scope)
        torch.manual_seed(0)
        self.model = revert_sync_batchnorm(MODELS.build(cfg.model)).eval()
        self.pipeline = cfg.test_dataloader.dataset.pipeline
        noise = np.random.default_rng(0).integers(256, size=(9, 12, 3), dtype=np.uint8)
        self.image = np.array(Image.fromarray(noise).resize((97, 71)))

    def run(self, model, pipeline, image):
        steps = Compose([step for step in pipeline if not step["type"].startswith("LoadImage")])
        Image.fromarray(np.zeros(image.shape[:2], np.uint8)).save("labels.png")
        record = dict(img=image, img_id=0, img_path="a.png", ori_shape=image.shape[:2])
        labels = dict(seg_map_path="labels.png", reduce_zero_label=False, seg_fields=[])
        with torch.no_grad():
            return model.test_step(pseudo_collate([steps(record | labels)]))[0]

    def plain(self, image=None):
        return self.run(self.model, self.pipeline, self.image if image is None else image)

    def merged(self, image=None, wrap=None, **settings):
        self.cfg.test_dataloader.dataset.pipeline = self.pipeline
        self.cfg.tta = settings
        runner = SimpleNamespace(model=self.model)
        fit_tta(self.cfg).before_test(runner)
        model = wrap(module=self.model) if wrap else runner.model
        pipeline = self.cfg.test_dataloader.dataset.pipeline
        return self.run(model, pipeline, self.image if image is None else image)


def best_first(found):
    return found[found.scores.argsort(descending=True, stable=True)]


@pytest.mark.parametrize(
    ("name", "change"), [*((name, None) for name in DETECTORS), (MASK_RCNN, remove_mask_head)]
)
def test_one_view_is_exactly_the_plain_detection(name, change):
    trial = Trial(name, change)
    expected = best_first(trial.plain().pred_instances)
    found = trial.merged(scales=[size_at_test(trial.cfg)], flip=False).pred_instances
    assert len(expected) > 5
    assert set(found.keys()) == set(expected.keys())
    assert all(torch.equal(found[key], value) for key, value in expected.items())


@pytest.mark.parametrize("name", DETECTORS[:3])
def test_a_mirrored_image_gives_mirrored_boxes_and_masks(name):
    trial = Trial(name)
    for key, parameter in trial.model.roi_head.mask_head.named_parameters():
        # So that the masks have shapes, and are not all full or all empty.
        torch.nn.init.normal_(parameter, std=0.1 * key.endswith("weight"))
    scales = [(97, 71), (194, 142)]  # at which resizing and mirroring commute
    found, mirrored = (
        trial.merged(image, scales=scales).pred_instances
        for image in (trial.image, trial.image[:, ::-1].copy())
    )
    torch.testing.assert_close(mirrored.scores, found.scores)
    assert found.masks.any()
    for box, mask in zip(found.bboxes, found.masks, strict=True):
        expected = torch.stack([97 - box[2], box[1], 97 - box[0], box[3]])
        distances = (mirrored.bboxes - expected).abs().amax(1)
        twins = mirrored.masks[distances < 1e-2].flip(-1)
        assert (twins != mask).sum((1, 2)).min() <= 0.01 * mask.sum()


@pytest.mark.parametrize("name", [MASK_RCNN, "atss_swin_t_coco"])
def test_finding_nothing_is_an_empty_result(name):
    def find_nothing(cfg):
        cfg.model.test_cfg.get("rcnn", cfg.model.test_cfg).score_thr = 1.0

    found = Trial(name, find_nothing).merged().pred_instances
    assert found.bboxes.shape == (0, 4)
    assert name != MASK_RCNN or found.masks.shape == (0, 71, 97)


def test_segmentation_is_mmsegs_mean_of_softmaxes_and_one_view_is_the_plain_test():
    trial = Trial(UPERNET, size=48)
    head = trial.model.decode_head.conv_seg
    torch.nn.init.normal_(head.weight, std=0.5)
    torch.nn.init.zeros_(head.bias)
    plain = trial.plain().pred_sem_seg.data
    assert torch.equal(trial.merged(flip=False).pred_sem_seg.data, plain)
    scales = [(96, 24), (192, 48), (336, 84)]
    found = trial.merged(scales=scales)
    expected = trial.merged(scales=scales, wrap=SegTTAModel).pred_sem_seg.data
    assert not torch.equal(expected, plain)
    assert (found.pred_sem_seg.data != expected).float().mean() < 1e-3
    assert found.gt_sem_seg.shape == (71, 97)


def view(*rows):
    table = torch.tensor(rows, dtype=torch.float32).view(-1, 6)
    return table[:, :4], table[:, 4], table[:, 5].long()


def test_fusion_averages_across_views_but_never_within_a_view_or_across_classes():
    first = view([0, 0, 10, 10, 0.9, 0], [0, 0, 10, 9, 0.3, 0])
    second = view([0, 0, 14, 10, 0.3, 0], [0, 0, 10, 10, 0.6, 1], [50, 50, 60, 60, 0.0, 0])
    fused = fuse_boxes([first, second, view()], 0.55)
    expected = view(
        [0, 0, 11, 10, 0.4, 0],
        [0, 0, 10, 10, 0.2, 1],
        [0, 0, 10, 9, 0.1, 0],
        [50, 50, 60, 60, 0, 0],
    )
    torch.testing.assert_close(fused, expected)


@pytest.mark.parametrize("seed", range(5))
def test_fusing_copies_of_a_view_gives_that_view(seed):
    torch.manual_seed(seed)
    corners = torch.rand(40, 2) * 10
    boxes = torch.cat([corners, corners + 5 + torch.rand(40, 2) * 20], dim=1)
    one = (boxes, torch.rand(40).sort(descending=True).values, torch.randint(3, (40,)))
    torch.testing.assert_close(fuse_boxes([one] * (1 + seed), 0.55), one)


@pytest.mark.parametrize(
    "settings", [dict(scales=[]), dict(scales=(1333, 800)), dict(flip="no"), dict(scale=[(9, 9)])]
)
def test_malformed_settings_are_refused(settings):
    cfg = small_config(MASK_RCNN)
    cfg.tta.update(settings)
    with pytest.raises(UserError, match="tta takes scales such as"):
        fit_tta(cfg)
