"""Putting our readers into a pipeline.

Configs keep the stock steps' names, since OpenMMLab's inference APIs find steps by those names.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from swin_mm.data.images import read_image

type Step = dict[str, Any]


class LoadImage:
    def __init__(self, value_range: Sequence[int] | None, to_float32: bool) -> None:
        self.value_range = value_range
        self.to_float32 = to_float32

    def __call__(self, sample: dict[str, Any]) -> dict[str, Any]:
        image = read_image(Path(sample["img_path"]), self.value_range)
        pixels = image.astype(np.float32) if self.to_float32 else image
        return sample | {"img": pixels, "img_shape": image.shape[:2], "ori_shape": image.shape[:2]}


def with_our_readers(
    pipeline: Any, metainfo: Mapping[str, Any] | None, load_annotations: Callable[[Step], Step]
) -> Any:
    """A copy of `pipeline` with its loading steps replaced, however deep they lie."""
    if type(pipeline) in (list, tuple):
        steps = (with_our_readers(step, metainfo, load_annotations) for step in pipeline)
        return type(pipeline)(steps)
    if not isinstance(pipeline, dict):
        return pipeline
    step = {
        key: with_our_readers(part, metainfo, load_annotations) for key, part in pipeline.items()
    }
    name = str(step.get("type")).rpartition(".")[2]
    if name == "LoadAnnotations":
        return load_annotations(step)
    # Other channels than BGR, and remote storage, stay the stock step's job.
    is_plain = step.get("color_type", "color") == "color" and not step.get("backend_args")
    if name == "LoadImageFromFile" and is_plain:
        value_range = (metainfo or {}).get("value_range")
        return {"type": LoadImage, "value_range": value_range, "to_float32": step.get("to_float32")}
    return step
