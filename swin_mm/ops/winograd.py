"""Winograd's F(4×4, 3×3) convolution for the CPU, which needs a quarter of the multiplications.

Each 6×6 tile of the input becomes 36 points, each point has its own matrix product, and the results
become a 4×4 tile of the output. The changes of basis, along one axis and then the other, are short
weighted sums of whole pixels, which is what `embedding_bag` computes. Maps are fp32 [B, H, W, C].
"""

import functools
from collections.abc import Iterator
from itertools import product
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from swin_mm.ops import linear
from swin_mm.ops.windows import ceil_div

_STEP, _SIDE = 4, 6
_POINTS = _SIDE**2
_NODES = (0, 0.625, -0.625, 1.5, -1.5)  # and infinity; these round less than 0, ±1 and ±2
_TILES_PER_BAND = 224  # so that a band stays in cache

type _Band = tuple[slice, int, int]  # some images, and their rows from and to
type _Change = Literal["input", "gradient", "output"]


def tile_count(images: int, height: int, width: int) -> int:
    return images * ceil_div(height, _STEP) * ceil_div(width, _STEP)


@torch.autocast("cpu", enabled=False)
def convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """With a padding of one."""
    outputs, inputs = weight.shape[:2]
    kernels = linear.Linear(weight.reshape(-1, 9))(_kernel_basis())
    multiply = linear.pointwise_convolution(kernels.view(-1, inputs), groups=_POINTS)
    output = x.new_empty(*x.shape[:3], outputs)
    for images, top, bottom in _bands(x, _TILES_PER_BAND):
        points = _to_points(x, (images, top, bottom), "input", by_point=False)
        points = multiply(points.view(-1, _POINTS * inputs))
        target = output[images, top:bottom]
        across, down = _pixel_sums(*target.shape[:3])
        pixels = down.of(across.of(points.view(-1, outputs))).view_as(target)
        target.copy_(pixels if bias is None else pixels.add_(bias))
    return output


@torch.autocast("cpu", enabled=False)
def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    outputs, inputs = grad.shape[3], x.shape[3]
    total = x.new_zeros(_POINTS, outputs, inputs)
    for band in _bands(x, 2 * _TILES_PER_BAND):
        of_grad = _to_points(grad, band, "gradient", by_point=True).chunk(_POINTS)
        of_x = _to_points(x, band, "input", by_point=True).chunk(_POINTS)
        for operands in zip(of_grad, of_x, total, strict=True):
            linear.weight_gradient(*operands)
    return (total.flatten(1).T @ _kernel_basis()).view(outputs, inputs, 3, 3)


def _bands(x: Tensor, tiles: int) -> Iterator[_Band]:
    """Of about `tiles` each: several small images at a time, or some rows of a large one."""
    count, height, width, _ = x.shape
    parts = max(round(tile_count(count, height, width) / tiles), 1)
    images = ceil_div(count, parts)
    rows = ceil_div(height, _STEP * max(round(parts / count), 1)) * _STEP
    for image, top in product(range(0, count, images), range(0, height, rows)):
        yield slice(image, image + images), top, min(top + rows, height)


def _to_points(x: Tensor, band: _Band, change: _Change, by_point: bool) -> Tensor:
    """[tiles · points, C], ordered by tile or by point."""
    images, top, bottom = band
    margin = int(change == "input")
    first = max(top - margin, 0)
    pixels = x[images, first : bottom + margin]
    down, across = _point_sums(*pixels.shape[:3], top - first, bottom - top, change, by_point)
    return across.of(down.of(pixels.flatten(0, 2)))


class _Sums(NamedTuple):
    rows: Tensor  # [results, terms]
    weights: Tensor

    def of(self, table: Tensor) -> Tensor:
        return F.embedding_bag(self.rows, table, mode="sum", per_sample_weights=self.weights)


def _sums(rows: Tensor, weights: Tensor, order: tuple[int, ...] = ()) -> _Sums:
    order = (*(order or range(rows.ndim - 1)), -1)
    parts = torch.broadcast_tensors(rows.int(), weights.float())
    return _Sums(*(part.permute(order).flatten(0, -2).contiguous() for part in parts))


def _sums_of_rows(rows: Tensor, weights: Tensor, width: int) -> _Sums:
    """Pixel by pixel, since `embedding_bag` generates and keeps code for each length of a row."""
    return _sums(rows[..., None, :] * width + torch.arange(width)[:, None], weights[..., None, :])


@functools.lru_cache(maxsize=64)
def _point_sums(
    images: int,
    height: int,
    width: int,
    top: int,
    rows: int,
    change: _Change,
    by_point: bool,
) -> tuple[_Sums, _Sums]:
    """Down and then across, for the tiles that cover `rows` rows from `top`."""
    columns, weights = _terms(change)

    def along(start: int, length: int, limit: int) -> tuple[Tensor, Tensor]:
        """[tile, point, term]. The padding is any pixel, with no weight."""
        origins = torch.arange(start, start + length, _STEP) - int(change == "input")
        places = origins[:, None, None] + columns
        return places.clamp(0, limit - 1), weights * ((places >= 0) & (places < limit))

    places, shares = along(top, rows, height)
    down = _sums_of_rows(torch.arange(images).view(-1, 1, 1, 1) * height + places, shares, width)
    places, shares = along(0, width, width)
    # [row of tiles, point down, tile across, point across, term]
    starts = torch.arange(0, len(down.rows), width).view(-1, _SIDE, 1, 1, 1)
    return down, _sums(starts + places, shares, (1, 3, 0, 2) if by_point else (0, 2, 1, 3))


@functools.lru_cache(maxsize=64)
def _pixel_sums(images: int, height: int, width: int) -> tuple[_Sums, _Sums]:
    """Across and then down, from points ordered by tile."""
    columns, weights = _terms("output")
    x, y = torch.arange(width), torch.arange(height)
    starts = torch.arange(tile_count(images, height, width) * _SIDE) * _SIDE
    # [row of tiles, point down, pixel across, term]
    starts = starts.view(-1, ceil_div(width, _STEP), _SIDE).mT[:, :, x // _STEP, None]
    across = _sums(starts + columns[x % _STEP], weights[x % _STEP])
    starts = torch.arange(len(starts)).view(images, -1)[:, y // _STEP, None] * _SIDE
    return across, _sums_of_rows(starts + columns[y % _STEP], weights[y % _STEP], width)


@functools.cache
def _terms(change: _Change) -> tuple[Tensor, Tensor]:
    """A change of basis along one axis, without its zeros: columns and weights [result, term]."""
    matrix = _basis(_SIDE).inverse() if change == "input" else _basis(_STEP)
    matrix = matrix if change == "gradient" else matrix.T
    columns = matrix.abs().topk(int((matrix.abs() > 1e-9).sum(1).max())).indices
    return columns, matrix.gather(1, columns)


@functools.cache
def _kernel_basis() -> Tensor:
    return torch.kron(_basis(3), _basis(3)).float()


def _basis(terms: int) -> Tensor:
    """From a polynomial's coefficients to its values at the nodes."""
    powers = [[node**power for power in range(terms)] for node in _NODES]
    return torch.tensor([*powers, [0] * (terms - 1) + [1]], dtype=torch.float64)
