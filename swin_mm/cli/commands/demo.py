"""fine-tune Mask R-CNN on drawn scenes, in a few minutes"""

from argparse import ArgumentParser


def add_arguments(parser: ArgumentParser) -> None:
    """It has no flags."""


def run() -> None:
    from swin_mm.engine.demo import run_demo

    run_demo()
