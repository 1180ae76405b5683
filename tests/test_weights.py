import functools
import http.server
import os
import threading
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch
import transformers
from helpers import assert_close, randomised

from swin_mm import SwinBackbone
from swin_mm.errors import UserError
from swin_mm.weights.loading import load_pretrained

HUB = "hf://timm/swin_tiny_patch4_window7_224.ms_in1k"
SMALL = dict(embed_dims=16, depths=(2, 2, 2, 2), num_heads=(1, 2, 4, 8))


@pytest.fixture
def classifier():
    """A random timm model, saved as timm.safetensors."""
    options = dict(img_size=448, embed_dim=16, depths=SMALL["depths"], num_heads=SMALL["num_heads"])
    model = randomised(timm.models.SwinTransformer(**options)).eval()
    safetensors.torch.save_file(model.state_dict(), "timm.safetensors")
    return model


def loaded(checkpoint, **options):
    init_cfg = dict(type="Pretrained", checkpoint=checkpoint)
    model = SwinBackbone(**SMALL | options, init_cfg=init_cfg)
    model.init_weights()
    return model.eval()


@torch.no_grad()
def test_hub_weights_give_the_features_of_transformers_copy():
    ours = SwinBackbone().eval()
    report = load_pretrained(ours, HUB, final_norm=False)
    assert report == (
        f"Loaded 169 of 177 backbone tensors from {HUB} (timm layout); "
        "new: norm0, norm1, norm2, norm3"
    )
    oracle = transformers.SwinBackbone.from_pretrained(
        "microsoft/swin-tiny-patch4-window7-224", out_indices=[1, 2, 3, 4]
    )
    images = torch.randn(1, 3, 250, 333)
    for found, expected in zip(ours(images), oracle(images).feature_maps, strict=True):
        assert_close(found, expected)


@torch.no_grad()
def test_a_classifiers_last_norm_goes_into_norm3(classifier):
    images = torch.randn(1, 3, 448, 448)
    expected = classifier.forward_features(images).permute(0, 3, 1, 2)
    assert_close(loaded("timm.safetensors")(images)[3], expected)


def test_microsofts_layout_and_whole_models_load_alike(classifier):
    expected = loaded("timm.safetensors").state_dict()
    microsoft = dict(classifier.state_dict())
    for stage in range(3):
        for name in ("norm.weight", "norm.bias", "reduction.weight"):
            merge = microsoft.pop(f"layers.{stage + 1}.downsample.{name}")
            microsoft[f"layers.{stage}.downsample.{name}"] = merge
    whole = {f"module.backbone.{key}": value for key, value in expected.items()}
    for contents in ({"model": microsoft}, {"state_dict": whole}, expected):
        torch.save(contents, "other.pth")
        torch.testing.assert_close(loaded("other.pth").state_dict(), expected, rtol=0, atol=0)


def test_a_url_is_downloaded(classifier, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            model = loaded(f"{url}/timm.safetensors?download=1")
            with pytest.raises(UserError, match=r"Could not download .*absent\.pth"):
                loaded(f"{url}/absent.pth")
        finally:
            server.shutdown()
    assert torch.equal(model.norm3.weight, classifier.norm.weight)


@pytest.mark.parametrize("channels", [1, 6])
@torch.no_grad()
def test_the_stem_adapts_to_other_channel_counts(classifier, channels):
    rgb = torch.randn(1, 1 if channels == 1 else 3, 50, 50).expand(1, 3, 50, 50)
    images = rgb.repeat(1, 2, 1, 1)[:, :channels]
    adapted = loaded("timm.safetensors", in_channels=channels)
    assert_close(adapted(images)[3], loaded("timm.safetensors")(rgb)[3])


def test_bias_tables_are_resized_around_their_centre(classifier):
    key = "stages.1.blocks.0.attn.w_msa.relative_position_bias_table"
    small, large = (loaded("timm.safetensors", window_size=w).state_dict()[key] for w in (7, 12))
    assert_close(large.view(23, 23, 2)[11, 11], small.view(13, 13, 2)[6, 6])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (dict(embed_dims=32), r"fills only \d+ of .*is \[16, 3, 4, 4\], not \[32, 3, 4, 4\]"),
        (dict(depths=(2, 2, 6, 2)), r"has no stages\.2\.blocks\.2"),
        (dict(depths=(2, 2, 1, 2)), "deeper"),
    ],
)
def test_another_size_is_refused(classifier, options, cause):
    with pytest.raises(UserError, match=cause):
        loaded("timm.safetensors", **options)


def test_another_architecture_is_refused():
    torch.save({"conv1.weight": torch.zeros(64, 3, 7, 7)}, "resnet.pth")
    with pytest.raises(UserError, match=r"resnet\.pth fills only 0 of"):
        loaded("resnet.pth")


def test_missing_and_damaged_files_are_named(classifier):
    torch.save(classifier.state_dict(), "whole.pth")
    Path("cut.pth").write_bytes(Path("whole.pth").read_bytes()[:5000])
    Path("cut.safetensors").write_bytes(Path("timm.safetensors").read_bytes()[:5000])
    Path("page.pth").write_text("<!DOCTYPE html>")
    for name in ("absent.pth", "cut.pth", "cut.safetensors", "page.pth"):
        with pytest.raises(UserError, match=name):
            loaded(name)


def test_opening_a_file_runs_no_code():
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save({"state_dict": MakesAFolder()}, "code.pth")
    with pytest.raises(UserError, match="could run code"):
        loaded("code.pth")
    assert not Path("ran").exists()
