"""Scaling a mask head's small maps into their boxes, without visiting the rest of the image."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

# Pixels worked on at once: a CPU's stay in its cache, and a GPU's need few launches.
_CPU_PIXELS, _GPU_PIXELS = 1 << 18, 1 << 26


class BoxMaps(NamedTuple):
    """One image's masks before they are pasted."""

    probabilities: Tensor  # [masks, height, width] in fp32, each stretched over its box
    boxes: Tensor  # [masks, 4], as x0, y0, x1, y1
    height: int
    width: int
    threshold: float  # above 0


class _Patches(NamedTuple):
    masks: Tensor  # which ones these are; on the CPU, like `regions`
    regions: Tensor  # [n, 4] as left, top, right, bottom
    pixels: Tensor  # [n, columns, rows] from one pixel before each region; False outside it


def paste_masks(maps: BoxMaps) -> Tensor:
    """[masks, height, width], boolean."""
    pasted = maps.boxes.new_zeros(len(maps.boxes), maps.height, maps.width, dtype=torch.bool)
    for masks, regions, pixels in _patches(maps):
        for mask, region, patch in zip(masks.tolist(), regions.tolist(), pixels, strict=True):
            left, top, right, bottom = region
            inside = patch[1 : 1 + right - left, 1 : 1 + bottom - top]
            pasted[mask, top:bottom, left:right] = inside.T
    return pasted


def run_lengths(maps: BoxMaps) -> list[list[int]]:
    """Each pasted mask's runs down the columns, background first, as COCO counts them."""
    count, area = len(maps.boxes), maps.height * maps.width
    runs: list[list[int]] = [[]] * count
    for masks, regions, pixels in _patches(maps):
        _, columns, rows = pixels.shape
        flat = pixels.flatten()
        at = (flat[1:] != flat[:-1]).nonzero()[:, 0].cpu() + 1
        patch = at // (columns * rows)
        x, y = regions[patch, 0] + at // rows % columns - 1, regions[patch, 1] + at % rows - 1
        # The patches are laid end to end, and each one's last run ends where the next patch starts.
        changes = patch * (area + 1) + x * maps.height + y
        # A run that leaves the foot of one column and enters the head of the next has no break.
        changes, times = changes.unique_consecutive(return_counts=True)
        starts = torch.arange(len(masks) + 1) * (area + 1)
        ends = torch.cat([changes[times == 1], starts[1:] - 1]).unique()
        bounds = torch.searchsorted(ends, starts).tolist()
        lengths = (ends - ends // (area + 1)).diff(prepend=ends.new_zeros(1)).tolist()
        for mask, first, last in zip(masks.tolist(), bounds, bounds[1:], strict=False):
            runs[mask] = lengths[first:last]
    return runs


def _patches(maps: BoxMaps) -> Iterator[_Patches]:
    """Bilinear scaling is separable, so it takes one matrix product for each axis."""
    device, boxes = maps.boxes.device, maps.boxes.cpu().nan_to_num()
    limits = torch.tensor([maps.width, maps.height])
    first = (boxes[:, :2].floor() - 1).clamp(min=0).minimum(limits)
    last = (boxes[:, 2:].ceil() + 1).minimum(limits).maximum(first)
    regions, sizes = torch.cat([first, last], 1).long(), (last - first).long() + 2
    for group, columns, rows in _groups(sizes.tolist(), device):
        masks = torch.tensor(group)
        chosen, bounds = masks.to(device), regions[masks].to(device)
        probabilities, corners = maps.probabilities[chosen], maps.boxes[chosen]
        across = _weights(corners[:, 0::2], bounds[:, 0::2], columns, probabilities.shape[2])
        down = _weights(corners[:, 1::2], bounds[:, 1::2], rows, probabilities.shape[1])
        with torch.autocast(device.type, enabled=False):
            pixels = across @ probabilities.mT @ down.mT >= maps.threshold
        yield _Patches(masks, regions[masks], pixels)


def _groups(sizes: list[list[int]], device: torch.device) -> Iterator[tuple[list[int], int, int]]:
    """Masks of like size, and the columns and rows that hold any of them."""
    most_pixels = _CPU_PIXELS if device.type == "cpu" else _GPU_PIXELS
    group: list[int] = []
    columns = rows = 0
    for mask in sorted(range(len(sizes)), key=lambda mask: max(sizes[mask])):
        width, height = sizes[mask]
        if group and (len(group) + 1) * max(columns, width) * max(rows, height) > most_pixels:
            yield group, columns, rows
            group, columns, rows = [], 0, 0
        group.append(mask)
        columns, rows = max(columns, width), max(rows, height)
    if group:
        yield group, columns, rows


def _weights(edges: Tensor, bounds: Tensor, length: int, cells: int) -> Tensor:
    """[masks, length, cells]: each cell's share in each pixel, rounded as in `grid_sample`."""
    pixels = bounds[:, :1] + torch.arange(-1, length - 1, device=edges.device)
    grid = (pixels.float() + 0.5 - edges[:, :1]) / edges.diff() * 2 - 1
    # As in mmdet, a box without width shows the middle of its map.
    source = (grid.masked_fill(grid.isinf(), 0) + 1) * (cells / 2) - 0.5
    source.masked_fill_((pixels < bounds[:, :1]) | (pixels >= bounds[:, 1:]), -1)
    return (1 - (source[..., None] - torch.arange(cells, device=edges.device)).abs()).clamp_(min=0)
