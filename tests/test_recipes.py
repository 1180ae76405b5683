"""The configs against the stock ones, and how flags rescale them."""

from pathlib import Path

import mmdet
import mmseg
import pytest
import torch
from mmengine.config import Config
from mmengine.optim import OptimWrapper, build_optim_wrapper
from mmengine.registry import MODELS, PARAM_SCHEDULERS, init_default_scope

from swin_mm.engine.config import RunConfig, find_config, load_config
from swin_mm.engine.fit_image_size import fit_image_size
from swin_mm.engine.fit_schedule import fit_schedule

MASK_RCNN, CASCADE, UPERNET = (
    "mask_rcnn_swin_t_coco",
    "cascade_swin_t_coco",
    "upernet_swin_t_ade20k",
)
STOCK = {
    MASK_RCNN: (mmdet, "swin/mask-rcnn_swin-t-p4-w7_fpn_ms-crop-3x_coco.py"),
    CASCADE: (mmdet, "cascade_rcnn/cascade-mask-rcnn_r50_fpn_1x_coco.py"),
    UPERNET: (mmseg, "swin/swin-tiny-patch4-window7-in1k-pre_upernet_8xb2-160k_ade20k-512x512.py"),
}
# Stock configs spell these defaults out.
DEFAULTS = dict(ignore_iof_thr=-1, neg_pos_ub=-1, debug=False, backend_args=None, pretrained=None)
STOCK_TYPES = {"FastRoIExtractor": "SingleRoIExtractor", "FastUPerHead": "UPerHead"}


def recipe(name):
    return load_config(find_config(name))


def stock(name):
    library, path = STOCK[name]
    return Config.fromfile(Path(library.__file__).parent / ".mim" / "configs" / path)


def comparable(value):
    if isinstance(value, dict):
        return {k: comparable(v) for k, v in value.items() if DEFAULTS.get(k, ...) != v}
    if isinstance(value, list | tuple):
        return [comparable(item) for item in value]
    return STOCK_TYPES.get(value, value)


@pytest.mark.parametrize("name", STOCK)
def test_models_are_stock_but_for_the_papers_changes(name):
    ours, expected = recipe(name).model, stock(name).model
    assert ours.pop("backbone").drop_path_rate == (0.3 if name == UPERNET else 0.2)
    del expected.backbone
    if name == CASCADE:
        expected.neck.in_channels = [96, 192, 384, 768]
        for head in expected.roi_head.bbox_head:
            head.update(type="ConvFCBBoxHead", num_shared_convs=4, num_shared_fcs=1)
            head.update(conv_out_channels=256, norm_cfg=dict(type="SyncBN", requires_grad=True))
            head.update(reg_class_agnostic=False, reg_decoded_bbox=True)
            head.loss_bbox = dict(type="GIoULoss", loss_weight=10)
    assert comparable(ours) == comparable(expected)


@pytest.mark.parametrize("name", STOCK)
def test_training_is_the_papers(name):
    ours, expected = recipe(name), stock(UPERNET if name == UPERNET else MASK_RCNN)
    pipeline = expected.train_dataloader.dataset.pipeline
    if name == UPERNET:
        del pipeline[1]["reduce_zero_label"]  # the dataset says it
    else:
        expected.param_scheduler[0].end = 500  # mmdet warms up for twice as long as the authors
    assert comparable(ours.train_dataloader.dataset.pipeline) == comparable(pipeline)
    assert ours.test_dataloader.dataset.pipeline[1] == expected.test_dataloader.dataset.pipeline[1]
    assert ours.param_scheduler == expected.param_scheduler
    assert ours.train_cfg == expected.train_cfg
    assert ours.optim_wrapper.optimizer == dict(expected.optim_wrapper.optimizer, fused=True)
    assert ours.optim_wrapper.paramwise_cfg == expected.optim_wrapper.paramwise_cfg


@pytest.mark.parametrize(("name", "millions"), [(MASK_RCNN, 48), (CASCADE, 86), (UPERNET, 60)])
def test_parameter_counts_and_weight_decay(name, millions):
    cfg = recipe(name)
    init_default_scope(cfg.default_scope)
    model = MODELS.build(cfg.model)
    assert round(sum(p.numel() for p in model.parameters()) / 1e6) == millions
    groups = build_optim_wrapper(model, cfg.optim_wrapper).optimizer.param_groups
    assert len(groups) <= 3
    decay = {id(p): group["weight_decay"] for group in groups for p in group["params"]}
    for key, parameter in model.named_parameters():
        exempt = "norm" in key or "relative_position_bias_table" in key
        assert decay[id(parameter)] == (0 if exempt else cfg.optim_wrapper.optimizer.weight_decay)


