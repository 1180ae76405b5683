"""Rescaling a recipe's batch, learning rate and schedule.

mmengine counts iterations in forward passes. With gradient accumulation, one optimizer step is
several of those, so lengths are worked out in steps and converted at the end.
"""

import math

from mmengine.config import Config, ConfigDict

from swin_mm.errors import UserError

_WARM_UP_SHARE = 0.1
# Scoring and saving cost the same however short a run is, so they are not rescaled below this.
_SHORTEST_INTERVAL = 50


def fit_schedule(
    cfg: Config,
    images: int,
    batch_size: int | None = None,
    lr: float | None = None,
    epochs: int | None = None,
    iters: int | None = None,
) -> str:
    """Fit `cfg` to one device and a training set of `images`, and describe the result."""
    old_passes = cfg.optim_wrapper.get("accumulative_counts", 1)
    batch_size, passes = _fit_batch(cfg, batch_size, lr)
    steps_per_epoch = math.ceil(images / cfg.train_dataloader.batch_size) / passes

    loop = cfg.train_cfg
    was_by_epoch = "max_epochs" in loop
    old_length = loop.max_epochs if was_by_epoch else loop.max_iters
    by_epoch = was_by_epoch and iters is None
    if by_epoch:
        length = loop.max_epochs = epochs or old_length
        steps = math.ceil(length * steps_per_epoch)
    else:
        steps = iters or (
            math.ceil(epochs * steps_per_epoch) if epochs else old_length // old_passes
        )
        length = steps * passes
        _count_in_iterations(cfg, length)
    unit = 1 if by_epoch else passes

    def rescale(point: int) -> int:
        return max(round(point * length / old_length / unit), 1) * unit

    if (by_epoch, length, passes) != (was_by_epoch, old_length, old_passes):
        shortest = 1 if by_epoch else _SHORTEST_INTERVAL * passes
        for owner, key in ((loop, "val_interval"), (cfg.default_hooks.checkpoint, "interval")):
            owner[key] = min(max(rescale(owner.get(key, 1)), shortest), length)

    schedulers = cfg.get("param_scheduler") or []
    schedulers = [schedulers] if isinstance(schedulers, dict) else list(schedulers)
    warm_up = schedulers.pop(0) if schedulers and _is_warm_up(schedulers[0]) else None
    old_warm_up_end = warm_up.end if warm_up else 0
    warm_up_steps = min(old_warm_up_end // old_passes, int(steps * _WARM_UP_SHARE))
    if warm_up_steps < 2:  # LinearLR over a single step would never leave its starting rate
        warm_up_steps = 0

    for scheduler in schedulers:
        if scheduler.get("by_epoch", True) != was_by_epoch:
            raise UserError(
                f"The config's {scheduler.type} counts in another unit than its training loop, so "
                "it cannot be rescaled. Give both the same by_epoch."
            )
        if not was_by_epoch and scheduler.get("begin") == old_warm_up_end:
            scheduler.begin = warm_up_steps * passes
        elif scheduler.get("begin"):
            scheduler.begin = rescale(scheduler.begin)
        for key in scheduler.keys() & {"end", "T_max", "step_size"}:
            scheduler[key] = rescale(scheduler[key])
        if "milestones" in scheduler:
            scheduler.milestones = [rescale(milestone) for milestone in scheduler.milestones]
        scheduler.by_epoch = by_epoch
    if warm_up and warm_up_steps:
        schedulers.insert(0, ConfigDict(warm_up, end=warm_up_steps * passes))
    cfg.param_scheduler = schedulers

    split = f" in {passes} passes" if passes > 1 else ""
    return (
        f"{steps} steps of {batch_size} images{split}, learning rate "
        f"{cfg.optim_wrapper.optimizer.lr:.3g}, {warm_up_steps} warm-up steps"
    )


def _fit_batch(cfg: Config, batch_size: int | None, lr: float | None) -> tuple[int, int]:
    """Returns the images per optimizer step, and the forward passes that they are split into."""
    per_pass = cfg.train_dataloader.batch_size
    own_batch = per_pass * cfg.optim_wrapper.get("accumulative_counts", 1)
    recipe_batch = cfg.get("auto_scale_lr", {}).get("base_batch_size", own_batch)
    batch_size = batch_size or recipe_batch
    # Passes are equal, and never smaller than the recipe's, which its batch norms rely on.
    sizes = range(min(per_pass, batch_size), batch_size + 1)
    per_pass = next(size for size in sizes if batch_size % size == 0)

    cfg.train_dataloader.batch_size = per_pass
    cfg.optim_wrapper.accumulative_counts = batch_size // per_pass
    cfg.auto_scale_lr = {"enable": False, "base_batch_size": batch_size}
    optimizer = cfg.optim_wrapper.optimizer
    optimizer.lr = lr or optimizer.lr * math.sqrt(batch_size / recipe_batch)
    return batch_size, batch_size // per_pass


def _is_warm_up(scheduler: ConfigDict) -> bool:
    return scheduler.type == "LinearLR" and not scheduler.get("by_epoch", True)


def _count_in_iterations(cfg: Config, iterations: int) -> None:
    if cfg.train_cfg.pop("max_epochs", None):
        cfg.train_cfg.type = "IterBasedTrainLoop"
        cfg.train_dataloader.sampler.type = "InfiniteSampler"
        cfg.default_hooks.checkpoint.by_epoch = False
        cfg.log_processor = {**cfg.get("log_processor", {}), "by_epoch": False}
    cfg.train_cfg.max_iters = iterations
