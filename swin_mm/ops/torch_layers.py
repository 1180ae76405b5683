"""The `Layers` of a `BlockPass`, in PyTorch."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from swin_mm.ops.block_spec import BlockSettings, BlockWeights
from swin_mm.ops.linear import Linear, add_share, at_least_fp32, weight_gradient
from swin_mm.ops.windows import position_bias, relative_position_index


@functools.lru_cache(maxsize=8)
@torch.inference_mode(False)
def _position_index(window: int, device: torch.device) -> Tensor:
    with device:
        return relative_position_index(window)


class TorchLayers:
    def __init__(self, weights: BlockWeights, settings: BlockSettings) -> None:
        self.table, self.dtype, self.eps = weights.position_table, settings.dtype, settings.norm_eps
        named = self.weights = weights._asdict()
        # Norms keep their own precision, as under autocast.
        self.norms = {
            layer: (named[f"{layer}_weight"], named[f"{layer}_bias"])
            for layer in ("norm1", "norm2")
        }
        self.linears = {
            layer: Linear(*(named[f"{layer}_{part}"].to(self.dtype) for part in ("weight", "bias")))
            for layer in ("qkv", "proj", "fc1", "fc2")
        }
        self.index = _position_index(settings.window, self.table.device)
        self.position_bias = position_bias(self.table, self.index)
        self.padding = weights.qkv_bias.to(self.dtype)
        self.grads: dict[str, Tensor] = {}

    def norm(self, layer: str, x: Tensor) -> Tensor:
        normed, *self._statistics = torch.native_layer_norm(
            self._readable(layer, x), x.shape[1:], *self.norms[layer], self.eps
        )
        return normed.to(self.dtype)

    def qkv(self, x: Tensor) -> Tensor:
        return self.linears["qkv"](x)

    def expand(self, x: Tensor, keep_hidden: bool) -> tuple[Tensor, Tensor | None]:
        if not keep_hidden:
            return self.linears["fc1"](x, gelu=True), None
        hidden = self.linears["fc1"](x)
        return F.gelu(hidden), hidden

    def add_linear(self, layer: str, x: Tensor, residual: Tensor, factors: Tensor | None) -> Tensor:
        branch = self.linears[layer](x)
        total = branch if branch.dtype == residual.dtype else torch.empty_like(residual)
        if factors is None:
            return torch.add(residual, branch, out=total)
        return torch.addcmul(residual, branch, factors[:, None].to(residual.dtype), out=total)

    def norm_backward(self, layer: str, x: Tensor, grad: Tensor, residual: Tensor) -> Tensor:
        x = self._readable(layer, x)
        grad, of_weight, of_bias = torch.ops.aten.native_layer_norm_backward(
            grad.to(x.dtype), x, x.shape[1:], *self._statistics, *self.norms[layer], [True] * 3
        )
        self._add(f"{layer}_weight", of_weight)
        self._add(f"{layer}_bias", of_bias)
        return grad.add_(residual).to(residual.dtype)

    def linear_backward(
        self, layer: str, x: Tensor, grad: Tensor, of_bias: Tensor | None = None
    ) -> Tensor:
        name = f"{layer}_weight"
        self.grads[name] = weight_gradient(grad, x, self.grads.get(name))
        self._add(f"{layer}_bias", grad.sum(0) if of_bias is None else of_bias)
        return self.linears[layer].input_gradient(grad)

    def contract_backward(self, normed: Tensor, hidden: Tensor, grad: Tensor) -> Tensor:
        if not hidden.shape[1]:
            hidden = self.linears["fc1"](normed)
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
        grads = self.grads
        if "position_table" in grads:
            of_pairs = grads["position_table"].flatten(1).T.to(at_least_fp32(self.table.dtype))
            of_table = of_pairs.new_zeros(self.table.shape)
            grads["position_table"] = of_table.index_add_(0, self.index.flatten(), of_pairs)
        # A branch that every image skipped still owes zeros to DDP and to the optimizer's averages.
        return [
            grads[name] if name in grads else torch.zeros_like(weight)
            for name, weight in self.weights.items()
        ]

    def _readable(self, layer: str, x: Tensor) -> Tensor:
        """Only the CPU's norm takes half-precision tokens with float32 weights."""
        return x if x.is_cpu else x.to(self.norms[layer][0].dtype)

    def _add(self, name: str, grad: Tensor) -> None:
        self.grads[name] = add_share(self.grads.get(name), grad)
