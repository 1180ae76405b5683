"""mmengine's runner, with a quiet console and safe, strict loading."""

import itertools
import logging
from pathlib import Path
from typing import Any

from mmengine.logging import MMLogger
from mmengine.runner import Runner
from mmengine.visualization import Visualizer

from swin_mm.engine.checkpoints import FORMAT_VERSION
from swin_mm.engine.config import WORK_DIR_CONFIG
from swin_mm.engine.files import replacing
from swin_mm.errors import UserError
from swin_mm.weights.files import fetch, read_checkpoint, weights_of

_PACKAGE = Path(__file__).parents[1]
_RUN_NUMBERS = itertools.count(1)


def open_checkpoint(source: str | Path) -> dict[str, Any]:
    checkpoint = read_checkpoint(fetch(source))
    meta = checkpoint.get("meta") or {}
    if meta.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
        raise UserError(f"{source} was written by a later swin_mm. Upgrade to open it.")
    meta.pop("config", None)  # Runner.resume would run this as Python
    return checkpoint | {"meta": meta, "state_dict": weights_of(checkpoint)}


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
        """Every tensor must fit, except that a new training run may start with new heads."""
        checkpoint = open_checkpoint(filename)
        self.call_hook("after_load_checkpoint", checkpoint=checkpoint)
        weights, wanted = checkpoint["state_dict"], self.model.state_dict()
        fitting = {
            key: weights[key]
            for key, tensor in wanted.items()
            if key in weights and weights[key].shape == tensor.shape
        }
        unfilled = [key for key in wanted if key not in fitting]
        surplus = [key for key in weights if key not in wanted]
        is_new_run = not self._resume and self._train_loop is not None
        faults = [
            key for key in unfilled + surplus if not is_new_run or key.startswith("backbone.")
        ]
        if faults:
            raise UserError(
                f"{filename} does not fit this config's model: {len(faults)} tensors are missing, "
                f"extra or of another shape, such as {faults[0]}"
            )
        self.model.load_state_dict(fitting, strict=False)
        self._has_loaded = True

        report = f"Loaded {len(fitting)} of {len(wanted)} tensors from {filename}"
        if layers := list(dict.fromkeys(key.rpartition(".")[0] for key in unfilled)):
            report += f"; new: {', '.join(layers[:8])}{', ...' if layers[8:] else ''}"
        self.logger.info(report)
        return checkpoint
