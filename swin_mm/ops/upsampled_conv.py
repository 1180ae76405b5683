"""A 3×3 convolution of bilinearly upsampled maps, paid for at each map's own resolution.

Both steps are linear, so each of the nine taps can mix channels first. What is left is to
upsample the nine results and add them up, each moved by its tap's offset: first across,
then down.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from swin_mm.ops.linear import at_least_fp32, compute_dtype, differentiable_linear
from swin_mm.ops.resampling import resize_matrix

# The taps are nine times a map's size. On a CPU they are made for a few output channels at a time,
# in memory that the allocator reuses: page faults would cost half as much as the arithmetic.
_CPU_TAP_BYTES = 20_000_000
_CHANNEL_STEP = 64


def upsampled_conv3x3(
    maps: Sequence[Tensor], weights: Sequence[Tensor], size: Sequence[int], align_corners: bool
) -> Tensor:
    """The sum of `F.conv2d(F.interpolate(x, size, 'bilinear'), weight, padding=1)` over `maps`.

    The result is channels last, and the maps should be.
    """
    dtype = compute_dtype(maps[0])
    maps = [x.to(dtype) for x in maps]
    step = len(weights[0])
    if _is_sparse(maps[0]):
        bytes_per_channel = 9 * dtype.itemsize * max(x[:, 0].numel() for x in maps)
        step = max(_CPU_TAP_BYTES // (bytes_per_channel * _CHANNEL_STEP), 1) * _CHANNEL_STEP

    parts = []
    for some_weights in zip(*(weight.split(step) for weight in weights), strict=True):
        terms = (
            _convolve(x, weight, size, align_corners)
            for x, weight in zip(maps, some_weights, strict=True)
        )
        parts.append(functools.reduce(torch.add, terms).permute(0, 3, 1, 2))
    return torch.cat(parts, 1)  # never a view, which would be costly to change in place


def _is_sparse(x: Tensor) -> bool:
    """Whether to resize by gathering. A GPU is faster with the whole matrix, zeros and all."""
    return x.is_cpu


def _convolve(x: Tensor, weight: Tensor, size: Sequence[int], align_corners: bool) -> Tensor:
    """[B, I, h, w] → [B, H, W, O]"""
    batch, _, height, width = x.shape
    weight = weight.to(x.dtype).permute(2, 3, 0, 1).flatten(0, 2)  # both in one copy is slower
    if _is_sparse(x):
        taps = differentiable_linear(x.permute(0, 2, 3, 1), weight)
    else:  # as a convolution, which may use TF32 where a matrix product may not
        taps = F.conv2d(x, weight[..., None, None]).permute(0, 2, 3, 1)
    across = _upsample_and_add(
        taps.reshape(batch * height, width, 3, 3, -1), size[1], align_corners
    )
    return _upsample_and_add(across.view(batch, height, size[1], 3, -1), size[0], align_corners)


def _upsample_and_add(taps: Tensor, size: int, align_corners: bool) -> Tensor:
    """[outer, length, inner, 3 taps, C] → [outer, size, inner, C]"""
    outer, length, inner, _, channels = taps.shape
    matrix = _tap_matrix(length, size, align_corners, taps.dtype, taps.device)
    if _is_sparse(taps):
        return _SparseProduct.apply(taps, matrix)
    columns = taps.transpose(2, 3).reshape(outer, 3 * length, -1)
    return torch.bmm(matrix.flatten(1).expand(outer, -1, -1), columns).view(
        outer, size, inner, channels
    )


@functools.lru_cache(maxsize=64)
@torch.inference_mode(False)  # training may use it later
def _tap_matrix(
    length: int, size: int, align_corners: bool, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """[size, length, 3 taps]"""
    # The convolution pads with zeros.
    padded = F.pad(resize_matrix(length, size, dtype, align_corners), (0, 0, 1, 1))
    return padded.unfold(0, 3, 1).contiguous().to(device, dtype)


class _Bags(NamedTuple):
    """For each row of a result, the rows to add up and their weights."""

    rows: Tensor
    weights: Tensor

    def add_up(self, x: Tensor) -> Tensor:
        x = x.reshape(-1, x.shape[-1])
        return F.embedding_bag(self.rows, x, mode="sum", per_sample_weights=self.weights)


@functools.lru_cache(maxsize=12)  # a head's worth: each group of channels needs the same ones
def _bags(matrix: Tensor, outer: int, inner: int, transposed: bool) -> _Bags:
    """For [outer, sources, inner, source taps] → [outer, outputs, inner, output taps]."""
    blocks = matrix[:, None].permute(2, 3, 0, 1) if transposed else matrix[:, None]
    *_, sources, taps = blocks.shape
    blocks = blocks.flatten(2).to(at_least_fp32(matrix.dtype))
    weights, entries = blocks.topk(int(blocks.count_nonzero(2).max()))
    offsets = entries // taps * (inner * taps) + entries % taps
    starts = torch.arange(outer)[:, None] * (sources * inner * taps) + torch.arange(inner) * taps
    rows = starts[:, None, :, None, None] + offsets[:, None]
    weights = weights[:, None].to(matrix.dtype).expand_as(rows)
    return _Bags(rows.flatten(0, -2), weights.flatten(0, -2))


class _SparseProduct(torch.autograd.Function):
    """`embedding_bag`'s own backward sorts its indices; the transposed product is far cheaper."""

    @staticmethod
    def forward(ctx: Any, taps: Tensor, matrix: Tensor) -> Tensor:
        outer, _, inner, _, channels = ctx.shape = taps.shape
        ctx.matrix = matrix
        return _bags(matrix, outer, inner, False).add_up(taps).view(outer, -1, inner, channels)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        outer, _, inner, _, _ = ctx.shape
        bags = _bags(ctx.matrix, outer, inner, True)
        return bags.add_up(grad.contiguous()).view(ctx.shape), None
