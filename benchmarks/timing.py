"""Timing jobs side by side."""

import platform
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch


def hardware(device: str) -> str:
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    name, cpuinfo = platform.processor(), Path("/proc/cpuinfo")
    if cpuinfo.exists():
        lines = (line.partition(":") for line in cpuinfo.read_text().splitlines())
        facts = {key.strip(): value.strip() for key, _, value in lines}
        name = "{} (family {}, model {})".format(
            *map(facts.get, ("model name", "cpu family", "model"))
        )
    return f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def take_turns(
    jobs: dict[str, Callable[[Any], object]], inputs: Iterable[Any]
) -> dict[str, list[float]]:
    """Each job's seconds on each input. Taking turns, they suffer alike from a busy machine."""
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    for given in inputs:
        for name, job in jobs.items():
            start = _clock()
            job(given)
            seconds[name].append(_clock() - start)
    return seconds


def _clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
