# ruff: noqa: E402
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import backbone_pair, randomised
from mmdet.apis import inference_detector
from mmdet.structures import DetDataSample
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODELS, DefaultScope
from mmseg.structures import SegDataSample
from PIL import Image
from small_models import small_config
from tiny_runs import CASCADE, MASK_RCNN, UPERNET
from torch import nn

for library in ("onnx", "onnxruntime", "onnxscript"):
    pytest.importorskip(library)

import onnx
import onnxruntime

from swin_mm import SwinBackbone
from swin_mm.cli import main
from swin_mm.engine import export
from swin_mm.engine.config import nested_dicts
from swin_mm.engine.export import check
from swin_mm.engine.export.model import to_onnx
from swin_mm.engine.fit_heads import remove_mask_head, set_class_count
from swin_mm.engine.fit_image_size import fit_image_size
from swin_mm.engine.trained import load_trained
from swin_mm.errors import UserError

ROOT = Path(__file__).parents[1]
as_stock = runpy.run_path(ROOT / "benchmarks/stock_config.py")["as_stock"]

SIZES = [(224, 224), (517, 333), (800, 1333)]
CLASSES = ["cat", 'a "b" {{c}}\n', "猫"]
TINY = dict(embed_dims=8, depths=(2, 1, 1, 1), num_heads=(1, 2, 2, 4))


def config(recipe, **options):
    cfg = small_config(recipe)
    set_class_count(cfg, len(CLASSES))
    cfg.merge_from_dict({f"model.{key}": value for key, value in options.items()})
    return cfg


def build(cfg):
    """With weights and statistics that tell each layer, class and place from the others."""
    torch.manual_seed(0)
    with DefaultScope.overwrite_default_scope(cfg.default_scope):
        model = revert_sync_batchnorm(MODELS.build(cfg.model))
    randomised(model.backbone).eval()
    for name, tensor in model.state_dict().items():
        if name.endswith(("running_mean", "running_var")):
            tensor += 0.3 * torch.rand_like(tensor)
        elif tensor.ndim > 1 and not name.startswith("backbone"):
            nn.init.normal_(tensor, std=tensor[0].numel() ** -0.5)
    model.eval()
    return model


def save(cfg):
    cfg.dump("config.py")
    facts = dict(classes=CLASSES, palette=[(1, 2, 3), (4, 5, 6), (7, 8, 9)], category_ids=[7, 3, 9])
    torch.save(dict(state_dict=build(cfg).state_dict(), meta=dict(dataset_meta=facts)), "last.pth")


def run_export(*flags, out="model.onnx"):
    return main(["export", "config.py", "last.pth", "--out", out, *flags])


def runner(model, backbone_only=False):
    contents = to_onnx(model, backbone_only, {})
    onnx.checker.check_model(contents, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(contents, options)
    return lambda images: list(map(torch.from_numpy, session.run(None, {"images": images.numpy()})))


@torch.no_grad()
def predict(model, images):
    """`images` are normalised already."""
    size, is_detector = tuple(images.shape[2:]), hasattr(model, "roi_head")
    kind = DetDataSample if is_detector else SegDataSample
    facts = dict(img_shape=size, ori_shape=size, scale_factor=(1.0, 1.0))
    if is_detector:
        margins = [-side % model.data_preprocessor.pad_size_divisor for side in size]
        images = nn.functional.pad(images, (0, margins[1], 0, margins[0]))
    return model.predict(images, [kind(metainfo=facts) for _ in images])


def stock_twin(cfg, model):
    stock = build(as_stock(cfg))
    stock.load_state_dict(model.state_dict())
    return stock


def assert_within_1e3(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)


def assert_same_objects(found, expected):
    boxes, scores, labels, *masks = found
    assert_within_1e3([boxes, scores, labels], [expected.bboxes, expected.scores, expected.labels])
    assert len(masks) == ("masks" in expected)
    if masks:
        assert masks[0].dtype == torch.bool and masks[0].shape == expected.masks.shape
        assert (masks[0] != expected.masks).count_nonzero() <= 3


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        (dict(depths=(2, 2, 2, 2)), SIZES),
        (dict(window_size=12, use_abs_pos_embed=True, qkv_bias=False, qk_scale=0.3), []),
        (dict(window_size=4, patch_size=3, strides=(3, 1, 3, 2), out_indices=(0, 2)), []),
        (dict(in_channels=5, patch_norm=False, act_cfg=dict(type="LeakyReLU"), window_size=1), []),
    ],
)
def test_one_backbone_file_matches_mmdet_at_every_size(options, sizes):
    ours, stock = backbone_pair(**TINY | options)
    if options.get("use_abs_pos_embed"):  # mmdet's table fits one size only
        stock = ours
    stock.eval()
    run = runner(nn.ModuleDict(dict(backbone=ours)), backbone_only=True)
    drawn = [
        (int(torch.randint(1, 4, ())), *torch.randint(1, 120, (2,)).tolist()) for _ in range(5)
    ]
    for count, *size in [*((1, *size) for size in sizes), (1, 1, 1), *drawn]:
        images = torch.randn(count, ours.in_channels, *size)
        with torch.no_grad():
            assert_within_1e3(run(images), list(stock(images)))


