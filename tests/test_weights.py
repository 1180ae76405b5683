"""Every library's weights in the backbone, against that library's own features."""

import random

import pytest
import safetensors.torch
import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers
from helpers import assert_close, randomised
from mmdet.models import SwinTransformer as MmdetSwin
from mmdet.models.backbones.swin import swin_converter
from mmengine.config import ConfigDict
from mmseg.models import SwinTransformer as MmsegSwin

from swin_mm import SwinBackbone
from swin_mm.errors import UserError
from swin_mm.weights.loading import load_pretrained

DEPTHS, HEADS = (2, 2, 2, 2), (1, 2, 4, 8)
SMALL = dict(embed_dims=8, depths=DEPTHS, num_heads=HEADS)
TIMM = dict(img_size=448, embed_dim=8, depths=DEPTHS, num_heads=HEADS)
TRANSFORMERS = dict(embed_dim=8, depths=list(DEPTHS), num_heads=list(HEADS))
TABLE = "stages.1.blocks.0.attn.w_msa.relative_position_bias_table"
# Classifiers agree with detection backbones only where every map is whole windows, and several.
IMAGES = torch.randn(1, 3, 448, 448, generator=torch.Generator().manual_seed(0))
ODD_IMAGES = IMAGES[..., :101, :70]


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def classifier():
    """A random timm model, saved as timm.safetensors."""
    model = randomised(timm.models.SwinTransformer(**TIMM)).eval()
    safetensors.torch.save_file(model.state_dict(), "timm.safetensors")
    return model


@pytest.fixture
def microsoft(classifier):
    """The same weights under Microsoft's names, with the buffers that its files hold."""
    weights = dict(classifier.state_dict())
    for stage in range(3):
        for name in ("norm.weight", "norm.bias", "reduction.weight"):
            merge = weights.pop(f"layers.{stage + 1}.downsample.{name}")
            weights[f"layers.{stage}.downsample.{name}"] = merge
    return weights | {
        "layers.0.blocks.1.attn_mask": torch.zeros(64, 49, 49),
        "layers.0.blocks.1.attn.relative_position_index": torch.zeros(49, 49, dtype=torch.long),
    }


def loaded(checkpoint, init=(), **options):
    init_cfg = dict(init, type="Pretrained", checkpoint=checkpoint)
    model = SwinBackbone(**SMALL | options, init_cfg=init_cfg)
    model.init_weights()
    return model.eval()


def saved(contents):
    torch.save(contents, "saved.pth")
    return "saved.pth"


def prefixed(prefix, weights):
    return {prefix + key: value for key, value in weights.items()}


def assert_same_maps(found, expected):
    for stage, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        assert_close(ours, theirs, name=f"stage {stage}")


def assert_same_weights(found, expected):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("hub", "layout"),
    [
        ("hf://timm/swin_tiny_patch4_window7_224.ms_in1k", "timm"),
        ("hf://microsoft/swin-tiny-patch4-window7-224", "transformers"),
    ],
)
def test_hub_weights_give_the_features_of_transformers_copy(hub, layout):
    ours = SwinBackbone().eval()
    assert load_pretrained(ours, hub, final_norm=False) == (
        f"Loaded 169 of 177 backbone tensors from {hub} ({layout} layout); "
        "new: norm0, norm1, norm2, norm3"
    )
    oracle = transformers.SwinBackbone.from_pretrained(
        "microsoft/swin-tiny-patch4-window7-224", out_indices=[1, 2, 3, 4]
    )
    assert_same_maps(ours(ODD_IMAGES), oracle(ODD_IMAGES).feature_maps)


def test_timms_hub_weights_give_timms_features():
    name = "swin_tiny_patch4_window7_224.ms_in1k"
    oracle = timm.create_model(name, pretrained=True, img_size=448).eval()
    ours = loaded(f"hf://timm/{name}", **dict.fromkeys(SMALL))
    assert_close(ours(IMAGES)[3], oracle.forward_features(IMAGES).permute(0, 3, 1, 2))


