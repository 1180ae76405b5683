"""A whole run on drawn scenes, small enough for two CPU cores."""

from itertools import count
from pathlib import Path
from typing import Any

from swin_mm.data.scenes import draw_dataset
from swin_mm.engine.checkpoints import LAST
from swin_mm.engine.config import WORK_DIR_CONFIG
from swin_mm.engine.testing import score_checkpoint
from swin_mm.engine.training import TrainOptions, train

_WIDTH = 64
# The whole Swin-T, under narrower heads with fewer proposals and smaller anchors.
_SMALL_HEADS: dict[str, Any] = {
    "neck": {"out_channels": _WIDTH},
    "rpn_head": {
        "in_channels": _WIDTH,
        "feat_channels": _WIDTH,
        "anchor_generator": {"scales": [4]},
    },
    "roi_head": {
        "bbox_roi_extractor": {"out_channels": _WIDTH},
        "bbox_head": {"in_channels": _WIDTH, "fc_out_channels": 256},
        "mask_roi_extractor": {"out_channels": _WIDTH},
        "mask_head": {"in_channels": _WIDTH, "conv_out_channels": _WIDTH, "num_convs": 2},
    },
    "train_cfg": {
        "rpn_proposal": {"nms_pre": 200, "max_per_img": 100},
        "rcnn": {"sampler": {"num": 48}},
    },
    "test_cfg": {"rpn": {"nms_pre": 100, "max_per_img": 50}, "rcnn": {"max_per_img": 20}},
}


def run_demo(steps: int = 300, train_images: int = 300, val_images: int = 24) -> dict[str, float]:
    """Fine-tune Mask R-CNN in a new folder under the current one, and score it on unseen scenes."""
    names = (f"swin_mm_demo{f'_{number}' if number > 1 else ''}" for number in count(1))
    work_dir = next(path for path in map(Path, names) if not path.exists())
    draw_dataset(work_dir / "scenes", train_images, val_images)
    options = TrainOptions(
        data=work_dir / "scenes",
        work_dir=work_dir,
        batch_size=4,
        lr=3e-4,
        iters=steps,
        image_size=213,  # the recipe's short side is then 128, like the scenes'
        seed=0,
        cfg_options={
            "model": _SMALL_HEADS,
            "train_dataloader.batch_size": 4,
            "train_cfg.val_interval": 100,
            "default_hooks.checkpoint.interval": 100,
            **{f"{stage}_dataloader.num_workers": 0 for stage in ("train", "val", "test")},
        },
    )
    train("mask_rcnn_swin_t_coco", options)
    return score_checkpoint(
        work_dir / WORK_DIR_CONFIG,
        work_dir / LAST,
        work_dir=work_dir,
        show_dir=work_dir / "pictures",
    )
