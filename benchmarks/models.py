"""Whole training and test jobs against stock mmdet and mmseg, taking turns on the same images.

    python benchmarks/models.py RECIPE[=CHECKPOINT]... --coco DIR --ade DIR --stock-python PYTHON

Ours are `swin-mm train` and `swin-mm test`. Stock's are mmengine's runner on the same config in
stock types. A training step is two images, with their loading and the optimizer.
"""

import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.registry import MODELS, init_default_scope
from stock_config import as_stock_run
from timing import hardware

from swin_mm.engine.config import find_config, load_config, task_of
from swin_mm.engine.loading import open_checkpoint
from swin_mm.engine.precision import feature_dtype
from swin_mm.engine.training import TrainOptions, plan_training

_HERE = Path(__file__).parent.absolute()
_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_SMALL_SIZES = {"detection": 512, "segmentation": 256}
_OURS = [sys.executable, "-m", "swin_mm.cli"]
# Stock code on swin_mm's stand-ins for mmcv's ops, which call torchvision's.
_WITHOUT_MMCV = [
    *(sys.executable, "-c"),
    "import runpy, swin_mm.compat.patches; runpy.run_module('turns', run_name='__main__')",
]


@dataclass
class Job:
    connection: Any
    log: Path
    seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    result: Any = None

    def wait(self) -> float:
        try:
            end, self.peak_bytes, self.result = self.connection.recv()
        except EOFError:
            raise SystemExit(self.log.read_text()[-4000:]) from None
        return end

    def take_turn(self) -> None:
        start = time.perf_counter()
        self.connection.send(None)
        self.seconds.append(self.wait() - start)