def test_timm_classifier(classifier):
    expected = classifier.forward_features(IMAGES).permute(0, 3, 1, 2)
    assert_close(loaded("timm.safetensors")(IMAGES)[3], expected)


def test_timm_features_only():
    oracle = timm.create_model("swin_tiny_patch4_window7_224", features_only=True, **TIMM)
    oracle = randomised(oracle).eval()
    expected = [F.layer_norm(x, x.shape[-1:]).permute(0, 3, 1, 2) for x in oracle(IMAGES)]
    assert_same_maps(loaded(saved(oracle.state_dict()))(IMAGES), expected)


def test_torchvision():
    oracle = torchvision.models.SwinTransformer([4, 4], 8, list(DEPTHS), list(HEADS), [7, 7])
    oracle = randomised(oracle).eval()
    images = IMAGES[..., :260, :300]
    expected = oracle.permute(oracle.norm(oracle.features(images)))
    assert_close(loaded(saved(oracle.state_dict()))(images)[3], expected)


@pytest.mark.parametrize("kind", ["SwinModel", "SwinForImageClassification", "SwinBackbone"])
@pytest.mark.parametrize("is_live", [False, True])
def test_transformers(kind, is_live):
    config = transformers.SwinConfig(
        **TRANSFORMERS, image_size=448, use_absolute_embeddings=True, out_indices=[1, 2, 3, 4]
    )
    oracle = randomised(getattr(transformers, kind)(config)).eval()
    oracle.save_pretrained("folder")
    source = saved(oracle.state_dict()) if is_live else "folder"
    maps = loaded(source, use_abs_pos_embed=True, pretrain_img_size=448)(IMAGES)
    if kind == "SwinBackbone":
        assert_same_maps(maps, oracle(IMAGES).feature_maps)
    else:
        assert_close(maps[3].flatten(2).mT, oracle.base_model(IMAGES).last_hidden_state)


@pytest.mark.parametrize("library", [MmdetSwin, MmsegSwin])
@pytest.mark.parametrize("prefix", ["", "backbone.", "module.backbone."])
def test_openmmlab(library, prefix):
    oracle = randomised(library(**SMALL))
    oracle.eval()
    ours = loaded(saved({"state_dict": prefixed(prefix, oracle.state_dict())}))
    assert_same_maps(ours(ODD_IMAGES), oracle(ODD_IMAGES))


def test_the_authors_detector_gives_what_mmdets_converter_does(microsoft):
    norms = {k: v for k, v in randomised(MmdetSwin(**SMALL)).state_dict().items() if k[0] == "n"}
    weights = {k: v for k, v in microsoft.items() if k.startswith(("layers", "patch"))} | norms
    del weights["layers.0.blocks.1.attn.relative_position_index"]
    oracle = MmdetSwin(**SMALL)
    converted = {k.removeprefix("backbone."): v for k, v in swin_converter(weights).items()}
    oracle.load_state_dict(converted, strict=False)
    oracle.eval()
    whole = prefixed("backbone.", weights) | {"rpn_head.rpn_cls.bias": torch.zeros(3)}
    assert_same_maps(loaded(saved({"state_dict": whole}))(ODD_IMAGES), oracle(ODD_IMAGES))


def test_wrappers_are_seen_through(microsoft):
    expected = loaded("timm.safetensors")
    zeros = {key: value * 0 for key, value in microsoft.items()}
    moby = prefixed("encoder_k.", zeros) | prefixed("encoder.", microsoft)
    for contents in (
        {"model": microsoft},
        {"model": moby | {"queue1": torch.zeros(2)}},
        {"model_state_dict": prefixed("_orig_mod.module.", microsoft)},
        {"net": microsoft, "epoch": 3},
        {"state_dict": prefixed("model.backbone.bottom_up.", microsoft)},
    ):
        assert_same_weights(loaded(saved(contents)), expected)

    source = saved({"student": zeros, "teacher": microsoft})
    with pytest.raises(UserError, match=r"several Swins.*prefix='student\.'"):
        loaded(source)
    assert_same_weights(loaded(source, dict(prefix="teacher")), expected)
    with pytest.raises(UserError, match=r"no Swin Transformer under 'tutor\.'"):
        loaded(source, dict(prefix="tutor"))


