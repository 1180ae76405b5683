"""Winograd's F(4×4, 3×3) convolution for the CPU, which needs a quarter of the multiplications.

Each 6×6 tile of the input becomes 36 points, each point has its own matrix product, and the results
become a 4×4 tile of the output. The changes of basis are short weighted sums of whole pixels, which
is what `embedding_bag` computes. Maps are [B, H, W, C], and the work is in float32.
"""

import functools
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from swin_mm.ops import linear

_STEP, _SIDE = 4, 6
_POINTS = _SIDE**2
_NODES = (0, 0.625, -0.625, 1.5, -1.5)  # and infinity; these round less than 0, ±1 and ±2
_TILES_PER_BAND = 256  # so that a band stays in cache


def tile_count(images: int, height: int, width: int) -> int:
    return images * _tiles(height) * _tiles(width)


@torch.autocast("cpu", enabled=False)
def convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """With a padding of one, in the type of `x`."""
    outputs, inputs = weight.shape[:2]
    kernels = linear.linear(_basis(3).float(), weight.float().reshape(-1, 9))
    unit = ([0, 0], [1, 1], [1, 1], _POINTS)  # a 1×1 convolution with one group for each point

    @functools.cache
    def packed(tiles: int) -> Tensor:
        """oneDNN's layout depends on the tiles. Repacking a wrong one takes ten products' time."""
        return torch.ops.mkldnn._reorder_convolution_weight(
            kernels.view(-1, inputs, 1, 1), *unit, [1, _POINTS * inputs, tiles, 1]
        )

    output = x.new_empty(*x.shape[:3], outputs)
    for band in _bands(x):
        target = output[band]
        images, height, width, _ = target.shape
        grid = (images, _tiles(height), _tiles(width))
        points = _to_points(*grid, _SIDE, by_point=False).of(_read(x, band, margin=1))
        points = points.view(1, -1, 1, _POINTS * inputs).permute(0, 3, 1, 2)
        points = torch.ops.mkldnn._convolution_pointwise(
            points, packed(points.shape[2]), None, *unit, "none", [], ""
        )
        pixels = _to_pixels(*grid).of(points.permute(0, 2, 3, 1).reshape(-1, outputs))
        pixels = pixels.view(images, -1, grid[2] * _STEP, outputs)[:, :height, :width]
        target.copy_(pixels if bias is None else pixels.add_(bias))
    return output


@torch.autocast("cpu", enabled=False)
def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    outputs, inputs = grad.shape[3], x.shape[3]
    total = x.new_zeros(_POINTS, outputs, inputs, dtype=torch.float32)
    for band in _bands(x, 2 * _TILES_PER_BAND):
        images, height, width, _ = x[band].shape
        grid = (images, _tiles(height), _tiles(width))
        of_grad = _to_points(*grid, _STEP, by_point=True).of(_read(grad, band, margin=0))
        of_x = _to_points(*grid, _SIDE, by_point=True).of(_read(x, band, margin=1))
        for point, *pair in zip(total, of_grad.chunk(_POINTS), of_x.chunk(_POINTS), strict=True):
            point += linear.weight_gradient(*pair)
    return (total.flatten(1).T @ _basis(3).float()).view(outputs, inputs, 3, 3)


def _tiles(pixels: int) -> int:
    return -(-pixels // _STEP)


def _bands(x: Tensor, tiles: int = _TILES_PER_BAND) -> Iterator[tuple[slice, slice]]:
    """Several small images at a time, or some rows of a large one."""
    count, height, width, _ = x.shape
    per_image = tile_count(1, height, width)
    images = max(tiles // per_image, 1)
    rows = -(-_tiles(height) // max(round(per_image / tiles), 1)) * _STEP
    for image, top in product(range(0, count, images), range(0, height, rows)):
        yield slice(image, image + images), slice(top, min(top + rows, height))


def _read(x: Tensor, band: tuple[slice, slice], margin: int) -> Tensor:
    """A band's pixels, one per row, with zeros up to whole tiles and a margin."""
    images, rows = band
    top, bottom = rows.start - margin, rows.start + _tiles(rows.stop - rows.start) * _STEP + margin
    inside = x[images, max(top, 0) : bottom]
    right = -x.shape[2] % _STEP + margin
    padding = (0, 0, margin, right, max(-top, 0), max(bottom - x.shape[1], 0))
    return F.pad(inside, padding).float().reshape(-1, x.shape[3])


class _Sums(NamedTuple):
    rows: Tensor  # [results, terms]
    weights: Tensor

    def of(self, table: Tensor) -> Tensor:
        return F.embedding_bag(self.rows, table, mode="sum", per_sample_weights=self.weights)


@functools.lru_cache(maxsize=32)
def _to_points(images: int, down: int, across: int, side: int, by_point: bool) -> _Sums:
    """From input tiles (`side` 6) or output tiles' gradients (4), ordered by tile or by point."""
    height, width = ((tiles - 1) * _STEP + side for tiles in (down, across))
    pixels = torch.arange(images * height * width, dtype=torch.int32).view(images, height, width)
    tiles = pixels.unfold(1, side, _STEP).unfold(2, side, _STEP).reshape(-1, side * side)
    terms = _terms(_basis(side).inverse().T if side == _SIDE else _basis(side), tiles)
    return _Sums(*((part.transpose(0, 1) if by_point else part).flatten(0, 1) for part in terms))


@functools.lru_cache(maxsize=32)
def _to_pixels(images: int, down: int, across: int) -> _Sums:
    tiles = torch.arange(images * down * across * _POINTS, dtype=torch.int32).view(-1, _POINTS)
    shape = (images * down, across, _STEP, _STEP, -1)
    terms = _terms(_basis(_STEP).T, tiles)
    return _Sums(*(part.view(shape).transpose(1, 2).flatten(0, 3) for part in terms))


def _terms(matrix: Tensor, tiles: Tensor) -> tuple[Tensor, Tensor]:
    """`matrix` applied to each tile, without its zeros: rows and weights [tile, result, term]."""
    count = int((matrix.abs() > 1e-9).sum(1).max())
    columns = matrix.abs().topk(count).indices
    return tiles[:, columns], matrix.gather(1, columns).float().repeat(len(tiles), 1, 1)


@functools.cache
def _basis(side: int) -> Tensor:
    """[36, side²]: a polynomial in two variables, from its coefficients to its values."""
    powers = [[node**power for power in range(side)] for node in _NODES]
    line = torch.tensor([*powers, [0] * (side - 1) + [1]], dtype=torch.float64)
    return torch.kron(line, line)
