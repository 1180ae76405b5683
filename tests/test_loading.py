"""Whole models from other people's checkpoints: `--load-from` and `test`."""

import json
from pathlib import Path

import pytest
import timm
import torch
from helpers import randomised
from mmdet.models.backbones.swin import swin_converter
from mmengine.config import Config
from mmengine.registry import MODELS, DefaultScope
from mmengine.runner import Runner

from swin_mm.cli import main
from swin_mm.engine.config import find_config, nested_dicts
from swin_mm.engine.loading import load_model, open_checkpoint
from swin_mm.errors import UserError

MASK_RCNN, UPERNET = "mask_rcnn_swin_t_coco", "upernet_swin_t_ade20k"
SIZE = dict(embed_dims=8, depths=[1, 1, 1, 1], num_heads=[1, 2, 4, 8])
WIDTHS = [8, 16, 32, 64]
NARROW = {
    MASK_RCNN: {
        "neck.in_channels": WIDTHS,
        "roi_head.bbox_head.fc_out_channels": 8,
        "roi_head.mask_head.conv_out_channels": 8,
    },
    UPERNET: {
        "decode_head.in_channels": WIDTHS,
        "decode_head.channels": 8,
        "auxiliary_head.in_channels": 32,
    },
}
PER_CLASS = {
    MASK_RCNN: [
        "roi_head.bbox_head.fc_cls",
        "roi_head.bbox_head.fc_reg",
        "roi_head.mask_head.conv_logits",
    ],
    UPERNET: ["decode_head.conv_seg", "auxiliary_head.conv_seg"],
}


def config(recipe, classes=3, **backbone):
    cfg = Config.fromfile(find_config(recipe))
    cfg.merge_from_dict({f"model.{key}": value for key, value in NARROW[recipe].items()})
    cfg.model.backbone.update(SIZE | backbone, init_cfg=None)
    for part in nested_dicts(cfg.model):
        if "num_classes" in part:
            part["num_classes"] = classes
    return cfg


def build(recipe, classes=3, **backbone):
    cfg = config(recipe, classes, **backbone)
    with DefaultScope.overwrite_default_scope(cfg.default_scope):
        return MODELS.build(cfg.model)


def load(model, contents, is_new_run, classes=()):
    torch.save(contents, "saved.pth")
    weights = open_checkpoint("saved.pth")["state_dict"]
    return load_model(model, weights, "saved.pth", is_new_run, classes)


def classifier():
    return timm.models.SwinTransformer(embed_dim=8, depths=SIZE["depths"], num_heads=(1, 2, 4, 8))


@pytest.mark.parametrize("recipe", NARROW)
def test_the_authors_models_load_whole_and_exactly(recipe):
    backbone = {
        key.replace(f"layers.{key[7]}.down", f"layers.{ord(key[7]) - ord('1')}.down"): value
        for key, value in randomised(classifier()).state_dict().items()
        if key.startswith(("layers", "patch"))
    }
    position = torch.randn(1, 8, 56, 56)
    expected = randomised(build(recipe, use_abs_pos_embed=True)).state_dict()
    rest = {k: v for k, v in expected.items() if not k.startswith(("backbone.st", "backbone.p"))}
    authors = rest | {f"backbone.{key}": value for key, value in backbone.items()}
    authors["backbone.absolute_pos_embed"] = position
    meta = {"CLASSES": ("a", "b", "c"), "config": "open('ran', 'w')"}
    torch.save(
        {"meta": meta, "state_dict": authors}, "old.pth", _use_new_zipfile_serialization=False
    )

    checkpoint = open_checkpoint("old.pth")
    assert checkpoint["meta"]["dataset_meta"] == {"classes": ("a", "b", "c")}
    assert "config" not in checkpoint["meta"]
    model = build(recipe, use_abs_pos_embed=True)
    report = load_model(model, checkpoint["state_dict"], "old.pth", is_new_run=False)
    assert report.endswith("tensors from old.pth (Microsoft layout)")
    expected |= swin_converter(backbone) | {"backbone.absolute_pos_embed": position.flatten(2).mT}
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("recipe", NARROW)
@pytest.mark.parametrize(
    ("trained", "classes", "is_replaced"),
    [("abc", "abc", False), (None, "abc", False), (None, "ab", True)]
    + [("abc", classes, True) for classes in ("ab", "xyz", "acb")],
)
def test_only_the_layers_for_other_classes_are_new(recipe, trained, classes, is_replaced):
    source, model = randomised(build(recipe)), build(recipe, len(classes))
    before = {key: value.clone() for key, value in model.state_dict().items()}
    meta = {"dataset_meta": {"classes": list(trained)}} if trained else {}
    report = load(model, {"state_dict": source.state_dict(), "meta": meta}, True, list(classes))
    ending = f"other classes, so these are new: {', '.join(PER_CLASS[recipe])}"
    assert report.endswith(ending if is_replaced else "(OpenMMLab layout)")
    for key, value in model.state_dict().items():
        is_new = is_replaced and key.startswith(tuple(PER_CLASS[recipe]))
        assert torch.equal(value, (before if is_new else source.state_dict())[key]), key


