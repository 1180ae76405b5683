"""Time `check-data` on a generated dataset with as many images and objects as COCO train2017."""

import json
import os
import random
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

IMAGES, OBJECTS, CLASSES = 118_000, 860_000, 80
POINTS = 30  # per polygon, which makes the file about as large as COCO's
SIDE = 200  # small, since the images' decoding is cached
DISTINCT = 1000  # the other images and objects repeat these


def write_dataset(root: Path) -> None:
    (root / "images").mkdir()
    for number in range(IMAGES):
        path = root / f"images/{number:012}.jpg"
        if number < DISTINCT:
            Image.new("L", (SIDE, SIDE)).save(path)
        else:
            path.hardlink_to(root / f"images/{number % DISTINCT:012}.jpg")
    images = [
        {"id": number, "file_name": f"{number:012}.jpg", "width": SIDE, "height": SIDE}
        for number in range(IMAGES)
    ]
    categories = [{"id": number, "name": f"class {number}"} for number in range(CLASSES)]
    shapes = [json.dumps(make_shape(), separators=(",", ":"))[:-1] for _ in range(DISTINCT)]
    with (root / "train.json").open("w") as file:
        file.write(json.dumps({"images": images, "categories": categories})[:-1])
        for number in range(OBJECTS):
            ids = f'"id":{number},"image_id":{number % IMAGES},"category_id":{number % CLASSES}'
            before = "," if number else ',"annotations":['
            file.write(f"{before}{shapes[number % DISTINCT]},{ids}}}")
        file.write("]}")


def make_shape() -> dict:
    numbers = [round(random.uniform(100, SIDE), 2) for _ in range(2 * POINTS)]
    box = [100.25, 100.25, 99.25, 99.25]
    return {"segmentation": [numbers], "area": 1e4 * random.random(), "iscrowd": 0, "bbox": box}


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        write_dataset(root)
        print(f"train.json has {(root / 'train.json').stat().st_size / 1e6:.0f} MB")
        command = [sys.executable, "-m", "swin_mm.cli", "check-data", scratch, "--json"]
        environment = os.environ | {"SWIN_MM_CACHE": str(root / "cache")}
        before = 0.0
        for run in ("first check", "images cached"):
            subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)
            usage = resource.getrusage(resource.RUSAGE_CHILDREN)
            seconds = usage.ru_utime + usage.ru_stime
            print(f"{run}: {seconds - before:.1f} CPU seconds, {usage.ru_maxrss / 1e6:.1f} GB")
            before = seconds


if __name__ == "__main__":
    main()
