"""Whole runs through the command line, at reduced size."""

import runpy
import subprocess
import sys
from pathlib import Path

import mmdet
import mmseg
import pytest
import torch
from mmengine.config import Config
from tiny_runs import CASCADE, MASK_RCNN, UPERNET, read, scores, tiny, train

from swin_mm.cli import main
from swin_mm.engine.checkpoints import SafeCheckpointHook
from swin_mm.engine.config import find_config
from swin_mm.engine.demo import run_demo
from swin_mm.engine.fit_image_size import fit_image_size

TOOLS = Path(__file__).parents[1] / "tools"


@pytest.mark.parametrize(
    ("recipe", "folder", "classes", "printed"),
    [
        (MASK_RCNN, "balloon", 1, "mask AP"),
        (CASCADE, "coco", 80, "box AP"),
        (UPERNET, "ade20k", 150, "mIoU"),
        (UPERNET, "camvid", 11, "mIoU"),
    ],
)
def test_trains_on_real_data_and_test_repeats_the_scores(
    real_data, capsys, monkeypatch, recipe, folder, classes, printed
):
    data = real_data / folder
    assert train(recipe, data, "--iters", "2") == 0
    output = capsys.readouterr().out
    assert all(words in output for words in (printed, "step 2/2", " left"))
    assert len(read("run/last.pth")["meta"]["dataset_meta"]["classes"]) == classes

    # From the recipe, the classes and image size have to come out of the checkpoint.
    flags = ["--data", str(data), "--work-dir", "again", "--cfg-options", *tiny(recipe)]
    monkeypatch.setattr(sys, "argv", ["test.py", recipe, "run/last.pth", *flags])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(TOOLS / "test.py"), run_name="__main__")
    assert scores("again") == scores("run")


def test_a_work_dir_is_complete_and_its_checkpoints_are_plain_data(scenes, edit, capsys):
    edit(lambda contents: contents["categories"][0].update(name="{{$HOME:x}} $\\bad$ 梨"))
    assert train(MASK_RCNN, scenes, "--epochs", "2") == 0
    for name in ("last.pth", "best.pth"):
        parts = {"state_dict", "optimizer", "param_schedulers", "message_hub", "meta"}
        assert read(f"run/{name}").keys() == parts
    meta = read("run/last.pth")["meta"]
    assert (meta["format_version"], meta["epoch"], meta["iter"]) == (1, 2, 4)
    assert meta["cfg"] == Path("run/config.py").read_text(encoding="utf-8")
    assert meta["dataset_meta"]["classes"] == ("{{$HOME:x}} $\\bad$ 梨", "triangle", "star")
    assert meta["dataset_meta"]["category_ids"] == [1, 2, 3]

    Path("run").rename("moved")
    assert main(["test", "moved/config.py", "moved/best.pth", "--show-dir", "shown"]) == 0
    assert scores("moved/test").keys() >= {"coco/bbox_mAP", "coco/segm_mAP"}
    assert len(list(Path("shown").glob("val_00?.png.predicted.jpg"))) == 2

    assert train(MASK_RCNN, scenes, "--epochs", "2", work_dir="moved") == 1
    assert "holds another run's checkpoints" in capsys.readouterr().err
    assert main(["test", CASCADE, "moved/last.pth", "--data", str(scenes)]) == 1
    assert "does not fit this config's model" in capsys.readouterr().err


def test_cascade_trains_on_images_smaller_than_its_anchors(scenes):
    assert train(CASCADE, scenes, "--iters", "1", "--image-size", "32") == 0
    assert read("run/last.pth")["meta"]["iter"] == 1


def test_an_interrupted_run_resumes_its_own_schedule(scenes, monkeypatch, capsys):
    def interrupt(self, runner):
        if runner.epoch == 1:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(SafeCheckpointHook, "before_train_epoch", interrupt)
        assert train(MASK_RCNN, scenes, "--epochs", "4", "--lr", "1e-4") == 130
    resume = ["train", MASK_RCNN, "--work-dir", "run", "--resume"]
    assert main([*resume, "--epochs", "9"]) == 1
    assert "--load-from" in capsys.readouterr().err
    assert main(resume) == 0
    assert "epoch 2/4  step 3/8" in capsys.readouterr().out
    optimizer = read("run/last.pth")["optimizer"]
    assert optimizer["state"][0]["step"] == 8
    assert optimizer["param_groups"][0]["lr"] == pytest.approx(1e-5)


def test_load_from_replaces_only_the_heads_for_other_classes(stripes, capsys):
    assert train(UPERNET, stripes, "--iters", "1", work_dir="first") == 0
    (stripes / "classes.txt").write_text("a\nb\nc\nd\n")
    flags = ["--iters", "1", "--lr", "1e-12", "--load-from", "first/last.pth"]
    assert train(UPERNET, stripes, *flags) == 0
    assert "new: decode_head.conv_seg, auxiliary_head.conv_seg\n" in capsys.readouterr().out
    key = "decode_head.bottleneck.conv.weight"
    torch.testing.assert_close(
        *(read(f"{run}/last.pth")["state_dict"][key] for run in ("first", "run"))
    )
    assert main(["test", "first/config.py", "first/last.pth", "--data", str(stripes)]) == 1
    assert "are not the checkpoint's 3" in capsys.readouterr().err


