"""Fetching and opening weight files, without running any code that they hold."""

import hashlib
import pickle
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import safetensors.torch
import torch
from torch import Tensor

from swin_mm.errors import UserError


def fetch(source: str | Path) -> Path:
    """The local file for a path, a URL or `hf://OWNER/NAME`. Downloads are cached."""
    source = str(source)
    try:
        if source.startswith("hf://"):
            from huggingface_hub import hf_hub_download  # slow to import

            return Path(hf_hub_download(source.removeprefix("hf://"), "model.safetensors"))
        if source.startswith(("http://", "https://")):
            return _download(source)
    except Exception as error:  # the HTTP libraries share no narrower base class
        raise UserError(
            f"Could not download {source}: {error}\nOn a machine with no network, copy the file "
            "there and give its path, as in --cfg-options model.backbone.init_cfg.checkpoint=FILE"
        ) from error
    return Path(source).expanduser()


def _download(url: str) -> Path:
    # Many files are called model.pth, so the name alone cannot key the cache.
    digest = hashlib.sha256(url.encode()).hexdigest()[:16]
    path = Path(torch.hub.get_dir(), "checkpoints", f"{digest}-{Path(urlsplit(url).path).name}")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(url, str(path))
    return path


def read_checkpoint(path: Path) -> dict[str, Any]:
    """The contents of a `.pth` or `.safetensors` file, on the CPU."""
    if not path.is_file():
        raise UserError(f"{path}: there is no such checkpoint file")
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        contents = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} is not a checkpoint of plain tensors and data. It was not opened, since "
            "loading other Python objects could run code."
        ) from error
    except Exception as error:  # a damaged file fails in whichever parser meets the damage
        raise UserError(f"{path} is damaged or is not a checkpoint: {error}") from error
    if not isinstance(contents, dict):
        raise UserError(f"{path} holds a {type(contents).__name__}, not named weights")
    return contents


def weights_of(checkpoint: dict[str, Any]) -> dict[str, Tensor]:
    """The model's tensors, out of whatever the training code wrapped them in."""
    for wrapper in ("state_dict", "model"):
        if isinstance(checkpoint.get(wrapper), dict):
            return weights_of(checkpoint[wrapper])
    return {
        str(key).removeprefix("module."): value
        for key, value in checkpoint.items()
        if isinstance(value, Tensor)
    }