@pytest.mark.parametrize(
    ("options", "note", "cause"),
    [
        (dict(window_size=5), "bias tables resized", "trained with window_size=7"),
        (dict(in_channels=1), "stem adapted", r"is \[8, 3, 4, 4\], not \[8, 1, 4, 4\]"),
        (dict(pretrain_img_size=64), "position resized", "its absolute_pos_embed is"),
        (dict(use_abs_pos_embed=False), "not used: absolute_pos", "also has absolute_pos"),
        (dict(classes=5), "other classes", "another number of classes"),
    ],
)
def test_a_new_run_adapts_what_scoring_refuses(options, note, cause):
    weights = build(UPERNET, use_abs_pos_embed=True).state_dict()
    model = build(UPERNET, **{"use_abs_pos_embed": True} | options)
    assert note in load(model, weights, is_new_run=True)
    with pytest.raises(UserError, match=rf"saved\.pth does not fit this config's model.*{cause}"):
        load(model, weights, is_new_run=False)


def test_another_models_heads_are_named():
    weights, model = build(MASK_RCNN).state_dict(), build(UPERNET)
    report = load(model, weights, is_new_run=True)
    assert report.endswith("not used: neck, rpn_head, roi_head; new: decode_head, auxiliary_head")
    with pytest.raises(UserError, match="it has no decode_head, auxiliary_head"):
        load(model, weights, is_new_run=False)


@pytest.mark.parametrize(
    "meta", [None, "text", {"format_version": "x"}, {"dataset_meta": 3}, {"CLASSES": [None]}]
)
def test_meta_of_no_use_is_ignored(meta):
    torch.save({"state_dict": {"neck.weight": torch.zeros(1)}, "meta": meta}, "saved.pth")
    assert "dataset_meta" not in open_checkpoint("saved.pth")["meta"]


def test_a_classifier_starts_a_run_but_cannot_be_scored(stripes, capsys):
    source = randomised(classifier())
    torch.save(source.state_dict(), "timm.pth")
    config(UPERNET).dump("small.py")
    flags = (
        "--iters 1 --lr 1e-12 --batch-size 2 --image-size 64 --work-dir run --load-from timm.pth"
    )
    workers = [f"{stage}_dataloader.num_workers=0" for stage in ("train", "val")]
    data = ["--data", str(stripes)]
    assert main(["train", "small.py", *data, *flags.split(), "--cfg-options", *workers]) == 0
    assert "(timm layout); it holds only a backbone; new: " in capsys.readouterr().out
    trained = open_checkpoint("run/last.pth")["state_dict"]
    torch.testing.assert_close(
        trained["backbone.patch_embed.norm.bias"], source.patch_embed.norm.bias
    )

    assert main(["test", "small.py", "timm.pth", *data]) == 1
    assert "timm.pth holds only a backbone" in capsys.readouterr().err


def test_a_stock_runners_checkpoint_gets_the_stock_runners_scores(stripes):
    cfg = config(UPERNET)
    cfg.dump("small.py")
    del cfg.model.backbone.arch
    cfg.model.backbone.type, cfg.model.decode_head.type = "SwinTransformer", "UPerHead"
    loaders = {}
    for stage in ("train", "val"):
        dataset = dict(
            type="BaseSegDataset",
            metainfo=dict(classes=("left", "middle", "right")),
            data_root=str(stripes),
            data_prefix=dict(img_path=f"images/{stage}", seg_map_path=f"masks/{stage}"),
            pipeline=[
                dict(type="LoadImageFromFile"),
                dict(type="LoadAnnotations"),
                dict(type="PackSegInputs"),
            ],
        )
        sampler = dict(type="DefaultSampler")
        loaders[f"{stage}_dataloader"] = dict(dataset=dataset, sampler=sampler, batch_size=2)
    cfg.model.data_preprocessor.size = (40, 60)
    runner = Runner(
        cfg.model,
        "stock",
        **loaders,
        train_cfg=dict(by_epoch=True, max_epochs=8, val_interval=8),
        val_cfg={},
        val_evaluator=dict(type="IoUMetric"),
        optim_wrapper=dict(optimizer=dict(type="AdamW", lr=0.01)),
        default_hooks=dict(checkpoint=dict(type="CheckpointHook", interval=8)),
        default_scope="mmseg",
        randomness=dict(seed=0),
        experiment_name="stock_checkpoint",
        cfg=Config(dict(work_dir="stock")),
    )
    runner.train()
    expected = runner.val()
    assert "builtins.getattr" in torch.serialization.get_unsafe_globals_in_checkpoint(
        "stock/epoch_8.pth"
    )

    # The stock run did not resize its images.
    steps = Config.fromfile("small.py").test_dataloader.dataset.pipeline
    resize = next(index for index, step in enumerate(steps) if "Resize" in step.type)
    options = [f"test_dataloader.dataset.pipeline.{resize}.scale=(60,40)"]
    flags = ["--data", str(stripes), "--work-dir", "scored", "--cfg-options", *options]
    assert main(["test", "small.py", "stock/epoch_8.pth", *flags]) == 0
    scores = json.loads(Path("scored/metrics.json").read_text())
    assert scores["mIoU"] == pytest.approx(expected["mIoU"], abs=0.1)
    assert scores["mIoU"] > 34
