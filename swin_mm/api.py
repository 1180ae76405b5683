"""`swin_mm.load` and `swin_mm.train`."""

import os
from argparse import ArgumentError, ArgumentParser
from pathlib import Path
from typing import Any, TypedDict, Unpack

import torch

from swin_mm.cli.commands import train as train_command
from swin_mm.engine import training
from swin_mm.engine.predictor import Predictor
from swin_mm.engine.trained import load_trained
from swin_mm.errors import UserError

type _Path = str | os.PathLike[str]

_NOT_VALUED_FLAGS = {"resume", "amp", "pretrained", "tensorboard", "cfg_options"}


class TrainFlags(TypedDict, total=False):
    data: _Path | None
    work_dir: _Path | None
    load_from: _Path | None
    resume: bool
    amp: bool
    batch_size: int | None
    lr: float | None
    epochs: int | None
    iters: int | None
    image_size: int | None
    seed: int | None
    pretrained: bool
    tensorboard: bool
    cfg_options: dict[str, Any]


def load(
    checkpoint: _Path,
    config: _Path | None = None,
    *,
    device: str | torch.device | None = None,
    amp: bool = False,
    cfg_options: dict[str, Any] | None = None,
) -> Predictor[Any]:
    """A trained model, on the GPU if there is one. No code in the checkpoint is run.

    `config`, a file or a recipe's name, takes the place of the one that the checkpoint holds.
    """
    given = None if config is None else Path(config)
    return Predictor(load_trained(given, Path(checkpoint), cfg_options), device, amp)


def train(config: _Path, **flags: Unpack[TrainFlags]) -> Path:
    """Does what `swin-mm train` does with the same flags. Returns the work dir."""
    if unknown := flags.keys() - TrainFlags.__annotations__.keys():
        raise TypeError(
            f"train() takes {', '.join(TrainFlags.__annotations__)}, not {min(unknown)}"
        )
    # The command's own parser converts and checks the values.
    parser = ArgumentParser(exit_on_error=False)
    train_command.add_arguments(parser)
    as_given: dict[str, Any] = {
        name: value for name, value in flags.items() if name in _NOT_VALUED_FLAGS
    }
    words = [
        f"--{name.replace('_', '-')}={value}"
        for name, value in flags.items()
        if name not in as_given and value is not None
    ]
    try:
        options = vars(parser.parse_args([*words, "--", os.fspath(config)])) | as_given
    except ArgumentError as error:
        raise UserError(str(error)) from None
    return training.train(options.pop("config"), training.TrainOptions(**options))
