"""The geometry of shifted windows over a token grid [B, H, W, C]."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# The authors' value. It is not -inf: a large enough logit still leaks across the seam.
MASKED_LOGIT = -100.0


class WindowGrid(NamedTuple):
    batch: int
    height: int
    width: int
    window: int
    shift: int


def ceil_div(count: int, each: int) -> int:
    """`triton.cdiv` takes ten times as long outside a kernel, and needs Triton."""
    return -(-count // each)


def round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


def pad_to_multiple(grid: Tensor, multiple: int) -> Tensor:
    """Add zeros below and to the right."""
    _, height, width, _ = grid.shape
    bottom, right = round_up(height, multiple) - height, round_up(width, multiple) - width
    return F.pad(grid, (0, 0, 0, right, 0, bottom)) if bottom or right else grid


def to_windows(grid: Tensor, window: int, shift: int) -> Tensor:
    """Pad, shift and partition: [B, H, W, C] → [B, windows, window², C]."""
    grid = pad_to_multiple(grid, window)
    if shift:
        grid = grid.roll((-shift, -shift), dims=(1, 2))
    batch, height, width, channels = grid.shape
    rows, columns = height // window, width // window
    cells = grid.reshape(batch, rows, window, columns, window, channels).transpose(2, 3)
    return cells.reshape(batch, rows * columns, window * window, channels)


def from_windows(windows: Tensor, window: int, shift: int, height: int, width: int) -> Tensor:
    """The inverse of `to_windows`."""
    batch, _, _, channels = windows.shape
    rows, columns = round_up(height, window) // window, round_up(width, window) // window
    cells = windows.reshape(batch, rows, columns, window, window, channels).transpose(2, 3)
    grid = cells.reshape(batch, rows * window, columns * window, channels)
    if shift:
        grid = grid.roll((shift, shift), dims=(1, 2))
    return grid[:, :height, :width]


def shift_regions(height: int, width: int, window: int, shift: int, device: torch.device) -> Tensor:
    """[windows, window²]: which part of the image each slot comes from.

    The shift wraps the first rows and columns round to the far edge, where they share windows
    with tokens that are not their neighbours.
    """
    rows = torch.arange(round_up(height, window), device=device) < shift
    columns = torch.arange(round_up(width, window), device=device) < shift
    return to_windows((2 * rows[:, None] + columns)[None, :, :, None], window, shift)[0, :, :, 0]


def shift_mask(regions: Tensor) -> Tensor:
    """[windows, window², window²]: added to the logits to keep `shift_regions` apart."""
    return (regions[:, :, None] != regions[:, None, :]) * MASKED_LOGIT


def relative_position_index(window: int) -> Tensor:
    """[window², window²]: the row of the bias table for each (query, key) pair."""
    positions = torch.cartesian_prod(torch.arange(window), torch.arange(window))
    dy, dx = (positions[:, None] - positions[None, :] + window - 1).unbind(-1)
    return dy * (2 * window - 1) + dx


def position_bias(table: Tensor, index: Tensor) -> Tensor:
    """`table` [offsets, heads] and its `relative_position_index` → [heads, window², window²]"""
    return table.T.index_select(1, index.flatten()).unflatten(1, index.shape)
