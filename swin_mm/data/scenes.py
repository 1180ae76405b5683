"""Drawn scenes of coloured shapes, as a COCO dataset."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

WIDTH, HEIGHT = 192, 128
# Each shape's distance from its centre, at evenly spaced angles.
_OUTLINES = {"disc": [1.0] * 24, "triangle": [1.15] * 3, "star": [1.15, 0.55] * 5}
_RADII = (15, 30)
_PLACING_ATTEMPTS = 7


def draw_dataset(root: Path, train_images: int, val_images: int, seed: int = 0) -> None:
    """Write `train.json`, `val.json` and `images/` under `root`."""
    rng = np.random.default_rng(seed)
    (root / "images").mkdir(parents=True)
    categories = [{"id": number, "name": name} for number, name in enumerate(_OUTLINES, 1)]
    for split, count in (("train", train_images), ("val", val_images)):
        images: list[dict[str, Any]] = []
        annotations: list[dict[str, Any]] = []
        for number in range(1, count + 1):
            name = f"{split}_{number:03}.png"
            scene, objects = _draw_scene(rng)
            scene.save(root / "images" / name)
            images.append({"id": number, "file_name": name, "width": WIDTH, "height": HEIGHT})
            for shape in objects:
                annotations.append(shape | {"id": len(annotations) + 1, "image_id": number})
        dataset = {"categories": categories, "images": images, "annotations": annotations}
        (root / f"{split}.json").write_text(json.dumps(dataset))


def _draw_scene(rng: np.random.Generator) -> tuple[Image.Image, list[dict[str, Any]]]:
    blotches = rng.integers(20, 130, (4, 6, 3), dtype=np.uint8)
    scene = Image.fromarray(blotches).resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC)
    canvas = ImageDraw.Draw(scene)
    placed: list[tuple[NDArray[np.float64], float]] = []
    objects = []
    for _ in range(_PLACING_ATTEMPTS):
        radius = rng.uniform(*_RADII)
        reach = 1.15 * radius
        centre = rng.uniform((reach, reach), (WIDTH - reach, HEIGHT - reach))
        if any(math.dist(centre, other) < reach + other_reach for other, other_reach in placed):
            continue
        placed.append((centre, reach))
        category = int(rng.integers(len(_OUTLINES)))
        distances = radius * np.array(list(_OUTLINES.values())[category])
        angles = rng.uniform(0, math.tau) + np.linspace(0, math.tau, len(distances), endpoint=False)
        points = centre + (distances * (np.cos(angles), np.sin(angles))).T
        colour = tuple(rng.permutation([255, *rng.integers(40, 256, 2)]).tolist())
        points = points.round(1)
        canvas.polygon(points.ravel().tolist(), fill=colour)
        objects.append(
            {
                "category_id": category + 1,
                "bbox": [*points.min(axis=0).tolist(), *np.ptp(points, axis=0).round(1).tolist()],
                "segmentation": [points.ravel().tolist()],
            }
        )
    return scene, objects
