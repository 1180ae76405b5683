"""The command line's flags."""

import math
from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

_SMALLEST_IMAGE_SIZE = 32  # the backbone's largest stride
_LARGEST_SEED = 2**31 - 1  # workers add their number to it, and NumPy's seeds have 32 bits


class _ConfigOptions(Action):
    """mmengine's KEY=VALUE syntax, without importing mmengine for --help."""

    def __call__(self, parser: ArgumentParser, namespace: Namespace, values: Any, *_: Any) -> None:  # type: ignore[override]
        from mmengine.config import DictAction

        try:
            DictAction([], self.dest)(parser, namespace, values)
        except (ValueError, AssertionError):
            parser.error(f"--cfg-options takes KEY=VALUE pairs, not {' '.join(values)}")


def _integer(lowest: int, highest: float = math.inf) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not lowest <= int(text) <= highest:
            limits = f"at least {lowest}" if highest == math.inf else f"{lowest} to {highest}"
            raise ArgumentTypeError(f"must be {limits}, not {text}")
        return int(text)

    return integer


def _rate(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ArgumentTypeError(f"must be above 0, not {text}")
    return float(text)


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="swin-mm", description="Train and score Swin Transformer detectors and segmentors."
    )
    commands = parser.add_subparsers(dest="command", required=True)

    train = commands.add_parser("train", help="train a model, scoring it as it goes")
    _add_shared(train, "default: work_dirs/CONFIG")
    add = train.add_argument
    add("--load-from", metavar="CKPT", help="start from a whole model's weights")
    add("--resume", action="store_true", help="continue the run in the work dir")
    add("--batch-size", type=_integer(1), metavar="N", help="images per optimizer step (16)")
    add("--lr", type=_rate, metavar="X", help="default: the recipe's × √(batch size / 16)")
    length = train.add_mutually_exclusive_group().add_argument
    length("--epochs", type=_integer(1), metavar="N", help="rescale the schedule to N epochs")
    length("--iters", type=_integer(1), metavar="N", help="rescale it to N optimizer steps")
    add(
        "--image-size",
        type=_integer(_SMALLEST_IMAGE_SIZE),
        metavar="N",
        help="the long side for detection (1333), or the crop for segmentation (512)",
    )
    add("--seed", type=_integer(0, _LARGEST_SEED), metavar="N", help="default: a random one")
    add("--no-pretrained", dest="pretrained", action="store_false", help="skip ImageNet weights")

    test = commands.add_parser("test", help="score a checkpoint on the validation split")
    _add_shared(test, "default: work_dirs/CONFIG/test")
    test.add_argument("checkpoint", type=Path, metavar="CHECKPOINT")
    test.add_argument("--show-dir", type=Path, metavar="DIR", help="save pictures of predictions")

    commands.add_parser("demo", help="fine-tune Mask R-CNN on drawn scenes, in a few minutes")
    return parser


def _add_shared(parser: ArgumentParser, work_dir_help: str) -> None:
    add = parser.add_argument
    add("config", metavar="CONFIG", help="a file, or a recipe such as mask_rcnn_swin_t_coco")
    add("--data", type=Path, metavar="DIR", help="the dataset (default: data/coco or data/ade)")
    add("--work-dir", type=Path, metavar="DIR", help=work_dir_help)
    add(
        "--cfg-options",
        action=_ConfigOptions,
        nargs="+",
        default={},
        metavar="K=V",
        help="change config values, such as model.backbone.with_cp=True",
    )
