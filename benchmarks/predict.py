"""`swin-mm predict` against DetInferencer and MMSegInferencer, with pictures and result files.

    python benchmarks/predict.py RUN... --images DIR --stock-python stock/bin/python
    python benchmarks/predict.py RUN... --images DIR --memory

A RUN is a work dir or a checkpoint. Loading the model and one first image are not timed.
"""

import json
import os
import resource
import subprocess
import tempfile
import time
import warnings
from argparse import ArgumentParser, Namespace
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import numpy as np
import torch
from PIL import Image
from stock_config import as_stock
from timing import hardware

import swin_mm
from swin_mm.data.images import list_images
from swin_mm.engine.checkpoints import checkpoint_to_resume
from swin_mm.engine.config import RECIPES, load_config
from swin_mm.engine.precision import feature_dtype
from swin_mm.engine.predicting import LABELS, RESULTS, predict_files

_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_MEMORY_MARKS = (100, 1000)
_LEAST_AGREEMENT = 0.95  # rounding can tip NMS, or the class of a pixel


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    parser.add_argument("--images", type=Path, required=True, metavar="DIR")
    parser.add_argument("--count", type=int, default=50 if _DEVICE == "cuda" else 4)
    mode = parser.add_mutually_exclusive_group(required=True).add_argument
    mode("--stock-python", help="of an environment with compiled mmcv and no swin_mm")
    mode("--memory", action="store_true", help="resident memory after 100 and 1,000 images")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.memory:
        heads, measure = [f"MB after {mark:,}" for mark in _MEMORY_MARKS], _memory
    else:
        heads = ["stock, ms", "ours, ms", "ratio", "with --amp, ms", "ratio", "same results"]
        measure = _speed
    print(f"{hardware(_DEVICE)}\n\n| run | {' | '.join(heads)} |\n{'|---' * (len(heads) + 1)}|")
    for run in options.runs:
        with tempfile.TemporaryDirectory() as scratch:
            checkpoint = checkpoint_to_resume(run) if run.is_dir() else run
            cells = measure(checkpoint, Path(scratch), options)
        print(f"| {run.name} | {' | '.join(cells)} |", flush=True)


def _images(folder: Path, count: int, scratch: Path) -> dict[str, Path]:
    """Each under a name of its own, though the folder may hold fewer."""
    images = {}
    for number, source in enumerate(islice(cycle(list_images(folder)), count)):
        link = scratch / f"{number}{source.suffix}"
        link.symlink_to(source.absolute())
        images[link.name] = link
    return images


def _speed(checkpoint: Path, scratch: Path, options: Namespace) -> list[str]:
    images = _images(options.images, options.count, scratch)
    predictor = swin_mm.load(checkpoint)
    stock = _time_stock(predictor, images, scratch, options.stock_python)
    ours = _time_ours(predictor, images, scratch / "ours")
    mixed = ["", ""]
    if feature_dtype(torch.device(_DEVICE)) != torch.float32:
        seconds = _time_ours(swin_mm.load(checkpoint, amp=True), images, scratch / "mixed")
        mixed = _against(stock, seconds)
    agreement = _agreement(predictor.task, len(images), scratch / "ours", scratch / "stock")
    if agreement < _LEAST_AGREEMENT:
        raise SystemExit(f"{checkpoint}: only {agreement:.1%} of the results are stock's")
    return [f"{stock * 1e3:.0f}", *_against(stock, ours), *mixed, f"{agreement:.2%}"]


def _against(stock: float, seconds: float) -> list[str]:
    return [f"{seconds * 1e3:.0f}", f"{stock / seconds:.1f}×"]


def _time_ours(predictor: swin_mm.Predictor, images: dict[str, Path], out: Path) -> float:
    predict_files(predictor, dict(islice(images.items(), 1)), out.with_name(f"{out.name}-warm"))
    start = time.perf_counter()
    predict_files(predictor, images, out)
    return (time.perf_counter() - start) / len(images)


def _time_stock(
    predictor: swin_mm.Predictor, images: dict[str, Path], scratch: Path, python: str
) -> float:
    is_detector = predictor.task == "detection"
    recipe = load_config(RECIPES / "_base_" / ("coco_3x.py" if is_detector else "ade20k_160k.py"))
    meta = {key: predictor.dataset_meta[key] for key in ("classes", "palette")}
    cfg = as_stock(predictor.cfg)
    cfg.visualizer = recipe.visualizer
    if is_detector:  # DetInferencer asks it for the palette
        cfg.test_dataloader.dataset.update(type="CocoDataset", metainfo=meta)
    config, weights = scratch / "stock_model.py", scratch / "stock_model.pth"
    config.write_text(cfg.pretty_text, encoding="utf-8")
    torch.save(
        {"state_dict": predictor.model.state_dict(), "meta": {"dataset_meta": meta}}, weights
    )
    script = Path(__file__).with_name("stock_predict.py")
    done = subprocess.run(
        [python, script, config, weights, scratch / "stock", *images.values()],
        env={key: value for key, value in os.environ.items() if key != "PYTHONPATH"},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise SystemExit(done.stderr)
    return float(done.stdout.split()[-1])


def _agreement(task: str, count: int, ours: Path, stock: Path) -> float:
    """The part of stock's pixels, or of its objects, that we give too."""
    if task == "segmentation":
        pairs = (
            (ours / LABELS / f"{n}.png", stock / f"pred/{n + 1:08}_pred.png") for n in range(count)
        )
        return float(np.mean([np.equal(*map(Image.open, pair)).mean() for pair in pairs]))
    results, matched = json.loads((ours / RESULTS).read_text()), []
    for number in range(count):
        own = [[*r["bbox"][:2], 100 * r["score"]] for r in results if r["image_id"] == number]
        theirs = json.loads((stock / f"preds/{number}.json").read_text())
        for box, score in zip(theirs["bboxes"], theirs["scores"], strict=True):
            gaps = np.abs(np.reshape(own, (-1, 3)) - [*box[:2], 100 * score])
            matched.append((gaps < 0.5).all(axis=1).any())
    return float(np.mean(matched)) if matched else float(not results)


def _memory(checkpoint: Path, scratch: Path, options: Namespace) -> list[str]:
    """Within one run. A peak would show only the loading of the checkpoint."""

    def note(*_: object) -> None:
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        megabytes.append(pages * resource.getpagesize() / 1e6)

    predictor, megabytes = swin_mm.load(checkpoint), []
    predictor.model.data_preprocessor.register_forward_hook(note)
    predict_files(predictor, _images(options.images, max(_MEMORY_MARKS), scratch), scratch / "out")
    return [f"{median(megabytes[mark - 20 : mark]):.0f}" for mark in _MEMORY_MARKS]


if __name__ == "__main__":
    main()
