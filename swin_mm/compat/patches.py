"""Repairs to OpenMMLab, applied on import. None changes a model's results."""

import warnings
from importlib import resources
from importlib.metadata import distributions
from importlib.util import find_spec
from types import SimpleNamespace

from mmengine.config import config
from mmengine.config.utils import MODULE2PACKAGE
from mmengine.utils.dl_utils import misc


def warn_of_mixed_mmcv() -> None:
    """mmcv and mmcv-lite own the same folder, and pip lets one overwrite half of the other."""
    compiled, lite = (next(iter(distributions(name=name)), None) for name in ("mmcv", "mmcv-lite"))
    if compiled and lite and compiled.version != lite.version:
        warnings.warn(
            f"mmcv {compiled.version} and mmcv-lite {lite.version} have overwritten each other's "
            "files. To repair: pip uninstall -y mmcv mmcv-lite && pip install mmcv-lite==2.1.0",
            stacklevel=2,
        )


warn_of_mixed_mmcv()

# Python 3.14 removed pkgutil.find_loader, which mmcv_full_available() calls in every training run.
# Other modules hold that function by name, so replace what it calls.
misc.pkgutil = SimpleNamespace(find_loader=find_spec)

# A base such as "mmdet::dino/…" is found through pkg_resources, which setuptools has dropped.
_MODULES = {package: module for module, package in MODULE2PACKAGE.items()}
config.get_installed_path = lambda package: str(resources.files(_MODULES.get(package, package)))
config.is_installed = lambda package: find_spec(_MODULES[package]) is not None
