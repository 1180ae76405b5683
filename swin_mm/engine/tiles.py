"""Cutting a large image into overlapping tiles, and joining what is found in them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torchvision.ops import box_iou

from swin_mm.data.drawing import Painter, Picture
from swin_mm.data.patches import Patch, patch_of, rle_of
from swin_mm.engine.predictions import Detections, LabelMap
from swin_mm.errors import UserError

_LEAST_SIDE, _MOST_OVERLAP = 32, 0.9
_EDGE = 0.02  # a box that comes within this part of a tile's side of its edge may be cut off
_SAME_OBJECT_IOU = 0.5


class _Span(NamedTuple):
    seen: slice
    own: slice  # the pixels that are nearer its middle than any other's
    near: range  # the spans that it overlaps, and itself

    @property
    def own_of_seen(self) -> slice:
        return slice(self.own.start - self.seen.start, self.own.stop - self.seen.start)


class Tile(NamedTuple):
    rows: _Span
    columns: _Span
    neighbours: list[int]

    @property
    def box(self) -> NDArray[np.float32]:
        x, y = self.columns.seen, self.rows.seen
        return np.array([x.start, y.start, x.stop, y.stop], np.float32)


@dataclass(frozen=True)
class Tiling:
    side: int
    overlap: float  # the least, as a part of the side

    def __post_init__(self) -> None:
        if not isinstance(self.side, int | np.integer) or self.side < _LEAST_SIDE:
            raise UserError(f"A tile's side must be at least {_LEAST_SIDE} pixels, not {self.side}")
        if not 0 <= self.overlap <= _MOST_OVERLAP:
            raise UserError(f"The overlap must be 0 to {_MOST_OVERLAP}, not {self.overlap}")

    def cut(self, image: Picture) -> list[Tile]:
        """Row by row. They are spread evenly, so that none hangs over the image's edge."""
        rows, columns = map(self._spans, image.shape[:2])
        return [
            Tile(row, column, [y * len(columns) + x for y, x in product(row.near, column.near)])
            for row, column in product(rows, columns)
        ]

    def _spans(self, length: int) -> list[_Span]:
        side = min(self.side, length)
        steps = math.ceil((length - side) / int(self.side * (1 - self.overlap)))
        starts = np.linspace(0, length - side, steps + 1).round().astype(int)
        seams = [0, *((starts[:-1] + starts[1:] + side) // 2).tolist(), length]
        firsts, lasts = (starts.searchsorted(starts + reach) for reach in (1 - side, side))
        return [
            _Span(slice(start, start + side), slice(*own), range(first, last))
            for start, own, first, last in zip(
                starts.tolist(), pairwise(seams), firsts, lasts, strict=True
            )
        ]


def join_label_maps(
    parts: Iterable[LabelMap], tiles: Sequence[Tile], image: Picture, painter: Painter
) -> LabelMap:
    """Each pixel comes from the tile that sees the most around it."""
    labels = np.empty(image.shape[:2], np.min_scalar_type(len(painter.classes)))
    for part, (rows, columns, _) in zip(parts, tiles, strict=True):
        labels[rows.own, columns.own] = part.labels[rows.own_of_seen, columns.own_of_seen]
    return LabelMap(image, painter, labels)


class _Piece(NamedTuple):
    """An object as one tile sees it, in the image's coordinates."""

    tile: int
    box: NDArray[np.float32]
    score: float
    label: int
    is_cut: bool
    rank: int  # among the tile's detections


def join_detections(
    parts: Iterable[Detections], tiles: Sequence[Tile], image: Picture, painter: Painter
) -> Detections:
    """An object that several tiles found comes once, and one that they cut up comes whole."""
    found = list(parts)
    frames = np.array([tile.box for tile in tiles])
    side = int(frames[0].max())
    # An image's own edges cut nothing off.
    is_outer = frames == [0, 0, image.shape[1], image.shape[0]]
    clear = frames + np.where(is_outer, -np.inf, _EDGE * side) * [1, 1, -1, -1]
    pieces = [_pieces(number, part, tiles[number], clear) for number, part in enumerate(found)]
    objects = []
    for group in _groups(pieces, tiles):
        group.sort(key=lambda piece: -piece.score)
        objects.append(group if group[0].is_cut else group[:1])
    objects.sort(key=lambda group: -group[0].score)

    def patch(piece: _Piece) -> Patch:
        left, top, pixels = patch_of((found[piece.tile].rles or [])[piece.rank])
        x, y = frames[piece.tile, :2].astype(int)
        return Patch(left + x, top + y, pixels)

    def mask(group: list[_Piece]) -> dict:
        return rle_of(list(map(patch, group)), *image.shape[:2])

    return Detections(
        image,
        painter,
        np.array(list(map(_box_around, objects)), np.float32).reshape(-1, 4),
        np.array([group[0].score for group in objects], np.float32),
        np.array([group[0].label for group in objects], np.int64),
        list(map(mask, objects)) if any(part.rles is not None for part in found) else None,
        side,
    )


def _pieces(number: int, found: Detections, tile: Tile, clear: NDArray) -> list[_Piece]:
    """Without the cut ones that a neighbour sees whole: a sliver may look like any class."""
    boxes = found.boxes + np.tile(tile.box[:2], 2)
    margins = (boxes[:, None] - clear[tile.neighbours]) * [1, 1, -1, -1]
    is_clear = (margins >= 0).all(axis=2)  # [object, neighbour]
    is_cut = ~is_clear[:, tile.neighbours.index(number)]
    return [
        _Piece(number, boxes[at], found.scores[at], found.labels[at], is_cut[at], at)
        for at in np.flatnonzero(~is_cut | ~is_clear.any(axis=1)).tolist()
    ]


def _groups(pieces: list[list[_Piece]], tiles: Sequence[Tile]) -> list[list[_Piece]]:
    """The pieces of each object. Those of one tile never join: its detector told them apart."""
    group_of = {(piece.tile, piece.rank): {piece.tile: piece} for own in pieces for piece in own}
    links = (
        link
        for number, tile in enumerate(tiles)
        for other in tile.neighbours
        if other > number and pieces[number] and pieces[other]
        for link in _links(pieces[number], pieces[other], tile.box, tiles[other].box)
    )
    for _, *ends in sorted(links, key=lambda link: -link[0]):
        smaller, larger = sorted((group_of[end.tile, end.rank] for end in ends), key=len)
        if larger.keys().isdisjoint(smaller):
            larger |= smaller
            group_of |= {(piece.tile, piece.rank): larger for piece in smaller.values()}
    return [list(group.values()) for group in {id(g): g for g in group_of.values()}.values()]


def _links(
    ours: list[_Piece], theirs: list[_Piece], *frames: NDArray
) -> Iterator[tuple[float, _Piece, _Piece]]:
    """Pairs whose boxes agree within the part that both tiles see, and how sure each is."""
    first, last = np.tile(np.max(frames, axis=0)[:2], 2), np.tile(np.min(frames, axis=0)[2:], 2)
    shared = (np.clip([piece.box for piece in own], first, last) for own in (ours, theirs))
    ious = box_iou(*map(torch.from_numpy, shared)).numpy()
    for row, column in np.argwhere(ious >= _SAME_OBJECT_IOU):
        one, other = ours[row], theirs[column]
        if one.label == other.label:
            yield ious[row, column] * one.score * other.score, one, other


def _box_around(group: list[_Piece]) -> list[float]:
    boxes = np.array([piece.box for piece in group])
    return [*boxes[:, :2].min(axis=0), *boxes[:, 2:].max(axis=0)]
