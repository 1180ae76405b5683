"""What a `BlockPass` is given, and the two halves of each backend that it runs on."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class BlockWeights(NamedTuple):
    norm1_weight: Tensor
    norm1_bias: Tensor
    norm2_weight: Tensor
    norm2_bias: Tensor
    position_table: Tensor  # [(2·window - 1)², heads]
    qkv_weight: Tensor
    proj_weight: Tensor
    fc1_weight: Tensor
    fc2_weight: Tensor
    qkv_bias: Tensor
    proj_bias: Tensor
    fc1_bias: Tensor
    fc2_bias: Tensor


class BlockSettings(NamedTuple):
    window: int
    shift: int
    scale: float
    norm_eps: float
    dtype: torch.dtype  # of the matrix products
    # Backward otherwise recomputes these: what qkv and proj give, and the MLP's hidden layer.
    keeps_projections: bool
    keeps_hidden: bool
    skips_dropped: bool  # leaves out what stochastic depth would multiply by zero
    # Tiles of this many tokens in PyTorch, or None for the whole grid in Triton.
    tile_tokens: int | None


class Branches(NamedTuple):
    """Which of a block's two branches have to be computed for an image."""

    attention: bool = True
    mlp: bool = True


class Section(Protocol):
    """Some whole windows. Its matrices have one row for each of its tokens."""

    @property
    def token_count(self) -> int: ...

    @property
    def branches(self) -> Branches: ...

    def take(self, rows: Tensor) -> Tensor:
        """This section's share of the whole grid's `rows`."""

    def place(self, values: Tensor, rows: Tensor | None) -> Tensor:
        """The whole grid's `rows`, new if None, with `values` as this section's share."""

    def attend(self, qkv: Tensor) -> tuple[Tensor, Tensor]:
        """[tokens, 3C] → [tokens, C], and a [tokens, any] memo for backward."""

    def attend_backward(
        self, qkv: Tensor, attended: Tensor, memo: Tensor, grad: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The gradients of `qkv` and of the position bias."""


class Layers(Protocol):
    """The layers that act on each token alone.

    A backward method returns its input's gradient, and keeps its weights' for `gradients`.
    `factors` are stochastic depth's, one for each equal run of rows.
    """

    def norm(self, layer: str, x: Tensor) -> Tensor:
        """In the type of the matrix products."""

    def qkv(self, x: Tensor) -> Tensor: ...

    def expand(self, x: Tensor, keep_hidden: bool) -> tuple[Tensor, Tensor | None]:
        """The MLP's hidden layer after its GELU and, if it is to be kept, before."""

    def add_linear(self, layer: str, x: Tensor, residual: Tensor, factors: Tensor | None) -> Tensor:
        """`residual + factors * layer(x)`"""

    def norm_backward(self, layer: str, x: Tensor, grad: Tensor, residual: Tensor) -> Tensor:
        """Straight after `norm(layer, x)`. It adds `residual`."""

    def linear_backward(self, layer: str, x: Tensor, grad: Tensor) -> Tensor: ...

    def contract_backward(self, normed: Tensor, hidden: Tensor, grad: Tensor) -> Tensor:
        """Through fc2 and the GELU. A `hidden` layer of no columns is recomputed from `normed`."""

    def qkv_backward(
        self, x: Tensor, grad: Tensor, grad_attended: Tensor, grad_position_bias: Tensor
    ) -> Tensor:
        """The bias is also the padding's key and value, so `grad` alone does not give its gradient.

        But a shift of all keys leaves the softmax alone, and one of all values passes through.
        """

    def gradients(self) -> list[Tensor]:
        """In the order of `BlockWeights`."""
