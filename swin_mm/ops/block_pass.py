"""A whole Swin block and its gradients, outside autograd, one section of the grid at a time.

Windows do not interact within a block, so a section can go through every layer on its own.
Backward recomputes the norms, the attention matrix and the MLP's hidden layer, which are most of
what a plain block keeps.
"""

from collections.abc import Callable, Sequence
from itertools import batched
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from swin_mm.ops.linear import input_gradient, linear, linear_gelu, weight_gradient
from swin_mm.ops.tile_attention import tile_sections
from swin_mm.ops.torch_norm import TorchNorm, add_branch
from swin_mm.ops.windows import WindowGrid

SAVED_PER_SECTION = 5


class BlockWeights(NamedTuple):
    norm1_weight: Tensor
    norm1_bias: Tensor
    qkv_weight: Tensor
    qkv_bias: Tensor
    position_bias: Tensor  # [heads, query, key]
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
    dtype: torch.dtype  # of the matrix products
    keeps_hidden: bool  # the MLP's hidden layer, which backward otherwise recomputes
    # Tiles of this many tokens in PyTorch, or None for the whole grid in Triton.
    tile_tokens: int | None


class Section(Protocol):
    """Some whole windows. Its matrices have one row for each of its tokens."""

    @property
    def token_count(self) -> int: ...

    def take(self, rows: Tensor) -> Tensor:
        """This section's share of the whole grid's `rows`."""

    def place(self, values: Tensor, rows: Tensor) -> Tensor:
        """The whole grid's `rows`, with `values` as this section's share."""

    def attend(self, qkv: Tensor) -> tuple[Tensor, Tensor]:
        """[tokens, 3C] → [tokens, C], and a [tokens, any] memo for backward."""

    def attend_backward(
        self, qkv: Tensor, attended: Tensor, memo: Tensor, grad: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The gradients of `qkv` and of the position bias."""


class Norm(Protocol):
    def forward(
        self, x: Tensor, branch: Tensor | None = None, factors: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """`x + branch * factors`, and its layer norm in the type of the matrix products."""

    def backward(self, x: Tensor, grad: Tensor, residual: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Straight after `forward(x)`: the gradients of x (plus `residual`), weight and bias."""


class BlockPass:
    """One forward or backward pass over tokens [B, H, W, C].

    `branch_scales` [2, B] is stochastic depth's factor for each image's attention and MLP branch.
    """

    sections: Sequence[Section]
    norms: dict[str, Norm]

    def __init__(
        self,
        x: Tensor,
        branch_scales: Tensor | None,
        weights: BlockWeights,
        settings: BlockSettings,
    ) -> None:
        batch, height, width, channels = self.shape = x.shape
        self.rows = x.contiguous().view(-1, channels)
        self.dtype, self.keeps_hidden = settings.dtype, settings.keeps_hidden
        self.factors = None
        if branch_scales is not None:
            self.factors = branch_scales.repeat_interleave(height * width, dim=1)[..., None]
        named = weights._asdict()
        self.linears = {
            layer: (named[f"{layer}_weight"].to(self.dtype), named[f"{layer}_bias"].to(self.dtype))
            for layer in ("qkv", "proj", "fc1", "fc2")
        }

        grid = WindowGrid(batch, height, width, settings.window, settings.shift)
        attention = (grid, settings.scale, weights.position_bias, self.linears["qkv"][1])
        norm_type: Callable[..., Norm] = TorchNorm
        if settings.tile_tokens:
            self.sections = tile_sections(*attention, settings.tile_tokens)
        else:  # imported late: torch comes with Triton only on Linux
            from swin_mm.ops.kernels.attention import WholeGrid
            from swin_mm.ops.kernels.norm import TritonNorm

            self.sections, norm_type = [WholeGrid(*attention)], TritonNorm
        # Norms keep their own precision, as under autocast.
        self.norms = {
            layer: norm_type(
                named[f"{layer}_weight"], named[f"{layer}_bias"], settings.norm_eps, self.dtype
            )
            for layer in ("norm1", "norm2")
        }
        self.grads: dict[str, Tensor] = {}

    def forward(self, save: bool) -> list[Tensor]:
        """The output and, with `save`, each section's `SAVED_PER_SECTION` matrices after it."""
        output = torch.empty_like(self.rows)
        saved: list[Tensor] = []
        for section in self.sections:
            attention_factors, mlp_factors = self._factors(section)
            before, normed = self.norms["norm1"].forward(section.take(self.rows))
            qkv = linear(normed, *self.linears["qkv"])
            attended, memo = section.attend(qkv)
            branch = linear(attended, *self.linears["proj"])
            middle, normed = self.norms["norm2"].forward(before, branch, attention_factors)
            if save and self.keeps_hidden:
                hidden = linear(normed, *self.linears["fc1"])
                activated = F.gelu(hidden)
            else:
                hidden = normed.new_empty(len(normed), 0)
                activated = linear_gelu(normed, *self.linears["fc1"])
            branch = linear(activated, *self.linears["fc2"])
            output = section.place(add_branch(middle, branch, mlp_factors), output)
            if save:
                saved += (qkv, attended, memo, middle, hidden)
        return [output.view(self.shape), *saved]

    def backward(self, saved: Sequence[Tensor], grad_output: Tensor) -> list[Tensor]:
        """The gradient of the tokens, then those of the `BlockWeights`."""
        grad_rows = grad_output.contiguous().view_as(self.rows)
        grad_x = torch.empty_like(self.rows)
        for section, kept in zip(self.sections, batched(saved, SAVED_PER_SECTION), strict=True):
            qkv, attended, memo, middle, hidden = kept
            attention_factors, mlp_factors = self._factors(section)
            grad = self._mlp_backward(middle, hidden, section.take(grad_rows), mlp_factors)
            grad = self._attention_backward(section, qkv, attended, memo, grad, attention_factors)
            grad_x = section.place(grad, grad_x)
        return [grad_x.view(self.shape), *(self.grads[name] for name in BlockWeights._fields)]

    def _mlp_backward(
        self, x: Tensor, hidden: Tensor, residual: Tensor, factors: Tensor | None
    ) -> Tensor:
        _, normed = self.norms["norm2"].forward(x)
        if not self.keeps_hidden:
            hidden = linear(normed, *self.linears["fc1"])
        grad = self._linear_backward("fc2", F.gelu(hidden), _scaled(residual, factors))
        grad = torch.ops.aten.gelu_backward.grad_input(grad, hidden, grad_input=grad)
        return self._norm_backward("norm2", x, self._linear_backward("fc1", normed, grad), residual)

    def _attention_backward(
        self,
        section: Section,
        qkv: Tensor,
        attended: Tensor,
        memo: Tensor,
        residual: Tensor,
        factors: Tensor | None,
    ) -> Tensor:
        grad_attended = self._linear_backward("proj", attended, _scaled(residual, factors))
        grad, grad_position_bias = section.attend_backward(qkv, attended, memo, grad_attended)
        self._accumulate("position_bias", grad_position_bias)
        # The bias is also the padding's key and value, so `grad` alone does not give its gradient.
        # But a shift of all keys leaves the softmax alone, and one of all values passes through.
        of_queries = grad[:, : attended.shape[1]].sum(0)
        grad_bias = torch.cat([of_queries, torch.zeros_like(of_queries), grad_attended.sum(0)])
        x, normed = self.norms["norm1"].forward(section.take(self.rows))
        grad = self._linear_backward("qkv", normed, grad, grad_bias)
        return self._norm_backward("norm1", x, grad, residual)

    def _factors(self, section: Section) -> Sequence[Tensor | None]:
        return (None, None) if self.factors is None else [*map(section.take, self.factors)]

    def _norm_backward(self, layer: str, x: Tensor, grad: Tensor, residual: Tensor) -> Tensor:
        grad, grad_weight, grad_bias = self.norms[layer].backward(x, grad, residual)
        self._accumulate(f"{layer}_weight", grad_weight)
        self._accumulate(f"{layer}_bias", grad_bias)
        return grad

    def _linear_backward(
        self, layer: str, x: Tensor, grad: Tensor, grad_bias: Tensor | None = None
    ) -> Tensor:
        grad = grad.to(self.dtype)
        self._accumulate(f"{layer}_weight", weight_gradient(grad, x))
        self._accumulate(f"{layer}_bias", grad.sum(0) if grad_bias is None else grad_bias)
        return input_gradient(grad, self.linears[layer][0])

    def _accumulate(self, name: str, grad: Tensor) -> None:
        if name in self.grads:
            self.grads[name] += grad
        else:  # half precision would lose the later sections' shares
            self.grads[name] = grad.to(torch.promote_types(grad.dtype, torch.float32))


def _scaled(grad: Tensor, factors: Tensor | None) -> Tensor:
    return grad if factors is None else grad * factors
