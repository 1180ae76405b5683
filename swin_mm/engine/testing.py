"""Scoring a checkpoint."""

from pathlib import Path
from typing import Any

from mmengine.config import Config

import swin_mm.plugin  # noqa: F401
from swin_mm.engine.config import default_work_dir, find_config, load_config, nested_dicts
from swin_mm.engine.fit_data import default_data, fit_test_data
from swin_mm.engine.fit_tta import fit_tta
from swin_mm.engine.loading import open_checkpoint
from swin_mm.engine.pictures import PictureHook
from swin_mm.engine.precision import use_mixed_precision
from swin_mm.engine.progress import ProgressHook
from swin_mm.engine.runner import SwinRunner
from swin_mm.engine.trained import fit_checkpoint, trained_meta
from swin_mm.errors import UserError

_TRAINING_KEYS = ("train_dataloader", "train_cfg", "optim_wrapper", "param_scheduler")


def score_checkpoint(
    config: str | Path,
    checkpoint: Path,
    data: Path | None = None,
    work_dir: Path | None = None,
    show_dir: Path | None = None,
    cfg_options: dict[str, Any] | None = None,
    split: str = "val",
    tta: bool = False,
    amp: bool = False,
) -> dict[str, float]:
    """Score `checkpoint` on a split, with the classes and image size it was trained with."""
    path = find_config(config)
    cfg = load_config(path)
    contents = open_checkpoint(checkpoint)
    fit_checkpoint(cfg, contents, cfg_options or {})
    # Its own folder, so that the training run's metrics.json stays that run's.
    cfg.work_dir = str(work_dir or default_work_dir(path, cfg) / "test")
    _fit_data(cfg, data, split, trained_meta(contents), checkpoint)
    cfg.update(dict.fromkeys(_TRAINING_KEYS), load_from=str(checkpoint), resume=False)
    hooks = [ProgressHook()]
    if tta:
        hooks.append(fit_tta(cfg))
    if show_dir:
        hooks.append(PictureHook(show_dir))

    runner = SwinRunner.from_cfg(cfg)
    if amp:
        use_mixed_precision(runner.model)
    runner.register_custom_hooks(hooks)
    runner.opened_checkpoint = contents
    del contents  # the runner lets go of it once the weights are in the model
    metrics = runner.test()
    if metrics:
        runner.logger.info(f"All the scores are in {Path(cfg.work_dir, 'metrics.json')}")
    else:
        runner.logger.info(f"The results are in {cfg.work_dir}")
    if show_dir:
        runner.logger.info(f"The pictures are in {show_dir}")
    return metrics


def _fit_data(
    cfg: Config, data: Path | None, split: str, trained: dict[str, Any] | None, checkpoint: Path
) -> None:
    if not data and split != "val" and "data_folder" in cfg:  # a run's config points at val
        data = Path(cfg.data_folder)
    if root := data or default_data(cfg):
        fit_test_data(cfg, root, trained, split)
    elif split != "val":
        raise UserError(f"--split {split} needs --data, since the config names its own files")
    elif trained:
        for part in nested_dicts(cfg.test_dataloader):
            if "classes" in part and list(part["classes"]) != trained["classes"]:
                raise UserError(f"{checkpoint} was trained on other classes than the config's")
