"""mmseg's costliest training augmentations, with the same draws and the same pixels."""

from typing import Any

import cv2
import mmcv
import numpy as np
from mmcv.transforms.utils import cache_randomness
from mmseg.datasets import PhotoMetricDistortion, RandomCrop
from mmseg.registry import TRANSFORMS
from numpy.typing import NDArray

_CROP_TRIES = 10
_BYTES = np.arange(256, dtype=np.uint8)
_HUES = 180


@TRANSFORMS.register_module()
class FastSegCrop(RandomCrop):
    """Counts a crop's classes without sorting its pixels."""

    @cache_randomness
    def crop_bbox(self, results: dict[str, Any]) -> tuple[int, int, int, int]:
        box = self._draw(results["img"])
        for _ in range(_CROP_TRIES if self.cat_max_ratio < 1 else 0):
            areas = self._class_areas(self.crop(results["gt_seg_map"], box))
            if len(areas) > 1 and areas.max() / areas.sum() < self.cat_max_ratio:
                break
            box = self._draw(results["img"])
        return box

    def _draw(self, image: NDArray) -> tuple[int, int, int, int]:
        height, width = self.crop_size
        top = np.random.randint(max(image.shape[0] - height, 0) + 1)
        left = np.random.randint(max(image.shape[1] - width, 0) + 1)
        return top, top + height, left, left + width

    def _class_areas(self, labels: NDArray) -> NDArray:
        # A label map is long runs of one class, so there are few runs to sort.
        flat = labels.ravel()
        ends = np.append(np.flatnonzero(flat[1:] != flat[:-1]), flat.size - 1)
        classes, class_of_run = np.unique(flat[ends], return_inverse=True)
        areas = np.bincount(class_of_run, np.diff(ends, prepend=-1))
        return areas[classes != self.ignore_index]


@TRANSFORMS.register_module()
class FastSegDistortion(PhotoMetricDistortion):
    """Works each change out for the 256 values of a byte, then looks the pixels up."""

    def convert(self, img: NDArray, alpha: float = 1, beta: float = 0) -> NDArray:
        if img.dtype != np.uint8:
            return super().convert(img, alpha, beta)
        return cv2.LUT(img, super().convert(_BYTES, alpha, beta)).reshape(img.shape)

    def hue(self, img: NDArray) -> NDArray:
        if img.dtype != np.uint8:
            return super().hue(img)
        if not np.random.randint(2):
            return img
        table = np.stack([_BYTES] * 3, axis=1)
        table[:, 0] = (np.arange(256) + np.random.randint(-self.hue_delta, self.hue_delta)) % _HUES
        return mmcv.hsv2bgr(cv2.LUT(mmcv.bgr2hsv(img), table[None]))
