"""Ground-truth masks that pass through a pipeline without being painted."""

from collections.abc import Sequence
from typing import Any

import cv2
import mmcv
import numpy as np
from mmdet.structures.mask import BitmapMasks
from numpy.typing import NDArray

from swin_mm.data.patches import Patch

type _Sources = NDArray[np.int32]  # for each row or column, the one of the image that it shows

_PADDING = -1


class PatchMasks(BitmapMasks):
    """`BitmapMasks` whose flips, crops, padding and resizing only renumber rows and columns.

    The pixels are the same. Reading `masks` paints them, and leaves a plain `BitmapMasks`.
    """

    def __init__(self, patches: Sequence[Patch], rows: _Sources, columns: _Sources) -> None:
        self._patches, self._rows, self._columns = patches, rows, columns
        self.height, self.width = len(rows), len(columns)

    @classmethod
    def in_image(cls, patches: Sequence[Patch], height: int, width: int) -> BitmapMasks:
        return cls(patches, np.arange(height, dtype=np.int32), np.arange(width, dtype=np.int32))

    @classmethod
    def cat(cls, masks: Sequence[BitmapMasks]) -> BitmapMasks:
        return BitmapMasks.cat(masks)

    @property
    def masks(self) -> NDArray[np.uint8]:
        painted = np.zeros((len(self), self.height, self.width), np.uint8)
        for mask, (left, top, pixels) in zip(painted, self._patches, strict=True):
            rows, own_rows = _showing(self._rows - top, pixels.shape[0])
            columns, own_columns = _showing(self._columns - left, pixels.shape[1])
            mask[rows, columns] = pixels.take(own_columns, axis=1).take(own_rows, axis=0)
        self.masks = painted
        return painted

    @masks.setter
    def masks(self, painted: NDArray[np.uint8]) -> None:
        # Whoever holds the array may edit it, and the patches would not follow.
        self.__dict__ = {"masks": painted, "height": self.height, "width": self.width}
        self.__class__ = BitmapMasks

    def __len__(self) -> int:
        return len(self._patches)

    def __getitem__(self, index: Any) -> BitmapMasks:
        chosen = np.arange(len(self))[index].reshape(-1).tolist()
        return PatchMasks([self._patches[n] for n in chosen], self._rows, self._columns)

    def rescale(self, scale: Any, interpolation: str = "nearest") -> BitmapMasks:
        return self.resize(mmcv.rescale_size((self.width, self.height), scale)[::-1], interpolation)

    def resize(self, out_shape: Sequence[int], interpolation: str = "nearest") -> BitmapMasks:
        if interpolation != "nearest":
            return super().resize(out_shape, interpolation)
        # OpenCV itself picks the neighbours, since its rounding decides.
        rows, columns = (
            cv2.resize(sources[None], (side, 1), interpolation=cv2.INTER_NEAREST)[0]
            for sources, side in zip((self._rows, self._columns), out_shape, strict=True)
        )
        return PatchMasks(self._patches, rows, columns)

    def flip(self, flip_direction: str = "horizontal") -> BitmapMasks:
        steps = {"horizontal": (1, -1), "vertical": (-1, 1), "diagonal": (-1, -1)}
        down, across = steps[flip_direction]
        return PatchMasks(self._patches, self._rows[::down], self._columns[::across])

    def pad(self, out_shape: Sequence[int], pad_val: int = 0) -> BitmapMasks:
        if pad_val != 0:
            return super().pad(out_shape, pad_val)
        rows, columns = (
            np.pad(sources, (0, side - len(sources)), constant_values=_PADDING)
            for sources, side in zip((self._rows, self._columns), out_shape, strict=True)
        )
        return PatchMasks(self._patches, rows, columns)

    def crop(self, bbox: NDArray[np.integer]) -> BitmapMasks:
        left, top, right, bottom = bbox.clip(0, [self.width, self.height] * 2).tolist()
        rows = self._rows[top : max(bottom, top + 1)]
        return PatchMasks(self._patches, rows, self._columns[left : max(right, left + 1)])


def _showing(sources: _Sources, length: int) -> tuple[slice, _Sources]:
    """Where the sources from 0 to `length` lie, and those sources. No step separates them."""
    places = np.flatnonzero((sources >= 0) & (sources < length))
    span = slice(places[0], places[-1] + 1) if len(places) else slice(0)
    return span, sources[span]
