"""Importing this module registers everything that the configs name."""

import pkgutil
from importlib import import_module

import swin_mm.compat.patches  # isort: skip  (before anything imports mmcv's ops)
import swin_mm.backbone
import swin_mm.det
import swin_mm.engine.checkpoints
import swin_mm.engine.loop
import swin_mm.engine.optimizer
import swin_mm.engine.plot
import swin_mm.engine.scores
import swin_mm.layers
import swin_mm.seg

for _package in (swin_mm.det, swin_mm.seg):
    for _module in pkgutil.iter_modules(_package.__path__):
        import_module(f"{_package.__name__}.{_module.name}")
