"""Reading the `torch.save` files that `weights_only=True` refuses, without running their code.

Those are files that hold Python objects beside their tensors, as mmengine's and Microsoft's do,
and files from before torch 1.6. Nothing that a file names is ever imported or called: tensors are
rebuilt here, and every other object becomes an `Inert`.
"""

import pickle
import re
import zipfile
from io import BufferedIOBase
from pathlib import Path
from typing import IO, Any, cast

import torch
from torch import Tensor

# These would be as harmless as any other name. But no training code saves them, so whoever has
# such a file should be told. Protocol 2 writes Python 2's names.
_COMMANDS = re.compile(
    r"(os|posix|nt|sys|subprocess|commands|shutil|runpy|importlib)\..*"
    r"|(builtins|__builtin__)\.(eval|exec|compile|open|__import__)"
)


class RunsCodeError(Exception):
    """The file names a function whose only use there is to run a program."""


class Inert(dict[Any, Any]):
    """Stands in for any class or function, and for what it returns. Keeps a mapping's items."""

    __slots__ = ()
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *args: Any) -> None:
        if len(args) == 1 and isinstance(args[0], dict):  # ConfigDict and Counter
            self.update(args[0])

    def __call__(self, *args: Any) -> "Inert":
        return Inert()

    def extend(self, items: Any) -> None:
        """How a pickle fills a deque, or a subclass of list."""

    def __setstate__(self, state: Any) -> None:
        """After `torch.save(model)`, each module becomes its own state dict."""
        if isinstance(state, dict) and "_modules" in state:
            derived = state.get("_non_persistent_buffers_set", ())
            self.update(state["_parameters"])
            self.update(item for item in state["_buffers"].items() if item[0] not in derived)
            for name, child in state["_modules"].items():
                self.update({f"{name}.{key}": value for key, value in (child or {}).items()})


class _Unpickler(pickle.Unpickler):
    """Leaves `storages` unfilled, since their bytes follow the pickle."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="utf-8")
        self.storages: dict[str, Tensor] = {}

    def find_class(self, module: str, name: str) -> Any:
        if _COMMANDS.fullmatch(f"{module}.{name}"):
            raise RunsCodeError(f"{module}.{name}")
        # A pickle can set attributes on what it is given, so each function is a new one.
        match module, name:
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda data, at, size, stride, *_: torch.as_strided(data, size, stride, at)
            case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return lambda tensor, *_: tensor
            case "builtins" | "__builtin__", "set":
                return lambda items=(): set(items)
            case "torch", _ if name.endswith("Storage"):
                return torch.serialization.StorageType(name).dtype
        return Inert

    def persistent_load(self, saved_id: Any) -> Any:
        if saved_id[0] == "module":  # the old format stores a module's class with its source
            return Inert
        _, dtype, key, _device, length = saved_id[:5]
        if key not in self.storages:
            self.storages[key] = torch.empty(length, dtype=dtype, device="cpu")
        return self.storages[key]


def read_zip(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        folder = archive.namelist()[0].partition("/")[0]
        with archive.open(f"{folder}/data.pkl") as file:
            unpickler = _Unpickler(file)
            contents = unpickler.load()
        for key, storage in unpickler.storages.items():
            with archive.open(f"{folder}/data/{key}") as file:
                _fill(storage, file)
    return contents


def read_legacy(path: Path) -> Any:
    """Five pickles in a row, then each storage's length and bytes."""
    with path.open("rb") as file:
        for _ in ("magic number", "version", "system"):
            _Unpickler(file).load()
        unpickler = _Unpickler(file)
        contents = unpickler.load()
        keys = _Unpickler(file).load()
        if set(keys) != unpickler.storages.keys():
            raise pickle.UnpicklingError("its list of storages does not match its tensors")
        for key in keys:
            if len(file.read(8)) < 8:  # an empty storage has no other bytes to miss
                raise EOFError
            _fill(unpickler.storages[key], file)
    return contents


def _fill(storage: Tensor, file: IO[bytes]) -> None:
    buffer = storage.view(torch.uint8).numpy().data
    if cast(BufferedIOBase, file).readinto(buffer) != storage.nbytes:
        raise EOFError
