"""A whole Swin block and its gradients, outside autograd, one section of the grid at a time.

Windows do not interact within a block, so a section can go through every layer on its own.
Backward recomputes the norms, the attention matrix and, where that is cheap, some products.
They are most of what a plain block keeps.
"""

from collections.abc import Sequence
from itertools import batched, starmap
from typing import Any

import torch
from torch import Tensor

from swin_mm.ops.block_spec import BlockSettings, BlockWeights, Branches, Layers, Section
from swin_mm.ops.tile_attention import tile_sections
from swin_mm.ops.tiles import split_into_tiles
from swin_mm.ops.torch_layers import TorchLayers
from swin_mm.ops.windows import WindowGrid

SAVED_PER_SECTION = 5


class BlockPass:
    """One forward or backward pass over tokens [B, H, W, C].

    `branch_scales` [2, B] is stochastic depth's factor for each image's attention and MLP branch.
    """

    layers: Layers
    sections: Sequence[Section]

    def __init__(
        self,
        x: Tensor,
        branch_scales: Tensor | None,
        weights: BlockWeights,
        settings: BlockSettings,
    ) -> None:
        batch, height, width, channels = self.shape = x.shape
        self.rows = x.contiguous().view(-1, channels)
        self.settings, self.factors = settings, branch_scales
        grid = WindowGrid(batch, height, width, settings.window, settings.shift)
        layers: Any
        if settings.tile_tokens:
            layers = TorchLayers(weights, settings)
            branches = (Branches(),) * batch
            if branch_scales is not None and settings.skips_dropped:
                branches = tuple(starmap(Branches, branch_scales.bool().T.tolist()))
            tiles = split_into_tiles(grid, branches, settings.tile_tokens, x.device)
            self.sections = tile_sections(
                tiles, len(self.rows), settings.scale, layers.position_bias, layers.padding
            )
            if branch_scales is not None:
                self.factors = branch_scales.repeat_interleave(height * width, dim=1)
        else:  # imported late: torch comes with Triton only on Linux
            from swin_mm.ops.kernels.layers import TritonLayers, WholeGrid

            layers = TritonLayers(weights, settings)
            self.sections = [WholeGrid(grid, settings.scale, layers.position_bias, layers.padding)]
        self.layers = layers

    def forward(self, save: bool) -> list[Tensor]:
        """The output and, with `save`, each section's `SAVED_PER_SECTION` matrices after it.

        Those that are not kept have no columns.
        """
        layers, settings, output = self.layers, self.settings, None
        saved: list[Tensor] = []
        for section in self.sections:
            attention_factors, mlp_factors = self._factors(section)
            qkv = attended = memo = hidden = None
            x = middle = section.take(self.rows)
            if section.branches.attention:
                qkv = layers.qkv(layers.norm("norm1", x))
                attended, memo = section.attend(qkv)
                x = middle = layers.add_linear("proj", attended, x, attention_factors)
            if section.branches.mlp:
                keeps_hidden = save and settings.keeps_hidden
                activated, hidden = layers.expand(layers.norm("norm2", x), keeps_hidden)
                x = layers.add_linear("fc2", activated, x, mlp_factors)
            output = section.place(x, output)
            if save:
                projected = (qkv, middle) if settings.keeps_projections else (None, None)
                saved += (
                    x.new_empty(len(x), 0) if matrix is None else matrix
                    for matrix in (*projected, attended, memo, hidden)
                )
        assert output is not None
        return [output.view(self.shape), *saved]

    def backward(self, saved: Sequence[Tensor], grad_output: Tensor) -> list[Tensor]:
        """The gradient of the tokens, then those of the `BlockWeights`."""
        layers, recomputes, grad_x = self.layers, not self.settings.keeps_projections, None
        grad_rows = grad_output.contiguous().view_as(self.rows)
        for section, kept in zip(self.sections, batched(saved, SAVED_PER_SECTION), strict=True):
            qkv, middle, attended, memo, hidden = kept
            attention_factors, mlp_factors = self._factors(section)
            x, residual = section.take(self.rows), section.take(grad_rows)
            if section.branches.mlp:
                if not section.branches.attention:
                    middle = x
                elif recomputes:
                    middle = layers.add_linear("proj", attended, x, attention_factors)
                normed = layers.norm("norm2", middle)
                grad = self._of_branch(residual, mlp_factors)
                grad = layers.contract_backward(normed, hidden, grad)
                grad = layers.linear_backward("fc1", normed, grad)
                residual = layers.norm_backward("norm2", middle, grad, residual)
            if section.branches.attention:
                grad = self._of_branch(residual, attention_factors)
                grad_attended = layers.linear_backward("proj", attended, grad)
                normed = layers.norm("norm1", x)
                qkv = layers.qkv(normed) if recomputes else qkv
                grad, of_position_bias = section.attend_backward(qkv, attended, memo, grad_attended)
                grad = layers.qkv_backward(normed, grad, grad_attended, of_position_bias)
                residual = layers.norm_backward("norm1", x, grad, residual)
            grad_x = section.place(residual, grad_x)
        assert grad_x is not None
        return [grad_x.view(self.shape), *layers.gradients()]

    def _factors(self, section: Section) -> Sequence[Tensor | None]:
        if self.factors is None:
            return None, None
        return [*map(section.take, self.factors.unbind())]

    def _of_branch(self, grad: Tensor, factors: Tensor | None) -> Tensor:
        if factors is None:
            return grad.to(self.settings.dtype)
        runs = grad.view(factors.shape[0], -1)
        scaled = torch.empty_like(runs, dtype=self.settings.dtype)
        return torch.mul(runs, factors.unsqueeze(1), out=scaled).view_as(grad)
