"""Window attention over one tile, and its gradients, outside autograd.

Logits are held as [key, query]: torch's softmax is faster across rows than along ones this short.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from swin_mm.ops.tiles import Tile, split_into_tiles
from swin_mm.ops.windows import WindowGrid, shift_mask


def tile_sections(
    grid: WindowGrid, scale: float, position_bias: Tensor, qkv_bias: Tensor, tile_tokens: int
) -> list["TileSection"]:
    by_key = position_bias.mT.contiguous().to(qkv_bias.dtype)
    tiles = split_into_tiles(grid, tile_tokens, qkv_bias.device)
    return [TileSection(tile, by_key, qkv_bias, scale) for tile in tiles]


class TileSection(NamedTuple):
    """The `Section` of one tile."""

    tile: Tile
    position_bias: Tensor  # [heads, key, query]
    qkv_bias: Tensor  # what a padded token's query, key and value are
    scale: float

    @property
    def token_count(self) -> int:
        return len(self.tile.tokens)

    def take(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self.tile.tokens)

    def place(self, values: Tensor, rows: Tensor) -> Tensor:
        return rows.index_copy_(0, self.tile.tokens, values)

    def attend(self, qkv: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v = self._to_heads(qkv, 3, self.qkv_bias)
        attended = self._to_tokens(self._from_heads((self._probabilities(q, k).mT @ v)[None]))
        return attended, qkv.new_empty(len(qkv), 0, dtype=torch.float32)

    def attend_backward(
        self, qkv: Tensor, attended: Tensor, memo: Tensor, grad: Tensor
    ) -> tuple[Tensor, Tensor]:
        q, k, v = self._to_heads(qkv, 3, self.qkv_bias)
        (grad,) = self._to_heads(grad, 1, None)
        probabilities = self._probabilities(q, k)
        grad_logits = torch._softmax_backward_data(v @ grad.mT, probabilities, -2, q.dtype)

        grad_heads = q.new_empty(3, *q.shape)
        torch.matmul(grad_logits.mT, k, out=grad_heads[0])
        torch.matmul(grad_logits, q, out=grad_heads[1])
        torch.matmul(probabilities, grad, out=grad_heads[2])
        grad_heads[:2] *= self.scale
        return self._to_tokens(self._from_heads(grad_heads)), grad_logits.sum(0).mT

    def _probabilities(self, q: Tensor, k: Tensor) -> Tensor:
        logits = k @ q.mT
        torch.add(self.position_bias, logits, alpha=self.scale, out=logits)
        if self.tile.regions is not None:
            mask = shift_mask(self.tile.regions)
            logits[-len(mask) :] += mask[:, None].to(logits.dtype)
        return torch.softmax(logits, dim=-2)

    def _to_heads(self, rows: Tensor, parts: int, padding: Tensor | None) -> Tensor:
        """[tokens, parts·C] → [parts, windows, heads, window², head width]"""
        heads, area, _ = self.position_bias.shape
        if self.tile.slots is not None:
            slots = rows.new_empty(self.tile.windows * area, rows.shape[1])
            slots[:] = 0 if padding is None else padding
            rows = slots.index_copy_(0, self.tile.slots, rows)
        by_head = rows.view(self.tile.windows, area, parts, heads, -1)
        return by_head.permute(2, 0, 3, 1, 4).contiguous()

    @staticmethod
    def _from_heads(by_head: Tensor) -> Tensor:
        """[parts, windows, heads, window², head width] → [windows·window², parts·C]"""
        return by_head.permute(1, 3, 0, 2, 4).flatten(2).flatten(0, 1)

    def _to_tokens(self, slots: Tensor) -> Tensor:
        return slots if self.tile.slots is None else slots.index_select(0, self.tile.slots)
