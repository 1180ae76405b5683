"""score saved results, without a model"""

import json
import sys
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from swin_mm.cli.flags import integer_in


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "results",
        type=Path,
        metavar="RESULTS",
        help="a file of COCO results, a folder of label PNGs, or predict's --out",
    )
    add(
        "--data",
        type=Path,
        required=True,
        metavar="GROUND_TRUTH",
        help="a dataset's folder, or a COCO file",
    )
    add("--split", choices=("val", "test"), default="val", help="of a folder; default: val")
    add(
        "--max-detections",
        type=integer_in(1),
        metavar="N",
        help="results that count, per image and class; default: 100, or more for crowded images",
    )
    add("--per-class", action="store_true", help="print each class's scores too")
    add("--json", dest="as_json", action="store_true", help="print the scores as JSON")


def run(per_class: bool, as_json: bool, **arguments: Any) -> None:
    from swin_mm.engine.scoring import score_results

    scores, notes = score_results(**arguments)
    for note in notes:
        print(note, file=sys.stderr)
    shown = {name: score for name, score in scores.items() if per_class or "class/" not in name}
    if as_json:
        print(json.dumps(shown))
        return
    digits = 2 if "mIoU" in scores else 3
    for name, score in shown.items():
        # The names come last, where the width of their script cannot bend the columns.
        print(f"{'-' if score < 0 else f'{score:.{digits}f}':>6}  {name}")