@pytest.mark.parametrize(
    ("head", "sizes"),
    [
        ({}, SIZES),
        (dict(align_corners=True, norm_cfg=dict(type="GN", num_groups=4), pool_scales=(2, 5)), []),
        (dict(num_classes=2, out_channels=1, threshold=0.4, act_cfg=dict(type="SiLU")), []),
    ],
)
def test_one_upernet_file_matches_mmseg_at_every_size(head, sizes):
    cfg = config(UPERNET, decode_head=head)
    model = build(cfg)
    run, stock = runner(model), stock_twin(cfg, model)
    for count, *size in [*((1, *size) for size in sizes), (3, 27, 90), (2, 150, 65)]:
        images = torch.randn(count, 3, *size)
        logits, labels = run(images)
        samples = predict(stock, images)
        assert_within_1e3(logits, torch.stack([sample.seg_logits.data for sample in samples]))
        expected = torch.cat([sample.pred_sem_seg.data for sample in samples])
        assert labels.shape == expected.shape
        assert (labels != expected).float().mean() < 1e-4


@pytest.mark.parametrize("recipe", [MASK_RCNN, CASCADE])
def test_one_detector_file_matches_mmdet_at_every_size(recipe):
    cfg = config(recipe)
    model = build(cfg)
    run, stock = runner(model), stock_twin(cfg, model)
    for size in [*SIZES, (5, 70)]:
        images = torch.randn(1, 3, *size)
        expected = predict(stock, images)[0].pred_instances
        assert 0 < expected.masks.count_nonzero() < expected.masks.numel()
        assert_same_objects(run(images), expected)


@pytest.mark.parametrize(
    ("recipe", "changes"),
    [
        (MASK_RCNN, "no masks"),
        (CASCADE, "no masks"),
        (CASCADE, dict(reg_class_agnostic=True, mask_thr_binary=0.2, pad_size_divisor=1)),
        (MASK_RCNN, dict(sampling_ratio=2, nms_pre=-1, score_thr=0.2, min_bbox_size=8)),
        (MASK_RCNN, dict(nms=dict(type="nms", iou_threshold=0.3, class_agnostic=True))),
    ],
)
def test_other_detector_settings_match_mmdet(recipe, changes):
    cfg = config(recipe)
    if changes == "no masks":
        remove_mask_head(cfg)
    else:
        for part in nested_dicts(cfg.model):
            part.update({key: changes[key] for key in part.keys() & changes})
    model, images = build(cfg), torch.randn(1, 3, 131, 201)
    expected = predict(stock_twin(cfg, model), images)[0].pred_instances
    assert len(expected)
    assert_same_objects(runner(model)(images), expected)


@pytest.mark.parametrize("option", ["rcnn.score_thr", "rpn.min_bbox_size"])
def test_an_image_with_no_objects_or_no_proposals_gives_empty_outputs(option):
    run = runner(build(config(CASCADE, **{f"test_cfg.{option}": 1000})))
    shapes = [tuple(output.shape) for output in run(torch.randn(1, 3, 40, 50))]
    assert shapes == [(0, 4), (0,), (0,), (0, 40, 50)]


def documented_examples():
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.DOTALL)


def save_photo():
    pixels = np.random.default_rng(0).integers(256, size=(75, 110, 3), dtype=np.uint8)
    Image.fromarray(pixels).save("photo.jpg")


def test_the_documented_detector_example_finds_mmdets_objects(capsys):
    cfg = config(MASK_RCNN)
    fit_image_size(cfg, 200)
    save(cfg)
    assert run_export() == 0
    assert "10 of 10 objects agree" in capsys.readouterr().out

    save_photo()
    prepare, detect, _ = documented_examples()
    exec(prepare + detect, names := {})
    trained = load_trained("config.py", "last.pth")
    trained.model.cfg = trained.cfg
    with DefaultScope.overwrite_default_scope("mmdet"):
        expected = inference_detector(trained.model, "photo.jpg").pred_instances
    found = [torch.from_numpy(names[name]) for name in ("boxes", "scores", "labels")]
    assert_within_1e3(found, [expected.bboxes, expected.scores, expected.labels])
    assert names["meta"] == {
        "channel_order": "RGB",
        "mean": [123.675, 116.28, 103.53],
        "std": [58.395, 57.12, 57.375],
        "scale": [200, 120],
        "keep_ratio": True,
        "classes": CLASSES,
        "palette": [[1, 2, 3], [4, 5, 6], [7, 8, 9]],
        "category_ids": [7, 3, 9],
    }


