"""Finding the local file that a path, a URL or a hub name stands for."""

import hashlib
from pathlib import Path
from urllib.parse import urlsplit

import torch

from swin_mm.errors import UserError

# Where timm and transformers put a model's weights, in a hub repository or a folder.
_FILE_NAMES = ("model.safetensors", "pytorch_model.bin")


def is_url(source: str | Path) -> bool:
    return str(source).startswith(("http://", "https://"))


def fetch(source: str | Path) -> Path:
    """The file for a path, a folder, a URL or `hf://OWNER/NAME[/FILE]`. Downloads are cached."""
    source = str(source)
    try:
        if source.startswith("hf://"):
            return _download_from_hub(source.removeprefix("hf://"))
        if is_url(source):
            return _download(source)
    except Exception as error:  # the HTTP libraries share no narrower base class
        raise UserError(
            f"Could not download {source}: {error}\nOn a machine with no network, copy the file "
            "there and give its path, as in --cfg-options model.backbone.init_cfg.checkpoint=FILE"
        ) from error
    path = Path(source).expanduser()
    return next((path / name for name in _FILE_NAMES if (path / name).is_file()), path)


def _download_from_hub(address: str) -> Path:
    from huggingface_hub import errors, hf_hub_download  # slow to import

    parts = address.strip("/").split("/")
    repository, name = "/".join(parts[:2]), "/".join(parts[2:])
    try:
        return Path(hf_hub_download(repository, name or _FILE_NAMES[0]))
    except errors.EntryNotFoundError:
        if name:
            raise
        return Path(hf_hub_download(repository, _FILE_NAMES[1]))


def _download(url: str) -> Path:
    # Many files are called model.pth, so the name alone cannot key the cache.
    digest = hashlib.sha256(url.encode()).hexdigest()[:16]
    path = Path(torch.hub.get_dir(), "checkpoints", f"{digest}-{Path(urlsplit(url).path).name}")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(url, str(path))
    return path
