"""The configs against the stock ones, and how flags rescale them."""

import subprocess
import sys
from functools import cache
from pathlib import Path

import mmdet
import mmseg
import pytest
import torch
from mmengine.config import Config
from mmengine.optim import OptimWrapper, build_optim_wrapper
from mmengine.registry import MODELS, PARAM_SCHEDULERS, init_default_scope

from swin_mm.cli import main
from swin_mm.engine.config import RECIPES, RunConfig, find_config, load_config
from swin_mm.engine.fit_image_size import fit_image_size
from swin_mm.engine.fit_schedule import fit_schedule
from swin_mm.engine.flops import count_costs
from swin_mm.engine.published import PUBLISHED

MASK_RCNN, CASCADE, ATSS, SPARSE, HTCPP, UPERNET = (
    "mask_rcnn_swin_t_coco",
    "cascade_swin_t_coco",
    "atss_swin_t_coco",
    "sparse_rcnn_swin_t_coco",
    "htcpp_swin_b_coco",
    "upernet_swin_t_ade20k",
)
# By the first word of a recipe's name.
STOCK = {
    "mask": (mmdet, "swin/mask-rcnn_swin-t-p4-w7_fpn_ms-crop-3x_coco.py"),
    "cascade": (mmdet, "cascade_rcnn/cascade-mask-rcnn_r50_fpn_1x_coco.py"),
    "atss": (mmdet, "atss/atss_r50_fpn_1x_coco.py"),
    "sparse": (mmdet, "sparse_rcnn/sparse-rcnn_r50_fpn_300-proposals_crop-ms-480-800-3x_coco.py"),
    "htcpp": (mmdet, "htc/htc_r50_fpn_1x_coco.py"),
    "upernet": (
        mmseg,
        "swin/swin-tiny-patch4-window7-in1k-pre_upernet_8xb2-160k_ade20k-512x512.py",
    ),
    "ade20k_640": (mmseg, "_base_/datasets/ade20k_640x640.py"),
}
SIZES = {"t": ("tiny", 96), "s": ("small", 96), "b": ("base", 128), "l": ("large", 192)}
CROP_640 = ("upernet_swin_b_ade20k", "upernet_swin_l_ade20k")
# Stock configs spell these defaults out.
DEFAULTS = dict(
    ignore_iof_thr=-1,
    neg_pos_ub=-1,
    debug=False,
    backend_args=None,
    pretrained=None,
    match_low_quality=True,
    start_level=0,
    with_conv_res=True,
    with_mask=False,
    conv_cfg=dict(type="FastConv2d"),  # ours for the default, with the same values
)
STOCK_TYPES = {
    "FastFPN": "FPN",
    "FastRPNHead": "RPNHead",
    "FastMaxIoUAssigner": "MaxIoUAssigner",
    "FastRandomSampler": "RandomSampler",
    "FastStandardRoIHead": "StandardRoIHead",
    "FastCascadeRoIHead": "CascadeRoIHead",
    "FastBBoxHead": "ConvFCBBoxHead",
    "FastShared2FCBBoxHead": "Shared2FCBBoxHead",
    "FastRoIExtractor": "SingleRoIExtractor",
    "FastMaskHead": "FCNMaskHead",
    "FastHTCMaskHead": "HTCMaskHead",
    "FastUPerHead": "UPerHead",
    "FastFCNHead": "FCNHead",
    "FastEncoderDecoder": "EncoderDecoder",
    "FastSegCrop": "RandomCrop",
    "FastSegDistortion": "PhotoMetricDistortion",
    "SoftNMSBBoxHead": "ConvFCBBoxHead",
}


@cache
def loaded(name):
    return load_config(find_config(name))


def recipe(name):
    return RunConfig(loaded(name).to_dict())


def stock(family):
    library, path = STOCK[family]
    return Config.fromfile(Path(library.__file__).parent / ".mim" / "configs" / path)


def family_and_size(name):
    return name.split("_")[0], SIZES[name.partition("_swin_")[2][0]]


def comparable(value):
    if isinstance(value, dict):
        return {k: comparable(v) for k, v in value.items() if DEFAULTS.get(k, ...) != v}
    if isinstance(value, list | tuple):
        return [comparable(item) for item in value]
    return STOCK_TYPES.get(value, value)


