"""Running as one of torchrun's processes."""

import atexit
import os
from typing import Any

import torch
from mmengine.dist import init_dist, is_distributed
from mmengine.model import is_model_wrapper
from torch import nn


# These two are known before the processes have met, which mmengine's are not.
def process_count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1


def is_first_process() -> bool:
    return process_count() == 1 or os.environ["RANK"] == "0"


def join_processes(backend: str = "nccl", **options: object) -> None:
    """mmengine's way in needs a GPU; this one falls back on gloo."""
    if is_distributed():
        return
    if torch.cuda.is_available():
        init_dist("pytorch", backend, **options)
    else:
        torch.distributed.init_process_group("gloo")
    atexit.register(torch.distributed.destroy_process_group)


def unwrapped(model: nn.Module) -> Any:
    return model.module if is_model_wrapper(model) else model
