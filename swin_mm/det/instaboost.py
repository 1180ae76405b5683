"""InstaBoost (Fang et al., 2019) in its random-jitter form, which is the one that mmdet uses."""

from typing import Any

import cv2
import numpy as np
import torch
from mmcv.transforms import BaseTransform
from mmdet.registry import TRANSFORMS
from mmdet.structures.mask import BitmapMasks
from numpy.typing import NDArray
from PIL import Image, ImageEnhance
from scipy.sparse.csgraph import connected_components  # type: ignore[import-untyped]
from torch import Tensor
from torchvision.ops import box_iou

from swin_mm.data.patches import Patch
from swin_mm.det.patch_masks import PatchMasks

type Array = NDArray[Any]

_BORDER = 10  # pixels; an object this near the edge may go on beyond it
_INPAINT_RADIUS = 5
_INPAINT_SIDE = 640  # COCO's longest; inpainting a 12-megapixel photo would take many seconds
_COLOUR_FACTORS = (
    (ImageEnhance.Color, 0, 3),
    (ImageEnhance.Brightness, 1, 2),
    (ImageEnhance.Contrast, 1, 2),
    (ImageEnhance.Sharpness, 0, 3),
)


@TRANSFORMS.register_module()
class BitmapInstaBoost(BaseTransform):
    """Cuts the objects out, fills in the background, and pastes them back a little displaced.

    It follows `LoadAnnotations` and moves bitmaps, so polygons, split objects and RLE are all
    alike to it. Objects whose boxes overlap move together; crowd regions stay. The defaults are
    those of mmdet's `InstaBoost`, where `max_shift`, a share of the box's side, is 1 / dx.
    """

    def __init__(
        self,
        prob: float = 0.5,
        scale_range: tuple[float, float] = (0.8, 1.2),
        max_shift: float = 1 / 15,
        max_degrees: float = 1.0,
        color_prob: float = 0.5,
    ) -> None:
        self.prob = prob
        self.scale_range = scale_range
        self.max_shift = max_shift
        self.max_degrees = max_degrees
        self.color_prob = color_prob

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        if not len(results["gt_masks"]) or np.random.rand() >= self.prob:
            return results
        if isinstance(results["gt_masks"], BitmapMasks):  # as polygons, they are too many to paint
            self._move_objects(results)
        if np.random.rand() < self.color_prob:
            results["img"] = _jitter_colours(results["img"])
        return results

    def _move_objects(self, results: dict[str, Any]) -> None:
        image, stuff = results["img"], results.get("gt_seg_map")
        masks = results["gt_masks"].masks.astype(np.uint8, copy=False)
        boxes = results["gt_bboxes"].tensor
        moves = ~results["gt_ignore_flags"] & masks.any(axis=(1, 2))
        if not moves.any():
            return
        holes = masks[moves].any(axis=0)
        new_image = _inpaint(image, holes)
        new_masks = masks * ~moves[:, None, None]
        if stuff is not None:  # what was behind an object is unknown
            results["gt_seg_map"] = np.where(holes, results.get("ignore_index", 255), stuff)

        for group in _overlapping_groups(boxes, np.flatnonzero(moves)):
            matrix, (rows, columns) = self._draw_move(masks[group].max(axis=0))
            size = (columns.stop - columns.start, rows.stop - rows.start)
            moved = np.stack([_warp_labels(masks[index], matrix, size) for index in group])
            covered = moved.any(axis=0)
            pixels = cv2.warpAffine(image, matrix, size, borderMode=cv2.BORDER_REPLICATE)
            new_image[rows, columns][covered] = pixels[covered]
            new_masks[:, rows, columns] *= ~covered
            new_masks[group, rows, columns] = moved
            if stuff is not None:
                labels = _warp_labels(stuff, matrix, size)
                results["gt_seg_map"][rows, columns][covered] = labels[covered]

        patches = []
        for index, mask in enumerate(new_masks):
            x, y, width, height = cv2.boundingRect(mask)
            patches.append(Patch(x, y, mask[y : y + height, x : x + width]))
            if moves[index]:
                boxes[index] = torch.tensor([x, y, x + width, y + height])
        results.update(img=new_image, gt_masks=PatchMasks.in_image(patches, *holes.shape))
        visible = np.flatnonzero(~moves | new_masks.any(axis=(1, 2)))
        for key in ("gt_bboxes", "gt_bboxes_labels", "gt_ignore_flags", "gt_masks"):
            results[key] = results[key][visible]

    def _draw_move(self, mask: Array) -> tuple[Array, tuple[slice, slice]]:
        """A window of the image that holds the moved `mask`, and the affine map into it."""
        start, sides = np.reshape(cv2.boundingRect(mask), (2, 2))
        limits = np.array(mask.shape[::-1])
        scale = np.random.uniform(*self.scale_range)
        shift = np.random.uniform(-1, 1, 2) * self.max_shift * sides
        degrees = np.random.uniform(-1, 1) * self.max_degrees
        # An object that the image's edge cuts must not show the cut.
        at_start, at_end = start < _BORDER, start + sides > limits - _BORDER
        shift[(at_start & (shift > 0)) | (at_end & (shift < 0))] = 0
        if (at_start | at_end).any():
            scale, degrees = max(scale, 1), 0

        centre = start + (sides - 1) / 2
        matrix: Array = cv2.getRotationMatrix2D(centre.tolist(), degrees, scale)
        reach = np.abs(matrix[:, :2]) @ sides / 2 + 1
        corners = centre + shift + [-reach, reach + 1]
        left_top = corners[0].clip(0, limits - 1).astype(int)
        right, bottom = corners[1].clip(left_top + 1, limits).astype(int).tolist()
        matrix[:, 2] += shift - left_top
        return matrix, (slice(int(left_top[1]), bottom), slice(int(left_top[0]), right))


def _overlapping_groups(boxes: Tensor, chosen: Array) -> list[Array]:
    count, group_of = connected_components((box_iou(boxes[chosen], boxes[chosen]) > 0).numpy())
    return [chosen[group_of == group] for group in range(count)]


def _warp_labels(labels: Array, matrix: Array, size: tuple[int, int]) -> Array:
    return cv2.warpAffine(labels, matrix, size, flags=cv2.INTER_NEAREST)


def _inpaint(image: Array, holes: Array) -> Array:
    height, width = holes.shape
    factor = min(_INPAINT_SIDE / max(height, width), 1)
    size = (max(round(width * factor), 1), max(round(height * factor), 1))
    small, small_holes = (
        cv2.resize(array, size, interpolation=cv2.INTER_AREA)
        for array in (image, holes * np.uint8(255))
    )
    filled = cv2.inpaint(small, small_holes, _INPAINT_RADIUS, cv2.INPAINT_NS)
    return np.where(holes[..., None], cv2.resize(filled, (width, height)), image)


def _jitter_colours(bgr: Array) -> Array:
    image = Image.fromarray(cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB))
    for enhancer, lowest, highest in _COLOUR_FACTORS:
        image = enhancer(image).enhance(np.random.uniform(lowest, highest))
    return cv2.cvtColor(np.asarray(image), cv2.COLOR_RGB2BGR)