@pytest.mark.parametrize("name", PUBLISHED)
def test_models_are_stock_but_for_the_papers_changes(name):
    family, (arch, width) = family_and_size(name)
    ours, expected = recipe(name).model, stock(family).model
    backbone = ours.pop("backbone")
    del expected.backbone
    weights = "in22k" if family == "htcpp" or name in CROP_640 else "in1k"
    assert backbone.arch == arch
    assert backbone.init_cfg.checkpoint == f"hf://timm/swin_{arch}_patch4_window7_224.ms_{weights}"
    assert backbone.init_cfg.final_norm is False
    is_deeper = family == "upernet" or name == "cascade_swin_b_coco"
    assert backbone.drop_path_rate == (0.3 if is_deeper else 0.2)

    widths = [width, 2 * width, 4 * width, 8 * width]
    if family == "upernet":
        expected.decode_head.in_channels, expected.auxiliary_head.in_channels = widths, widths[2]
        expected.data_preprocessor.size = (640, 640) if name in CROP_640 else (512, 512)
    else:
        expected.neck.in_channels = widths[expected.neck.pop("start_level", 0) :]
    if family == "sparse":
        del expected.neck.add_extra_convs  # it has no extra levels
    if family in ("cascade", "htcpp"):
        for head in expected.roi_head.bbox_head:
            head.update(type="ConvFCBBoxHead", num_shared_convs=4, num_shared_fcs=1)
            head.update(conv_out_channels=256, norm_cfg=dict(type="SyncBN", requires_grad=True))
            head.update(reg_class_agnostic=family == "htcpp", reg_decoded_bbox=True)
            head.loss_bbox = dict(type="GIoULoss", loss_weight=10)
    if family == "htcpp":
        expected.data_preprocessor.pad_mask = True
        expected.neck.update(type="GlobalAttentionFPN", drop_path_rate=0.2)
        expected.test_cfg.rcnn.nms.update(type="soft_nms", method="linear")
    assert comparable(ours) == comparable(expected)


@pytest.mark.parametrize("name", PUBLISHED)
def test_optimizer_and_schedule_are_the_papers(name):
    cfg, (family, _) = recipe(name), family_and_size(name)
    optimizer, (warm_up, decay) = cfg.optim_wrapper.optimizer, cfg.param_scheduler
    assert (optimizer.type, optimizer.betas) == ("AdamW", (0.9, 0.999))
    assert cfg.auto_scale_lr.base_batch_size == 16
    clipping = dict(max_norm=1, norm_type=2) if family == "sparse" else None
    assert cfg.optim_wrapper.get("clip_grad") == clipping
    assert cfg.optim_wrapper.paramwise_cfg == stock("mask").optim_wrapper.paramwise_cfg
    if family == "upernet":
        assert (optimizer.lr, optimizer.weight_decay) == (6e-5, 0.01)
        assert (cfg.train_cfg.max_iters, warm_up.start_factor, warm_up.end) == (160_000, 1e-6, 1500)
        assert (decay.power, decay.eta_min, decay.begin, decay.end) == (1, 0, 1500, 160_000)
    else:
        epochs, milestones = (72, [63, 69]) if family == "htcpp" else (36, [27, 33])
        assert (optimizer.lr, optimizer.weight_decay) == (1e-4, 0.05)
        assert (cfg.train_cfg.max_epochs, warm_up.start_factor, warm_up.end) == (epochs, 1e-3, 500)
        assert (decay.milestones, decay.gamma, decay.end) == (milestones, 0.1, epochs)
    assert not warm_up.by_epoch


@pytest.mark.parametrize("name", PUBLISHED)
def test_augmentation_and_test_sizes_are_the_papers(name):
    cfg, (family, _) = recipe(name), family_and_size(name)
    if family == "htcpp":
        expected = stock(family).train_dataloader.dataset.pipeline
        expected[2:3] = [
            dict(type="BitmapInstaBoost"),
            dict(type="RandomResize", scale=[(1600, 400), (1600, 1400)], keep_ratio=True),
        ]
        test_size = (1600, 1400)
        assert cfg.tta.scales == [(1600, 1000), (1600, 1400), (1800, 1200), (1800, 1600)]
    elif family == "upernet":
        expected = stock("ade20k_640" if name in CROP_640 else family).train_pipeline
        del expected[1]["reduce_zero_label"]  # the dataset says it
        test_size = long, short = (2560, 640) if name in CROP_640 else (2048, 512)
        assert cfg.tta.scales == [(long * r, short * r) for r in (0.5, 0.75, 1, 1.25, 1.5, 1.75)]
    else:
        expected = stock("mask").train_pipeline
        expected[1]["with_mask"] = family in ("mask", "cascade")
        test_size = (1333, 800)
    assert comparable(cfg.train_dataloader.dataset.pipeline) == comparable(expected)
    assert cfg.tta.flip is True
    for loader in (cfg.val_dataloader, cfg.test_dataloader):
        assert loader.dataset.pipeline[1] == dict(type="Resize", scale=test_size, keep_ratio=True)


