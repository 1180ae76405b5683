"""check a dataset as training would, and count its labels"""

import json
import sys
from argparse import ArgumentParser
from pathlib import Path
from typing import Any


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR")
    add("--json", dest="as_json", action="store_true", help="print the counts as JSON")
    add("--show-dir", type=Path, metavar="DIR", help="save a few images with their labels drawn")
    add("--task", choices=("detection", "segmentation"), help="for a folder with labels for both")


def run(folder: Path, as_json: bool, show_dir: Path | None, task: Any) -> None:
    from swin_mm.data.report import read_dataset, summarise

    data = read_dataset(folder, task)
    summary = summarise(data)
    remarks = sys.stderr if as_json else sys.stdout
    if as_json:
        print(json.dumps(summary))
    else:
        unit = "pixels" if "pixels" in summary["train"] else "objects"
        train, val = ([data.image_count(split), *data.class_counts(split)] for split in data.splits)
        names = ["images", *(f"{unit} of {name}" for name in data.classes)]
        # The names come last, where the width of their script cannot bend the columns.
        print(f"{'train':>14} {'val':>14}")
        for row in zip(train, val, names, strict=True):
            print("{:14,} {:14,}  {}".format(*row))
    for note in data.notes:
        print(note, file=remarks)
    if show_dir:
        from swin_mm.data.samples import save_samples

        save_samples(data, show_dir)
        print(f"Sample pictures are in {show_dir}", file=remarks)
