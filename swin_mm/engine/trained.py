"""A trained model, with its config fitted to what the checkpoint says of it."""

from pathlib import Path
from typing import Any, NamedTuple

from mmengine.config import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import DATASETS, MODELS, DefaultScope

import swin_mm.plugin  # noqa: F401
from swin_mm.data.palette import make_palette
from swin_mm.engine.config import find_config, load_config, nested_dicts, override, task_of
from swin_mm.engine.fit_crowds import fit_crowds
from swin_mm.engine.fit_heads import remove_mask_head, remove_semantic_branch, set_class_count
from swin_mm.engine.fit_image_size import fit_image_size
from swin_mm.engine.loading import load_model, open_checkpoint
from swin_mm.engine.stored_config import stored_config
from swin_mm.errors import UserError

_OPTIONAL_HEADS = {"mask_head": remove_mask_head, "semantic_head": remove_semantic_branch}


class Trained(NamedTuple):
    cfg: Config
    model: Any  # in eval mode, on the CPU
    # `classes` and `palette`; where they are known, `category_ids` and `value_range` too.
    dataset_meta: dict[str, Any]


def load_trained(
    config: str | Path | None, checkpoint: str | Path, cfg_options: dict[str, Any] | None = None
) -> Trained:
    """Needs no dataset, and downloads nothing. With no config, the checkpoint's own is read."""
    given = None if config is None else load_config(find_config(config))
    contents = open_checkpoint(Path(checkpoint))
    cfg = stored_config(contents, checkpoint) if given is None else given
    task_of(cfg)
    meta = trained_meta(contents)
    if meta and (cap := meta.get("max_detections")):
        fit_crowds(cfg, cap, cap)
    fit_checkpoint(cfg, contents, cfg_options or {})
    with DefaultScope.overwrite_default_scope(cfg.default_scope):
        meta = meta or _configured_meta(cfg, checkpoint)
        set_class_count(cfg, len(meta["classes"]))
        model = revert_sync_batchnorm(MODELS.build(cfg.model))
    load_model(model, contents["state_dict"], str(checkpoint), is_new_run=False)
    model.eval()
    model.dataset_meta = meta
    return Trained(cfg, model, meta)


def fit_checkpoint(cfg: Config, contents: dict[str, Any], cfg_options: dict[str, Any]) -> None:
    """Give `cfg` the image size and the heads that an opened checkpoint was trained with."""
    if (size := contents["meta"].get("image_size")) and "image_size" not in cfg:
        fit_image_size(cfg, int(size))
    override(cfg, cfg_options)  # after that, so that the sizes a user gives are in pixels
    modules = {name for key in contents["state_dict"] for name in key.split(".")}
    for head, remove in _OPTIONAL_HEADS.items():
        if head not in modules:
            remove(cfg)


def trained_meta(contents: dict[str, Any]) -> dict[str, Any] | None:
    """What an opened checkpoint says of its dataset."""
    return plain_meta(contents["meta"].get("dataset_meta") or {})


def plain_meta(stored: dict[str, Any]) -> dict[str, Any] | None:
    """Rebuilt from strings and numbers, so that nothing else gets from a file into the config."""
    if not stored.get("classes"):
        return None
    classes = [str(name) for name in stored["classes"]]
    meta: dict[str, Any] = {"classes": classes, "palette": _palette(stored, len(classes))}
    for key in stored.keys() & {"category_ids", "value_range"}:
        meta[key] = [int(number) for number in stored[key]]
    if "max_detections" in stored:
        meta["max_detections"] = int(stored["max_detections"])
    return meta


def _palette(stored: dict[str, Any], count: int) -> list[tuple[int, ...]]:
    try:
        colours = [(int(r), int(g), int(b)) for r, g, b in stored["palette"][:count]]
    except (KeyError, TypeError, ValueError):  # mmdet also takes a palette's name
        return make_palette(count)
    return [*colours, *make_palette(count)[len(colours) :]]


def _configured_meta(cfg: Config, checkpoint: str | Path) -> dict[str, Any]:
    for dataset in nested_dicts(cfg.get("test_dataloader")):
        if dataset.keys() >= {"type", "pipeline"}:
            unread = DATASETS.build({**dataset, "pipeline": [], "lazy_init": True})
            if meta := plain_meta(unread.metainfo):
                return meta
    raise UserError(f"Neither {checkpoint} nor the config's test dataset names the classes")
