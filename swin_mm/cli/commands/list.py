"""show the recipes, with the paper's scores"""

from argparse import ArgumentParser

from swin_mm.engine.published import FOOTNOTE, PUBLISHED

_HEADINGS = ("recipe", "paper's score", "paper's, multi-scale", "params", "FLOPs")


def add_arguments(parser: ArgumentParser) -> None:
    """It has no flags."""


def run() -> None:
    rows = [_HEADINGS]
    for name, (scores, multi_scale, parameters, flops) in PUBLISHED.items():
        sizes = (f"{parameters}M", f"{flops}G" if flops else "-")
        rows.append((name, scores, multi_scale or "-", *sizes))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    print("\nAll figures are the paper's, on COCO val2017 or ADE20K val; none was measured here.")
    print(FOOTNOTE)
