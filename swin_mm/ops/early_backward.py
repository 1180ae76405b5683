"""Running a head's backward pass straight after its forward pass.

Nothing follows a loss, so its gradients are known at once but for one factor. Keeping them takes
far less memory than keeping the head's activations, and nothing is computed twice.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from swin_mm.ops.eager import is_eager
from swin_mm.ops.linear import compute_dtype
from swin_mm.ops.recompute import SameBuffers

type Losses = Callable[[Tensor], Sequence[Tensor]]


def early_backward(
    losses_of: Losses, x: Tensor, head: nn.Module, remake_x: Callable[[], Tensor] | None = None
) -> Sequence[Tensor]:
    """`losses_of(x)`: single values, which learn through `x` and `head`'s parameters alone.

    `x` is not kept. Several losses need `remake_x`, in case they are given unequal weights.
    """
    # float16 gradients underflow without the loss scale, which arrives only with backward.
    if not (is_eager() and torch.is_grad_enabled()) or compute_dtype(x) == torch.float16:
        return losses_of(x)
    parameters = [parameter for parameter in head.parameters() if parameter.requires_grad]
    if not parameters:
        return losses_of(x)
    return _EarlyBackward.apply(losses_of, remake_x, head, x, *parameters)


class _EarlyBackward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, losses_of: Losses, remake_x: Any, head: nn.Module, x: Tensor, *parameters: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.autocast = torch.autocast(
            x.device.type,
            torch.get_autocast_dtype(x.device.type),
            enabled=torch.is_autocast_enabled(x.device.type),
        )
        losses, gradients = _differentiate(losses_of, x, parameters, factors=None)
        ctx.losses_of, ctx.head, ctx.parameters = losses_of, head, parameters
        ctx.remake_x = remake_x
        ctx.save_for_backward(*gradients)
        return tuple(loss.detach() for loss in losses)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *factors: Tensor) -> tuple[Tensor | None, ...]:
        gradients, factor = ctx.saved_tensors, factors[0].reshape(())
        if all(factor.equal(other.reshape(())) for other in factors[1:]):
            gradients = gradients[0] * factor, *torch._foreach_mul(gradients[1:], factor)
        else:  # those at hand are the plain sum's
            with ctx.autocast, SameBuffers(ctx.head):
                x = ctx.remake_x()
                _, gradients = _differentiate(ctx.losses_of, x, ctx.parameters, factors)
        return None, None, None, *gradients


def _differentiate(
    losses_of: Losses, x: Tensor, parameters: Sequence[Tensor], factors: Sequence[Tensor] | None
) -> tuple[Sequence[Tensor], list[Tensor]]:
    x = x.detach().requires_grad_()
    with torch.enable_grad():
        losses = losses_of(x)
    with torch.autocast(x.device.type, enabled=False):
        gradients = torch.autograd.grad(losses, [x, *parameters], factors, materialize_grads=True)
    return losses, list(gradients)
