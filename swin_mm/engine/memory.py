"""What to do about running out of memory."""

import re
from contextlib import suppress
from pathlib import Path

from mmengine.config import Config

from swin_mm.engine.checkpoints import LAST
from swin_mm.engine.fit_heads import predicts_masks
from swin_mm.engine.fit_image_size import current_size
from swin_mm.errors import UserError

# The CPU's allocators share no exception type, and a data worker's errors arrive as text.
_NO_MEMORY = re.compile(
    r"out of memory|(can't|cannot) allocate memory|(not enough|insufficient) memory|bad_alloc"
    r"|MemoryError|ALLOC_FAILED|killed by signal: (Killed|Bus error)|shared memory",
    re.IGNORECASE,
)


def is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, UserError):  # it may quote any name
        return False
    return bool(_NO_MEMORY.search(f"{type(error).__name__}: {error}"))


def memory_advice(error: Exception, cfg: Config, stage: str) -> str:
    """The flags that cut the memory of `stage` ('train', 'val' or 'test'), the harmless first."""
    loader = cfg[f"{stage}_dataloader"]
    options = []
    may_have_workers = loader.get("num_workers", stage == "train")  # the loop chooses a number
    if may_have_workers and re.search("worker|shared memory", str(error)):
        options.append(f"{stage}_dataloader.num_workers=0")
    if loader.get("batch_size", 1) > 1:
        options.append(f"{stage}_dataloader.batch_size={loader.batch_size // 2}")
    if stage == "train" and not cfg.model.backbone.get("with_cp"):
        options.append("model.backbone.with_cp=True")

    cause = str(error).partition("\n")[0] or type(error).__name__
    lines = [f"Out of memory while {'training' if stage == 'train' else 'scoring'}: {cause}"]
    resume = "--resume " if stage != "test" and Path(cfg.work_dir, LAST).exists() else ""
    if options:
        lines.append(f"To do the same in less, add: {resume}--cfg-options {' '.join(options)}")
    most_objects = (cfg.model.get("test_cfg") or {}).get("rcnn", {}).get("max_per_img")
    if stage != "train" and most_objects and predicts_masks(cfg):
        lines.append(
            "Each mask is as large as its image. To find fewer objects, add: "
            f"{resume}--cfg-options model.test_cfg.rcnn.max_per_img={max(most_objects // 2, 1)}"
        )
    if stage != "test":
        with suppress(UserError):  # a pipeline without sizes
            size = max(round(current_size(cfg) * 0.7), 32)
            lines.append(f"To halve the pixels, add: {resume}--image-size {size}")
    return "\n  ".join(lines)
