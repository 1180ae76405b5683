import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

# The workers, and the commands that they start, share the cores.
if workers := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)):
    os.environ.setdefault("OMP_NUM_THREADS", str(max(os.cpu_count() // workers, 1)))
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))

# Triton reads this when it is imported, which OpenMMLab's imports bring about.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

import swin_mm.plugin  # noqa: F401
from swin_mm.data.scenes import draw_dataset


@pytest.fixture(autouse=True, scope="session")
def ctrl_c_interrupts():
    """A shell starts its background jobs with SIGINT ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def real_data():
    if "SWIN_MM_TEST_DATA" not in os.environ:
        pytest.skip("SWIN_MM_TEST_DATA is not set")
    return Path(os.environ["SWIN_MM_TEST_DATA"])


@pytest.fixture(params=["cpu", "cuda"])
def device(request, monkeypatch):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return request.param


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SWIN_MM_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
    yield
    shutil.rmtree(tmp_path)  # checkpoints are large


@pytest.fixture
def scenes(tmp_path):
    draw_dataset(tmp_path / "scenes", train_images=4, val_images=2)
    return tmp_path / "scenes"


@pytest.fixture
def edit(scenes):
    """Change a COCO file of `scenes` in place."""

    def edit(change, splits=("train", "val")):
        for split in splits:
            path = scenes / f"{split}.json"
            contents = json.loads(path.read_text())
            change(contents)
            path.write_text(json.dumps(contents))

    return edit


@pytest.fixture
def stripes(tmp_path):
    """A semantic dataset whose images have one stripe per class, and a row to ignore."""
    root = tmp_path / "stripes"
    labels = np.repeat(np.arange(3, dtype=np.uint8), 20)[None].repeat(40, axis=0)
    labels[0] = 255
    for split in ("train", "val"):
        for folder in ("images", "masks"):
            (root / folder / split).mkdir(parents=True)
        for name in "ab":
            Image.fromarray(labels * 80).convert("RGB").save(root / f"images/{split}/{name}.jpg")
            Image.fromarray(labels).save(root / f"masks/{split}/{name}.png")
    (root / "classes.txt").write_text("left\nmiddle\nright\n")
    return root
