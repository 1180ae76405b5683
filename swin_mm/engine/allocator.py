"""Sparing the CPU the page faults of fresh memory.

glibc takes every block over 32 MB from the kernel and hands it straight back, so each large tensor
pays for a fault and a cleared page every 4 kB.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

from mmengine.device import get_device

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # from malloc.h
_KEEPING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}
# glibc stops tuning itself once a value is set. These are the highest that it would have reached.
_USUAL = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 64 << 20}


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Keeps freed memory for the next step or image, and gives it back at the end.

    Fork data workers before much has been freed, since they would hold on to a copy of it.
    """
    if get_device() != "cpu" or platform.libc_ver()[0] != "glibc" or _is_tuned_by_user():
        yield
        return
    libc = ctypes.CDLL(None)
    for setting in _KEEPING.items():
        libc.mallopt(*setting)
    try:
        yield
    finally:
        for setting in _USUAL.items():
            libc.mallopt(*setting)
        libc.malloc_trim(ctypes.c_size_t(0))


def _is_tuned_by_user() -> bool:
    variables = [name for name in os.environ if name.startswith(("MALLOC_MMAP_", "MALLOC_TRIM_"))]
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    return bool(variables) or "glibc.malloc.mmap_" in tunables or "glibc.malloc.trim_" in tunables
