"""Opening weight files by their contents, without running any code that they hold."""

import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from swin_mm.errors import UserError
from swin_mm.weights.downloads import fetch, is_url
from swin_mm.weights.pickles import RunsCodeError, read_legacy, read_zip

_ZIP = b"PK\x03\x04"
_SAFETENSORS = re.compile(rb".{4}\0{4}\{", re.DOTALL)  # the header's length, then its JSON
_LEGACY_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
_MARKUP = re.compile(rb"(\xef\xbb\xbf)?\s*<")
_LFS_POINTER = b"version https://git-lfs"
# How pickle and safetensors say that the bytes ran out.
_CUT_SHORT = re.compile(r"truncated|incomplete metadata|invalid header length", re.IGNORECASE)
_WRAPPERS = ("state_dict", "model", "model_state_dict")
_WRAPPER_MODULES = re.compile(r"^(module\.|_orig_mod\.)+")  # DDP's and torch.compile's


class _UnreadableError(Exception):
    """What is wrong with a file, as the rest of a sentence about it."""


def read_checkpoint(source: str | Path) -> dict[str, Any]:
    """The contents of a `torch.save` or safetensors file, on the CPU, whatever it is called."""
    path = fetch(source)
    if not path.is_file():
        raise UserError(f"{source}: there is no such checkpoint file")
    try:
        return _read(path)
    except Exception as error:  # a damaged file fails in whichever parser meets the damage
        if is_url(source):  # or the cache would answer every later try with the same bad file
            path.unlink(missing_ok=True)
        raise UserError(f"{source} {_explain(error)}") from error


def _read(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        start = file.read(1024)
    if _SAFETENSORS.match(start):
        contents = safetensors.torch.load_file(path)
    elif start.startswith(_ZIP):
        contents = _read_zip(path)
    elif _LEGACY_MAGIC in start[:32]:
        contents = read_legacy(path)
    else:
        raise _UnreadableError(_what_else(start))
    if not isinstance(contents, dict):
        raise _UnreadableError(f"holds a {type(contents).__name__}, not named weights")
    return dict(contents)


def _read_zip(path: Path) -> Any:
    if not zipfile.is_zipfile(path):  # a zip file's index is at its end
        raise EOFError
    with zipfile.ZipFile(path) as archive:
        names = {name.partition("/")[2] for name in archive.namelist()}
    if "data.pkl" not in names:
        raise _UnreadableError("is a zip archive, not a checkpoint. Unpack it first.")
    if "constants.pkl" in names:
        raise _UnreadableError("is a TorchScript program. Save its state_dict() instead.")
    try:
        with path.open("rb") as file:  # given a path, torch would go by its suffix
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        return read_zip(path)


def _what_else(start: bytes) -> str:
    if not start:
        return "is empty. Download or copy it again."
    if _MARKUP.match(start):
        return (
            "is a web page, not a checkpoint. Its link led to a preview, sign-in or error page: "
            "use the link to the file itself."
        )
    if start.startswith(_LFS_POINTER):
        return "is a Git LFS pointer, not the weights. Run `git lfs pull` in its repository."
    return f"is neither a torch.save nor a safetensors file: it begins {start[:40]!r}"


def _explain(error: Exception) -> str:
    if isinstance(error, _UnreadableError):
        return str(error)
    if isinstance(error, RunsCodeError):
        return f"calls {error}, so it could run code in other programs. It was not opened."
    if isinstance(error, OSError) and error.filename:
        return f"cannot be read: {error.strerror}"
    if isinstance(error, EOFError) or _CUT_SHORT.search(str(error)):
        return "is truncated: its download or copy did not finish. Fetch it again."
    return f"is damaged: {error}"


def weights_of(checkpoint: dict[str, Any]) -> dict[str, Tensor]:
    """The model's tensors, out of whatever the training code wrapped them in."""
    wrapped = (checkpoint.get(name) for name in _WRAPPERS)
    if weights := next(filter(None, map(_tensors, wrapped)), None):
        return weights
    # Any other wrapper, such as 'teacher', becomes a prefix.
    weights = _tensors(checkpoint)
    for name, part in checkpoint.items():
        weights |= {f"{name}.{key}": value for key, value in _tensors(part).items()}
    return weights


def _tensors(part: object) -> dict[str, Tensor]:
    if not isinstance(part, dict):
        return {}
    return {
        _WRAPPER_MODULES.sub("", key): value
        for key, value in part.items()
        if isinstance(key, str) and isinstance(value, Tensor)
    }
