"""Turning a config's test into one over several scales and flips."""

from typing import Any

from mmengine.config import Config
from mmengine.hooks import PrepareTTAHook

from swin_mm.engine.config import nested_dicts, task_of
from swin_mm.errors import UserError

_MERGERS = {"detection": "DetectorTTA", "segmentation": "SegmentorTTA"}


def fit_tta(cfg: Config) -> PrepareTTAHook:
    """Make the test pipeline give every view. The hook wraps the model once it is loaded."""
    for dataset in nested_dicts(cfg.test_dataloader):
        if "pipeline" not in dataset:
            continue
        if "tta_pipeline" in cfg and "tta" not in cfg:  # as stock configs have it
            dataset["pipeline"] = cfg.tta_pipeline
        else:
            dataset["pipeline"] = _with_views(dataset["pipeline"], cfg.get("tta") or {})
        break
    return PrepareTTAHook({"type": _MERGERS[task_of(cfg)]})


def _with_views(pipeline: list[dict[str, Any]], settings: dict[str, Any]) -> list[dict[str, Any]]:
    at = next((index for index, step in enumerate(pipeline) if step.get("scale")), None)
    if at is None:
        raise UserError("--tta found no step with a scale in the config's test pipeline")
    scales, flip = settings.get("scales", [pipeline[at]["scale"]]), settings.get("flip", True)
    are_sizes = isinstance(scales, list | tuple) and scales and all(map(_is_size, scales))
    if not are_sizes or not isinstance(flip, bool) or settings.keys() - {"scales", "flip"}:
        raise UserError(
            f'tta takes scales such as "[(1333,800),(1600,960)]" and flip, True or False, but the '
            f"config has {settings}"
        )
    choices = [
        [{**pipeline[at], "scale": tuple(scale)} for scale in scales],
        [{"type": "RandomFlip", "prob": prob} for prob in ([0.0, 1.0] if flip else [0.0])],
        *([_recording_flips(step)] for step in pipeline[at + 1 :]),
    ]
    return [*pipeline[:at], {"type": "TestTimeAug", "transforms": choices}]


def _is_size(value: Any) -> bool:
    is_pair = isinstance(value, list | tuple) and len(value) == 2
    return is_pair and all(isinstance(side, int) and side > 0 for side in value)


def _recording_flips(step: dict[str, Any]) -> dict[str, Any]:
    if "meta_keys" not in step:  # the packers' defaults have them
        return step
    return {**step, "meta_keys": (*step["meta_keys"], "flip", "flip_direction")}
