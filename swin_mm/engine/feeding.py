"""Getting training batches to the device, without making it or the host wait."""

import os
from collections.abc import Callable
from copy import copy
from typing import Any

import torch
from mmdet.models import DetDataPreprocessor
from mmengine.structures import BaseDataElement
from mmseg.models import SegDataPreProcessor
from torch import Tensor

_MOST_WORKERS = 8  # each is started anew after every validation
_WORKERS_PER_IMAGE = 2  # of a pass
_CORES_TO_SPARE_ONE = 5
_SWAPS_CHANNELS = {
    DetDataPreprocessor: "_channel_conversion",
    SegDataPreProcessor: "channel_conversion",
}


def suited_to_machine(loader: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """A data loader's config, with the settings that it leaves open chosen for this machine."""
    cores = _count_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if device.type != "cpu":
        wanted = _WORKERS_PER_IMAGE * loader.get("batch_size", 1)
        workers = max(min(cores - 1, wanted, _MOST_WORKERS), 1)
    else:  # a worker holds up one of the model's threads, and the others wait for that one
        needs_one = loader.get("persistent_workers") or loader.get("prefetch_factor")
        workers = int(cores >= _CORES_TO_SPARE_ONE or bool(needs_one))
    return {"num_workers": workers, "pin_memory": device.type == "cuda", **loader}


def _count_cores() -> int:
    if hasattr(os, "sched_getaffinity"):  # a job scheduler gives a run only some of them
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class PinnableBatch:
    """A DataLoader pins the images of a batch, but does not look for label maps in its samples."""

    def __init__(self, collate: Callable[[list[Any]], Any], items: list[Any]) -> None:
        self._batch = collate(items)

    def pin_memory(self) -> Any:
        return _pinned(self._batch)


def _pinned(value: Any) -> Any:
    match value:
        case Tensor():
            return value.pin_memory()
        case BaseDataElement():
            return value.new(**_pinned(dict(value.items())))
        case dict():
            return {key: _pinned(item) for key, item in value.items()}
        case list():
            return [_pinned(item) for item in value]
    return value


def preprocess(preprocessor: Any, batch: dict[str, Any]) -> dict[str, Any]:
    """`preprocessor(batch, training=True)`.

    The stock ones wait for a GPU to finish the last pass: at each copy, and as they send it the
    list of channels that turns BGR into RGB.
    """
    flag = _SWAPS_CHANNELS.get(type(preprocessor))
    images = batch["inputs"]
    if flag is None or not isinstance(images, list) or any(len(image) != 3 for image in images):
        return preprocessor(batch, True)
    twin = copy(preprocessor)
    twin._non_blocking = twin.device.type == "cuda"
    if getattr(twin, flag):
        setattr(twin, flag, False)
        images = [image.flip(0) for image in twin.cast_data(images)]
    return twin({**batch, "inputs": images}, True)
