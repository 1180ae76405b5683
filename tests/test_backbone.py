"""SwinBackbone against mmdet's, mmseg's and transformers' Swin."""

import copy
import pickle
import random
from pathlib import Path

import mmdet
import mmdet.models
import mmseg
import mmseg.models
import pytest
import torch
from helpers import (
    assert_close,
    assert_same_results,
    outputs_and_gradients,
    randomised,
    relative_error,
)
from helpers import backbone_pair as pair
from mmengine.config import Config
from mmengine.model import ExponentialMovingAverage
from tiny_runs import watching
from torch import nn

from swin_mm import SwinBackbone
from swin_mm.backbone import tuned
from swin_mm.engine.config import nested_dicts
from swin_mm.errors import UserError
from swin_mm.ops import bands, linear, tiles

SMALL = dict(embed_dims=16, depths=(2, 2, 2, 2), num_heads=(1, 2, 4, 8))
TWO_STAGES = dict(embed_dims=16, depths=(2, 1), num_heads=(1, 2), out_indices=(0, 1))
BACKENDS = ["auto", "torch"]


@torch.no_grad()
def assert_same_inference(ours, stock, images):
    stock.eval()
    for found, expected in zip(ours.eval()(images), stock(images), strict=True):
        assert found.is_contiguous()
        assert_close(found, expected)


