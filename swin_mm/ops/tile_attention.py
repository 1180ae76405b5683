"""Window attention over one tile, and its gradients, outside autograd."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from swin_mm.ops.block_spec import Branches
from swin_mm.ops.linear import working_dtype
from swin_mm.ops.tiles import Tile
from swin_mm.ops.windows import shift_mask

_LOG2_E = math.log2(math.e)
# A row whose exponentials sum to within these neither overflowed nor lost a term that matters.
_SAFE_SUMS = (2.0**-40, 2.0**80)
_NEGLIGIBLE = 2.0**-100


def tile_sections(
    tiles: Sequence[Tile], grid_tokens: int, scale: float, position_bias: Tensor, qkv_bias: Tensor
) -> list["TileSection"]:
    # Half precision would overflow, and on a GPU, checking the sums would mean waiting for them.
    in_base_2 = qkv_bias.is_cpu and qkv_bias.dtype != torch.float16
    dtype = working_dtype(qkv_bias)
    biases = [(position_bias * unit).to(dtype) for unit in (1, _LOG2_E)[: 1 + in_base_2]]
    return [TileSection(tile, grid_tokens, scale, qkv_bias, *biases) for tile in tiles]


class TileSection(NamedTuple):
    """The `Section` of one tile."""

    tile: Tile
    grid_tokens: int
    scale: float
    qkv_bias: Tensor  # what a padded token's query, key and value are
    position_bias: Tensor  # [heads, query, key]
    bias_in_base_2: Tensor | None = None

    @property
    def token_count(self) -> int:
        return len(self.tile.tokens)

    @property
    def branches(self) -> Branches:
        return self.tile.branches

    def take(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self.tile.tokens)

    def place(self, values: Tensor, rows: Tensor | None) -> Tensor:
        if rows is None:
            rows = values.new_empty(self.grid_tokens, values.shape[1])
        _copy_rows(values, rows, self.tile.tokens)
        return rows

    def attend(self, qkv: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v = self._to_heads(qkv, 3, self.qkv_bias)
        weights, sums = self._weights(q, k)
        slots = qkv.new_empty(q.transpose(1, 2).shape)
        torch.div(weights @ v, sums, out=slots.transpose(1, 2))
        return self._to_tokens(slots), qkv.new_empty(len(qkv), 0, dtype=torch.float32)

    def attend_backward(
        self, qkv: Tensor, attended: Tensor, memo: Tensor, grad: Tensor
    ) -> tuple[Tensor, Tensor]:
        q, k, v = self._to_heads(qkv, 3, self.qkv_bias)
        (grad,) = self._to_heads(grad, 1, 0)
        weights, sums = self._weights(q, k)
        weights /= sums
        grad_logits = torch._softmax_backward_data(grad @ v.mT, weights, -1, q.dtype)

        slots = qkv.new_empty(len(q), q.shape[2], 3, q.shape[1], q.shape[3])
        grad_q, grad_k, grad_v = slots.permute(2, 0, 3, 1, 4)
        torch.mul(grad_logits @ k, self.scale, out=grad_q)
        torch.mul(grad_logits.mT @ q, self.scale, out=grad_k)
        grad_v.copy_(weights.mT @ grad)
        return self._to_tokens(slots), grad_logits.sum(0)

    def _weights(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor | float]:
        """The attention matrix, as a numerator and a denominator.

        On rows this short, torch's softmax spends most of its time in finding each row's maximum
        and in dividing. Plain powers of 2 take a fifth as long, and show when they were unsafe.
        """
        if self.bias_in_base_2 is not None:
            powers = self._logits(q, k, self.bias_in_base_2, _LOG2_E).exp2_()
            if self.tile.regions is not None:  # denormals would stall Intel's multipliers
                torch.threshold_(powers[-len(self.tile.regions) :], _NEGLIGIBLE, 0)
            sums = powers.sum(-1, keepdim=True)
            lowest, highest = map(float, sums.aminmax())
            if _SAFE_SUMS[0] < lowest and highest < _SAFE_SUMS[1]:
                return powers, sums
        return self._logits(q, k, self.position_bias, 1).softmax(-1), 1

    def _logits(self, q: Tensor, k: Tensor, bias: Tensor, unit: float) -> Tensor:
        logits = q @ k.mT
        torch.add(bias, logits, alpha=self.scale * unit, out=logits)
        if self.tile.regions is not None:
            mask = shift_mask(self.tile.regions).to(logits.dtype)
            logits[-len(mask) :].add_(mask[:, None], alpha=unit)
        return logits

    def _to_heads(self, rows: Tensor, parts: int, padding: Tensor | float) -> Tensor:
        """[tokens, parts·C] → [parts, windows, heads, window², head width]"""
        heads, area, _ = self.position_bias.shape
        if self.tile.slots is not None:
            slots = rows.new_empty(self.tile.windows * area, rows.shape[1])
            slots[:] = padding
            _copy_rows(rows, slots, self.tile.slots)
            rows = slots
        by_head = rows.view(self.tile.windows, area, parts, heads, -1)
        by_head = by_head.permute(2, 0, 3, 1, 4)
        return self.position_bias.new_empty(by_head.shape).copy_(by_head)

    def _to_tokens(self, slots: Tensor) -> Tensor:
        """[windows, window², ...] → [tokens, the rest]"""
        slots = slots.flatten(2).flatten(0, 1)
        return slots if self.tile.slots is None else slots.index_select(0, self.tile.slots)


def _copy_rows(source: Tensor, target: Tensor, rows: Tensor) -> None:
    # index_copy_ moves one element at a time, so give it the widest that there is.
    if source.shape[1] * source.element_size() % 16 == 0:
        source, target = source.view(torch.complex128), target.view(torch.complex128)
    target.index_copy_(0, rows, source)
