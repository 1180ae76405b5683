"""Splitting a token grid into runs of whole windows that fit the processor's cache.

A tile lists its tokens in window order, so one gather does the padding, shift and partition.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.backends.cpu import get_cpu_capability
from torch.utils._pytree import tree_map_only

from swin_mm.ops import windows
from swin_mm.ops.block_spec import Branches

# In float32. On the CPU: values of the residual stream in a tile, per thread; and the fewest tokens
# worth a pass over the weights. On a GPU, launches cost more than cache misses, so tiles only bound
# the memory.
_VALUES_PER_THREAD = 100_000
_FEWEST_TOKENS = 1100
_VALUES_ON_A_GPU = 1 << 25


def tokens_per_tile(x: Tensor, dtype: torch.dtype) -> int:
    values, fewest_tokens = _tile_limits(x.is_cpu)
    return max(values // x.shape[-1], fewest_tokens) * 4 // dtype.itemsize


@torch.compiler.assume_constant_result  # the number of threads cannot be traced
def _tile_limits(on_cpu: bool) -> tuple[int, int]:
    if not on_cpu:
        return _VALUES_ON_A_GPU, _FEWEST_TOKENS
    # At half the arithmetic rate, the outer cache keeps up.
    growth = 2 if get_cpu_capability() == "AVX2" else 1
    return growth * _VALUES_PER_THREAD * torch.get_num_threads(), growth * _FEWEST_TOKENS


class Tile(NamedTuple):
    windows: int
    branches: Branches
    tokens: Tensor  # rows of the flattened [B·H·W, C] grid; padding is left out
    slots: Tensor | None  # each token's place among windows·window², or None with no padding
    regions: Tensor | None  # the `shift_regions` of the last windows: those that need a mask


# One entry per stage and shift: enough for a training size and a few test sizes.
@functools.lru_cache(maxsize=32)
@torch.inference_mode(False)  # a later training step may use the same tiles
def split_into_tiles(
    grid: windows.WindowGrid, branches: tuple[Branches, ...], tile_tokens: int, device: torch.device
) -> tuple[Tile, ...]:
    """Images share a tile only if their `branches` are the same."""
    batch, height, width, window, shift = grid
    windows_per_tile = max(tile_tokens // window**2, 1)
    cpu = torch.device("cpu")
    numbers = torch.arange(1, batch * height * width + 1, device=cpu).view(batch, height, width, 1)
    tokens = windows.to_windows(numbers, window, shift).reshape(-1, window * window) - 1
    regions = windows.shift_regions(height, width, window, shift, cpu).repeat(batch, 1)
    needs_mask = (regions != regions[:, :1]).any(dim=1)
    is_padded = (tokens < 0).any(dim=1)

    # Ordinary windows first, so that most tiles need neither padding nor a mask.
    order = (2 * needs_mask + is_padded).argsort(stable=True)
    image_of = order // (len(order) // batch)

    tiles = []
    for kind in dict.fromkeys(branches):
        is_of_kind = torch.tensor([each == kind for each in branches], device=cpu)
        for run in _runs(order[is_of_kind[image_of]], windows_per_tile):
            rows = tokens[run].flatten()
            slots = (rows >= 0).nonzero().flatten() if is_padded[run].any() else None
            masked = run[needs_mask[run]]
            seams = regions[masked] if len(masked) else None
            tiles.append(Tile(len(run), kind, rows if slots is None else rows[slots], slots, seams))
    # Detection has a new grid at almost every step, and a GPU's host should not wait for each.
    return tree_map_only(Tensor, lambda index: index.to(device, non_blocking=True), tuple(tiles))


def _runs(items: Tensor, length: int) -> list[Tensor]:
    runs = list(items.split(length))
    if len(runs) > 1 and len(runs[-1]) < length // 2:  # too few to use the cores well
        runs[-2:] = [torch.cat(runs[-2:])]
    return runs