@contextmanager
def started(command: list[Any], log: Path) -> Iterator[Job]:
    ours, theirs = Pipe()
    paths = [str(_HERE), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    environment = {
        "TURNS_SOCKET": str(theirs.fileno()),
        "PYTHONPATH": os.pathsep.join(paths if command[0] == sys.executable else paths[:1]),
    }
    with theirs, log.open("w") as output:
        process = subprocess.Popen(
            command,
            env=os.environ | environment,
            pass_fds=[theirs.fileno()],
            stdout=output,
            stderr=output,
            process_group=0,
        )
    try:
        yield Job(ours, log)
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def planned(recipe: str, is_small: bool, scratch: Path, options: Namespace) -> Config:
    task = task_of(load_config(find_config(recipe)))
    cfg, _ = plan_training(
        recipe,
        TrainOptions(
            data=options.coco if task == "detection" else options.ade,
            work_dir=scratch,
            batch_size=2,
            iters=10_000,
            image_size=_SMALL_SIZES[task] if is_small else None,
            seed=0,
            pretrained=False,
        ),
    )
    cfg.custom_imports.imports.append("turns")
    loader = cfg.train_dataloader
    loader.sampler.shuffle = False
    loader.pop("batch_sampler", None)
    # Stock has neither of these two parts of HTC++.
    steps = [step for step in loader.dataset.pipeline if step.type != "BitmapInstaBoost"]
    if "drop_path_rate" in cfg.model.get("neck", {}):
        cfg.model.neck.type = "FastFPN"
        del cfg.model.neck.drop_path_rate
    loader.dataset.pipeline = [{"type": "SeedByImage"}, *steps]
    if _DEVICE == "cpu":  # or the loading would happen in another job's turn
        loader.num_workers = cfg.test_dataloader.num_workers = 0
    return cfg


def save_weights(cfg: Config, checkpoint: str, path: Path) -> None:
    if checkpoint:
        weights = open_checkpoint(Path(checkpoint))["state_dict"]
    else:
        init_default_scope(cfg.default_scope)
        torch.manual_seed(0)
        model = MODELS.build(cfg.model)
        model.init_weights()
        weights = model.state_dict()
    torch.save({"state_dict": dict(weights)}, path)


def keep_test_images(cfg: Config, count: int, path: Path) -> None:
    dataset = cfg.test_dataloader.dataset
    dataset.indices = count
    if task_of(cfg) == "detection":  # stock's metric scores all the images of its file
        coco = json.loads(Path(dataset.ann_file).read_text())
        kept = {image["id"]: image for image in coco["images"][:count]}
        objects = [found for found in coco["annotations"] if found["image_id"] in kept]
        path.write_text(json.dumps(coco | {"images": [*kept.values()], "annotations": objects}))
        dataset.ann_file = cfg.test_evaluator.ann_file = str(path)


def measure(cfg: Config, mode: str, weights: Path, options: Namespace) -> tuple[list[Job], int]:
    """Stock's job, ours and, where it applies, ours with --amp; and how much was timed."""
    cfg, steps = deepcopy(cfg), options.steps if mode == "train" else 1
    turns = 1 + (options.turns if mode == "train" else options.images)
    cfg.custom_hooks = [{"type": "TakeTurns", "steps": steps}]
    cfg.load_from = str(weights)
    if mode == "test":
        keep_test_images(cfg, turns, weights.with_name("val.json"))
    ours, stock = weights.with_name("ours.py"), weights.with_name("stock.py")
    ours.write_text(cfg.pretty_text)
    stock.write_text(as_stock_run(cfg, imports=["turns"]).pretty_text)
    python = options.stock_python
    command = [*_OURS, mode, ours, *([weights] if mode == "test" else [])]
    commands = [
        [*([python, _HERE / "turns.py"] if python else _WITHOUT_MMCV), mode, stock],
        [*command, "--work-dir", weights.with_name(f"{mode}_fp32")],
    ]
    if feature_dtype(torch.device(_DEVICE)) != torch.float32:
        commands.append([*command, "--work-dir", weights.with_name(f"{mode}_amp"), "--amp"])
    with ExitStack() as running:
        jobs = [
            running.enter_context(started(command, weights.with_name(f"{number}.log")))
            for number, command in enumerate(commands)
        ]
        for job in jobs:
            job.wait()
        for _ in range(turns + (mode == "test")):
            for job in jobs:
                job.take_turn()
    return jobs, (turns - 1) * steps


def row(jobs: list[Job], count: int, mode: str) -> list[str]:
    stock, *ours = (1000 * sum(job.seconds[1:]) / count for job in jobs)  # without the first turn
    cells = [f"{stock:.0f}", *(f"{own:.0f} ({stock / own:.2f}×)" for own in ours)]
    if len(ours) == 1:  # no --amp on this device
        cells.append("")
    if mode == "test":
        scores = (", ".join(f"{score:.3f}" for score in job.result) for job in jobs)
        return [*cells, "", " / ".join(scores)]
    most, *peaks = (job.peak_bytes for job in jobs)
    memory = [f"{most / 1e9:.1f} GB", *(f"{peak / most:.2f}" for peak in peaks)]
    return [*cells, " / ".join(memory), " / ".join(f"{job.result:.4f}" for job in jobs)]


def parse_options() -> Namespace:
    parser = ArgumentParser(description=__doc__)
    add, on_gpu = parser.add_argument, _DEVICE == "cuda"
    add("models", nargs="+", metavar="RECIPE[=CHECKPOINT]", help="with none, random weights")
    add("--coco", type=Path, metavar="DIR")
    add("--ade", type=Path, metavar="DIR")
    add("--stock-python", help="of an environment with compiled mmcv; else torchvision's ops serve")
    add("--sizes", nargs="+", choices=("recipe", "small"), default=("recipe", "small"))
    add("--modes", nargs="+", choices=("train", "test"), default=("train", "test"))
    add("--turns", type=int, default=3, help="of training, after one to warm up")
    add("--steps", type=int, default=12 if on_gpu else 1, help="in each turn of training")
    add("--images", type=int, default=8, help="to test on, after one to warm up")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    print(f"{hardware(_DEVICE)}\n")
    print("| Job | Stock, ms | swin_mm | With `--amp` | Peak memory | First loss, or scores |")
    print("|---" * 6 + "|")
    for recipe, _, checkpoint in (model.partition("=") for model in options.models):
        for size in options.sizes:
            with tempfile.TemporaryDirectory() as scratch:
                cfg = planned(recipe, size == "small", Path(scratch), options)
                save_weights(cfg, checkpoint, weights := Path(scratch, "weights.pth"))
                for mode in options.modes:
                    cells = row(*measure(cfg, mode, weights, options), mode)
                    print(f"| {recipe}, {size} size, {mode} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
