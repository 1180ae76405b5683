"""Pictures of a dataset's images with their labels drawn on them."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import matplotlib
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from swin_mm.data.class_files import Colour
from swin_mm.data.coco_objects import decode_mask
from swin_mm.data.detection import DetectionData
from swin_mm.data.images import read_image
from swin_mm.data.label_maps import IGNORE, read_labels
from swin_mm.data.palette import make_palette
from swin_mm.data.semantic import SemanticData

_PER_SPLIT = 8
_LONG_SIDE = 1024
_FONT = ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), 15)


def save_samples(data: DetectionData | SemanticData, folder: Path) -> None:
    """A few images from all over each split, as training reads them."""
    folder.mkdir(parents=True, exist_ok=True)
    for split in data.splits:
        if isinstance(data, DetectionData):
            pictures = _draw_objects(data, split)
        else:
            pictures = _draw_label_maps(data, split)
        for number, (source, picture) in enumerate(pictures, 1):
            # The added suffix keeps a picture from ever replacing an image.
            picture.save(folder / f"{split}_{number}_{source.name[-100:]}.labels.jpg", quality=90)


def _draw_objects(data: DetectionData, split: str) -> Iterator[tuple[Path, Image.Image]]:
    file = data.files[split]
    colours = dict(zip(data.classes, make_palette(len(data.classes)), strict=True))
    for image in _spread(file.images):
        path = data.splits[split].images / image["file_name"]
        picture = _open(path, data.value_range)
        objects = [found for found in file.annotations if found["image_id"] == image["id"]]
        names = [file.categories[found["category_id"]] for found in objects]
        for found, name in zip(objects, names, strict=True):
            if "segmentation" in found:
                _tint(picture, decode_mask(found, image), colours[name])
        for found, name in zip(objects, names, strict=True):
            x, y, width, height = np.multiply(found["bbox"], max(picture.size) / _long_side(image))
            ImageDraw.Draw(picture).rectangle((x, y, x + width, y + height), None, colours[name], 2)
            _tag(picture, x, y, name + " (crowd)" * found["iscrowd"], colours[name])
        yield path, picture


def _draw_label_maps(data: SemanticData, split: str) -> Iterator[tuple[Path, Image.Image]]:
    for path, label_map in _spread(data.pairs[split]):
        assert label_map
        picture, labels = _open(path, data.value_range), read_labels(label_map, data.coding)
        present = [label for label in np.unique(labels) if label != IGNORE]
        for label in present:
            _tint(picture, labels == label, data.palette[label])
        for row, label in enumerate(present):
            _tag(picture, 0, 20 * row, data.classes[label], data.palette[label])
        yield path, picture


def _spread[T](items: Sequence[T]) -> Sequence[T]:
    return items[:: max(len(items) // _PER_SPLIT, 1)][:_PER_SPLIT]


def _long_side(image: dict) -> int:
    return max(image["width"], image["height"])


def _open(path: Path, value_range: Sequence[int] | None) -> Image.Image:
    image = Image.fromarray(read_image(path, value_range)[..., ::-1])
    width, height = (max(round(side * _LONG_SIDE / max(image.size)), 1) for side in image.size)
    return image.resize((width, height))


def _tint(picture: Image.Image, mask: NDArray, colour: Colour) -> None:
    opacity = Image.fromarray(mask.astype(np.uint8) * 128)
    picture.paste(colour, mask=opacity.resize(picture.size, Image.Resampling.NEAREST))


def _tag(picture: Image.Image, x: float, y: float, text: str, colour: Colour) -> None:
    canvas = ImageDraw.Draw(picture)
    canvas.rectangle((x, y, x + _FONT.getlength(text) + 6, y + 19), colour)
    is_light = np.dot(colour, (0.3, 0.6, 0.1)) > 128
    canvas.text((x + 3, y), text, "black" if is_light else "white", _FONT)
