"""Rescaling every size in a recipe's pipelines together."""

from typing import Any

from mmengine.config import Config

from swin_mm.engine.config import nested_dicts, task_of
from swin_mm.engine.fit_heads import allow_small_images
from swin_mm.errors import UserError

_SIZE_KEYS = {"scale", "scales", "crop_size", "size"}


def fit_image_size(cfg: Config, size: int) -> None:
    """Make `size` the long side of a detector's input, or the side of a segmentor's crop."""
    factor = size / current_size(cfg)
    loaders = [cfg.get(f"{stage}_dataloader") for stage in ("train", "val", "test")]
    pipelines = [part["pipeline"] for part in nested_dicts(loaders) if "pipeline" in part]
    owners = [pipelines, cfg.model.data_preprocessor, cfg.get("tta"), cfg.get("tta_pipeline")]
    # By identity: the same dict may be a step of two pipelines.
    steps = {id(step): step for step in nested_dicts(owners)}
    for step in steps.values():
        for key in step.keys() & _SIZE_KEYS:
            step[key] = _scaled(step[key], factor)
    if factor < 1:
        allow_small_images(cfg)
    cfg.image_size = size  # checkpoints record it, so that `test` can follow


def size_at_test(cfg: Config) -> tuple[int, int]:
    """The sides that a test image is resized to fit, in either order."""
    sizes = [step["scale"] for step in nested_dicts(cfg.test_dataloader) if step.get("scale")]
    if not sizes:
        raise UserError("The config's test pipeline has no step with a scale")
    return max(sizes, key=max)


def current_size(cfg: Config) -> int:
    if task_of(cfg) == "detection":
        return max(size_at_test(cfg))
    if crop := cfg.model.data_preprocessor.get("size"):
        return max(crop)
    raise UserError("--image-size found no size in the config to rescale")


def _scaled(value: Any, factor: float) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_scaled(item, factor) for item in value)
    # Floats are ratios, not pixels.
    return max(round(value * factor), 1) if isinstance(value, int) else value
