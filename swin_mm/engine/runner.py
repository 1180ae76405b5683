"""mmengine's runner, with a quiet console, safe and strict loading, and torchrun on any device."""

import itertools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from mmengine.dist import is_main_process
from mmengine.evaluator import Evaluator
from mmengine.logging import MMLogger
from mmengine.model import MMDistributedDataParallel, revert_sync_batchnorm
from mmengine.runner import Runner
from mmengine.visualization import Visualizer
from torch import nn

from swin_mm.engine.allocator import reusing_memory
from swin_mm.engine.config import WORK_DIR_CONFIG
from swin_mm.engine.files import replacing
from swin_mm.engine.loading import load_model, open_checkpoint
from swin_mm.engine.memory import is_out_of_memory, memory_advice
from swin_mm.engine.processes import join_processes, process_count, unwrapped
from swin_mm.errors import UserError

_PACKAGE = Path(__file__).parents[1]
_RUN_NUMBERS = itertools.count(1)


class SwinRunner(Runner):
    opened_checkpoint: dict[str, Any] | None = None  # `load_from`, if the caller has read it

    # mmengine keeps one logger, message hub, scope and visualizer per name for the whole process,
    # so each run needs names of its own.
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        name = f"{kwargs.pop('experiment_name', None) or 'run'}{next(_RUN_NUMBERS)}"
        kwargs["launcher"] = "pytorch" if process_count() > 1 else "none"
        super().__init__(*args, **kwargs, experiment_name=name)

    def setup_env(self, env_cfg: dict[str, Any]) -> None:
        if self.distributed:
            join_processes(**env_cfg.get("dist_cfg", {}))
        super().setup_env(env_cfg)

    def wrap_model(self, model_wrapper_cfg: dict[str, Any] | None, model: nn.Module) -> nn.Module:
        if not self.distributed or torch.cuda.is_available():
            return super().wrap_model(model_wrapper_cfg, model)
        return MMDistributedDataParallel(
            revert_sync_batchnorm(model),  # SyncBN has no CPU kernels
            broadcast_buffers=False,
            find_unused_parameters=self.cfg.get("find_unused_parameters", False),
        )

    def build_evaluator(self, evaluator: Any) -> Evaluator:
        built = super().build_evaluator(evaluator)
        for metric in built.metrics:
            # Through the process group, on any device. "cpu" needs a folder shared by all machines.
            metric.collect_device = "gpu"
        return built

    def build_visualizer(self, visualizer: dict[str, Any] | None = None) -> Visualizer:
        visualizer = {**(visualizer or {}), "name": self.experiment_name}
        if self.cfg.get("tensorboard") and self._train_loop is not None:
            # One folder for the whole run, so that a resumed one continues its curves.
            folder = str(Path(self.work_dir, "tensorboard"))
            added = {"type": "TensorboardVisBackend", "save_dir": folder, "name": "tensorboard"}
            visualizer["vis_backends"] = [*visualizer.get("vis_backends", ()), added]
        return super().build_visualizer(visualizer)

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        """The log file gets everything; the console only our own lines, and errors."""
        logger = super().build_logger(*args, **kwargs)
        console = logger.handlers[0]
        console.setFormatter(logging.Formatter("%(message)s"))
        console.addFilter(
            lambda record: (
                record.levelno >= logging.ERROR or Path(record.pathname).is_relative_to(_PACKAGE)
            )
        )
        return logger

    def dump_config(self) -> None:
        """Left until training starts, so that a test or a failed start never replaces a run's."""

    def resume_from(self, checkpoint: Path) -> None:
        """Not part of the config, which goes on saying how the run began."""
        self._resume, self._load_from = True, str(checkpoint)

    def load_or_resume(self) -> None:
        super().load_or_resume()
        if self._train_loop is not None and is_main_process():
            with replacing(Path(self.work_dir, WORK_DIR_CONFIG)) as file:
                file.write(self.cfg.pretty_text.encode())

    def _init_model_weights(self) -> None:
        if self._load_from:  # nothing to download: the checkpoint has the backbone too
            unwrapped(self.model).backbone.init_cfg = None
        super()._init_model_weights()

    def load_checkpoint(self, filename: str, *args: Any, **kwargs: Any) -> dict[str, Any]:
        checkpoint = self.opened_checkpoint or open_checkpoint(filename)
        self.opened_checkpoint = None
        self.call_hook("after_load_checkpoint", checkpoint=checkpoint)
        is_new_run = not self._resume and self._train_loop is not None
        classes = self.train_dataloader.dataset.metainfo.get("classes", ()) if is_new_run else ()
        model, weights = unwrapped(self.model), checkpoint["state_dict"]
        self.logger.info(load_model(model, weights, filename, is_new_run, classes))
        self._has_loaded = True
        return checkpoint

    def train(self) -> nn.Module:
        return self._advising_on_memory(super().train, "train")

    def test(self) -> dict[str, float]:
        with reusing_memory():
            return self._advising_on_memory(super().test, "test")

    def _advising_on_memory[T](self, work: Callable[[], T], stage: str) -> T:
        try:
            return work()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            stage = self.message_hub.get_info("loop_stage", stage)
            raise UserError(memory_advice(error, self.cfg, stage)) from error
