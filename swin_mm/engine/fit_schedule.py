"""Fitting a recipe's batch, learning rate and schedule to a dataset and to the flags."""

import math

from mmengine.config import Config, ConfigDict

from swin_mm.engine.processes import process_count
from swin_mm.engine.steps import count_passes
from swin_mm.errors import UserError

_LOOP = "StepTrainLoop"
_STOCK_LOOPS = (None, "EpochBasedTrainLoop", "IterBasedTrainLoop")
_WARM_UP_SHARE = 0.1
# Scoring and saving cost the same however short a run is, so they are not rescaled below this.
_SHORTEST_INTERVAL = 50

# For small datasets. Halving the batch doubles the steps for the same work, so that comes first.
_STEPS_WANTED = 5000
_SMALLEST_BATCH = 2
_FEWEST_STEPS = 1000
_MOST_EPOCHS = 128  # 160,000 steps of 16 are 127 epochs of ADE20K


def fit_schedule(
    cfg: Config,
    images: int,
    batch_size: int | None = None,
    lr: float | None = None,
    epochs: int | None = None,
    iters: int | None = None,
    suit_small_data: bool = False,
) -> str:
    """Fit `cfg` to a training set of `images`, and describe the result.

    With `suit_small_data`, a batch size or length that is not given is chosen for that many images.
    """
    loop = cfg.train_cfg
    was_by_epoch = loop.get("max_epochs") is not None
    old_length = loop.max_epochs if was_by_epoch else loop.max_iters
    old_unit, own_batch = _count_in_steps(cfg)
    recipe_batch = (cfg.get("auto_scale_lr") or {}).get("base_batch_size", own_batch)
    if cfg.optim_wrapper.pop("accumulative_counts", 1) > 1:
        batch_size = batch_size or own_batch

    notes = []
    if suit_small_data and not batch_size:
        batch_size = _batch_for(images, old_length if was_by_epoch else _MOST_EPOCHS, recipe_batch)
        if batch_size != recipe_batch:
            notes.append(f"a batch of {batch_size}, not {recipe_batch} (--batch-size)")
    batch_size = batch_size or recipe_batch
    cfg.auto_scale_lr = {"enable": False, "base_batch_size": batch_size}
    optimizer = cfg.optim_wrapper.optimizer
    optimizer.lr = lr or optimizer.lr * math.sqrt(batch_size / recipe_batch)

    per_epoch = math.ceil(images / batch_size)
    if suit_small_data and not (epochs or iters):
        if was_by_epoch and old_length * per_epoch < _FEWEST_STEPS:
            epochs = math.ceil(_FEWEST_STEPS / per_epoch)
            notes.append(f"{epochs} epochs, not {old_length} (--epochs)")
        elif not was_by_epoch and old_length * recipe_batch > _MOST_EPOCHS * images:
            iters = min(max(_MOST_EPOCHS * per_epoch, _FEWEST_STEPS), old_length)
            notes += [f"{iters} steps, not {old_length} (--iters)"] * (iters != old_length)

    by_epoch = was_by_epoch and iters is None
    if by_epoch:
        length = loop.max_epochs = epochs or old_length
        steps = length * per_epoch
    else:
        length = steps = iters or (epochs * per_epoch if epochs else old_length // old_unit)
        _count_in_iterations(cfg, steps)

    def rescale(point: int) -> int:
        return max(round(point * length / old_length), 1)

    if (by_epoch, length) != (was_by_epoch, old_length):
        shortest = 1 if by_epoch else _SHORTEST_INTERVAL
        for owner, key in ((loop, "val_interval"), (cfg.default_hooks.checkpoint, "interval")):
            owner[key] = min(max(rescale(owner.get(key, 1)), shortest), length)

    schedulers = cfg.get("param_scheduler") or []
    schedulers = [schedulers] if isinstance(schedulers, dict) else list(schedulers)
    warm_up = schedulers.pop(0) if schedulers and _is_warm_up(schedulers[0]) else None
    old_warm_up_end = warm_up.end if warm_up else 0
    warm_up_steps = min(old_warm_up_end // old_unit, int(steps * _WARM_UP_SHARE))
    if warm_up_steps < 2:  # LinearLR over a single step would never leave its starting rate
        warm_up_steps = 0

    for scheduler in schedulers:
        if scheduler.get("by_epoch", True) != was_by_epoch:
            raise UserError(
                f"The config's {scheduler.type} counts in another unit than its training loop, so "
                "it cannot be rescaled. Give both the same by_epoch."
            )
        if not was_by_epoch and scheduler.get("begin") == old_warm_up_end:
            scheduler.begin = warm_up_steps
        elif scheduler.get("begin"):
            scheduler.begin = rescale(scheduler.begin)
        for key in scheduler.keys() & {"end", "T_max", "step_size"}:
            scheduler[key] = rescale(scheduler[key])
        if "milestones" in scheduler:
            scheduler.milestones = [rescale(milestone) for milestone in scheduler.milestones]
        scheduler.by_epoch = by_epoch
    if warm_up and warm_up_steps:
        schedulers.insert(0, ConfigDict(warm_up, end=warm_up_steps))
    cfg.param_scheduler = schedulers

    plan = (
        f"{steps} steps of {batch_size} images{_describe_split(cfg, batch_size)}, learning rate "
        f"{optimizer.lr:.3g}, {warm_up_steps} warm-up steps"
    )
    return f"{plan}\nChosen for a dataset this small: {'; '.join(notes)}" if notes else plan


def _count_in_steps(cfg: Config) -> tuple[int, int]:
    """Switch to our loop. Returns the old one's iterations per step, and the images per step."""
    loop, passes = cfg.train_cfg, cfg.optim_wrapper.get("accumulative_counts", 1)
    if loop.get("type") not in (_LOOP, *_STOCK_LOOPS):
        raise UserError(
            f"swin-mm train cannot rescale a {loop.type}. Use mmdet's or mmseg's tools/train.py."
        )
    old_unit = 1 if loop.get("type") == _LOOP else passes
    loop.type = _LOOP
    loop.pop("by_epoch", None)
    return old_unit, cfg.train_dataloader.batch_size * passes * process_count()


def _batch_for(images: int, epochs: int, recipe_batch: int) -> int:
    batch = recipe_batch
    smallest = max(_SMALLEST_BATCH, process_count())
    while batch // 2 >= smallest and epochs * images / batch < _STEPS_WANTED:
        batch //= 2
    return batch


def _describe_split(cfg: Config, batch_size: int) -> str:
    devices = process_count()
    passes = count_passes(batch_size, cfg.train_dataloader.batch_size, devices)
    return f" in {passes} passes" * (passes > 1) + f" on {devices} processes" * (devices > 1)


def _is_warm_up(scheduler: ConfigDict) -> bool:
    return scheduler.type == "LinearLR" and not scheduler.get("by_epoch", True)


def _count_in_iterations(cfg: Config, iterations: int) -> None:
    if cfg.train_cfg.pop("max_epochs", None):
        cfg.default_hooks.checkpoint.by_epoch = False
        cfg.default_hooks.logger.log_metric_by_epoch = False
        cfg.log_processor = {**cfg.get("log_processor", {}), "by_epoch": False}
    cfg.train_cfg.max_iters = iterations