@pytest.fixture
def many_tiles(monkeypatch):
    """Small images then take the paths that large ones do."""
    monkeypatch.setattr(tiles, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(tiles, "_VALUES_PER_THREAD", 1)
    monkeypatch.setattr(tiles, "_FEWEST_TOKENS", 150)
    monkeypatch.setattr(linear, "_FEWEST_ROWS", 100)
    monkeypatch.setattr(tuned, "_COSTLY_TO_RECOMPUTE", 32)
    monkeypatch.setattr(tuned, "_CHEAP_TO_KEEP", 0)
    monkeypatch.setattr(tuned, "_FEWEST_TOKENS_TO_SKIP", 1)
    monkeypatch.setattr(bands, "_BAND_VALUES_PER_THREAD", 1000)


@pytest.mark.parametrize("window", [7, 12])
def test_swin_t_matches_mmdet_at_800_by_1333(window, device):
    ours, stock = (model.to(device) for model in pair(window_size=window, drop_path_rate=0.0))
    images = torch.randn(1, 3, 800, 1333, device=device)
    assert_same_results(ours, stock, images)
    assert_same_inference(ours, stock, images)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("window", [7, 12])
@pytest.mark.parametrize("size", [(1, 1), (27, 29), (97, 131), (224, 224), (3, 900), (700, 5)])
def test_matches_mmdet_at_awkward_sizes(backend, window, size, device):
    ours, stock = (model.to(device) for model in pair(backend, window_size=window, **SMALL))
    images = torch.randn(2, 3, *size, device=device)
    assert_same_results(ours, stock, images)
    assert_same_inference(ours, stock, images)


@pytest.mark.parametrize("seed", range(20))
def test_matches_mmdet_with_random_options(seed, many_tiles):
    rng = random.Random(seed)
    patch, channels = rng.choice([2, 4, 5]), rng.choice([1, 3, 5])
    options = dict(
        SMALL,
        in_channels=channels,
        patch_size=patch,
        strides=(patch, 2, rng.choice([1, 2, 2, 3]), 2),
        window_size=rng.randint(2, 9),
        mlp_ratio=rng.choice([1, 4]),
        out_indices=sorted(rng.sample(range(4), rng.randint(1, 4))),
        qkv_bias=rng.random() < 0.7,
        qk_scale=rng.choice([None, 0.4]),
        patch_norm=rng.random() < 0.7,
        drop_path_rate=rng.choice([0.0, 0.5]),
        norm_cfg=dict(type="LN", eps=rng.choice([1e-5, 1e-2])),
        act_cfg=dict(type=rng.choice(["GELU", "GELU", "GELU", "SiLU"])),
        frozen_stages=rng.choice([-1, -1, 0, 1, 2]),
        with_cp=rng.random() < 0.3,
    )
    ours, stock = pair(**options)
    images = torch.randn(rng.randint(1, 3), channels, rng.randint(1, 130), rng.randint(1, 130))
    assert_same_results(ours, stock, images)
    assert_same_inference(ours, stock, images)


@pytest.mark.parametrize("images", [1, 2, 9])
@pytest.mark.parametrize("with_cp", [False, True])
def test_branches_that_stochastic_depth_drops_are_skipped(images, with_cp, many_tiles, monkeypatch):
    ours, stock = pair(**SMALL, drop_path_rate=0.9, with_cp=with_cp)
    images = torch.randn(images, 3, 70, 90)
    assert_same_results(ours, stock, images)

    def multiplications():
        counts = []
        torch.manual_seed(0)
        note = lambda _, layer, x, **__: counts.append(len(x) * layer.weight.numel())  # noqa: E731
        with watching(linear.Linear, "__call__", note):
            ours(images)
        return sum(counts)

    skipping = multiplications()
    monkeypatch.setattr(tuned, "_FEWEST_TOKENS_TO_SKIP", 10**9)
    assert skipping < 0.8 * multiplications()


@pytest.mark.parametrize("offset", [-200, -90, -30, -25, 50, 60, 90, 200])
def test_logits_too_large_or_small_to_exponentiate(offset):
    ours, stock = pair(**TWO_STAGES)
    for model in (ours, stock):
        model.stages[0].blocks[1].attn.w_msa.relative_position_bias_table.data += offset
    assert_same_results(ours, stock, torch.randn(2, 3, 45, 70))


def test_matches_mmseg():
    ours, stock = pair(stock_type=mmseg.models.SwinTransformer, **SMALL)
    assert_same_results(ours, stock, torch.randn(2, 3, 75, 101))


def test_is_right_without_onednn(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert_same_results(*pair(**SMALL), torch.randn(2, 3, 75, 101))


@pytest.mark.parametrize("arch", ["tiny", "small", "base", "large"])
def test_sizes_have_the_papers_parameter_counts(arch):
    counts = dict(tiny=27_520_698, small=48_838_602, base=86_745_016, large=194_998_164)
    with torch.device("meta"):
        assert sum(p.numel() for p in SwinBackbone(arch=arch).parameters()) == counts[arch]


def test_state_dict_is_mmdets_in_both_directions():
    options = dict(SMALL, use_abs_pos_embed=True, window_size=12)
    ours, stock = SwinBackbone(**options), mmdet.models.SwinTransformer(**options)
    assert list(ours.state_dict()) == list(stock.state_dict())
    for (_, mine), (_, theirs) in zip(ours.named_buffers(), stock.named_buffers(), strict=True):
        assert torch.equal(mine, theirs)
    ours.load_state_dict(randomised(stock).state_dict(), strict=True)
    assert_same_inference(ours, stock, torch.randn(1, 3, 224, 224))
    assert ours(torch.randn(1, 3, 50, 90))[0].shape == (1, 16, 13, 23)


@pytest.mark.parametrize("library", [mmdet, mmseg])
def test_every_shipped_swin_config_builds_with_only_the_type_changed(library):
    folder = Path(library.__file__).parent / ".mim" / "configs"
    backbones = {}
    for path in folder.rglob("*swin*.py"):
        cfg = Config.fromfile(path, import_custom_modules=False)
        for part in nested_dicts(cfg.to_dict().get("model")):
            if str(part.get("type")).endswith("SwinTransformer"):
                backbones[repr(part | {"init_cfg": None})] = part
    assert len(backbones) >= 6
    for options in backbones.values():
        with torch.device("meta"):
            ours = library.registry.MODELS.build(options | {"type": "SwinBackbone"})
        assert isinstance(ours, SwinBackbone)
        assert [len(stage.blocks) for stage in ours.stages] == list(options["depths"])
        assert ours.num_features[0] == options["embed_dims"]


@pytest.mark.parametrize("backend", BACKENDS)
def test_frozen_stages_are_frozen_from_construction(backend):
    model = SwinBackbone(**SMALL, frozen_stages=2, with_cp=True, backend=backend)
    frozen = ("patch_embed", "stages.0", "stages.1", "norm0", "norm1")
    assert all(p.requires_grad != n.startswith(frozen) for n, p in model.named_parameters())
    assert not model.train().stages[1].training
    sum(out.square().sum() for out in model(torch.randn(1, 3, 40, 40))).backward()
    assert all((p.grad is not None) == p.requires_grad for p in model.parameters())


def saved_bytes(model, images):
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        outputs = model(images)
    assert outputs
    return sum(storages.values())


def test_keeps_well_under_half_of_mmdets_memory_and_less_with_checkpointing(monkeypatch):
    monkeypatch.setattr(tuned, "_CHEAP_TO_KEEP", 0)
    images = torch.randn(1, 3, 448, 448)
    ours, stock = (saved_bytes(model, images) for model in pair(**SMALL))
    assert ours < 0.4 * stock
    assert saved_bytes(SwinBackbone(**SMALL, with_cp=True), images) < 0.25 * stock


@pytest.mark.parametrize("backend", BACKENDS)
def test_bf16_autocast_is_as_accurate_as_mmdets(backend, many_tiles):
    ours, stock = pair(backend, drop_path_rate=0.0, **SMALL)
    images = torch.randn(2, 3, 90, 120)
    exact = outputs_and_gradients(stock, images)
    errors = [relative_error(model, images, torch.bfloat16, exact) for model in (ours, stock)]
    assert errors[0] < 1.25 * errors[1]


def test_changed_weights_take_effect_at_once():
    ours, stock = pair(**SMALL)
    images = torch.randn(1, 3, 60, 60)
    assert_same_inference(ours, stock, images)
    for model in (ours, stock):
        for parameter in model.parameters():
            parameter.data.mul_(1.5)
    assert_same_inference(copy.deepcopy(ours), stock, images)
    assert_same_inference(pickle.loads(pickle.dumps(ours)), stock, images)
    assert_same_inference(ours, stock, images)
    assert_same_inference(ours.double(), stock.double(), images.double())


def test_trains_on_a_size_first_seen_in_inference_mode():
    ours, stock = pair(**SMALL)
    images = torch.randn(1, 3, 61, 47)
    with torch.inference_mode():
        ours(images)
    assert_same_results(ours, stock, images)


def test_hooks_and_replaced_layers_are_not_bypassed():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    ours, stock = pair(**SMALL)
    for model in (ours, stock):
        model.stages[0].blocks[0].attn.w_msa.qkv.__class__ = Doubled
        model.stages[1].blocks[1].norm2.register_forward_hook(lambda _, inputs, output: -output)
    assert_same_results(ours, stock, torch.randn(1, 3, 60, 60))


@pytest.mark.parametrize("option", ["drop_rate", "attn_drop_rate"])
def test_dropout_acts_only_in_training(option):
    ours, stock = pair(**SMALL, drop_path_rate=0.0, **{option: 0.5})
    tokens = torch.randn(1, 9, 9, 16)
    block = ours.stages[0].blocks[0]
    assert not torch.equal(block(tokens), block(tokens))
    assert_same_inference(ours, stock, torch.randn(1, 3, 40, 40))


@pytest.mark.parametrize("backend", BACKENDS)
def test_compiles_into_one_graph(backend, many_tiles):
    ours, stock = pair(backend, **TWO_STAGES)
    ours.compile(backend="aot_eager", fullgraph=True)
    images = torch.randn(2, 3, 45, 70)
    assert_same_results(ours, stock, images)
    assert_same_inference(ours, stock, images)


def test_one_compiled_graph_serves_every_padded_size():
    torch.compiler.reset()
    ours, stock = pair(**TWO_STAGES)
    ours.compile(backend="eager", fullgraph=True, dynamic=True)
    assert_same_results(ours, stock, torch.randn(2, 3, 64, 96))
    with torch.compiler.set_stance("fail_on_recompile"):
        for size in [(128, 32), (224, 160), (96, 128)]:
            assert_same_results(ours, stock, torch.randn(2, 3, *size))


def test_exports_with_ordinary_operators():
    ours, stock = pair(**TWO_STAGES)
    images = torch.randn(1, 3, 45, 70)
    program = torch.export.export(ours.eval(), (images,))
    assert "swin_mm" not in program.graph_module.code
    stock.eval()
    assert_close(program.module()(images)[1], stock(images)[1])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("option", ["shifted_windows", "relative_position_bias", "qk_term"])
def test_ablations_are_mmdets_model_with_that_part_zeroed(backend, option):
    _, stock = pair(**TWO_STAGES)
    ours = SwinBackbone(**TWO_STAGES, backend=backend, **{option: False})
    for block in (block for stage in stock.stages for block in stage.blocks):
        if option == "shifted_windows":
            block.attn.shift_size = 0
        elif option == "qk_term":
            block.attn.w_msa.scale = 0
        else:
            block.attn.w_msa.relative_position_bias_table.requires_grad_(False).zero_()
    ours.init_weights()
    unused = ours.load_state_dict(stock.state_dict(), strict=False).unexpected_keys
    assert len(unused) == 3 * (option == "relative_position_bias")
    assert_same_results(ours, stock, torch.randn(2, 3, 45, 70))


def test_an_averaged_copy_follows_the_weights():
    ours, stock = pair(**TWO_STAGES)
    images = torch.randn(1, 3, 45, 70)
    averages = [ExponentialMovingAverage(model, momentum=0.3) for model in (ours, stock)]
    for step in range(3):
        for model, average in zip((ours, stock), averages, strict=True):
            average.update_parameters(randomised(model, step))
        assert_same_inference(*(average.module for average in averages), images)


def test_the_index_cache_is_bounded():
    ours = SwinBackbone(**TWO_STAGES)
    for width in range(4, 200, 4):
        ours(torch.zeros(1, 3, 8, width))
    cache = tiles.split_into_tiles.cache_info()
    assert cache.misses > 4 * cache.currsize


def test_random_initialisation_is_the_authors():
    model = SwinBackbone(**SMALL)
    model.init_weights()
    attention = model.stages[3].blocks[0].attn.w_msa
    assert attention.qkv.weight.std().item() == pytest.approx(0.02, rel=0.05)
    assert attention.relative_position_bias_table.std().item() == pytest.approx(0.02, rel=0.1)
    assert not attention.qkv.bias.any()


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        (dict(embed_dim=96), "write 'embed_dims'"),
        (dict(ape=False), "write 'use_abs_pos_embed'"),
        (dict(use_checkpoint=True), "write 'with_cp'"),
        (dict(depth=50), "_delete_=True"),
        (dict(norm_cfg=dict(type="SyncBN")), r"write norm_cfg=dict\(type='LN'\)"),
        (dict(norm_cfg=dict(type="BN")), "type='LN'"),
        (dict(norm_cfg=dict(type="GN", num_groups=32)), "type='LN'"),
        (dict(arch="huge"), "'large'"),
        (dict(backend="fast"), "'auto'"),
        (dict(embed_dims=128), "num_heads"),
        (dict(out_indices=(4,)), "0 to 3"),
        (dict(window_size=0), "window_size"),
        (dict(patch_size=8), "strides"),
    ],
)
def test_bad_arguments_say_what_to_write(options, advice):
    with pytest.raises(UserError, match=advice):
        SwinBackbone(**options)


def test_a_wrong_input_shape_is_named():
    with pytest.raises(UserError, match=r"not \[1, 40, 40, 3\]"):
        SwinBackbone(**SMALL)(torch.zeros(1, 40, 40, 3))
