"""Fetching and opening files: every format, every kind of damage, and no code run."""

import argparse
import collections
import functools
import http.server
import os
import random
import subprocess
import sys
import threading
import types
import zipfile
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch
from mmengine.config import ConfigDict
from mmengine.logging import HistoryBuffer

from swin_mm.errors import UserError
from swin_mm.weights.files import read_checkpoint, weights_of

_GRID = torch.arange(600.0).view(20, 30)
WEIGHTS = {
    "view": _GRID[3:, 5::2].T,
    "whole": _GRID,
    "parameter": torch.nn.Parameter(_GRID.double()),
    "half": _GRID.bfloat16(),
    "count": torch.tensor(7),
    "flags": _GRID > 9,
    "none": torch.zeros(0, 3),
}
SAVERS = {
    "zip": torch.save,
    "legacy": functools.partial(torch.save, _use_new_zipfile_serialization=False),
}


def save_safetensors(weights, path):
    safetensors.torch.save_file(
        {k: v.detach().contiguous().clone() for k, v in weights.items()}, path
    )


def assert_holds_the_weights(source):
    torch.testing.assert_close(weights_of(read_checkpoint(source)), WEIGHTS, rtol=0, atol=0)


@pytest.fixture(params=SAVERS)
def save(request):
    return SAVERS[request.param]


@pytest.mark.parametrize("save", [*SAVERS.values(), save_safetensors])
@pytest.mark.parametrize("name", ["file.pth", "file.safetensors", "file"])
def test_the_format_is_told_from_the_contents(save, name):
    save(WEIGHTS, name)
    assert_holds_the_weights(name)


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@pytest.mark.parametrize("protocol", [2, 4])
def test_training_codes_objects_become_inert(save, protocol, monkeypatch):
    # Microsoft's files hold a yacs config, and yacs is not installed where they are opened.
    yacs = types.ModuleType("yacs")
    yacs.CfgNode = type("CfgNode", (dict,), {"__module__": "yacs"})
    config = yacs.CfgNode(MODEL=yacs.CfgNode(NAME="swin"))
    config.immutable = True
    contents = {
        "model": collections.OrderedDict(WEIGHTS),
        "config": config,
        "message_hub": {"log_scalars": {"loss": HistoryBuffer([1.0], [1])}},
        "meta": ConfigDict(CLASSES=("cat", "梨"), PALETTE=np.eye(3), best=np.float64(0.5)),
        "args": argparse.Namespace(out=Path("runs"), device=torch.device("cpu"), raw=b"\xff"),
        "recent": [collections.deque([1, 2]), collections.defaultdict(list, a=[1]), {Path()}],
    }
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "yacs", yacs)
        save(contents, "old.pth", pickle_protocol=protocol)

    allowed = set(torch.serialization.get_safe_globals())
    assert_holds_the_weights("old.pth")
    opened = read_checkpoint("old.pth")
    assert opened["meta"]["CLASSES"] == ("cat", "梨")
    assert not isinstance(opened["message_hub"]["log_scalars"]["loss"], HistoryBuffer)
    assert set(torch.serialization.get_safe_globals()) == allowed


def test_a_pickled_model_gives_its_state_dict(save):
    model = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 1, bias=False), torch.nn.BatchNorm2d(2))
    model.register_buffer("derived", torch.ones(1), persistent=False)
    save({"model": torch.nn.DataParallel(model)}, "model.pth")
    torch.testing.assert_close(weights_of(read_checkpoint("model.pth")), dict(model.state_dict()))


class Call:
    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call

    def __call__(self):
        """Lets one `Call` be the function of another."""


@pytest.mark.parametrize(
    "call",
    [
        Call(os.mkdir, "ran"),
        Call(exec, "open('ran', 'w')"),
        Call(subprocess.call, ["touch", "ran"]),
    ],
)
def test_a_file_that_runs_commands_is_refused(save, call):
    save({"state_dict": WEIGHTS, "meta": call}, "code.pth")
    with pytest.raises(UserError, match=r"code\.pth calls .* could run code"):
        read_checkpoint("code.pth")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "call",
    [
        Call(Call(getattr, Path("ran"), "touch")),
        Call(np.savetxt, "ran", [1]),
        Call(torch.save, 1, "ran"),
    ],
)
def test_no_other_function_is_called_either(save, call):
    save({"state_dict": WEIGHTS, "meta": call}, "code.pth")
    assert_holds_the_weights("code.pth")
    assert not Path("ran").exists()


def test_a_cut_in_an_empty_last_tensor_is_noticed():
    SAVERS["legacy"]({"none": WEIGHTS["none"]}, "cut.pth")
    Path("cut.pth").write_bytes(Path("cut.pth").read_bytes()[:-1])
    with pytest.raises(UserError, match="is truncated"):
        read_checkpoint("cut.pth")


@pytest.mark.parametrize("save", [*SAVERS.values(), save_safetensors])
def test_a_file_cut_anywhere_is_called_truncated(save):
    save(WEIGHTS, "whole")
    whole = Path("whole").read_bytes()
    for length in [len(whole) - 1, *random.Random(0).sample(range(16, len(whole)), 200)]:
        Path("cut.pth").write_bytes(whole[:length])
        with pytest.raises(UserError, match=r"cut\.pth is truncated"):
            read_checkpoint("cut.pth")


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "is empty"),
        (b"\n\n<!DOCTYPE html><html>", "is a web page"),
        (b"\xef\xbb\xbf<?xml version='1.0'?><Error>", "is a web page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "is a Git LFS pointer"),
        (b"Entry not found", "is neither .* begins b'Entry not found'"),
    ],
)
def test_other_contents_are_named(contents, cause):
    Path("file.pth").write_bytes(contents)
    with pytest.raises(UserError, match=rf"file\.pth {cause}"):
        read_checkpoint("file.pth")


def test_other_files_are_named():
    torch.save([1], "list.pth")
    with zipfile.ZipFile("archive.pth", "w") as archive:
        archive.write("list.pth")
    for name, cause in [
        ("list", " holds a list"),
        ("archive", " is a zip"),
        ("gone", ": there is"),
    ]:
        with pytest.raises(UserError, match=rf"{name}\.pth{cause}"):
            read_checkpoint(f"{name}.pth")


def test_a_url_is_downloaded_and_a_bad_download_is_not_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/model.pth?download=1"
        try:
            with pytest.raises(UserError, match=r"Could not download .*model\.pth"):
                read_checkpoint(url)
            Path("model.pth").write_text("<html>Too many requests")
            with pytest.raises(UserError, match="download=1 is a web page"):
                read_checkpoint(url)
            torch.save(WEIGHTS, "model.pth")
            assert_holds_the_weights(url)
            Path("model.pth").unlink()
            assert_holds_the_weights(url)
        finally:
            server.shutdown()


def test_a_hub_repository_need_not_have_safetensors(monkeypatch):
    def download(repository, name):
        if not Path(repository, name).exists():
            raise huggingface_hub.errors.EntryNotFoundError(name)
        return Path(repository, name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    Path("owner/name/runs").mkdir(parents=True)
    for name in ("pytorch_model.bin", "runs/best.pth"):
        torch.save(WEIGHTS, f"owner/name/{name}")
    assert_holds_the_weights("hf://owner/name")
    assert_holds_the_weights("hf://owner/name/runs/best.pth")
    with pytest.raises(UserError, match=r"Could not download hf://owner/name/gone\.pth"):
        read_checkpoint("hf://owner/name/gone.pth")
