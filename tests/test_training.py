"""The batch, the schedule, what goes wrong in a step, and what the work dir gets."""

import csv
import random
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import mmseg
import pytest
import torch
from filelock import FileLock
from mmengine.config import Config
from mmengine.dataset import DefaultSampler
from mmengine.evaluator import Evaluator
from mmengine.model import BaseModel
from mmengine.runner import ValLoop
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny_runs import MASK_RCNN, UPERNET, read, scores, train, train_command, watching
from torch.utils.data import DataLoader

from swin_mm.cli import main
from swin_mm.engine.config import find_config, load_config
from swin_mm.engine.fit_heads import set_class_count
from swin_mm.engine.fit_schedule import fit_schedule
from swin_mm.engine.plot import plot_history
from swin_mm.engine.steps import StepLoader
from swin_mm.engine.training import TrainOptions, plan_training

PASS = (BaseModel, "parse_losses")


def dealt(images, batch_size, per_pass, devices, first, steps):
    """For each device, the images of each pass."""
    dataset = list(range(images))
    for rank in range(devices):
        place = {"return_value": (rank, devices)}
        with (
            patch("swin_mm.engine.steps.get_dist_info", **place),
            patch("mmengine.dataset.sampler.get_dist_info", **place),
        ):
            source = DataLoader(dataset, per_pass, sampler=DefaultSampler(dataset), collate_fn=list)
            loader = StepLoader(source, batch_size)
        with loader.load(seed=7, epoch=0, step=first, steps=steps) as batches:
            yield list(batches)


