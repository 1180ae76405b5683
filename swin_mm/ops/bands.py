"""Running a layer over a large map in horizontal bands.

The intermediate results then stay in cache, and the allocator reuses their memory. Whole-map ones
come fresh from the system each time, and its page faults cost more than the arithmetic.
"""

from collections.abc import Callable
from itertools import chain

import torch
from torch import Tensor

from swin_mm.ops.windows import ceil_div

_BAND_VALUES_PER_THREAD = 200_000


def in_bands(
    layer: Callable[[Tensor], Tensor], x: Tensor, stride: int, row_dims: tuple[int, int]
) -> Tensor:
    """`layer(x)`, contiguous, for a layer that makes each output row from `stride` input rows.

    `row_dims` says which dimension holds the rows in the input and in the output.
    """
    in_dim, out_dim = row_dims
    out_rows = ceil_div(x.shape[in_dim], stride)
    values = _BAND_VALUES_PER_THREAD * torch.get_num_threads()
    band_rows = max(values * out_rows // x.numel(), 1)
    # Backward would pay for a whole-map gradient per band.
    if band_rows >= out_rows or torch.is_grad_enabled():
        return layer(x).contiguous()

    results = map(layer, x.split(band_rows * stride, in_dim))
    first = next(results)
    shape = list(first.shape)
    shape[out_dim] = out_rows
    output = first.new_empty(shape)
    for band, result in zip(output.split(band_rows, out_dim), chain([first], results), strict=True):
        band.copy_(result)
    return output
