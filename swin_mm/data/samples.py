"""Pictures of a dataset's images with their labels drawn on them."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from swin_mm.data.coco_objects import encode_mask
from swin_mm.data.detection import DetectionData
from swin_mm.data.drawing import Drawn, Painter, Picture, as_jpeg
from swin_mm.data.images import read_image
from swin_mm.data.label_maps import read_labels
from swin_mm.data.palette import make_palette
from swin_mm.data.patches import as_text
from swin_mm.data.semantic import SemanticData

_PER_SPLIT = 8


def save_samples(data: DetectionData | SemanticData, folder: Path) -> None:
    """A few images from all over each split, as training reads them."""
    folder.mkdir(parents=True, exist_ok=True)
    palette = data.palette if isinstance(data, SemanticData) else make_palette(len(data.classes))
    painter = Painter(data.classes, palette)
    for split in data.splits:
        if isinstance(data, DetectionData):
            pictures = _draw_objects(data, split, painter)
        else:
            pictures = _draw_label_maps(data, split, painter)
        for number, (source, picture) in enumerate(pictures, 1):
            # The added suffix keeps a picture from ever replacing an image.
            name = f"{split}_{number}_{source.name[-100:]}.labels.jpg"
            (folder / name).write_bytes(as_jpeg(picture))


def _draw_objects(
    data: DetectionData, split: str, painter: Painter
) -> Iterator[tuple[Path, Picture]]:
    file = data.files[split]
    for image in _spread(file.images):
        objects = []
        for found in file.annotations:
            if found["image_id"] != image["id"]:
                continue
            x, y, width, height = found["bbox"]
            label = data.classes.index(file.categories[found["category_id"]])
            mask = as_text(encode_mask(found, image)) if "segmentation" in found else None
            note = "(crowd)" * found["iscrowd"]
            objects.append(Drawn((x, y, x + width, y + height), label, note, mask))
        path = data.splits[split].images / image["file_name"]
        yield path, painter.objects(read_image(path, data.value_range), objects)


def _draw_label_maps(
    data: SemanticData, split: str, painter: Painter
) -> Iterator[tuple[Path, Picture]]:
    for path, label_map in _spread(data.pairs[split]):
        assert label_map
        labels = read_labels(label_map, data.coding)
        yield path, painter.label_map(read_image(path, data.value_range), labels)


def _spread[T](items: Sequence[T]) -> Sequence[T]:
    return items[:: max(len(items) // _PER_SPLIT, 1)][:_PER_SPLIT]
