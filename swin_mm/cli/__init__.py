"""The `swin-mm` command."""

import sys
import warnings
from collections.abc import Sequence

from swin_mm.cli.arguments import build_parser
from swin_mm.errors import UserError

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(build_parser().parse_args(argv))
    try:
        with warnings.catch_warnings():
            _show_only_our_warnings()
            _run(arguments.pop("command"), arguments)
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


def _show_only_our_warnings() -> None:
    """OpenMMLab sets off dozens of deprecation warnings that its users can do nothing about."""
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("default", category=UserWarning, module="swin_mm")


def _run(command: str, arguments: dict) -> None:
    # Imported here, so that --help does not wait for torch.
    if command == "train":
        from swin_mm.engine.training import TrainOptions, train

        train(arguments.pop("config"), TrainOptions(**arguments))
    elif command == "test":
        from swin_mm.engine.testing import score_checkpoint

        score_checkpoint(**arguments)
    else:
        from swin_mm.engine.demo import run_demo

        run_demo(**arguments)