def test_boxes_alone_train_without_the_mask_head(scenes, edit):
    edit(
        lambda contents: [annotation.pop("segmentation") for annotation in contents["annotations"]]
    )
    assert train(MASK_RCNN, scenes, "--iters", "1") == 0
    assert train(MASK_RCNN, scenes, "--iters", "1", "--resume") == 0  # with the same flags
    assert "coco/bbox_mAP" in scores("run")
    assert not any("mask" in key for key in [*scores("run"), *read("run/last.pth")["state_dict"]])


def test_a_diverged_run_stops_and_saves_nothing(stripes, capsys):
    assert train(UPERNET, stripes, "--iters", "9", "--lr", "1e30") == 1
    assert "Training diverged" in capsys.readouterr().err
    assert not list(Path("run").glob("*.pth"))


def test_a_failed_write_leaves_the_last_checkpoint_whole(stripes, monkeypatch, capsys):
    def fill_the_disk(contents, file):
        if contents["meta"]["iter"] == 2:
            file.write(b"half")
            raise OSError("No space left on device")
        save(contents, file)

    save = torch.save
    monkeypatch.setattr(torch, "save", fill_the_disk)
    assert (
        train(UPERNET, stripes, "--iters", "2", options=["default_hooks.checkpoint.interval=1"])
        == 1
    )
    assert "No space left" in capsys.readouterr().err
    assert [path.name for path in Path("run").glob("*.pth*")] == ["last.pth"]
    assert read("run/last.pth")["meta"]["iter"] == 1


def test_spawned_workers_load_the_data(stripes):
    options = ["env_cfg.mp_cfg.mp_start_method=spawn", "val_dataloader.num_workers=0"]
    assert (
        train(
            UPERNET, stripes, "--iters", "1", options=[*options, "train_dataloader.num_workers=1"]
        )
        == 0
    )
    assert torch.multiprocessing.get_start_method() == "spawn"
    assert "mIoU" in scores("run")


@pytest.mark.parametrize(("library", "recipe"), [(mmdet, MASK_RCNN), (mmseg, UPERNET)])
def test_stock_scripts_run_a_recipe_and_resume_our_checkpoint(real_data, library, recipe):
    Path("data/ade").mkdir(parents=True)
    Path("data/ade/ADEChallengeData2016").symlink_to(real_data.absolute() / "ade20k")
    Path("data/coco").symlink_to(real_data.absolute() / "coco")
    cfg = Config.fromfile(find_config(recipe))
    cfg.model.backbone.init_cfg = None
    cfg.auto_scale_lr.base_batch_size = 4
    for loader in (cfg.train_dataloader, cfg.val_dataloader):
        loader.dataset.indices = 2
    fit_image_size(cfg, 64)
    cfg.dump("recipe.py")

    script = Path(library.__file__).parent / ".mim" / "tools" / "train.py"
    length = "train_cfg.max_epochs" if library is mmdet else "train_cfg.max_iters"
    command = [str(script), "recipe.py", "--work-dir", "run", "--cfg-options", *tiny(recipe)]
    runs = [[*command, f"{length}=1"], [*command, f"{length}=2", "--resume"]]
    # A fresh process, where only the recipe imports swin_mm's parts; imports are slow, so just one.
    both = (
        f"import runpy, sys\nfor sys.argv in {runs}: runpy.run_path(sys.argv[0], {{}}, '__main__')"
    )
    result = subprocess.run([sys.executable, "-c", both], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert f"resumed epoch: {int(library is mmdet)}, iter: 1" in result.stdout
    assert read("run/last.pth")["optimizer"]["state"][0]["step"] == 2


def test_the_demo_trains_from_imagenet_weights_in_a_new_folder(capsys):
    Path("swin_mm_demo").mkdir()
    metrics = run_demo(steps=2, train_images=4, val_images=2)
    assert "Loaded 169 of 177 backbone tensors from hf://" in capsys.readouterr().out
    assert scores("swin_mm_demo_2") == metrics
    assert len(list(Path("swin_mm_demo_2/pictures").iterdir())) == 2


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (f"train {CASCADE}", ["data/coco", "train2017.zip", "--data"]),
        ("train htcpp_swin_b_coco", ["There is no dataset in"]),
        (f"train {UPERNET}", ["data/ade", "ADEChallengeData2016.zip"]),
        ("train mask_rcnn", ["mask_rcnn is neither", MASK_RCNN]),
        (f"train {UPERNET} --data scenes", ["scenes has no train split", "masks/train"]),
        (f"train {CASCADE} --data nowhere", ["nowhere: there is no such folder"]),
        (f"train {CASCADE} --resume", ["nothing to resume"]),
        (
            f"train {CASCADE} --data scenes --cfg-options model.backbone.ape=1",
            ["use_abs_pos_embed"],
        ),
        (f"test {CASCADE} gone.pth", ["gone.pth: there is no such"]),
    ],
)
def test_mistakes_get_one_message(scenes, stripes, capsys, command, words):
    assert main(command.split()) == 1
    message = capsys.readouterr().err
    assert message.startswith("swin-mm: ")
    assert all(word in message for word in words)
