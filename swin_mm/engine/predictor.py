"""A trained model that takes images."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from mmengine.dataset import Compose, pseudo_collate
from mmengine.device import get_device
from mmengine.registry import DefaultScope
from PIL import Image

from swin_mm.data.drawing import Painter, Picture
from swin_mm.data.images import ImageSource, pixels_of
from swin_mm.defaults import OVERLAP
from swin_mm.engine.background import THREADS, ahead
from swin_mm.engine.config import nested_dicts, task_of
from swin_mm.engine.fit_image_size import size_at_test
from swin_mm.engine.precision import use_mixed_precision
from swin_mm.engine.predictions import Detections, LabelMap, Prediction
from swin_mm.engine.tiles import Tile, Tiling, join_detections, join_label_maps
from swin_mm.engine.trained import Trained
from swin_mm.errors import UserError

type _Watcher = Callable[[list[Tile]], Iterable[Tile]]

_TASKS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "detection": (Detections.of_sample, join_detections),
    "segmentation": (LabelMap.of_sample, join_label_maps),
}


class _Read(NamedTuple):
    image: Picture
    batch: Any  # None if it goes in tile by tile


class Predictor[T: Prediction]:
    """Gives `Detections` or a `LabelMap` for a path, a PIL image or an RGB array.

    With `tile`, an image goes in as squares of that side, which overlap by at least `overlap` of
    it. `tile=True` takes the side that the model's pipeline does not resize.
    """

    def __init__(
        self, trained: Trained, device: str | torch.device | None = None, amp: bool = False
    ) -> None:
        self.cfg, model, self.dataset_meta = trained
        self.task = task_of(self.cfg)
        self.classes: list[str] = self.dataset_meta["classes"]
        self.model: Any = model.to(device or get_device())
        if amp:
            use_mixed_precision(self.model)
        self._painter = Painter(self.classes, self.dataset_meta["palette"])
        self._of_sample, self._join = _TASKS[self.task]
        loader, *self._steps = _test_steps(self.cfg)
        self._dtype = np.float32 if loader.get("to_float32") else np.uint8

    def __call__(
        self, image: ImageSource, *, tile: int | None = None, overlap: float = OVERLAP
    ) -> T:
        tiling = self.tiling(tile, overlap)
        pipeline = self._pipeline(tiling)
        return self._predict(self._read(pipeline, tiling, image), pipeline, tiling)

    def map(
        self, images: Iterable[ImageSource], *, tile: int | None = None, overlap: float = OVERLAP
    ) -> Iterator[T]:
        """One after another, while other threads read the next few."""
        if _is_one_image(images):
            raise UserError("map takes several images. For one, call predictor(image).")
        # A video's frames may all come in one array or PIL image, which the next one overwrites.
        kept = (im.copy() if isinstance(im, np.ndarray | Image.Image) else im for im in images)
        return (finish() for finish in self.jobs(kept, self.tiling(tile, overlap)))

    def jobs(
        self, images: Iterable[ImageSource], tiling: Tiling | None, watch: _Watcher = iter
    ) -> Iterator[Callable[[], T]]:
        """For each image, a function that predicts it. If one fails, the others still work.

        Each image's tiles pass through `watch`, as for a progress bar.
        """
        pipeline = self._pipeline(tiling)
        threads = 1 if tiling else THREADS  # each holds an image
        for read in ahead(partial(self._read, pipeline, tiling), images, threads):
            yield partial(lambda read: self._predict(read.result(), pipeline, tiling, watch), read)

    def tiling(self, tile: int | None, overlap: float) -> Tiling | None:
        if tile is None or tile is False:
            return None
        return Tiling(min(size_at_test(self.cfg)) if tile is True else tile, overlap)

    def _pipeline(self, tiling: Tiling | None) -> Compose:
        steps = [_for_tiles(step, tiling.side) if tiling else step for step in self._steps]
        with DefaultScope.overwrite_default_scope(self.cfg.default_scope):
            return Compose(steps)

    def _read(self, pipeline: Compose, tiling: Tiling | None, source: ImageSource) -> _Read:
        image = pixels_of(source, self.dataset_meta.get("value_range"))
        return _Read(image, None if tiling else self._batch(pipeline, image))

    def _batch(self, pipeline: Compose, image: Picture) -> Any:
        sample = {"img": image.astype(self._dtype, copy=False), "img_id": 0, "img_path": None}
        sample |= dict.fromkeys(("img_shape", "ori_shape"), image.shape[:2])
        return pseudo_collate([pipeline(sample)])

    def _predict(
        self, read: _Read, pipeline: Compose, tiling: Tiling | None, watch: _Watcher = iter
    ) -> T:
        if not tiling:
            return self._run(*read)
        tiles = tiling.cut(read.image)
        crops = (read.image[tile.rows.seen, tile.columns.seen] for tile in watch(tiles))
        parts = (self._run(crop, self._batch(pipeline, crop)) for crop in crops)
        return self._join(parts, tiles, read.image, self._painter)

    @torch.no_grad()
    def _run(self, image: Picture, batch: Any) -> T:
        (sample,) = self.model.test_step(batch)
        return self._of_sample(sample, image, self._painter)


def _is_one_image(given: object) -> bool:
    """An image's rows would pass for grey images, three pixels wide."""
    if isinstance(given, np.ndarray):
        return given.ndim == 3 and given.shape[2] in (1, 3, 4)
    return isinstance(given, str | Path | Image.Image)


def _test_steps(cfg: Any) -> list[dict[str, Any]]:
    """The test pipeline without its labels. The first step is the one that reads the image."""
    datasets = nested_dicts(cfg.get("test_dataloader"))
    pipeline: Any = next((part["pipeline"] for part in datasets if "pipeline" in part), [])
    steps = [step for step in pipeline if "Annotation" not in str(step["type"])]
    first = steps[0] if steps else {"type": None}
    is_plain = first.get("color_type", "color") == "color"
    if not (is_plain and str(first["type"]).endswith("LoadImageFromFile")):
        raise UserError("The config's test pipeline must start with LoadImageFromFile, in colour")
    return steps


def _for_tiles(step: dict[str, Any], side: int) -> dict[str, Any]:
    """Scales all tiles alike. Where the image is a narrow strip, they would be blown up to fit."""
    if not (step["type"] == "Resize" and step.get("keep_ratio") and step.get("scale")):
        return step
    return {**step, "scale": None, "scale_factor": float(np.min(step["scale"]) / side)}
