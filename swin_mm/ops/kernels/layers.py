"""The `Layers` of a `BlockPass`, in Triton. The whole grid is its one section."""

from torch import Tensor

from swin_mm.ops.block_spec import BlockSettings, BlockWeights
from swin_mm.ops.kernels import norm
from swin_mm.ops.kernels.attention import WholeGrid, window_slots
from swin_mm.ops.kernels.matmul import gelu_backward, linear
from swin_mm.ops.kernels.prepare import prepare, table_gradient
from swin_mm.ops.kernels.weight_gradients import weight_gradients

__all__ = ["TritonLayers", "WholeGrid"]

_LINEARS = ("qkv", "proj", "fc1", "fc2")


class TritonLayers:
    def __init__(self, weights: BlockWeights, settings: BlockSettings) -> None:
        gain1, bias1, gain2, bias2, table, *linears = map(Tensor.contiguous, weights)
        self.window, self.dtype, self.eps = settings.window, settings.dtype, settings.norm_eps
        self.norms = {"norm1": (gain1, bias1), "norm2": (gain2, bias2)}
        self.position_bias, (*matrices, self.padding) = prepare(
            table, linears[:5], self.window, window_slots(self.window), self.dtype
        )
        self.matrices = dict(zip(_LINEARS, matrices, strict=True))
        self.biases = dict(zip(_LINEARS, linears[4:], strict=True))
        self.kept: dict[str, tuple[Tensor, ...]] = {}

    def norm(self, layer: str, x: Tensor) -> Tensor:
        return norm.forward(x, *self.norms[layer], self.eps, self.dtype)

    def qkv(self, x: Tensor) -> Tensor:
        return linear(x, self.matrices["qkv"], self.biases["qkv"])

    def expand(self, x: Tensor, keep_hidden: bool) -> tuple[Tensor, None]:
        return linear(x, self.matrices["fc1"], self.biases["fc1"], gelu=True), None

    def add_linear(self, layer: str, x: Tensor, residual: Tensor, factors: Tensor | None) -> Tensor:
        return linear(x, self.matrices[layer], self.biases[layer], False, residual, factors)

    def norm_backward(self, layer: str, x: Tensor, grad: Tensor, residual: Tensor) -> Tensor:
        grad, self.kept[layer] = norm.backward(x, self.norms[layer][0], self.eps, grad, residual)
        return grad

    def linear_backward(self, layer: str, x: Tensor, grad: Tensor) -> Tensor:
        self.kept[layer] = (x, grad)
        return linear(grad, self.matrices[layer], None)

    def contract_backward(self, normed: Tensor, hidden: Tensor, grad: Tensor) -> Tensor:
        activated, grad_hidden = gelu_backward(
            normed, self.matrices["fc1"], self.biases["fc1"], self.matrices["fc2"], grad
        )
        self.kept["fc2"] = (activated, grad)
        return grad_hidden

    def qkv_backward(
        self, x: Tensor, grad: Tensor, grad_attended: Tensor, grad_position_bias: Tensor
    ) -> Tensor:
        self.kept["attention"] = (grad_attended, grad_position_bias)
        return self.linear_backward("qkv", x, grad)

    def gradients(self) -> list[Tensor]:
        kept = self.kept
        grad_attended, grad_position_bias = kept["attention"]
        operands = [matrix for layer in _LINEARS for matrix in kept[layer]]
        return [
            *kept["norm1"],
            *kept["norm2"],
            table_gradient(grad_position_bias, self.window),
            *weight_gradients(operands, grad_attended),
        ]