@pytest.mark.parametrize("name", [MASK_RCNN, CASCADE, ATSS, SPARSE, HTCPP, UPERNET])
def test_only_norms_and_position_terms_escape_weight_decay(name):
    cfg = recipe(name)
    init_default_scope(cfg.default_scope)
    with torch.device("meta"):
        model = MODELS.build(cfg.model)
    groups = build_optim_wrapper(model, cfg.optim_wrapper).optimizer.param_groups
    assert len(groups) <= 3
    decay = {id(p): group["weight_decay"] for group in groups for p in group["params"]}
    for key, parameter in model.named_parameters():
        exempt = "norm" in key or "relative_position_bias_table" in key
        assert decay[id(parameter)] == (0 if exempt else cfg.optim_wrapper.optimizer.weight_decay)


@pytest.mark.parametrize("name", PUBLISHED)
def test_parameters_and_flops_are_the_papers(name):
    _, parts = count_costs(recipe(name))
    parameters, flops, _ = map(sum, zip(*parts.values(), strict=True))
    paper = PUBLISHED[name]
    assert parameters / 1e6 == pytest.approx(paper.million_parameters, abs=1)
    if name != "upernet_swin_l_ade20k":
        assert flops / 1e9 == pytest.approx(paper.giga_flops, rel=0.02)


def test_flops_prints_the_count_beside_the_papers(capsys):
    assert main(["flops", SPARSE]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "total 109.7M parameters 172.4G FLOPs" in lines
    assert "published 110M parameters 172G FLOPs" in lines
    # Per stage: two dynamic 1×1 convolutions on 7×7 RoIs, and attention among 300 proposals.
    unseen = 6 * 2 * (300 * 49 * 256 * 64 + 300 * 300 * 256)
    assert f"leaves out {unseen / 1e9:.1f}G" in lines[-1]
    assert main(["flops", UPERNET, "--shape", "224", "224"]) == 0
    assert "4.5G" in capsys.readouterr().out.splitlines()[1]  # the paper's Swin-T classifier


def test_list_shows_every_recipe_without_loading_the_stack():
    program = "import sys, swin_mm.cli as c; c.main(['list']); print(*sys.modules)"
    *lines, modules = subprocess.check_output([sys.executable, "-c", program]).decode().splitlines()
    assert not {"torch", "mmengine", "numpy"} & set(modules.split())
    listed = {line.split()[0] for line in lines if "_swin_" in line}
    assert listed == {path.stem for path in RECIPES.glob("*.py")}
    assert "paper's" in lines[0]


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
    assert cfg.train_dataloader.batch_size == 2
    assert (cfg.train_cfg.max_iters, cfg.train_cfg.val_interval) == (160_000, 16_000)
    assert [(s.begin, s.end) for s in cfg.param_scheduler] == [(0, 1500), (1500, 160_000)]
    assert cfg.optim_wrapper.optimizer.lr == 6e-5


def test_epochs_rescale_decay_and_warm_up():
    cfg = recipe(MASK_RCNN)
    fit_schedule(cfg, 400, batch_size=4, epochs=12)
    warm_up, decay = cfg.param_scheduler
    assert (cfg.train_cfg.max_epochs, decay.milestones, decay.end) == (12, [9, 11], 12)
    assert warm_up.end == 120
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
    assert detector.tta.scales == [(256, 154), (320, 192), (384, 230)]
    fit_image_size(segmentor, 256)
    assert segmentor.tta.scales[::5] == [(512, 128), (1792, 448)]
    resize, crop = segmentor.train_dataloader.dataset.pipeline[2:4]
    assert (resize.scale, resize.ratio_range) == ((1024, 256), (0.5, 2.0))
    assert crop.crop_size == segmentor.model.data_preprocessor.size == (256, 256)
    assert segmentor.val_dataloader.dataset.pipeline[1].scale == (1024, 256)


def test_users_text_survives_a_written_config():
    names = ["{{$HOME:x}}", "{{ fileDirname }}", "'{{_base_.a}}", "{{{{", 'a"\\\n', "梨 " * 80]
    Path("config.py").write_text(RunConfig(dict(names=names)).pretty_text, encoding="utf-8")
    assert Config.fromfile("config.py").names == names
