"""Resampling maps of class scores, one tile at a time.

Bilinear resizing, cropping, flipping and averaging a grid of windows all act on rows and on
columns separately. So any chain of them is one [outputs, sources] matrix per axis, and any tile of
the result is two small matrix products.
"""

from collections.abc import Callable
from itertools import product
from types import EllipsisType
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from swin_mm.ops.linear import at_least_fp32

_CPU_TILE_COLUMNS = 64
_CPU_TILE_VALUES_PER_THREAD = 300_000  # stays in cache
_GPU_TILE_COLUMNS = 1024
_GPU_TILE_VALUES = 40_000_000  # few launches


def resize_matrix(
    length: int, size: int, dtype: torch.dtype, align_corners: bool = False
) -> Tensor:
    """One axis of a bilinear resize of maps of `dtype`, on the CPU and in at least fp32."""
    identity = torch.eye(length, dtype=at_least_fp32(dtype), device="cpu")
    return then_resize(identity, size, align_corners)


def then_resize(matrix: Tensor, size: int, align_corners: bool) -> Tensor:
    return F.interpolate(matrix.T[None], size, mode="linear", align_corners=align_corners)[0].T


class Span(NamedTuple):
    """Some of an axis's outputs, the sources that they read, and that block of its matrix."""

    outputs: slice
    sources: slice
    weights: Tensor


class Tile(NamedTuple):
    """Maps are [rows, planes…, columns] here, so that each axis takes one plain product."""

    rows: Span
    columns: Span

    @property
    def region(self) -> tuple[slice, EllipsisType, slice]:
        return self.rows.outputs, ..., self.columns.outputs

    def resample(self, maps: Tensor) -> Tensor:
        source = maps[self.rows.sources, ..., self.columns.sources]
        narrow = (self.rows.weights @ source.flatten(1)).view(-1, *source.shape[1:])
        return narrow @ self.columns.weights.T

    def add_gradient(self, maps_grad: Tensor, grad: Tensor) -> None:
        narrow = grad @ self.columns.weights
        source = maps_grad[self.rows.sources, ..., self.columns.sources]
        source += (self.rows.weights.T @ narrow.flatten(1)).view_as(source)


def plan_tiles(rows: Tensor, columns: Tensor, planes: int, device: torch.device) -> list[Tile]:
    width, values = _GPU_TILE_COLUMNS, _GPU_TILE_VALUES
    if device.type == "cpu":
        width, values = _CPU_TILE_COLUMNS, _CPU_TILE_VALUES_PER_THREAD * torch.get_num_threads()
    # A span's cost per output grows with its length, so few planes don't make it the whole axis.
    height = min(max(values // (planes * min(width, len(columns))), 1), 4 * width)
    spans = product(_spans(rows, height, device), _spans(columns, width, device))
    return [Tile(*pair) for pair in spans]


def _spans(matrix: Tensor, length: int, device: torch.device) -> list[Span]:
    spans = []
    for start in range(0, len(matrix), length):
        outputs = slice(start, start + length)
        read = matrix[outputs].any(0).nonzero()
        sources = slice(int(read[0]), int(read[-1]) + 1)
        spans.append(Span(outputs, sources, matrix[outputs, sources].contiguous().to(device)))
    return spans


def best_class(scores: Tensor) -> tuple[Tensor, Tensor]:
    """`scores.max(-2, keepdim=True)`"""
    if not scores.is_cpu:
        return scores.max(-2, keepdim=True)
    # `max` goes through the values one by one; channels-last pooling is vectorised.
    *outer, classes, columns = scores.shape
    stacks = scores.reshape(-1, classes, 1, columns).permute(0, 3, 1, 2)
    best, index = F.max_pool2d(stacks, (classes, 1), return_indices=True)
    return best.view(*outer, 1, columns), index.view(*outer, 1, columns)


class ResampledLogits(NamedTuple):
    """`rows @ logits @ columns.T` for one image's logits [classes, h, w], in the matrices' type."""

    logits: Tensor
    rows: Tensor
    columns: Tensor

    def compute(self) -> Tensor:
        """[classes, H, W]"""
        return self._collect(lambda scores: scores, len(self.logits), self.rows.dtype)

    def argmax(self) -> Tensor:
        """[1, H, W]"""
        with torch.no_grad():
            return self._collect(lambda scores: best_class(scores)[1], 1, torch.int64)

    def _collect(
        self, reduce: Callable[[Tensor], Tensor], planes: int, dtype: torch.dtype
    ) -> Tensor:
        maps = self.logits.transpose(0, 1).to(self.rows.dtype)
        result = maps.new_empty(planes, len(self.rows), len(self.columns), dtype=dtype)
        with torch.autocast(maps.device.type, enabled=False):
            for tile in plan_tiles(self.rows, self.columns, len(self.logits), maps.device):
                result.transpose(0, 1)[tile.region] = reduce(tile.resample(maps))
        return result
