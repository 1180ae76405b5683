"""Masks as the rectangle that holds their pixels, to and from COCO's run-length encoding.

Time and memory follow the size of the object, not that of its image.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

type Rle = dict[str, Any]  # `size` as [height, width], and compressed `counts` as a string


class Patch(NamedTuple):
    left: int
    top: int
    pixels: NDArray[np.uint8]  # [height, width] of 0 and 1

    def region(self, left: int = 0, top: int = 0) -> tuple[slice, slice]:
        """Its rows and columns in an array that starts at that point."""
        x, y, (height, width) = self.left - left, self.top - top, self.pixels.shape
        return slice(y, y + height), slice(x, x + width)


def patch_of(rle: Rle) -> Patch:
    left, top, width, height = map(int, coco_mask.toBbox(rle))
    counts = _counts(rle["counts"])
    lengths = counts[1::2]
    x, y = np.divmod((counts.cumsum()[1::2] - lengths)[lengths > 0], rle["size"][0])
    # A run goes on into the next column only in a patch that is as high as the image.
    starts = (x - left) * height + y - top
    changes = np.column_stack([starts, starts + lengths[lengths > 0]]).ravel()
    runs = np.diff(changes, prepend=0, append=width * height)
    columns = np.repeat((np.arange(len(runs)) % 2).astype(np.uint8), runs).reshape(width, height)
    return Patch(left, top, np.ascontiguousarray(columns.T))


def rle_of(patches: Sequence[Patch], height: int, width: int) -> Rle:
    """The union of `patches`, in an image of that size."""
    left, top = min(patch.left for patch in patches), min(patch.top for patch in patches)
    corners = [[side.stop for side in patch.region(left, top)] for patch in patches]
    union = np.zeros(np.max(corners, axis=0), np.uint8)
    for patch in patches:
        union[patch.region(left, top)] |= patch.pixels
    x, y = np.diff(np.pad(union.T, ((0, 0), (1, 1)))).nonzero()
    # A run that leaves the foot of one column and enters the head of the next has no break.
    changes, times = np.unique((x + left) * height + y + top, return_counts=True)
    runs = np.diff(np.union1d(changes[times == 1], height * width), prepend=0)
    uncompressed = {"size": [height, width], "counts": runs.tolist()}
    return as_text(coco_mask.frPyObjects(uncompressed, height, width))


def as_text(rle: dict[str, Any]) -> Rle:
    """pycocotools gives the counts as bytes, which JSON does not take."""
    counts = rle["counts"]
    return {"size": rle["size"], "counts": counts if isinstance(counts, str) else counts.decode()}


def _counts(text: str) -> NDArray[np.int64]:
    """The runs' lengths. pycocotools gives only whole masks, of a byte for each image pixel."""
    # Five bits a character, the lowest first. The sixth says that more follow.
    codes = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - ord("0")
    lasts = np.flatnonzero(codes < 32)
    firsts = np.append(0, lasts[:-1] + 1)
    digits = codes & 31
    digits[lasts] -= 2 * (digits[lasts] & 16)  # the highest bit is the sign
    places = np.arange(len(codes)) - firsts.repeat(lasts - firsts + 1)
    counts = np.add.reduceat(digits * 32**places, firsts)
    # From the fourth on, each is stored as its difference from the last but one.
    counts[1::2], counts[2::2] = counts[1::2].cumsum(), counts[2::2].cumsum()
    return counts
