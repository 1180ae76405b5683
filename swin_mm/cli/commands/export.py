"""write a model as ONNX, for images of any size"""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from swin_mm.cli.flags import add_cfg_options_flag


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("config", metavar="CONFIG", help="a work dir's config.py, or a recipe's name")
    add("checkpoint", type=Path, metavar="CHECKPOINT")
    add("--out", type=Path, required=True, metavar="FILE.onnx")
    add("--backbone-only", action="store_true", help="images in, the backbone's four maps out")
    add_cfg_options_flag(parser)


def run(**arguments: Any) -> None:
    from swin_mm.engine.export import export_model

    export_model(**arguments, report=print)
