"""What the loop adds to a step: reads from the device, copies, workers, page faults and history."""

import platform
import subprocess
import sys
import traceback
import warnings
from contextlib import ExitStack
from signal import SIGTERM
from unittest.mock import patch

import pytest
import torch
from mmdet.models import DetDataPreprocessor
from mmdet.testing import demo_mm_inputs
from mmengine.logging import MessageHub
from mmengine.optim import OptimWrapper
from mmengine.structures import PixelData
from mmseg.models import SegDataPreProcessor
from mmseg.structures import SegDataSample
from tiny_runs import UPERNET, train, watching
from torch import Tensor, nn

from swin_mm import SwinBackbone
from swin_mm.engine import feeding, loop
from swin_mm.engine.feeding import PinnableBatch, preprocess, suited_to_machine
from swin_mm.engine.optimizer import gradient_norm, update_weights
from swin_mm.engine.tally import Tally


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@pytest.mark.parametrize("amp", [[], ["--amp"]], ids=["fp32", "amp"])
def test_outside_the_model_a_step_waits_once_for_cuda(amp, stripes):
    waits = []

    def note(message, *_):
        callers = [frame.name for frame in traceback.extract_stack()]
        in_model = "loss" in callers or "backward" in callers
        if "synchroniz" in str(message) and "_run_steps" in callers and not in_model:
            waits.append(callers[callers.index("_run_steps") :])

    def watch_second_step(call, *_):
        torch.cuda.set_sync_debug_mode("warn" if call == 2 else "default")
        warnings.simplefilter("always")
        warnings.showwarning = note

    options = ["optim_wrapper.clip_grad.max_norm=0.1", "train_dataloader.num_workers=1"]
    with watching(loop.StepTrainLoop, "_step", watch_second_step):
        assert (
            train(UPERNET, stripes, *amp, "--iters", "3", "--batch-size", "6", options=options) == 0
        )
    assert ["read" in callers for callers in waits] == [True], waits


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
def test_a_new_image_size_makes_the_backbone_wait_for_nothing_on_cuda():
    backbone = SwinBackbone(embed_dims=24, depths=(2, 2, 2, 2)).cuda()
    first, new = (torch.randn(2, 3, *size, device="cuda") for size in ((64, 64), (67, 93)))
    sum(level.sum() for level in backbone(first)).backward()
    with warnings.catch_warnings(record=True, action="always") as caught, ExitStack() as undo:
        undo.callback(torch.cuda.set_sync_debug_mode, "default")
        torch.cuda.set_sync_debug_mode("warn")
        sum(level.sum() for level in backbone(new)).backward()
        new.cpu()
    assert sum("called a synchronizing" in str(each.message) for each in caught) == 1


def test_a_steps_values_are_read_together_and_weighted_by_their_images():
    tally = Tally()
    tally.add(["a", "b", "c"], {"loss": torch.tensor(1.0), "acc": torch.tensor(80.0)})
    tally.add(["d"], {"loss": torch.tensor(5.0), "loss_mask": torch.tensor(2.0)})
    reads = []
    with ExitStack() as watched:
        for method in ("item", "tolist", "cpu", "__float__", "__bool__"):
            watched.enter_context(watching(Tensor, method, lambda *_: reads.append(1)))
        losses, images, norm = tally.read(torch.tensor(7.0))
    assert len(reads) == 1
    assert losses == {"loss": 2, "acc": 60, "loss_mask": 0.5}
    assert (images, norm) == ([("a", 1), ("b", 1), ("c", 1), ("d", 5)], 7)


@pytest.mark.parametrize(
    "clipping",
    [
        None,
        dict(max_norm=0.1),
        dict(max_norm=1e6, norm_type=2),
        dict(max_norm=0.1, norm_type=1),
        dict(type="value", clip_value=0.1),
    ],
    ids=str,
)
def test_clipping_is_mmengines(clipping):
    def step(update):
        torch.manual_seed(0)
        model, hub = nn.Linear(4, 3), MessageHub("unregistered")
        optimizer = torch.optim.SGD(model.parameters(), 1)
        wrapper = OptimWrapper(optimizer, clip_grad=clipping and dict(clipping))
        wrapper.message_hub = hub
        for _ in range(2):
            model(torch.randn(5, 4)).square().sum().backward()
            update(wrapper)
        return model.state_dict(), {key: log.data[0] for key, log in hub.log_scalars.items()}

    def ours(wrapper):
        norm = gradient_norm(wrapper)
        update_weights(wrapper, norm, norm.item())

    torch.testing.assert_close(step(ours), step(OptimWrapper.step), rtol=0, atol=0)


