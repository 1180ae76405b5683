"""The Swin Transformer for OpenMMLab.

Every Python process in the environment imports this file at start-up, so it must stay light.
"""

from swin_mm.compat import supply_mmcv_ops

TYPE_CHECKING = False  # importing typing would cost milliseconds
if TYPE_CHECKING:
    from swin_mm.api import load, train
    from swin_mm.backbone import SwinBackbone
    from swin_mm.engine.predictions import Detections, LabelMap
    from swin_mm.engine.predictor import Predictor
    from swin_mm.errors import UserError

__all__ = ["Detections", "LabelMap", "Predictor", "SwinBackbone", "UserError", "load", "train"]

_HOMES = {
    "Detections": "engine.predictions",
    "LabelMap": "engine.predictions",
    "Predictor": "engine.predictor",
    "SwinBackbone": "backbone",
    "UserError": "errors",
    "load": "api",
    "train": "api",
}

supply_mmcv_ops()  # a checkout that was never installed has no start-up file


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'swin_mm' has no attribute {name!r}")
    from importlib import import_module

    import_module("swin_mm.compat.patches")
    return getattr(import_module(f"swin_mm.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