def rates(cfg, iterations):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=cfg.optim_wrapper.optimizer.lr)
    wrapper = OptimWrapper(optimizer)
    schedulers = [PARAM_SCHEDULERS.build({**s, "optimizer": wrapper}) for s in cfg.param_scheduler]
    for _ in range(iterations):
        yield optimizer.param_groups[0]["lr"]
        optimizer.step()
        for scheduler in schedulers:
            scheduler.step()


def test_the_recipes_batch_is_kept_by_accumulation():
    cfg = recipe(UPERNET)
    assert fit_schedule(cfg, 20_210).startswith("160000 steps of 16 images in 8 passes")
    assert (cfg.train_dataloader.batch_size, cfg.optim_wrapper.accumulative_counts) == (2, 8)
    assert (cfg.train_cfg.max_iters, cfg.train_cfg.val_interval) == (8 * 160_000, 8 * 16_000)
    assert [(s.begin, s.end) for s in cfg.param_scheduler] == [(0, 12_000), (12_000, 1_280_000)]
    assert cfg.optim_wrapper.optimizer.lr == 6e-5


def test_epochs_rescale_decay_and_warm_up():
    cfg = recipe(MASK_RCNN)
    fit_schedule(cfg, 400, batch_size=4, epochs=12)
    warm_up, decay = cfg.param_scheduler
    assert (cfg.train_cfg.max_epochs, decay.milestones, decay.end) == (12, [9, 11], 12)
    assert warm_up.end == 120 * 2
    assert cfg.optim_wrapper.optimizer.lr == pytest.approx(5e-5)


def test_iters_rescale_a_detectors_schedule():
    cfg = recipe(MASK_RCNN)
    fit_schedule(cfg, 400, batch_size=2, lr=1e-3, iters=3600)
    lr = list(rates(cfg, 3600))
    assert [lr[i] for i in (0, 359, 2699, 2700, 3300)] == pytest.approx(
        [1e-6, 1e-3, 1e-3, 1e-4, 1e-5]
    )
    assert cfg.train_cfg.val_interval == cfg.default_hooks.checkpoint.interval == 100


@pytest.mark.parametrize("name", [MASK_RCNN, UPERNET])
@pytest.mark.parametrize("steps", [1, 2, 10, 19, 20, 300])
def test_a_run_of_any_length_reaches_about_its_learning_rate(name, steps):
    cfg = recipe(name)
    fit_schedule(cfg, 50, batch_size=2, lr=0.01, iters=steps)
    assert max(rates(cfg, steps)) == pytest.approx(0.01)


@pytest.mark.parametrize("name", [MASK_RCNN, UPERNET])
@pytest.mark.parametrize("flags", [{}, dict(epochs=3, batch_size=6), dict(iters=77, lr=0.1)])
def test_fitting_a_fitted_config_changes_nothing(name, flags):
    cfg = recipe(name)
    fit_schedule(cfg, 123, **flags)
    fitted = cfg.to_dict()
    for again in (flags, {}):
        fit_schedule(cfg, 123, **again)
        assert cfg.to_dict() == fitted


def test_image_size_rescales_every_size():
    detector, segmentor = recipe(MASK_RCNN), recipe(UPERNET)
    fit_image_size(detector, 320)
    plain, zoomed = detector.train_dataloader.dataset.pipeline[3].transforms
    assert plain[0].scales[::10] == zoomed[2].scales[::10] == [(115, 320), (192, 320)]
    assert zoomed[1].crop_size == (92, 144)
    assert detector.test_dataloader.dataset.pipeline[1].scale == (320, 192)
    fit_image_size(segmentor, 256)
    resize, crop = segmentor.train_dataloader.dataset.pipeline[2:4]
    assert (resize.scale, resize.ratio_range) == ((1024, 256), (0.5, 2.0))
    assert crop.crop_size == segmentor.model.data_preprocessor.size == (256, 256)
    assert segmentor.val_dataloader.dataset.pipeline[1].scale == (1024, 256)


def test_users_text_survives_a_written_config():
    names = ["{{$HOME:x}}", "{{ fileDirname }}", "'{{_base_.a}}", "{{{{", 'a"\\\n', "梨 " * 80]
    Path("config.py").write_text(RunConfig(dict(names=names)).pretty_text, encoding="utf-8")
    assert Config.fromfile("config.py").names == names
