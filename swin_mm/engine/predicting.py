"""Predicting on image files, into a folder."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cv2
from torchvision.models.detection import MaskRCNN_ResNet50_FPN_Weights

from swin_mm.data.inputs import LABELS, PICTURES, RESULTS, find_inputs, label_map_names
from swin_mm.data.inspection import with_progress
from swin_mm.data.progress_bar import ProgressBar
from swin_mm.defaults import MIN_SCORE, OVERLAP
from swin_mm.engine.allocator import reusing_memory
from swin_mm.engine.background import THREADS, behind
from swin_mm.engine.files import write_file
from swin_mm.engine.memory import is_out_of_memory
from swin_mm.engine.pictures import save_picture
from swin_mm.engine.predictions import Detections, LabelMap
from swin_mm.engine.predictor import Predictor
from swin_mm.engine.tiles import Tile
from swin_mm.engine.trained import load_trained
from swin_mm.errors import UserError, refuse_if_any

_UNFINISHED = "predictions.unfinished.json"
_MOST_ID_DIGITS = 15  # JSON readers that use floats would round more

type _Record = Callable[[int, Any], None]  # takes an image's place among the inputs


def predict_files(
    predictor: Predictor[Any],
    images: dict[str, Path],
    out: Path,
    tile: int | None = None,
    overlap: float = OVERLAP,
    min_score: float = MIN_SCORE,
    pictures: bool = True,
) -> list[str]:
    """Returns why some images were left out, having reported each as it was met."""
    names, faults = list(images), []
    tiling = predictor.tiling(tile, overlap)
    jobs = predictor.jobs(images.values(), tiling, _with_tile_progress)
    out.mkdir(parents=True, exist_ok=True)
    with (
        reusing_memory(),
        behind(1 if tiling else THREADS) as start,
        _recording(predictor, names, out, start) as record,
    ):
        for place, finish in enumerate(with_progress(jobs, "Predicting", len(names), delay=0)):
            try:
                found = _attempt(finish, images[names[place]])
            except UserError as error:
                faults.append(str(error))
                ProgressBar.write(faults[-1], sys.stderr)
                continue
            record(place, found)
            if pictures:
                start(save_picture, found, out / PICTURES, names[place], min_score)
    return faults


def predict(
    config: str | Path,
    checkpoint: Path,
    inputs: Sequence[str | Path],
    out: Path,
    amp: bool = False,
    cfg_options: dict[str, Any] | None = None,
    **options: Any,
) -> None:
    """`swin-mm predict`. Inputs that cannot be used make an error only after the rest are done."""
    images, faults = find_inputs(inputs)
    if not images:
        raise UserError("\n".join(faults))
    _refuse_used(out)
    predictor: Predictor[Any] = Predictor(load_trained(config, checkpoint, cfg_options), amp=amp)
    for fault in faults:
        print(fault, file=sys.stderr)
    unread = predict_files(predictor, images, out, **options)
    written = [str(out / name) for name in (RESULTS, LABELS, PICTURES) if (out / name).exists()]
    if done := len(images) - len(unread):
        device = next(predictor.model.parameters()).device.type
        count = f"{done:,} image{'s' * (done > 1)}"
        print(f"Predicted {count} on {device}: see {' and '.join(written)}")
    refuse_if_any(faults + unread, f"{len(faults + unread):,} of the inputs")


def _refuse_used(out: Path) -> None:
    """A dataset has folders of these names too, and two runs' results must not mix."""
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file, and --out takes a folder")
    for path in (out / RESULTS, out / LABELS, out / PICTURES):
        if path.exists() and not (path.is_dir() and not any(path.iterdir())):
            raise UserError(f"{path} already exists. Pass another --out, or delete it.")


def _with_tile_progress(tiles: list[Tile]) -> Iterator[Tile]:
    return with_progress(tiles, "This image", len(tiles), unit="tile")


def _attempt[T](finish: Callable[[], T], path: Path) -> T:
    try:
        return finish()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(
            f"{path} needs more memory than there is. Try a (smaller) --tile."
        ) from None


@contextmanager
def _recording(
    predictor: Predictor[Any], names: list[str], out: Path, start: Callable[..., None]
) -> Iterator[_Record]:
    if predictor.task == "segmentation":
        files = label_map_names(names)
        yield lambda place, found: start(_save_labels, found, out / LABELS / files[place])
        return
    image_ids, category_ids = _image_ids(names), _category_ids(predictor.dataset_meta)
    with _json_list(out) as append:

        def record(place: int, found: Detections) -> None:
            image = {"image_id": image_ids[place], "file_name": names[place]}
            for result in _coco_results(found, category_ids):
                append(image | result)

        yield record


def _save_labels(found: LabelMap, path: Path) -> None:
    write_file(path, cv2.imencode(".png", found.labels)[1].tobytes())


@contextmanager
def _json_list(out: Path) -> Iterator[Callable[[object], None]]:
    """Written as it grows. A run that is stopped leaves a sound list, under another name."""
    separator = "\n"

    def append(item: object) -> None:
        nonlocal separator
        file.write(separator + json.dumps(item))
        separator = ",\n"

    with (out / _UNFINISHED).open("w") as file:
        file.write("[")
        try:
            yield append
        finally:
            file.write("\n]\n")
    (out / _UNFINISHED).replace(out / RESULTS)


def _coco_results(found: Detections, category_ids: Sequence[int]) -> Iterator[dict[str, Any]]:
    for index, (left, top, right, bottom) in enumerate(found.boxes.tolist()):
        label = found.labels[index]
        yield {
            "category_id": category_ids[label],
            "category_name": found.classes[label],
            "score": float(found.scores[index]),
            "bbox": [left, top, right - left, bottom - top],
        } | ({"segmentation": found.rles[index]} if found.rles else {})


def _image_ids(names: list[str]) -> Sequence[int]:
    """COCO names each file by its id. Other images are counted from 1."""
    stems = (Path(name).stem for name in names)
    ids = [int(stem) for stem in stems if stem.isdecimal() and len(stem) <= _MOST_ID_DIGITS]
    return ids if len(set(ids)) == len(names) else range(1, len(names) + 1)


def _category_ids(meta: dict[str, Any]) -> Sequence[int]:
    """Stock checkpoints hold none. Theirs are COCO's, or are taken to count from 1."""
    classes, coco = meta["classes"], MaskRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"]
    if ids := meta.get("category_ids"):
        return ids
    if classes == [name for name in coco[1:] if name != "N/A"]:
        return list(map(coco.index, classes))
    return range(1, len(classes) + 1)
