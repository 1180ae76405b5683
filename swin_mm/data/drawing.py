"""Objects and label maps drawn over their images."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from swin_mm.data.class_files import Colour
from swin_mm.data.lettering import legible_names, lettering
from swin_mm.data.patches import Patch, Rle, patch_of

type Picture = NDArray[np.uint8]  # [height, width, 3] in BGR order

_LEAST_SIDE = 640  # smaller images are enlarged, to make room for the names
_MOST_JPEG_SIDE = 65_500
_PIXELS_PER_TAG_ROW, _LEAST_TAG_HEIGHT = 52, 20
_MASK_OPACITY, _MAP_OPACITY = 0.4, 0.5
_BAND_PIXELS = 1 << 20  # of a label map at a time, since indexing takes 8 bytes for each
_SKETCH_SIDE = 192  # regions are searched for their middles at this size


class Drawn(NamedTuple):
    box: Sequence[float]  # left, top, right, bottom
    label: int
    note: str  # follows the class name
    mask: Rle | None


class Painter:
    def __init__(self, classes: Sequence[str], palette: Sequence[Colour]) -> None:
        self.classes = classes
        self._colours = np.array(palette[: len(classes)], np.uint8)[:, ::-1].copy()

    @cached_property
    def _names(self) -> list[str]:
        """Left until the first picture, since it may search the fonts and warn."""
        return legible_names(self.classes)

    def objects(self, image: Picture, objects: Sequence[Drawn], view: int | None = None) -> Picture:
        """The first objects end up on top, and have the first choice of a place for their names.

        `view` is the side of what a person looks at in one go: by default, the whole image.
        """
        canvas = _Canvas(image, view)
        for found in reversed(objects):
            if found.mask:
                canvas.tint(patch_of(found.mask), self._colours[found.label].tolist())
        for found in reversed(objects):
            canvas.frame(found.box, self._colours[found.label].tolist())
        for found in objects:
            tag = self._tag(found.label, found.note, canvas.tag_height)
            canvas.stick(tag, canvas.places_around(found.box, tag))
        return canvas.pixels

    def label_map(self, image: Picture, labels: NDArray) -> Picture:
        """Pixels whose label is past the last class stay as they are."""
        canvas = _Canvas(image)
        labels = _enlarged(labels, canvas.zoom, cv2.INTER_NEAREST)
        borders = _borders(labels)
        rows = max(_BAND_PIXELS // labels.shape[1], 1)
        for top in range(0, len(labels), rows):
            band, own = canvas.pixels[top : top + rows], labels[top : top + rows]
            colours = self._colours.take(own, axis=0, mode="clip")
            tinted = cv2.addWeighted(band, 1 - _MAP_OPACITY, colours, _MAP_OPACITY, 0)
            cv2.copyTo(colours, borders[top : top + rows], tinted)
            cv2.copyTo(tinted, (own < len(self.classes)).view(np.uint8), band)
        for label, x, y in _middles(labels):
            if label < len(self.classes):
                tag = self._tag(label, "", canvas.tag_height)
                height, width, _ = tag.shape
                x, y = x - width // 2, y - height // 2
                canvas.stick(tag, ((x, y + step * height) for step in (0, -1, 1, -2, 2)))
        return canvas.pixels

    def _tag(self, label: int, note: str, height: int) -> Picture:
        words = [lettering(text, height) for text in (self._names[label], note) if text]
        ink = np.hstack([*words, np.zeros((height, height // 4), np.uint8)])
        colour = self._colours[label]
        is_light = (colour / 255) ** 2.2 @ (0.07, 0.72, 0.21) > 0.3  # its luminance
        shades = np.linspace(colour, 0 if is_light else 255, 256).astype(np.uint8)
        return shades.take(ink, axis=0)


def as_jpeg(picture: Picture) -> bytes:
    if (factor := _MOST_JPEG_SIDE / max(picture.shape)) < 1:
        size = [max(int(side * factor), 1) for side in picture.shape[1::-1]]
        picture = np.asarray(cv2.resize(picture, size, interpolation=cv2.INTER_AREA), np.uint8)
    # With the usual halved colour resolution, thin lines and letters would bleed.
    sampling = (cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444)
    return cv2.imencode(".jpg", picture, (cv2.IMWRITE_JPEG_QUALITY, 90, *sampling))[1].tobytes()


class _Canvas:
    """Each stroke touches only its own part of the picture."""

    def __init__(self, image: Picture, view: int | None = None) -> None:
        side = max(image.shape[:2])
        self.zoom = math.ceil(_LEAST_SIDE / side)
        self.pixels = _enlarged(image, self.zoom, cv2.INTER_LINEAR)
        seen = self.zoom * min(view or side, side, 2 * min(image.shape[:2]))
        self.tag_height = max(seen // _PIXELS_PER_TAG_ROW, _LEAST_TAG_HEIGHT)
        self._line = round(self.tag_height / 11)
        self._tagged: NDArray[np.bool_] = np.zeros(self.pixels.shape[:2], bool)

    def tint(self, patch: Patch, colour: Sequence[int]) -> None:
        if not patch.pixels.size:
            return
        soft = _enlarged(patch.pixels * np.uint8(255), self.zoom, cv2.INTER_LINEAR)
        inside = (soft > 127).view(np.uint8)
        x, y = patch.left * self.zoom, patch.top * self.zoom
        region = self.pixels[y : y + inside.shape[0], x : x + inside.shape[1]]
        blend = np.column_stack([np.eye(3) * (1 - _MASK_OPACITY), _MASK_OPACITY * np.array(colour)])
        cv2.copyTo(cv2.transform(region, blend), inside, region)
        outlines, _ = cv2.findContours(inside, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
        cv2.drawContours(self.pixels, outlines, -1, colour, self._line, offset=(x, y))

    def frame(self, box: Sequence[float], colour: Sequence[int]) -> None:
        left, top, right, bottom = self._zoomed(box)
        cv2.rectangle(self.pixels, (left, top), (right, bottom), colour, self._line // 2)

    def places_around(self, box: Sequence[float], tag: Picture) -> list[tuple[int, int]]:
        left, top, _, bottom = self._zoomed(box)
        return [(left, y) for y in (top - len(tag), top, bottom, bottom - len(tag))]

    def stick(self, tag: Picture, places: Iterable[tuple[int, int]]) -> None:
        """At the first free place. In a crowd there may be none, and the colour has to tell."""
        rows, columns = self._tagged.shape
        tag = tag[:rows, :columns]
        height, width, _ = tag.shape
        for x, y in places:
            x, y = min(max(x, 0), columns - width), min(max(y, 0), rows - height)
            place = np.s_[y : y + height, x : x + width]
            if not self._tagged[place].any():
                self.pixels[place], self._tagged[place] = tag, True
                return

    def _zoomed(self, box: Sequence[float]) -> list[int]:
        return [round(edge * self.zoom) for edge in box]


def _enlarged(pixels: NDArray, zoom: int, interpolation: int) -> NDArray:
    """Always a copy."""
    return cv2.resize(pixels, None, fx=zoom, fy=zoom, interpolation=interpolation)


def _borders(labels: NDArray) -> NDArray[np.uint8]:
    changes = cv2.morphologyEx(labels, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    return (changes > 0).view(np.uint8)


def _middles(labels: NDArray) -> Iterator[tuple[int, int, int]]:
    """Each label with its point that is farthest from any other, the smallest regions first."""
    step = math.ceil(max(labels.shape) / _SKETCH_SIDE)
    sketch = np.ascontiguousarray(labels[::step, ::step])
    depth = cv2.distanceTransform(np.pad(1 - _borders(sketch), 1), cv2.DIST_L2, 3)[1:-1, 1:-1]
    present, areas = np.unique(sketch, return_counts=True)
    for label in present[areas.argsort()]:
        y, x = divmod(int(np.where(sketch == label, depth, -1).argmax()), sketch.shape[1])
        yield int(label), x * step, y * step