@pytest.mark.parametrize("seed", range(25))
def test_a_step_has_the_same_images_on_any_number_of_devices(seed):
    choose = random.Random(seed).randint
    images, batch_size, per_pass = choose(1, 30), choose(1, 17), choose(1, 5)
    devices = choose(1, min(batch_size, 5))
    steps = -(-images // batch_size)
    (whole,) = dealt(images, batch_size, batch_size, 1, 0, steps)
    assert {image for step in whole for image in step} == set(range(images))

    step = choose(0, steps - 1)
    shares = list(dealt(images, batch_size, per_pass, devices, step, 1))
    passes = [batch for share in shares for batch in share]
    assert Counter(image for batch in passes for image in batch) == Counter(whole[step])
    assert len({len(share) for share in shares}) == 1  # or SyncBN would wait for ever
    assert min(per_pass, batch_size // devices, 2) <= min(map(len, passes))
    assert max(map(len, passes)) <= per_pass + (per_pass <= 2)


@pytest.mark.parametrize(
    ("recipe", "images", "processes", "plan"),
    [
        (MASK_RCNN, 117_266, 1, "263880 steps of 16 images in 8 passes, learning rate 0.0001, 500"),
        (MASK_RCNN, 117_266, 3, "263880 steps of 16 images in 2 passes on 3 processes"),
        (MASK_RCNN, 1200, 1, "5400 steps of 8 images"),
        (MASK_RCNN, 61, 1, "1116 steps of 2 images, learning rate 3.54e-05, 111 warm-up"),
        (MASK_RCNN, 61, 4, "1008 steps of 4 images on 4 processes"),
        (MASK_RCNN, 10, 1, "1000 steps of 2 images"),
        (UPERNET, 20_210, 8, "160000 steps of 16 images on 8 processes, learning rate 6e-05, 1500"),
        (UPERNET, 92, 1, "5888 steps of 2 images"),
        (UPERNET, 2, 1, "1000 steps of 2 images"),
    ],
)
def test_the_default_batch_and_length(monkeypatch, recipe, images, processes, plan):
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", str(processes))
    found = fit_schedule(load_config(find_config(recipe)), images, suit_small_data=True)
    assert found.startswith(plan)
    assert ("Chosen for a dataset this small" in found) == (images < 20_000)


def test_only_what_the_user_left_open_is_chosen(scenes):
    def plan(config=MASK_RCNN, **options):
        return plan_training(config, TrainOptions(data=scenes, **options))[1]

    assert "a batch of 2, not 16 (--batch-size); 500 epochs, not 36 (--epochs)" in plan()
    assert "6 steps of 2 images" in plan(epochs=3)
    assert "3 steps of 16 images" in plan(cfg_options={"train_cfg.max_epochs": 3})
    Path("own.py").write_text(f"_base_ = [{str(find_config(MASK_RCNN))!r}]")
    assert plan("own.py") == plan()


def test_a_stock_config_gets_our_loop_and_work_dir(stripes):
    name = "swin/swin-tiny-patch4-window7-in1k-pre_upernet_8xb2-160k_ade20k-512x512.py"
    cfg = Config.fromfile(Path(mmseg.__file__).parent / ".mim" / "configs" / name)
    cfg.model.backbone = {"type": "SwinBackbone"}
    cfg.dump("stock.py")
    command = train_command(UPERNET, stripes, "--iters", "2", "--batch-size", "1")
    command[1] = "stock.py"
    assert (
        main([*command, *(f"{s}_dataloader.persistent_workers=False" for s in ("train", "val"))])
        == 0
    )
    assert read("run/best.pth")["meta"]["iter"] == 2
    assert "mIoU" in scores("run")


@pytest.mark.parametrize(
    ("base", "head"),
    [
        ("mmseg::mask2former/mask2former_swin-t_8xb2-160k_ade20k-512x512.py", "decode_head"),
        ("mmdet::mask2former/mask2former_swin-t-p4-w7-224_8xb2-lsj-50e_coco.py", "panoptic_head"),
    ],
)
def test_a_config_inherits_mask2former_from_its_package(base, head):
    Path("mine.py").write_text(f"_base_ = {base!r}")
    set_class_count(cfg := load_config(Path("mine.py")), 3)
    assert cfg.model[head].loss_cls.class_weight == [1.0, 1.0, 1.0, 0.1]
    assert cfg.model[head].get("num_things_classes", 3) == 3


def test_upernet_trains_on_one_image_at_a_time(stripes):
    assert train(UPERNET, stripes, "--iters", "2", "--batch-size", "1") == 0
    weights = read("run/last.pth")["state_dict"]
    pooled = [f"decode_head.psp_modules.{index}.1.bn" for index in (0, 1)]
    assert [weights[f"{norm}.num_batches_tracked"] for norm in pooled] == [0, 2]
    assert weights[f"{pooled[0]}.bias"].any()


def poison(passes):
    """Makes the images of those passes NaN."""

    def spoil(call, model, inputs, *_):
        if call in passes:
            inputs.fill_(torch.nan)

    return watching(mmseg.models.EncoderDecoder, "loss", spoil)


def test_one_bad_batch_is_named_and_replaced(stripes, capsys):
    with poison({2}):
        assert train(UPERNET, stripes, "--iters", "3") == 0
    warning = next(line for line in capsys.readouterr().out.splitlines() if "not finite" in line)
    assert all(words in warning for words in ("Step 2", "a.jpg", "b.jpg"))
    checkpoint = read("run/last.pth")
    assert checkpoint["optimizer"]["state"][0]["step"] == 3
    assert checkpoint["state_dict"]["decode_head.bottleneck.bn.num_batches_tracked"] == 3
    assert all(tensor.isfinite().all() for tensor in checkpoint["state_dict"].values())


def test_a_loss_that_stays_non_finite_stops_the_run_and_names_the_images(stripes, capsys):
    with poison(range(3, 99)):
        options = ["default_hooks.checkpoint.interval=1"]
        assert train(UPERNET, stripes, "--iters", "9", options=options) == 1
    message = capsys.readouterr().err
    assert all(words in message for words in ("diverged", "step 3", "a.jpg", "b.jpg"))
    assert read("run/last.pth")["meta"]["iter"] == 2


def test_finite_but_ruined_weights_are_not_saved(scenes, capsys):
    assert train(MASK_RCNN, scenes, "--iters", "1", "--lr", "1e30") == 1
    assert "diverged" in capsys.readouterr().err
    assert not list(Path("run").glob("*.pth"))


def no_gpu_memory():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


def no_cpu_memory():
    torch.empty(2**60, dtype=torch.uint8)


def test_the_flags_that_running_out_of_memory_suggests_go_on_with_the_run(stripes, capsys):
    with watching(*PASS, lambda call, *_: call == 2 and no_cpu_memory()):
        assert train(UPERNET, stripes, "--iters", "3") == 1
    cause, same, smaller = capsys.readouterr().err.splitlines()
    assert cause.startswith("swin-mm: Out of memory while training")
    flags = [flag for line in (same, smaller) for flag in line.partition("add: ")[2].split()]
    assert {"model.backbone.with_cp=True", "train_dataloader.batch_size=1", "45"} < set(flags)
    assert main(["train", UPERNET, "--work-dir", "run", *flags]) == 0
    output = capsys.readouterr().out
    assert "3 steps of 2 images in 2 passes" in output
    assert "Resuming after step 1" in output
    assert load_config(Path("run/config.py")).model.backbone.with_cp


def test_running_out_of_memory_in_validation_loses_no_step(scenes, capsys):
    with watching(ValLoop, "run_iter", lambda *_: no_gpu_memory()):
        assert train(MASK_RCNN, scenes, "--iters", "1") == 1
    message = capsys.readouterr().err
    assert all(words in message for words in ("while scoring", "--resume", "max_per_img=2"))
    assert read("run/last.pth")["meta"]["iter"] == 1


def test_a_folder_in_use_is_refused_before_its_first_checkpoint(stripes, capsys):
    with FileLock("run/.lock"):
        assert train(UPERNET, stripes, "--iters", "1") == 1
    assert "Another run is training in run" in capsys.readouterr().err
    assert not Path("run/config.py").exists()


def test_a_slow_run_saves_by_the_clock(stripes):
    with poison(range(2, 99)):
        options = ["default_hooks.checkpoint.minutes=0"]
        assert train(UPERNET, stripes, "--iters", "9", options=options) == 1
    assert read("run/last.pth")["meta"]["iter"] == 1


def test_the_launcher_flag_needs_torchrun(capsys):
    with pytest.raises(SystemExit):
        main(["test", UPERNET, "last.pth", "--launcher", "pytorch"])
    assert "torchrun --nproc-per-node" in capsys.readouterr().err


def test_class_scores_go_to_their_table_alone(stripes, capsys):
    names = ["a/class/b/c", "=1+1", " @x", 'say "梨",\nagain', ""]
    found = {f"coco/class/IoU/{name}": index for index, name in enumerate(names)}
    found |= {"mIoU": 12.5, "class/Acc/=1+1": 0.5, "class/Acc/": torch.nan}
    with patch.object(Evaluator, "evaluate", return_value=found):
        flags = ["--iters", "2", "--tensorboard"]
        assert train(UPERNET, stripes, *flags, options=["default_hooks.logger.interval=1"]) == 0

    with Path("run/class_scores.csv").open(encoding="utf-8-sig", newline="") as file:
        assert list(csv.reader(file)) == [
            ["class", "IoU", "Acc"],
            ["a/class/b/c", "0.0", ""],
            ["'=1+1", "1.0", "0.5"],
            ["' @x", "2.0", ""],
            ['say "梨",\nagain', "3.0", ""],
            ["", "4.0", ""],
        ]
    assert scores("run") == {"mIoU": 12.5}
    assert "1+1" not in capsys.readouterr().out
    assert "1+1" not in next(Path("run").glob("*/*.log")).read_text(encoding="utf-8")
    board = EventAccumulator("run/tensorboard").Reload()
    assert not any("class" in tag for tag in board.Tags()["scalars"])
    assert [(point.step, point.value) for point in board.Scalars("mIoU")] == [(2, 12.5)]

    history = read("run/last.pth")["message_hub"]["runtime_info"]["history"]
    assert history["scores"] == {"mIoU": [(2, 12.5)]}
    assert history["loss"][0] == board.Scalars("loss")[0].value
    assert Image.open("run/progress.png").size == (800, 600)


def test_the_plot_shows_means_at_their_steps():
    figure = plot_history([1.0, 3.0] * 150 + [5.0], {"box AP": [(100, 0.2), (301, 0.4)]}, 400)
    losses, box_ap = (axes.lines[0].get_xydata().tolist() for axes in figure.axes)
    assert [losses[0], *losses[-2:]] == [[2, 2], [300, 2], [301, 5]]
    assert box_ap == [[100, 0.2], [301, 0.4]]