@pytest.mark.parametrize("last_norm", ["norm3", "norm"])
def test_mmpretrains_last_norm_is_a_classifiers(last_norm):
    oracle = randomised(MmdetSwin(**SMALL, out_indices=(3,)))
    oracle.eval()
    weights = {k.replace("norm3", last_norm): v for k, v in oracle.state_dict().items()}
    head = {"head.fc.weight": torch.zeros(10, 64)}
    source = saved({"state_dict": prefixed("backbone.", weights) | head})
    assert_close(loaded(source)(ODD_IMAGES)[3], oracle(ODD_IMAGES)[0])
    assert loaded(source, dict(final_norm=False)).norm3.weight.eq(1).all()


@pytest.mark.parametrize("channels", [1, 6])
def test_the_stem_adapts_to_other_channel_counts(classifier, channels):
    rgb = torch.randn(1, 1 if channels == 1 else 3, 50, 50).expand(1, 3, 50, 50)
    images = rgb.repeat(1, 2, 1, 1)[:, :channels]
    adapted = loaded("timm.safetensors", in_channels=channels)
    assert_close(adapted(images)[3], loaded("timm.safetensors")(rgb)[3])


def test_bias_tables_are_resized_as_mmdet_does():
    rng = random.Random(0)
    for old, new in [(7, 12), (12, 7), *(rng.sample(range(1, 15), 2) for _ in range(3))]:
        weights = randomised(MmdetSwin(**SMALL, window_size=old)).state_dict()
        tables = {key: value for key, value in weights.items() if "_index" not in key}
        source = saved(prefixed("backbone.", tables))
        init_cfg = ConfigDict(type="Pretrained", checkpoint=source)
        oracle = MmdetSwin(**SMALL, window_size=new, init_cfg=init_cfg)
        oracle.init_weights()
        assert_close(
            loaded(source, window_size=new).state_dict()[TABLE], oracle.state_dict()[TABLE]
        )


