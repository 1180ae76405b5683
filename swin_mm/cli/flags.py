"""What the commands' flags have in common."""

import math
import os
from argparse import SUPPRESS, Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any


class _ConfigOptions(Action):
    """mmengine's KEY=VALUE syntax, without importing mmengine for --help."""

    def __call__(self, parser: ArgumentParser, namespace: Namespace, values: Any, *_: Any) -> None:  # type: ignore[override]
        from mmengine.config import DictAction

        try:
            DictAction([], self.dest)(parser, namespace, values)
        except (ValueError, AssertionError):
            parser.error(f"--cfg-options takes KEY=VALUE pairs, not {' '.join(values)}")


class _Launcher(Action):
    """Only a check: the runner finds torchrun's processes in the environment."""

    def __call__(self, parser: ArgumentParser, *_: Any) -> None:  # type: ignore[override]
        if "LOCAL_RANK" not in os.environ:
            parser.error(
                "--launcher pytorch is for runs that torchrun starts, as in: "
                "torchrun --nproc-per-node 2 -m swin_mm.cli train ..."
            )


def integer_in(lowest: int, highest: float = math.inf) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not lowest <= int(text) <= highest:
            limits = f"at least {lowest}" if highest == math.inf else f"{lowest} to {highest}"
            raise ArgumentTypeError(f"must be {limits}, not {text}")
        return int(text)

    return integer


def positive_number(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ArgumentTypeError(f"must be above 0, not {text}")
    return float(text)


def add_amp_flag(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--amp", action="store_true", help="mixed precision: bf16, or fp16 on an older GPU"
    )


def add_run_flags(parser: ArgumentParser, work_dir_help: str) -> None:
    add = parser.add_argument
    add("config", metavar="CONFIG", help="a file, or a recipe such as mask_rcnn_swin_t_coco")
    add("--data", type=Path, metavar="DIR", help="the dataset (default: data/coco or data/ade)")
    add("--work-dir", type=Path, metavar="DIR", help=work_dir_help)
    add(
        "--launcher",
        action=_Launcher,
        choices=["pytorch"],
        default=SUPPRESS,
        help="this is one of torchrun's processes",
    )
    add_cfg_options_flag(parser)


def add_cfg_options_flag(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--cfg-options",
        action=_ConfigOptions,
        nargs="+",
        default={},
        metavar="K=V",
        help="change config values, such as model.backbone.with_cp=True",
    )