def labelled_images(channels=3):
    sample = SegDataSample(metainfo={"img_path": "a.jpg"})
    sample.gt_sem_seg = PixelData(data=torch.randint(5, (1, 20, 30)))
    images = list(torch.randint(256, (2, channels, 20, 30), dtype=torch.uint8))
    return {"inputs": images, "data_samples": [sample.clone() for _ in images]}


@pytest.mark.parametrize("swap", [True, False])
@pytest.mark.parametrize("case", ["detection", "segmentation", "four channels"])
def test_preprocessing_is_the_stock_one(case, swap, device):
    channels = 4 if case == "four channels" else 3
    values = dict(mean=[1.0, 20, 90, 5][:channels], std=[2.0, 3, 5, 7][:channels], bgr_to_rgb=swap)
    if case == "detection":
        stock = DetDataPreprocessor(**values, pad_size_divisor=32).to(device)
        batch = demo_mm_inputs(2, [(3, 20, 30), (3, 40, 17)])
    else:
        stock = SegDataPreProcessor(**values, size=(32, 32)).to(device)
        batch = labelled_images(channels)
    found = preprocess(stock, batch)
    expected = stock(batch, True)  # second, so that a change to either of them would show
    assert found["inputs"].equal(expected["inputs"])
    assert found["data_samples"][1].pad_shape == expected["data_samples"][1].pad_shape


def test_label_maps_are_pinned_with_the_images():
    batch = labelled_images()
    with patch.object(Tensor, "pin_memory", lambda tensor: tensor + 1):
        found = PinnableBatch(dict, batch).pin_memory()
    assert found["inputs"][1].equal(batch["inputs"][1] + 1)
    sample = found["data_samples"][1]
    assert sample.gt_sem_seg.data.equal(batch["data_samples"][1].gt_sem_seg.data + 1)
    assert sample.img_path == "a.jpg"


@pytest.mark.parametrize(
    ("kind", "cores", "processes", "loader", "workers"),
    [
        ("cpu", 2, 1, {}, 0),
        ("cpu", 2, 1, {"persistent_workers": True}, 1),
        ("cpu", 2, 1, {"num_workers": 3}, 3),
        ("cpu", 32, 1, {}, 1),
        ("cuda", 1, 1, {}, 1),
        ("cuda", 16, 1, {}, 4),
        ("cuda", 16, 4, {}, 3),
        ("cuda", 64, 1, {"batch_size": 16}, 8),
        ("cuda", 16, 1, {"num_workers": 0}, 0),
    ],
)
def test_workers_suit_the_cores(kind, cores, processes, loader, workers, monkeypatch):
    monkeypatch.setattr(feeding, "_count_cores", lambda: cores)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(processes))
    found = suited_to_machine({"batch_size": 2, **loader}, torch.device(kind))
    assert (found["num_workers"], found["pin_memory"]) == (workers, kind == "cuda")


def test_the_log_keeps_only_the_values_that_it_averages(stripes, monkeypatch):
    monkeypatch.setattr(loop, "_SCALARS_KEPT", 1)
    assert train(UPERNET, stripes, "--iters", "4", options=["log_processor.window_size=2"]) == 0
    assert len(MessageHub.get_current_instance().get_scalar("train/loss").data[0]) == 2


COUNT_PAGE_FAULTS = """
import os, resource
from swin_mm.engine import allocator

def page_faults():
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    bytearray(b"x") * (100 << 20)
    print(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before)

allocator.get_device = lambda: "cpu"
with allocator.reusing_memory():
    page_faults(), page_faults()
page_faults()
os.environ["MALLOC_TRIM_THRESHOLD_"] = "0"
with allocator.reusing_memory():
    page_faults(), page_faults()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="not glibc")
def test_freed_memory_is_reused_and_then_given_back():
    # In a new process, whose heap has no holes left by other tests.
    output = subprocess.check_output([sys.executable, "-c", COUNT_PAGE_FAULTS])
    first, reused, *fresh = map(int, output.split())
    assert reused < first / 10
    assert min(fresh) > first / 2


def test_sigterm_after_a_progress_bar_leaks_no_semaphore():
    program = (
        "import os, pathlib, swin_mm.data.inspection as inspection;"
        "inspection.inspect_files(['.'], lambda path: [], pathlib.Path(), 'images');"
        f"os.kill(os.getpid(), {SIGTERM:d})"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (-SIGTERM, "")
