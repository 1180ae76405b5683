"""mmengine's runner, with a quiet console and safe, strict loading."""

import itertools
import logging
from pathlib import Path
from typing import Any

from mmengine.logging import MMLogger
from mmengine.runner import Runner
from mmengine.visualization import Visualizer

from swin_mm.engine.config import WORK_DIR_CONFIG
from swin_mm.engine.files import replacing
from swin_mm.engine.loading import load_model, open_checkpoint

_PACKAGE = Path(__file__).parents[1]
_RUN_NUMBERS = itertools.count(1)


class SwinRunner(Runner):
    # mmengine keeps one logger, message hub, scope and visualizer per name for the whole process,
    # so each run needs names of its own.
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        name = f"{kwargs.pop('experiment_name', None) or 'run'}{next(_RUN_NUMBERS)}"
        super().__init__(*args, **kwargs, experiment_name=name)

    def build_visualizer(self, visualizer: dict[str, Any] | None = None) -> Visualizer:
        return super().build_visualizer({**(visualizer or {}), "name": self.experiment_name})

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
        """Left to `write_config`, so that a test or a failed start never replaces a run's."""

    def write_config(self) -> None:
        with replacing(Path(self.work_dir, WORK_DIR_CONFIG)) as file:
            file.write(self.cfg.pretty_text.encode())

    def _init_model_weights(self) -> None:
        if self._load_from:  # nothing to download: the checkpoint has the backbone too
            self.model.backbone.init_cfg = None
        super()._init_model_weights()

    def load_checkpoint(self, filename: str, *args: Any, **kwargs: Any) -> dict[str, Any]:
        checkpoint = open_checkpoint(filename)
        self.call_hook("after_load_checkpoint", checkpoint=checkpoint)
        is_new_run = not self._resume and self._train_loop is not None
        self.logger.info(load_model(self.model, checkpoint["state_dict"], filename, is_new_run))
        self._has_loaded = True
        return checkpoint
