"""The `Layers` of a `BlockPass`, in PyTorch."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from swin_mm.ops.block_spec import BlockSettings, BlockWeights
from swin_mm.ops.linear import input_gradient, linear, linear_gelu, weight_gradient
from swin_mm.ops.windows import position_bias, relative_position_index


@functools.lru_cache(maxsize=8)
@torch.inference_mode(False)
def _position_index(window: int, device: torch.device) -> Tensor:
    with device:
        return relative_position_index(window)


class TorchLayers:
    def __init__(self, weights: BlockWeights, settings: BlockSettings) -> None:
        self.table, self.dtype, self.eps = weights.position_table, settings.dtype, settings.norm_eps
        named = weights._asdict()
        # Norms keep their own precision, as under autocast.
        self.norms = {
            layer: (named[f"{layer}_weight"], named[f"{layer}_bias"])
            for layer in ("norm1", "norm2")
        }
        self.linears = {
            layer: (named[f"{layer}_weight"].to(self.dtype), named[f"{layer}_bias"].to(self.dtype))
            for layer in ("qkv", "proj", "fc1", "fc2")
        }
        self.index = _position_index(settings.window, self.table.device)
        self.position_bias = position_bias(self.table, self.index)
        self.padding = self.linears["qkv"][1]
        self.grads: dict[str, Tensor] = {}

    def norm(self, layer: str, x: Tensor) -> Tensor:
        normed, *self._statistics = torch.native_layer_norm(
            self._readable(layer, x), x.shape[1:], *self.norms[layer], self.eps
        )
        return normed.to(self.dtype)

    def qkv(self, x: Tensor) -> Tensor:
        return linear(x, *self.linears["qkv"])

    def expand(self, x: Tensor, keep_hidden: bool) -> tuple[Tensor, Tensor | None]:
        if not keep_hidden:
            return linear_gelu(x, *self.linears["fc1"]), None
        hidden = linear(x, *self.linears["fc1"])
        return F.gelu(hidden), hidden

    def add_linear(self, layer: str, x: Tensor, residual: Tensor, factors: Tensor | None) -> Tensor:
        branch = linear(x, *self.linears[layer])
        total = branch if branch.dtype == residual.dtype else torch.empty_like(residual)
        if factors is None:
            return torch.add(residual, branch, out=total)
        return torch.addcmul(residual, branch, factors[:, None].to(residual.dtype), out=total)

    def norm_backward(self, layer: str, x: Tensor, grad: Tensor, residual: Tensor) -> Tensor:
        x = self._readable(layer, x)
        grad, *of_weights = torch.ops.aten.native_layer_norm_backward(
            grad.to(x.dtype), x, x.shape[1:], *self._statistics, *self.norms[layer], [True] * 3
        )
        self._accumulate(layer, *of_weights)
        return grad.add_(residual).to(residual.dtype)

    def linear_backward(
        self, layer: str, x: Tensor, grad: Tensor, of_bias: Tensor | None = None
    ) -> Tensor:
        self._accumulate(
            layer, weight_gradient(grad, x), grad.sum(0) if of_bias is None else of_bias
        )
        return input_gradient(grad, self.linears[layer][0])

    def contract_backward(self, normed: Tensor, hidden: Tensor, grad: Tensor) -> Tensor:
        if not hidden.shape[1]:
            hidden = linear(normed, *self.linears["fc1"])
        grad = self.linear_backward("fc2", F.gelu(hidden), grad)
        return torch.ops.aten.gelu_backward.grad_input(grad, hidden, grad_input=grad)

    def qkv_backward(
        self, x: Tensor, grad: Tensor, grad_attended: Tensor, grad_position_bias: Tensor
    ) -> Tensor:
        self._add("position_table", grad_position_bias)
        of_queries = grad[:, : x.shape[1]].sum(0)
        of_bias = torch.cat([of_queries, torch.zeros_like(of_queries), grad_attended.sum(0)])
        return self.linear_backward("qkv", x, grad, of_bias)

    def gradients(self) -> list[Tensor]:
        of_pairs = self.grads["position_table"].flatten(1).T
        of_table = of_pairs.new_zeros(self.table.shape).index_add_(
            0, self.index.flatten(), of_pairs
        )
        return list(BlockWeights(**self.grads | {"position_table": of_table}))

    def _readable(self, layer: str, x: Tensor) -> Tensor:
        """Only the CPU's norm takes half-precision tokens with float32 weights."""
        return x if x.is_cpu else x.to(self.norms[layer][0].dtype)

    def _accumulate(self, layer: str, of_weight: Tensor, of_bias: Tensor) -> None:
        self._add(f"{layer}_weight", of_weight)
        self._add(f"{layer}_bias", of_bias)

    def _add(self, name: str, grad: Tensor) -> None:
        if name in self.grads:
            self.grads[name] += grad
        else:  # half precision would lose the later sections' shares
            self.grads[name] = grad.to(torch.promote_types(grad.dtype, torch.float32))