@pytest.mark.parametrize(
    ("grid", "is_flat", "size"),
    [
        ((8, 8), True, (32, 32)),
        ((8, 8), True, (48, 20)),
        ((6, 10), True, (24, 40)),
        ((6, 10), False, (24, 40)),
        ((6, 10), False, (40, 24)),
        ((8, 8), False, (64, 64)),
    ],
)
def test_absolute_position_keeps_its_rows_and_columns(microsoft, grid, is_flat, size):
    table = torch.randn(1, 8, *grid)
    source = saved(microsoft | {"absolute_pos_embed": table.flatten(2).mT if is_flat else table})
    ours = loaded(source, use_abs_pos_embed=True, pretrain_img_size=size)
    expected = F.interpolate(table, (size[0] // 4, size[1] // 4), mode="bicubic")
    assert_close(ours.absolute_pos_embed.data, expected.flatten(2).mT)


def test_an_absolute_position_of_unknown_sides_is_refused(microsoft):
    source = saved(microsoft | {"absolute_pos_embed": torch.zeros(1, 60, 8)})
    with pytest.raises(UserError, match="Set pretrain_img_size"):
        loaded(source, use_abs_pos_embed=True)


def test_the_report_names_what_was_adapted_or_left_out(microsoft):
    source = saved(microsoft | {"absolute_pos_embed": torch.zeros(1, 64, 8)})
    options = dict(depths=(2, 2, 2), out_indices=(2,), window_size=5, in_channels=4)
    assert load_pretrained(SwinBackbone(**SMALL | options), source).split("; ")[1:] == [
        "stem adapted to this channel count",
        "bias tables resized to this window",
        "not used: stages.3, stages.2.downsample, absolute_pos_embed",
        "new: norm2",
    ]


def test_bias_tables_are_left_out_of_a_backbone_without_them(classifier):
    ours = SwinBackbone(**SMALL, relative_position_bias=False)
    assert "its bias tables are not used" in load_pretrained(ours, "timm.safetensors")
    assert torch.equal(ours.norm3.weight, classifier.norm.weight)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (dict(embed_dims=16), r"width 8 and depths \(2, 2, 2, 2\), not a Swin of width 16"),
        (dict(depths=(2, 2, 6, 2)), r"embed_dims=8, depths=\(2, 2, 2, 2\)"),
        (dict(depths=(2, 2, 1, 2)), r"embed_dims=8, depths=\(2, 2, 2, 2\)"),
        (dict(num_heads=(2, 2, 4, 8)), r"bias_table is \[169, 1\], not \[169, 2\]"),
        (dict(mlp_ratio=2), r"is \[32, 8\], not \[16, 8\]"),
        (dict(qkv_bias=False), r"also has .*qkv\.bias"),
        (dict(patch_norm=False), r"also has .*\.norm\.bias"),
    ],
)
def test_another_shape_of_swin_is_refused(classifier, options, cause):
    with pytest.raises(UserError, match=rf"timm\.safetensors does not fit.*{cause}"):
        loaded("timm.safetensors", **options)


@pytest.mark.parametrize("arch", ["small", "base", "large"])
def test_the_wrong_size_is_named(arch):
    with torch.device("meta"):
        shapes = timm.create_model(f"swin_{arch}_patch4_window7_224").state_dict()
        tiny = SwinBackbone()
    source = saved({key: torch.zeros(1).expand(value.shape) for key, value in shapes.items()})
    with pytest.raises(UserError, match=f"holds Swin-{arch[0].upper()}, not Swin-T.*'{arch}'"):
        load_pretrained(tiny, source)


def test_swin_v2_is_named():
    models = torchvision.models.swin_transformer
    for model in (
        timm.models.SwinTransformerV2(**TIMM),
        transformers.Swinv2Model(transformers.Swinv2Config(**TRANSFORMERS)),
        models.SwinTransformer([4, 4], 8, [2], [1], [8, 8], block=models.SwinTransformerBlockV2),
    ):
        with pytest.raises(UserError, match=r"saved\.pth holds a Swin V2"):
            loaded(saved(model.state_dict()))


def test_another_architecture_is_refused():
    with pytest.raises(UserError, match=r"holds no Swin Transformer.*conv1\.weight"):
        loaded(saved({"conv1.weight": torch.zeros(64, 3, 7, 7)}))


def test_any_missing_or_spoilt_tensor_is_refused(microsoft):
    spoilers = (
        lambda value: None,
        lambda value: value[..., :-1],
        lambda value: value.flatten()[0],
        lambda value: value * torch.nan,
        lambda value: value.to(torch.int8),
    )
    rng = random.Random(0)
    ours = SwinBackbone(**SMALL)
    keys = [k for k in microsoft if k[:3] in ("lay", "pat") and k[-4:] not in ("mask", "ndex")]
    for key in ["patch_embed.proj.weight", *rng.sample(keys, 5)]:
        for spoil in spoilers:
            with pytest.raises(UserError, match=r"saved\.pth"):
                load_pretrained(ours, saved(microsoft | {key: spoil(microsoft[key])}))


def test_half_precision_is_widened(microsoft):
    ours = loaded(saved({key: value.half() for key, value in microsoft.items()}), window_size=5)
    assert torch.equal(ours.norm3.weight, microsoft["norm.weight"].half().float())
