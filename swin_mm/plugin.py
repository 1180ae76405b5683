"""Importing this module registers everything that the configs name."""

import swin_mm.compat.patches  # isort: skip  (before anything imports mmcv's ops)
import swin_mm.backbone
import swin_mm.det.dataset
import swin_mm.det.metric
import swin_mm.det.roi_extractor
import swin_mm.engine.checkpoints
import swin_mm.engine.optimizer
import swin_mm.engine.scores
import swin_mm.seg.dataset
import swin_mm.seg.metric
import swin_mm.seg.uper_head  # noqa: F401
