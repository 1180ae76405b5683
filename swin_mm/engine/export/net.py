"""An ONNX graph under construction."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from onnxscript import GraphBuilder, ir
from onnxscript.ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn

from swin_mm.det.global_attention import GlobalAttentionFPN
from swin_mm.errors import UserError

# A tensor in the graph. + - * / work on it, and / rounds integers down.
type Value = Any

FLOAT, INT = ir.DataType.FLOAT, ir.DataType.INT64
_OPSET, _FILE_FORMAT = 20, 9
_MOST_WEIGHT_BYTES = 2_100_000_000  # protobuf's limit is 2 GiB, and the nodes need a little
# Where the classes live that compute what their parents do, by other means.
_STAND_INS = ("swin_mm.", "mmcv.cnn.bricks.wrappers")


class Net:
    """ONNX's operators as methods, such as `net.Relu(x)`. They take numbers and lists too."""

    def __init__(self, model: nn.Module) -> None:
        self._graph = ir.Graph([], [], nodes=[], opset_imports={"": _OPSET}, name="swin_mm")
        self._builder = GraphBuilder(self._graph)
        self._paths = {module: path for path, module in model.named_modules()}

    def __getattr__(self, operator: str) -> Any:
        return getattr(self._builder.op, operator)

    def input(self, name: str, shape: Sequence[int | str]) -> Value:
        return self._builder.input(name, FLOAT, shape)

    def output(self, name: str, value: Value, shape: Sequence[int | str]) -> None:
        value.shape = ir.Shape(shape)
        self._builder.add_output(value, name)

    def constant(self, name: str, tensor: Tensor) -> Value:
        if name not in self._graph.initializers:  # the RPN uses its weights at every level
            self._builder.initializer(ir.tensor(tensor.detach().numpy()), name)
        return self._graph.initializers[name]

    def weight(self, module: nn.Module, name: str, tensor: Tensor | None = None) -> Value:
        """`module`'s tensor of that name, if it has one, or `tensor` in its place."""
        tensor = getattr(module, name) if tensor is None else tensor
        return None if tensor is None else self.constant(f"{self._paths[module]}.{name}", tensor)

    def length(self, x: Value, axis: int = 0) -> Value:
        return self.Gather(self.Shape(x), axis)

    def size(self, x: Value) -> tuple[Value, Value]:
        """An NCHW map's height and width."""
        return self.length(x, 2), self.length(x, 3)

    def count_to(self, end: Value) -> Value:
        return self.Range(0, end, 1)

    def vector(self, *integers: Value) -> Value:
        parts = [[n] if isinstance(n, int) else self.Unsqueeze(n, [0]) for n in integers]
        return self.Concat(*parts, axis=0)

    def indices_where(self, condition: Value) -> Value:
        return self.Squeeze(self.NonZero(condition), [0])

    def as_float(self, x: Value) -> Value:
        return self.Cast(x, to=FLOAT)

    def require(self, module: Any, *kinds: type) -> None:
        if stock_type(module) not in kinds:
            known = " or ".join(kind.__name__ for kind in kinds)
            self.refuse(module, f"is {type(module).__name__}, and export needs {known}")

    def refuse(self, module: Any, reason: str) -> NoReturn:
        path = self._paths.get(module)
        subject = "a part of the model" if path is None else f"model.{path}".rstrip(".")
        way_out = "" if "model.backbone" in subject else " --backbone-only exports the backbone."
        raise UserError(f"{subject} {reason}.{way_out}")

    def serialise(self, metadata: dict[str, str]) -> bytes:
        weights = self._graph.initializers.values()
        if sum(w.const_value.nbytes for w in weights if w.const_value) > _MOST_WEIGHT_BYTES:
            raise UserError(f"its weights are over ONNX's limit of {_MOST_WEIGHT_BYTES / 1e9} GB")
        model = ir.Model(
            self._graph, ir_version=_FILE_FORMAT, producer_name="swin_mm", metadata_props=metadata
        )
        ClearMetadataAndDocStringPass()(model)
        proto = ir.to_proto(model)
        del proto.graph.value_info[:]  # inferred node by node, so unrelated axes share names
        return proto.SerializeToString()


@contextmanager
def building(model: nn.Module) -> Iterator[Net]:
    net = Net(model)
    previous = ir.set_value_magic_handler(net)
    try:
        yield net
    finally:
        ir.set_value_magic_handler(previous)


def stock_type(module: object) -> type:
    """The class whose results `module` gives: its own, unless it is only a faster subclass."""
    if isinstance(module, GlobalAttentionFPN):
        return GlobalAttentionFPN
    return next(kind for kind in type(module).__mro__ if not kind.__module__.startswith(_STAND_INS))
