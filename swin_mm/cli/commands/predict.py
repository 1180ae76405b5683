"""run a checkpoint on images, and save its results and pictures"""

from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path
from typing import Any

from swin_mm.cli.flags import add_amp_flag, add_cfg_options_flag
from swin_mm.defaults import MIN_SCORE, OVERLAP


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("config", metavar="CONFIG", help="a work dir's config.py, or a recipe's name")
    add("checkpoint", type=Path, metavar="CHECKPOINT")
    add("inputs", nargs="+", metavar="INPUT", help="an image, a folder, or a pattern in quotes")
    add("--out", type=Path, required=True, metavar="DIR", help="where the results go")
    add(
        "--tile",
        type=int,
        nargs="?",
        const=True,
        metavar="N",
        help="cut large images into tiles of N pixels (default: the model's own size)",
    )
    add(
        "--overlap",
        type=float,
        default=OVERLAP,
        metavar="X",
        help=f"the part of a tile that the next one sees too (default: {OVERLAP})",
    )
    add(
        "--min-score",
        type=_score,
        default=MIN_SCORE,
        metavar="X",
        help=f"draw the objects that score this much (default: {MIN_SCORE})",
    )
    add("--no-pictures", dest="pictures", action="store_false", help="save only the results")
    add_amp_flag(parser)
    add_cfg_options_flag(parser)


def run(**arguments: Any) -> None:
    from swin_mm.engine.predicting import predict

    predict(**arguments)


def _score(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise ArgumentTypeError(f"must be 0 to 1, not {text}")
    return float(text)
