"""A progress bar that leaves nothing behind."""

from threading import RLock

from tqdm import tqdm  # type: ignore[import-untyped]


class ProgressBar(tqdm):
    """tqdm's own lock is a named semaphore, which Python reports as leaked after a SIGTERM."""


ProgressBar.set_lock(RLock())
