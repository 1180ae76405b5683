"""train a model, scoring it as it goes"""

from argparse import ArgumentParser
from typing import Any

from swin_mm.cli.flags import add_amp_flag, add_run_flags, integer_in, positive_number

_SMALLEST_IMAGE_SIZE = 32  # the backbone's largest stride
_LARGEST_SEED = 2**31 - 1  # workers add their number to it, and NumPy's seeds have 32 bits


def add_arguments(parser: ArgumentParser) -> None:
    add_run_flags(parser, "default: work_dirs/CONFIG")
    add = parser.add_argument
    add(
        "--load-from",
        metavar="CKPT",
        help="start from a model's, backbone's or classifier's weights",
    )
    add("--resume", action="store_true", help="continue the run in the work dir")
    add_amp_flag(parser)
    add(
        "--batch-size",
        type=integer_in(1),
        metavar="N",
        help="images per optimizer step, over all devices (16, or fewer for a small dataset)",
    )
    add("--lr", type=positive_number, metavar="X", help="default: the recipe's × √(batch / 16)")
    length = parser.add_mutually_exclusive_group().add_argument
    length("--epochs", type=integer_in(1), metavar="N", help="rescale the schedule to N epochs")
    length("--iters", type=integer_in(1), metavar="N", help="rescale it to N optimizer steps")
    add(
        "--image-size",
        type=integer_in(_SMALLEST_IMAGE_SIZE),
        metavar="N",
        help="the long side for detection (1333), or the crop for segmentation (512)",
    )
    add("--seed", type=integer_in(0, _LARGEST_SEED), metavar="N", help="default: a random one")
    add("--no-pretrained", dest="pretrained", action="store_false", help="skip ImageNet weights")
    add("--tensorboard", action="store_true", help="also log to tensorboard/ in the work dir")


def run(config: str, **options: Any) -> None:
    from swin_mm.engine.training import TrainOptions, train

    train(config, TrainOptions(**options))
