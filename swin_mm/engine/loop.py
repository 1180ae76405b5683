"""The training loop."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, nullcontext
from itertools import chain, count, islice
from typing import Any

import torch
from mmengine import dist
from mmengine.registry import LOOPS
from mmengine.runner import BaseLoop, Runner
from torch import Tensor, nn

from swin_mm.engine.allocator import reusing_memory
from swin_mm.engine.batch_norm import RunningStatistics, lone_values_allowed
from swin_mm.engine.feeding import preprocess, suited_to_machine
from swin_mm.engine.memory import is_out_of_memory
from swin_mm.engine.optimizer import accepts, gradient_norm, update_weights, with_loss_scaling
from swin_mm.engine.precision import use_mixed_precision
from swin_mm.engine.processes import unwrapped
from swin_mm.engine.signals import deferred_signals
from swin_mm.engine.steps import FORWARD_PASS, StepLoader, seed_everything
from swin_mm.engine.tally import Tally
from swin_mm.errors import UserError

_ATTEMPTS_PER_STEP = 5
_MOST_IMAGES_NAMED = 16
_SCALARS_KEPT = 1000


@LOOPS.register_module()
class StepTrainLoop(BaseLoop):
    """Trains for `max_epochs` or `max_iters`, where an iteration is one optimizer step.

    A step takes the `auto_scale_lr.base_batch_size` images that the learning rate is meant for, in
    as many passes as the devices need. Hooks get `before_pause` ahead of each validation and of an
    early stop: a run resumed from a checkpoint made there, or after any step, goes on exactly as
    it would have. With `amp = True` in the config, the model runs in mixed precision.
    """

    dataloader: Any

    def __init__(
        self,
        runner: Runner,
        dataloader: dict[str, Any],
        max_epochs: int | None = None,
        max_iters: int | None = None,
        val_begin: int = 1,
        val_interval: int = 1,
        dynamic_intervals: Sequence[tuple[int, int]] | None = None,
    ) -> None:
        if (max_epochs is None) == (max_iters is None):
            raise UserError("train_cfg needs max_epochs or max_iters, and not both")
        if runner.cfg.get("optim_wrapper", {}).get("accumulative_counts", 1) != 1:
            raise UserError(
                "StepTrainLoop accumulates by itself. In place of accumulative_counts, set "
                "auto_scale_lr.base_batch_size to the images per optimizer step."
            )
        if dataloader["sampler"]["type"] == "InfiniteSampler":  # the loop repeats epochs itself
            sampler = {**dataloader["sampler"], "type": "DefaultSampler"}
            dataloader = {**dataloader, "sampler": sampler}
        device = next(runner.model.parameters()).device
        super().__init__(runner, suited_to_machine(dataloader, device))
        scaling = runner.auto_scale_lr or {}
        batch_size = dataloader.get("batch_size", 1) * runner.world_size
        if not scaling.get("enable"):
            batch_size = scaling.get("base_batch_size", batch_size)
        self.dataloader = StepLoader(self.dataloader, batch_size)
        runner.visualizer.dataset_meta = getattr(self.dataloader.dataset, "metainfo", None)

        self.by_epoch = max_epochs is not None
        self.max_epochs = max_epochs or 1
        self.max_iters = max_iters or self.max_epochs * len(self.dataloader)
        self.val_begin = val_begin
        self._val_intervals = [(0, val_interval), *(dynamic_intervals or ())]
        self.stop_training = False
        self._epoch = self._iter = 0  # Runner.resume sets these two

        # The runner has yet to build the optimizer, and EMA to copy the model.
        self.dtype = use_mixed_precision(runner.model) if runner.cfg.get("amp") else torch.float32
        if self.dtype == torch.float16:  # not in the config: the run may resume on another device
            runner.optim_wrapper = with_loss_scaling(runner.optim_wrapper)

    @property
    def epoch(self) -> int:
        return self._epoch

    @property
    def iter(self) -> int:
        return self._iter

    @property
    def _steps_into_epoch(self) -> int:
        return self.runner.message_hub.get_info("steps_into_epoch", 0)

    def run(self) -> nn.Module:
        runner = self.runner
        self._seed = int(dist.all_gather_object(runner.seed)[0])
        if self.by_epoch:  # the dataset may have changed since the checkpoint
            steps_left = (self.max_epochs - self._epoch) * len(self.dataloader)
            steps_left -= min(self._steps_into_epoch, len(self.dataloader))
            self.max_iters = self._iter + steps_left
        runner.call_hook("before_train")
        if not self.by_epoch:
            runner.call_hook("before_train_epoch")
        self._validate_if_due()
        with lone_values_allowed(runner.model):
            while self._iter < self.max_iters or (self.by_epoch and self._epoch < self.max_epochs):
                self._train_until_pause()
                self._validate_if_due()
                if self.stop_training:
                    break
        if not self.by_epoch:
            runner.call_hook("after_train_epoch")
        runner.call_hook("after_train")
        return runner.model

    def _is_validated_at(self, progress: int) -> bool:
        interval = [gap for start, gap in self._val_intervals if start <= progress + 1][-1]
        is_due = progress >= self.val_begin and progress % interval == 0
        return is_due or progress >= (self.max_epochs if self.by_epoch else self.max_iters)

    def _is_validation_due(self) -> bool:
        is_new = self._iter > self.runner.message_hub.get_info("scored_at", 0)
        if self.runner.val_loop is None or self._steps_into_epoch or not is_new:
            return False
        return self._is_validated_at(self._epoch if self.by_epoch else self._iter)

    def _validate_if_due(self) -> None:
        runner = self.runner
        if self._is_validation_due():
            # Without SyncBN each process has statistics of its own, and the first's are saved.
            for buffer in runner.model.buffers():
                dist.broadcast(buffer)
            runner.message_hub.update_info("scored_at", self._iter)
            with reusing_memory():
                runner.val_loop.run()

    def _train_until_pause(self) -> None:
        """To the end of the epoch or, in a run counted in steps, to the next validation."""
        with deferred_signals() as self._signals:
            try:
                if self.by_epoch:
                    self._run_epoch()
                else:
                    self._run_to_validation()
            except Exception as error:
                if is_out_of_memory(error) and self._iter:
                    self.runner.call_hook("before_pause")
                raise
            if self._is_validation_due():
                self.runner.call_hook("before_pause")
            if not self._is_asked_to_stop():
                return
            self.runner.call_hook("before_pause")
            dist.barrier()  # torchrun kills the process that saves soon after another has ended
            self.runner.logger.info(f"Stopped after step {self._iter}. To go on, add --resume.")
            self.runner.call_hook("after_run")
        raise SystemExit(128 + self._signals[0])  # a container's first process outlives SIGTERM

    def _run_epoch(self) -> None:
        self.runner.call_hook("before_train_epoch")
        done = self._steps_into_epoch
        if self._run_steps(self._epoch, done, max(len(self.dataloader) - done, 0)):
            self.runner.message_hub.update_info("steps_into_epoch", 0)
            self.runner.call_hook("after_train_epoch")
            self._epoch += 1

    def _run_to_validation(self) -> None:
        end = next(filter(self._is_validated_at, count(self._iter + 1)))
        epoch, step = divmod(self._iter, len(self.dataloader))
        self._run_steps(epoch, step, end - self._iter)

    def _run_steps(self, epoch: int, first: int, steps: int) -> bool:
        """Returns whether all of them were made."""
        runner = self.runner
        runner.model.train()
        self._statistics = RunningStatistics(runner.model)
        with self.dataloader.load(self._seed, epoch, first, steps) as batches, reusing_memory():
            for step, batch in zip(range(first, first + steps), batches, strict=False):
                about = {"batch_idx": step if self.by_epoch else self._iter, "data_batch": batch}
                runner.call_hook("before_train_iter", **about)
                losses = self._step(chain([batch], islice(batches, self.dataloader.passes - 1)))
                if losses is None:
                    return False
                if self.by_epoch:
                    runner.message_hub.update_info("steps_into_epoch", step + 1)
                runner.call_hook("after_train_iter", **about, outputs=losses)
                self._forget_old_scalars()
                self._iter += 1
        return True

    def _forget_old_scalars(self) -> None:
        """mmengine copies the whole history of a logged value to add to it, up to a million."""
        processor = self.runner.log_processor
        if not processor.custom_cfg:  # which may ask for statistics of the whole run
            for history in self.runner.message_hub.log_scalars.values():
                history.max_length = max(processor.window_size, _SCALARS_KEPT)

    def _step(self, batches: Iterator[Any]) -> dict[str, Tensor] | None:
        """Update the weights, and return the losses. None if asked to stop first."""
        wrapper = self.runner.optim_wrapper
        self._statistics.note()
        suspects: list[str] = []
        for attempt in range(1, _ATTEMPTS_PER_STEP + 1):
            with ExitStack() as undo:
                undo.callback(self._statistics.restore)
                undo.callback(wrapper.zero_grad)
                # Once a loss was not finite, the weights may be ruined and must not be saved.
                tally = self._accumulate(batches, may_stop=attempt == 1)
                if tally is None:
                    return None
                norm = gradient_norm(wrapper)
                losses, images, read_norm = tally.read(norm)
                if losses["loss"].isfinite() and accepts(wrapper, read_norm):
                    update_weights(wrapper, norm, read_norm)
                    wrapper.zero_grad()
                    undo.pop_all()
                    return losses
            blamed = _blame(images)
            suspects += blamed
            self.runner.logger.warning(
                f"Step {self._iter + 1}, attempt {attempt}: the loss or its gradient is not "
                f"finite, so nothing is learnt from {_listed(blamed)}"
            )
            batches = self.dataloader.load_spare(self._seed, self._iter, attempt)
        in_fp32 = ", or fp32 with --cfg-options amp=False" * (self.dtype == torch.float16)
        raise UserError(
            f"Training diverged: at step {self._iter + 1} the loss or its gradient was not finite "
            f"on {_ATTEMPTS_PER_STEP} batches in a row, of {_listed(suspects)}. No checkpoint was "
            f"replaced. Try a lower --lr{in_fp32}."
        )

    def _accumulate(self, batches: Iterator[Any], may_stop: bool) -> Tally | None:
        """Sum the gradients of a step."""
        # GPUs have to finish their work to agree on stopping, and their steps are short.
        asks_each_pass = dist.get_comm_device().type == "cpu"
        tally = Tally()
        for number, batch in enumerate(batches, 1):
            if may_stop and (asks_each_pass or number == 1) and self._is_asked_to_stop():
                return None
            self._run_pass(batch, number, tally)
        return tally

    def _run_pass(self, batch: Any, number: int, tally: Tally) -> None:
        """A method of its own, so that nothing of a pass's graph lives on into the next."""
        runner, loader = self.runner, self.dataloader
        model, wrapper = runner.model, runner.optim_wrapper
        module = unwrapped(model)
        seed_everything((self._seed, FORWARD_PASS, self._iter, number, runner.rank))
        images = [str(sample.get("img_path")) for sample in batch["data_samples"]]
        share = len(images) * runner.world_size / loader.batch_size
        is_local = model is not module and number < loader.passes
        with model.no_sync() if is_local else nullcontext():
            with wrapper.optim_context(model):
                terms = model(**preprocess(module.data_preprocessor, batch), mode="loss")
            loss, logged = module.parse_losses(terms)
            wrapper.backward(loss * share)
        tally.add(images, logged)

    def _is_asked_to_stop(self) -> bool:
        """All processes stop at the same place, whichever of them got the signal."""
        number = torch.tensor(self._signals[0] if self._signals else 0)
        dist.all_reduce(number, "max")
        if number and not self._signals:
            self._signals.append(int(number))
        return bool(number)


def _blame(images: list[tuple[str, float]]) -> list[str]:
    """The images, on any process, whose loss was not finite; all if only a gradient was not."""
    images = list(chain.from_iterable(dist.all_gather_object(images)))
    faulty = [path for path, loss in images if not math.isfinite(loss)]
    return faulty or [path for path, _ in images]


def _listed(paths: list[str]) -> str:
    paths = list(dict.fromkeys(paths))
    more = len(paths) - _MOST_IMAGES_NAMED
    return ", ".join(paths[:_MOST_IMAGES_NAMED]) + (f" and {more} more" if more > 0 else "")
