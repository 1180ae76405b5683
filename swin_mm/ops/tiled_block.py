"""A whole Swin block on the CPU, one cache-sized tile of windows at a time.

Windows do not interact within a block, so each tile goes through every layer while its
activations are still in cache. Backward recomputes the norms, the attention matrix and the MLP's
hidden layer, which are most of what a plain block keeps.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from swin_mm.ops.linear import compute_dtype, input_gradient, linear, linear_gelu, weight_gradient
from swin_mm.ops.tile_attention import TileAttention
from swin_mm.ops.tiles import Tile, split_into_tiles

# Values of the residual stream in a tile, per thread; and the fewest tokens worth a pass over
# the weights.
_TILE_VALUES_PER_THREAD = 100_000
_FEWEST_TILE_TOKENS = 1024


class BlockWeights(NamedTuple):
    norm1_weight: Tensor
    norm1_bias: Tensor
    qkv_weight: Tensor
    qkv_bias: Tensor | None
    position_bias: Tensor  # [heads, key, query]
    proj_weight: Tensor
    proj_bias: Tensor
    norm2_weight: Tensor
    norm2_bias: Tensor
    fc1_weight: Tensor
    fc1_bias: Tensor
    fc2_weight: Tensor
    fc2_bias: Tensor


class BlockSettings(NamedTuple):
    window: int
    shift: int
    scale: float
    norm_eps: float
    # [2, B]: stochastic depth's factor for each image's attention and MLP branch, or None.
    branch_scales: Tensor | None


def tiled_block(x: Tensor, weights: BlockWeights, settings: BlockSettings) -> Tensor:
    """`SwinBlock.forward` on tokens [B, H, W, C]."""
    inputs = (x, *weights)
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs):
        return _TiledBlockFunction.apply(settings, *inputs)
    return _Pass(x, weights, settings, compute_dtype(x)).forward(x, saved=None)


class _Pass:
    """One forward or backward pass over all the tiles."""

    def __init__(
        self, x: Tensor, weights: BlockWeights, settings: BlockSettings, dtype: torch.dtype
    ) -> None:
        batch, height, width, channels = x.shape
        tokens = _TILE_VALUES_PER_THREAD * torch.get_num_threads() // channels
        windows = max(max(tokens, _FEWEST_TILE_TOKENS) // settings.window**2, 1)
        self.tiles = split_into_tiles(
            batch, height, width, settings.window, settings.shift, windows
        )
        self.tokens_per_image = height * width
        self.settings = settings
        self.dtype = dtype
        # Norms keep their own precision, as under autocast.
        cast: list[Any] = [
            weight if weight is None or name.startswith("norm") else weight.to(dtype).contiguous()
            for name, weight in weights._asdict().items()
        ]
        self.weights = BlockWeights(*cast)
        self.grads: dict[str, Tensor] = {}

    def forward(self, x: Tensor, saved: list[Tensor] | None) -> Tensor:
        """Appends to `saved` three tensors for each tile."""
        w = self.weights
        rows = x.reshape(-1, x.shape[-1])
        output = torch.empty_like(rows)
        for tile in self.tiles:
            before = rows.index_select(0, tile.tokens)
            qkv = linear(self._norm(before, "norm1")[0], w.qkv_weight, w.qkv_bias)
            attended = self._attention(tile).forward(qkv)
            middle = before.add_(self._drop(linear(attended, w.proj_weight, w.proj_bias), tile, 0))
            hidden = linear_gelu(self._norm(middle, "norm2")[0], w.fc1_weight, w.fc1_bias)
            after = middle + self._drop(linear(hidden, w.fc2_weight, w.fc2_bias), tile, 1)
            output.index_copy_(0, tile.tokens, after)
            if saved is not None:
                saved += (qkv, attended, middle)
        return output.view(x.shape)

    def backward(self, x: Tensor, saved: list[Tensor], grad_output: Tensor) -> Tensor:
        """Returns the gradient of `x`, and leaves the weights' in `self.grads`."""
        rows, grad_rows = x.reshape(-1, x.shape[-1]), grad_output.reshape(-1, x.shape[-1])
        grad_x = torch.empty_like(rows)
        for index, tile in enumerate(self.tiles):
            qkv, attended, middle = saved[3 * index : 3 * index + 3]
            before, grad = rows.index_select(0, tile.tokens), grad_rows.index_select(0, tile.tokens)
            grad += self._mlp_backward(middle, self._drop(grad, tile, 1))
            grad += self._attention_backward(tile, before, qkv, attended, self._drop(grad, tile, 0))
            grad_x.index_copy_(0, tile.tokens, grad)
        return grad_x.view(x.shape)

    def _mlp_backward(self, x: Tensor, grad: Tensor) -> Tensor:
        normed, *statistics = self._norm(x, "norm2")
        hidden = linear(normed, self.weights.fc1_weight, self.weights.fc1_bias)
        grad = self._linear_backward(F.gelu(hidden), grad, "fc2")
        grad = torch.ops.aten.gelu_backward.grad_input(grad, hidden, grad_input=grad)
        return self._norm_backward(
            x, statistics, self._linear_backward(normed, grad, "fc1"), "norm2"
        )

    def _attention_backward(
        self, tile: Tile, x: Tensor, qkv: Tensor, attended: Tensor, grad: Tensor
    ) -> Tensor:
        grad = self._linear_backward(attended, grad, "proj")
        grad, grad_position_bias, grad_qkv_bias = self._attention(tile).backward(qkv, grad)
        self._accumulate("position_bias", grad_position_bias)
        normed, *statistics = self._norm(x, "norm1")
        grad = self._linear_backward(normed, grad, "qkv", grad_qkv_bias)
        return self._norm_backward(x, statistics, grad, "norm1")

    def _attention(self, tile: Tile) -> TileAttention:
        w = self.weights
        return TileAttention(tile, w.position_bias, w.qkv_bias, self.settings.scale)

    def _drop(self, branch: Tensor, tile: Tile, index: int) -> Tensor:
        if self.settings.branch_scales is None:
            return branch
        images = tile.tokens // self.tokens_per_image
        return branch * self.settings.branch_scales[index, images, None]

    def _affine(self, layer: str) -> tuple[Tensor, Tensor]:
        return getattr(self.weights, f"{layer}_weight"), getattr(self.weights, f"{layer}_bias")

    def _norm(self, x: Tensor, layer: str) -> tuple[Tensor, Tensor, Tensor]:
        eps = self.settings.norm_eps
        normed, mean, inverse_std = torch.native_layer_norm(
            x, x.shape[1:], *self._affine(layer), eps
        )
        return normed.to(self.dtype), mean, inverse_std

    def _norm_backward(
        self, x: Tensor, statistics: list[Tensor], grad: Tensor, layer: str
    ) -> Tensor:
        grad, grad_weight, grad_bias = torch.ops.aten.native_layer_norm_backward(
            grad.to(x.dtype), x, x.shape[1:], *statistics, *self._affine(layer), [True] * 3
        )
        self._accumulate(f"{layer}_weight", grad_weight)
        self._accumulate(f"{layer}_bias", grad_bias)
        return grad

    def _linear_backward(
        self, x: Tensor, grad: Tensor, layer: str, grad_bias: Tensor | None = None
    ) -> Tensor:
        grad = grad.to(self.dtype)
        self._accumulate(f"{layer}_weight", weight_gradient(grad, x))
        self._accumulate(f"{layer}_bias", grad.sum(0) if grad_bias is None else grad_bias)
        return input_gradient(grad, self._affine(layer)[0])

    def _accumulate(self, name: str, grad: Tensor) -> None:
        if name in self.grads:
            self.grads[name] += grad
        else:  # half precision would lose the later tiles' shares
            self.grads[name] = grad.to(torch.promote_types(grad.dtype, torch.float32))


class _TiledBlockFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: BlockSettings, x: Tensor, *weights: Any) -> Tensor:
        saved: list[Tensor] = []
        ctx.dtype = compute_dtype(x)
        forward_pass = _Pass(x, BlockWeights(*weights), settings, ctx.dtype)
        output = forward_pass.forward(x, saved)
        ctx.settings, ctx.tiles = settings, forward_pass.tiles
        ctx.save_for_backward(x, *weights, *saved)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, *saved = ctx.saved_tensors
        count = len(BlockWeights._fields)
        backward_pass = _Pass(x, BlockWeights(*saved[:count]), ctx.settings, ctx.dtype)
        backward_pass.tiles = ctx.tiles  # the number of threads may have changed
        with torch.autocast("cpu", enabled=False):
            grad_x = backward_pass.backward(x, saved[count:], grad_output)
        wanted = zip(BlockWeights._fields, ctx.needs_input_grad[2:], strict=True)
        return None, grad_x, *(backward_pass.grads[name] if need else None for name, need in wanted)
