"""score a checkpoint on the validation split"""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from swin_mm.cli.flags import add_amp_flag, add_run_flags


def add_arguments(parser: ArgumentParser) -> None:
    add_run_flags(parser, "default: work_dirs/CONFIG/test")
    add = parser.add_argument
    add("checkpoint", type=Path, metavar="CHECKPOINT")
    add(
        "--split",
        choices=("val", "test"),
        default="val",
        help="default: val",
    )
    add("--tta", action="store_true", help="merge predictions over several scales and a flip")
    add_amp_flag(parser)
    add("--show-dir", type=Path, metavar="DIR", help="save pictures of predictions")


def run(**arguments: Any) -> None:
    from swin_mm.engine.testing import score_checkpoint

    score_checkpoint(**arguments)