def test_the_documented_upernet_example_paints_the_photo():
    cfg = config(UPERNET)
    fit_image_size(cfg, 64)
    save(cfg)
    assert run_export() == 0
    save_photo()
    prepare, _, paint = documented_examples()
    exec(prepare + paint, {})
    with Image.open("labels.png") as picture:
        assert picture.size == (110, 75)
        assert {colour for _, colour in picture.getcolors()} <= {(1, 2, 3), (4, 5, 6), (7, 8, 9)}


def test_an_unsupported_model_still_exports_its_backbone(capsys):
    save(config("atss_swin_t_coco"))
    assert run_export() == 1
    assert re.search("config.py.* is ATSS.*--backbone-only", capsys.readouterr().err)
    assert not list(Path().glob("*.onnx*"))

    assert run_export("--backbone-only", out="new/backbone.onnx") == 0
    written = onnx.load("new/backbone.onnx")
    assert [output.name for output in written.graph.output] == ["stage1", "stage2", "stage3"]
    assert "classes" not in {entry.key for entry in written.metadata_props}


@pytest.mark.parametrize(
    ("recipe", "options", "message"),
    [
        (MASK_RCNN, {"test_cfg.rcnn.nms.type": "soft_nms"}, "model.roi_head .*plain NMS"),
        (MASK_RCNN, {"neck.type": "PAFPN"}, "model.neck is PAFPN"),
        (MASK_RCNN, {"neck.type": "GlobalAttentionFPN"}, "model.neck is GlobalAttentionFPN"),
        (MASK_RCNN, {"neck.conv_cfg": dict(type="ConvWS")}, r"convs.0.conv is ConvWS2d"),
        (UPERNET, {"test_cfg.mode": "slide"}, "sliding windows"),
        (UPERNET, {"backbone.act_cfg": dict(type="Tanh")}, r"ffn.layers.0.1 is Tanh, [^-]*$"),
    ],
)
def test_a_part_that_cannot_be_exported_is_named(recipe, options, message):
    with pytest.raises(UserError, match=message):
        to_onnx(build(config(recipe, **options)), False, {})


@pytest.mark.parametrize(
    ("recipe", "layer"),
    [
        (UPERNET, "decode_head.conv_seg"),
        (MASK_RCNN, "roi_head.bbox_head.fc_cls"),
        (MASK_RCNN, "roi_head.bbox_head.fc_reg"),
        (MASK_RCNN, "roi_head.mask_head.conv_logits"),
    ],
)
def test_the_check_sees_a_wrong_layer_even_if_no_score_passes_the_threshold(recipe, layer):
    model = build(config(recipe, **{"test_cfg.rcnn.score_thr": 1} if recipe == MASK_RCNN else {}))
    contents = to_onnx(model, False, dict(channel_order="RGB", **_normalisation(model)))
    assert list(check.check_file(contents, model, [(1, 40, 60)]))
    model.get_submodule(layer).weight.data *= 1.1
    model.get_submodule(layer).bias.data += 0.1
    with pytest.raises(UserError, match="disagree at 1x3x40x60"):
        list(check.check_file(contents, model, [(1, 40, 60)]))


def _normalisation(model):
    return {
        key: getattr(model.data_preprocessor, key).flatten().tolist() for key in ("mean", "std")
    }


@pytest.mark.parametrize("mishap", ["other results", "unloadable", "full disk", "Ctrl-C"])
def test_a_failure_leaves_the_old_file_and_nothing_else(mishap, monkeypatch, capsys):
    def fail(_):
        raise KeyboardInterrupt if mishap == "Ctrl-C" else OSError(28, "No space left on device")

    save(config(UPERNET))
    Path("model.onnx").write_text("old")
    if mishap == "other results":
        monkeypatch.setattr(SwinBackbone, "forward", lambda _, images: [images] * 4)
    elif mishap == "unloadable":
        monkeypatch.setattr("swin_mm.engine.export.model.to_onnx", lambda *_: b"not a model")
    else:
        monkeypatch.setattr(check, "check_file", lambda *_: [])
        monkeypatch.setattr("os.fsync", fail)
    assert run_export("--backbone-only") != 0
    assert ("model.onnx was not written" in capsys.readouterr().err) == (mishap != "Ctrl-C")
    assert [path.read_text() for path in Path().glob("*.onnx*")] == ["old"]


def test_out_cannot_name_the_checkpoint(capsys):
    assert run_export(out="last.pth") == 1
    assert "ends in .onnx" in capsys.readouterr().err


@pytest.mark.parametrize("python", [(3, 14), (3, 15)])
def test_missing_libraries_are_explained(python, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with monkeypatch.context() as patch, pytest.raises(UserError) as raised:
        patch.setattr(sys, "version_info", python)
        export.export_model("config.py", Path("last.pth"), Path("model.onnx"), report=print)
    assert re.search(r"needs onnxruntime.*\[export\].*Python 3.14", str(raised.value))
    assert ("no build" in str(raised.value)) == (python == (3, 15))
