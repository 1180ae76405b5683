"""The `swin-mm` command."""

import io
import pkgutil
import sys
import warnings
from argparse import ArgumentParser
from collections.abc import Sequence
from importlib import import_module

from swin_mm.cli import commands
from swin_mm.errors import UserError

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(_build_parser().parse_args(argv))
    if isinstance(sys.stdout, io.TextIOWrapper):  # class names may be in any script
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            _show_only_our_warnings()
            arguments.pop("run")(**arguments)
    except (UserError, OSError) as error:
        print(f"swin-mm: {error}", file=sys.stderr)
        return 1
    except ImportError as error:
        if "libGL" not in str(error) and "libglib" not in str(error):
            raise
        print(f"swin-mm: OpenCV needs `apt install libgl1 libglib2.0-0`: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("swin-mm: interrupted", file=sys.stderr)
        return _INTERRUPTED
    return 0


def _build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="swin-mm",
        description="Train and run Swin Transformer detectors and segmentors.",
    )
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for found in pkgutil.iter_modules(commands.__path__):
        command = import_module(f"{commands.__name__}.{found.name}")
        subparser = subparsers.add_parser(found.name.replace("_", "-"), help=command.__doc__)
        subparser.set_defaults(run=command.run)
        command.add_arguments(subparser)
    return parser


def _show_only_our_warnings() -> None:
    """OpenMMLab sets off dozens of deprecation warnings that its users can do nothing about."""
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("default", category=UserWarning, module="swin_mm")
