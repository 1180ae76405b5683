import pytest
from tiny_runs import CASCADE, MASK_RCNN, UPERNET

from swin_mm.engine.config import find_config, load_config, override
from swin_mm.errors import UserError


@pytest.mark.parametrize(
    ("recipe", "key", "meant"),
    [
        (MASK_RCNN, "test_cfg.rcnn.score_thresh", "test_cfg.rcnn.score_thr"),
        (MASK_RCNN, "test_cfg.rcnn.score_threshold", "test_cfg.rcnn.score_thr"),
        (MASK_RCNN, "test_cfg.rcnn.max_per_image", "test_cfg.rcnn.max_per_img"),
        (MASK_RCNN, "test_cfg.score_thr", "test_cfg.rcnn.score_thr"),
        (MASK_RCNN, "test_cfg.rccn.score_thr", "test_cfg.rcnn.score_thr"),
        (CASCADE, "train_cfg.rcnn.1.num", "train_cfg.rcnn.1.sampler.num"),
    ],
)
def test_a_setting_that_no_head_would_read_is_refused(recipe, key, meant):
    with pytest.raises(UserError, match=rf"Did you mean model\.{meant}\?"):
        override(load_config(find_config(recipe)), {f"model.{key}": 1})


@pytest.mark.parametrize(
    ("recipe", "key"),
    [
        (MASK_RCNN, "test_cfg.rcnn.score_thr"),
        (MASK_RCNN, "test_cfg.rcnn.nms.score_threshold"),
        (MASK_RCNN, "test_cfg.rcnn.nms.sigma"),
        (MASK_RCNN, "train_cfg.rpn.assigner.gpu_assign_thr"),
        (CASCADE, "train_cfg.rcnn.1.sampler.num"),
        (UPERNET, "test_cfg.stride"),
    ],
)
def test_settings_can_be_changed_and_added(recipe, key):
    cfg = load_config(find_config(recipe))
    override(cfg, {f"model.{key}": 7})
    part = cfg.model
    for name in key.split("."):
        part = part[int(name) if name.isdigit() else name]
    assert part == 7
