"""Training a config on a dataset."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from mmengine.config import Config
from mmengine.device import get_device
from mmengine.registry import DATASETS, init_default_scope

import swin_mm.plugin  # noqa: F401
from swin_mm.engine.checkpoints import checkpoint_to_resume, refuse_used_work_dir
from swin_mm.engine.config import (
    RECIPES,
    WORK_DIR_CONFIG,
    default_work_dir,
    find_config,
    load_config,
    override,
    still_there,
    task_of,
)
from swin_mm.engine.fit_data import default_data, fit_training_data
from swin_mm.engine.fit_heads import fit_semantic_branch
from swin_mm.engine.fit_image_size import fit_image_size
from swin_mm.engine.fit_schedule import fit_schedule
from swin_mm.engine.processes import is_first_process
from swin_mm.engine.progress import ProgressHook
from swin_mm.engine.runner import SwinRunner
from swin_mm.errors import UserError

# A checkpoint restores these, so changing them on resuming would have no effect or a wrong one.
_FIXED_FOR_A_RUN = ("optim_wrapper", "param_scheduler", "train_cfg", "auto_scale_lr")
# These must stay in step with the rest of the schedule, so they are only inputs to the fitting.
_FITTED_INPUTS = ("base_batch_size", "accumulative_counts", "max_iters", "max_epochs")
_SHORT_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16"}


@dataclass(frozen=True)
class TrainOptions:
    """The flags of `swin-mm train`."""

    data: Path | None = None
    work_dir: Path | None = None
    load_from: str | None = None
    resume: bool = False
    amp: bool = False
    batch_size: int | None = None
    lr: float | None = None
    epochs: int | None = None
    iters: int | None = None
    image_size: int | None = None
    seed: int | None = None
    pretrained: bool = True
    tensorboard: bool = False
    cfg_options: dict[str, Any] = field(default_factory=dict)


def train(config: str | Path, options: TrainOptions) -> Path:
    """Returns the work dir."""
    cfg, plan = plan_training(config, options)
    with _sole_use_of(Path(cfg.work_dir)):
        runner = SwinRunner.from_cfg(cfg)
        runner.register_hook(ProgressHook())
        if options.resume:
            runner.resume_from(checkpoint_to_resume(Path(cfg.work_dir)))
        dtype = runner.train_loop.dtype
        precision = f" in {_SHORT_NAMES[dtype]}" if dtype in _SHORT_NAMES else ""
        runner.logger.info(f"Training on {get_device()}{precision}: {plan}")
        runner.train()
    runner.logger.info(f"The checkpoints, scores, plot and log are in {cfg.work_dir}")
    return Path(cfg.work_dir)


def plan_training(config: str | Path, options: TrainOptions) -> tuple[Config, str]:
    """The complete config of the run, and a line that describes it."""
    path = find_config(config)
    cfg = load_config(path)
    work_dir = options.work_dir or default_work_dir(path, cfg)
    if not options.resume:
        refuse_used_work_dir(work_dir)
        plan = _fit(cfg, path, options)
        cfg.load_from = options.load_from or cfg.get("load_from")
    else:
        checkpoint = checkpoint_to_resume(work_dir)
        path = work_dir / WORK_DIR_CONFIG
        cfg, saved = load_config(path), load_config(path)
        plan = _fit(cfg, path, options)
        if changed := [key for key in _FIXED_FOR_A_RUN if cfg.get(key) != saved.get(key)]:
            raise UserError(
                f"These options change the {changed[0]} of the run in {work_dir}. Resume without "
                f"them, or start a new run with --load-from {checkpoint}"
            )
    cfg.resume = False
    cfg.work_dir = str(work_dir)
    return cfg, plan


def _fit(cfg: Config, path: Path, options: TrainOptions) -> str:
    override(cfg, still_there(cfg, options.cfg_options) if options.resume else options.cfg_options)
    _use_our_hooks(cfg)
    suit_small_data = "planned_images" not in cfg and _has_a_recipes_schedule(cfg, path)
    # A resumed run keeps its schedule, even if a few images have come or gone.
    images = cfg.get("planned_images") if options.resume else None
    if root := options.data or default_data(cfg):
        found = fit_training_data(cfg, root)
        fit_semantic_branch(cfg, root)
        images = images or found
    elif not images:
        init_default_scope(cfg.default_scope)
        images = len(DATASETS.build(cfg.train_dataloader.dataset))
    cfg.planned_images = images
    if options.image_size:
        fit_image_size(cfg, options.image_size)
    flags = (options.batch_size, options.lr, options.epochs, options.iters)
    plan = fit_schedule(cfg, images, *flags, suit_small_data)
    if options.amp:
        cfg.amp = True
    # A value that the user set by name outranks one that was fitted.
    named = {k: v for k, v in options.cfg_options.items() if not k.endswith(_FITTED_INPUTS)}
    override(cfg, still_there(cfg, named))
    if options.seed is not None:
        cfg.randomness = {**cfg.get("randomness", {}), "seed": options.seed}
    if not options.pretrained:
        cfg.model.backbone.init_cfg = None
    if options.tensorboard:
        cfg.tensorboard = True
    if cfg.get("tensorboard") and not find_spec("tensorboard"):
        raise UserError("--tensorboard needs a package that is missing: pip install tensorboard")
    return f"{images} images, {plan}"


def _has_a_recipes_schedule(cfg: Config, path: Path) -> bool:
    """A length or a batch that the user wrote down is not ours to choose."""

    def schedule(cfg: Config) -> list[object]:
        lengths = [cfg.train_cfg.get(key) for key in ("max_epochs", "max_iters")]
        return [*lengths, cfg.get("auto_scale_lr")]

    names = (path.name, "_base_/coco_3x.py", "_base_/ade20k_160k.py")
    recipes = (load_config(RECIPES / name) for name in names if (RECIPES / name).is_file())
    return any(schedule(recipe) == schedule(cfg) for recipe in recipes)


def _use_our_hooks(cfg: Config) -> None:
    """A stock config gets the same work dir as a recipe."""
    hooks = cfg.get("default_hooks") or {}
    stock = hooks.get("checkpoint") or {"type": "CheckpointHook"}
    if stock["type"] != "CheckpointHook":
        return
    ours = load_config(RECIPES / "_base_" / "runtime.py").default_hooks
    ours.checkpoint.update({key: stock[key] for key in stock.keys() & {"interval", "by_epoch"}})
    best = stock.get("save_best")
    usual = "coco/bbox_mAP" if task_of(cfg) == "detection" else "mIoU"
    ours.checkpoint.save_best = best if isinstance(best, str) and best != "auto" else usual
    cfg.default_hooks = {**ours, **hooks, "checkpoint": ours.checkpoint}


@contextmanager
def _sole_use_of(work_dir: Path) -> Iterator[None]:
    """Until its first checkpoint, only this lock shows that a run has the folder."""
    with ExitStack() as held:
        if is_first_process():
            try:
                held.enter_context(FileLock(work_dir / ".lock", blocking=False))
            except Timeout:
                raise UserError(
                    f"Another run is training in {work_dir}. Pass another --work-dir."
                ) from None
        yield
