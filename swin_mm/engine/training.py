"""Training a config on a dataset."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.device import get_device
from mmengine.registry import DATASETS, init_default_scope

import swin_mm.plugin  # noqa: F401
from swin_mm.engine.checkpoints import LAST, refuse_used_work_dir
from swin_mm.engine.config import (
    WORK_DIR_CONFIG,
    default_work_dir,
    find_config,
    load_config,
    nested_dicts,
    override,
)
from swin_mm.engine.fit_data import default_data, fit_training_data
from swin_mm.engine.fit_heads import fit_semantic_branch
from swin_mm.engine.fit_image_size import fit_image_size
from swin_mm.engine.fit_schedule import fit_schedule
from swin_mm.engine.progress import ProgressHook
from swin_mm.engine.runner import SwinRunner
from swin_mm.errors import UserError

# A checkpoint restores these, so changing them on resuming would have no effect or a wrong one.
_FIXED_FOR_A_RUN = ("optim_wrapper", "param_scheduler", "train_cfg")
# These must stay in step with the rest of the schedule, so they are only inputs to the fitting.
_FITTED_INPUTS = ("train_dataloader.batch_size", "accumulative_counts", "max_iters", "max_epochs")


@dataclass(frozen=True)
class TrainOptions:
    """The flags of `swin-mm train`."""

    data: Path | None = None
    work_dir: Path | None = None
    load_from: str | None = None
    resume: bool = False
    batch_size: int | None = None
    lr: float | None = None
    epochs: int | None = None
    iters: int | None = None
    image_size: int | None = None
    seed: int | None = None
    pretrained: bool = True
    cfg_options: dict[str, Any] = field(default_factory=dict)


def train(config: str | Path, options: TrainOptions) -> Path:
    """Returns the work dir."""
    cfg, plan = plan_training(config, options)
    runner = SwinRunner.from_cfg(cfg)
    runner.register_hook(ProgressHook())
    if not cfg.resume:
        runner.write_config()
    runner.logger.info(f"Training on {get_device()}: {plan}")
    runner.train()
    runner.logger.info(f"The checkpoints, {WORK_DIR_CONFIG} and the log are in {cfg.work_dir}")
    return Path(cfg.work_dir)


def plan_training(config: str | Path, options: TrainOptions) -> tuple[Config, str]:
    """The complete config of the run, and a line that describes it."""
    path = find_config(config)
    cfg = load_config(path)
    work_dir = options.work_dir or default_work_dir(path, cfg)
    if not options.resume:
        refuse_used_work_dir(work_dir)
        plan = _fit(cfg, options)
        cfg.load_from = options.load_from or cfg.get("load_from")
    elif not (work_dir / LAST).exists():
        raise UserError(f"There is nothing to resume: {work_dir / LAST} does not exist")
    else:
        cfg, saved = (load_config(work_dir / WORK_DIR_CONFIG) for _ in range(2))
        plan = _fit(cfg, options)
        if changed := [key for key in _FIXED_FOR_A_RUN if cfg[key] != saved[key]]:
            raise UserError(
                f"These options change the {changed[0]} of the run in {work_dir}. Resume without "
                f"them, or start a new run with --load-from {work_dir / LAST}"
            )
        cfg.load_from = str(work_dir / LAST)
    cfg.resume = options.resume
    cfg.work_dir = str(work_dir)
    return cfg, plan


def _fit(cfg: Config, options: TrainOptions) -> str:
    override(cfg, options.cfg_options)
    if root := options.data or default_data(cfg):
        images = fit_training_data(cfg, root)
        fit_semantic_branch(cfg, root)
    else:
        init_default_scope(cfg.default_scope)
        images = len(DATASETS.build(cfg.train_dataloader.dataset))
    if options.image_size:
        fit_image_size(cfg, options.image_size)
    plan = fit_schedule(cfg, images, options.batch_size, options.lr, options.epochs, options.iters)
    # A value that the user set by name outranks one that was fitted.
    override(cfg, {k: v for k, v in options.cfg_options.items() if not k.endswith(_FITTED_INPUTS)})
    if options.seed is not None:
        cfg.randomness = {**cfg.get("randomness", {}), "seed": options.seed}
    if not options.pretrained:
        cfg.model.backbone.init_cfg = None
    pools_to_one_pixel = any(1 in part.get("pool_scales", ()) for part in nested_dicts(cfg.model))
    if pools_to_one_pixel and cfg.train_dataloader.batch_size == 1:
        raise UserError("UperNet's batch norms need a --batch-size of at least 2")
    return f"{images} images, {plan}"
