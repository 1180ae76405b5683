"""A `BlockPass` as one differentiable operation."""

from contextlib import AbstractContextManager
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from swin_mm.ops.block_pass import SAVED_PER_SECTION, BlockPass
from swin_mm.ops.block_spec import BlockSettings, BlockWeights

_MATRICES = ("qkv_weight", "proj_weight", "fc1_weight", "fc2_weight")


def fused_block(
    x: Tensor, branch_scales: Tensor | None, weights: BlockWeights, settings: BlockSettings
) -> Tensor:
    """`SwinBlock.forward` on tokens [B, H, W, C]."""
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *weights)):
        return _FusedBlock.apply(settings, branch_scales, x, *weights)
    return _forward(x, branch_scales, weights, settings, save=False)[0]


class _FusedBlock(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, settings: BlockSettings, branch_scales: Tensor | None, x: Tensor, *weights: Tensor
    ) -> Tensor:
        named = BlockWeights(*weights)
        if settings.tile_tokens:  # converted once for both passes, as under autocast
            matrices = {name: getattr(named, name).to(settings.dtype) for name in _MATRICES}
            named = named._replace(**matrices)
        output, *saved = _forward(x, branch_scales, named, settings, save=True)
        ctx.settings = settings
        ctx.save_for_backward(x, branch_scales, *named, *saved)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, branch_scales, *rest = ctx.saved_tensors
        count = len(BlockWeights._fields)
        weights, saved = rest[:count], rest[count:]
        if torch.compiler.is_compiling():
            return None, None, *_backward_op(grad, saved, x, branch_scales, weights, *ctx.settings)
        with _setting_for(x, ctx.settings):
            block = BlockPass(x, branch_scales, BlockWeights(*weights), ctx.settings)
            return None, None, *block.backward(saved, grad)


def _forward(
    x: Tensor,
    branch_scales: Tensor | None,
    weights: BlockWeights,
    settings: BlockSettings,
    save: bool,
) -> list[Tensor]:
    if torch.compiler.is_compiling():
        return _forward_op(save, x, branch_scales, list(weights), *settings)
    with _setting_for(x, settings):
        return BlockPass(x, branch_scales, weights, settings).forward(save)


def _setting_for(x: Tensor, settings: BlockSettings) -> AbstractContextManager[Any]:
    """PyTorch's layers choose their own types, and Triton launches on the current device."""
    if settings.tile_tokens:
        return torch.autocast(x.device.type, enabled=False)
    return torch.cuda.device_of(x)


# To torch.compile, each pass is one opaque operator: its graph is then the same for every image
# size, and the block keeps its speed. An operator has a fixed number of results, so the sections'
# saved matrices are joined. Eager calls skip that, and the dispatcher's time.
_PASS_SCHEMA = (
    "Tensor x, Tensor? branch_scales, Tensor[] weights, int window, int shift, float scale, "
    "float norm_eps, ScalarType dtype, bool keeps_projections, bool keeps_hidden, "
    "bool skips_dropped, int? tile_tokens"
)


@torch.library.custom_op(
    "swin_mm::block", mutates_args=(), schema=f"(bool save, {_PASS_SCHEMA}) -> Tensor[]"
)
def _forward_op(
    save: bool, x: Tensor, branch_scales: Tensor | None, weights: list[Tensor], *values: Any
) -> list[Tensor]:
    with _setting_for(x, settings := BlockSettings(*values)):
        output, *saved = BlockPass(x, branch_scales, BlockWeights(*weights), settings).forward(save)
    if len(saved) > SAVED_PER_SECTION:
        saved = [torch.cat(saved[part::SAVED_PER_SECTION]) for part in range(SAVED_PER_SECTION)]
    return [output, *saved]


@_forward_op.register_fake
def _(
    save: bool, x: Tensor, branch_scales: Tensor | None, weights: list[Tensor], *values: Any
) -> list[Tensor]:
    settings = BlockSettings(*values)
    tokens, channels = x.shape[0] * x.shape[1] * x.shape[2], x.shape[3]
    named = BlockWeights(*weights)

    def matrix(width: int, dtype: torch.dtype, is_kept: bool = True) -> Tensor:
        return x.new_empty(tokens, width, dtype=dtype) if is_kept else x.new_empty(tokens, 0)

    saved = [
        matrix(3 * channels, settings.dtype, settings.keeps_projections),
        matrix(channels, x.dtype, settings.keeps_projections),
        matrix(channels, settings.dtype),
        matrix(0 if settings.tile_tokens else named.position_table.shape[1], torch.float32),
        matrix(named.fc1_weight.shape[0], settings.dtype, settings.keeps_hidden),
    ]
    return [x.new_empty(x.shape), *(saved if save else [])]


@torch.library.custom_op(
    "swin_mm::block_backward",
    mutates_args=(),
    schema=f"(Tensor grad, Tensor[] saved, {_PASS_SCHEMA}) -> Tensor[]",
)
def _backward_op(
    grad: Tensor,
    saved: list[Tensor],
    x: Tensor,
    branch_scales: Tensor | None,
    weights: list[Tensor],
    *values: Any,
) -> list[Tensor]:
    with _setting_for(x, settings := BlockSettings(*values)):
        block = BlockPass(x, branch_scales, BlockWeights(*weights), settings)
        counts = [section.token_count for section in block.sections]
        by_section = zip(*(matrix.split(counts) for matrix in saved), strict=True)
        grad_x, *grads = block.backward([*chain(*by_section)], grad)
    # Copies, since an operator's results may not share memory.
    pairs = zip(weights, grads, strict=True)
    return [grad_x, *(weight.new_empty(weight.shape).copy_(found) for weight, found in pairs)]


@_backward_op.register_fake
def _(
    grad: Tensor,
    saved: list[Tensor],
    x: Tensor,
    branch_scales: Tensor | None,
    weights: list[Tensor],
    *settings: Any,
) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in (x, *weights)]
