"""Inspecting many files in parallel, and each only once."""

import hashlib
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock
from platformdirs import user_cache_path

from swin_mm.data.progress_bar import ProgressBar
from swin_mm.errors import UserError

_CACHE_FORMAT = 1  # raise it when an inspection changes
_MOST_THREADS = 16  # each holds a decoded image


def inspect_files(
    paths: Sequence[Path | str], inspect: Callable[[Path], Sequence[Any]], folder: Path, kind: str
) -> list[Any]:
    """For each path, what `inspect` returns (plain data), or the message of its `UserError`.

    Sound files are remembered under `folder` and `kind`, until they change.
    """

    def attempt(path: str) -> Sequence[Any] | str:
        try:
            return inspect(Path(path))
        except UserError as error:
            return str(error)

    stamps = {path: file_stamp(path) for path in map(str, paths)}
    findings = {}
    with _cache(folder, kind) as cache:
        for path, stamp in stamps.items():
            if (entry := cache.get(path)) and entry[0] == stamp:
                findings[path] = entry[1]
        new = [path for path in stamps if path not in findings]
        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))
        try:
            results = with_progress(pool.map(attempt, new), f"Checking {kind}", len(new))
            for path, found in zip(new, results, strict=True):
                findings[path] = found
                if not isinstance(found, str):
                    cache[path] = [stamps[path], found]
        finally:
            pool.shutdown(cancel_futures=True)
    return [findings[str(path)] for path in paths]


def with_progress[T](
    items: Iterable[T], title: str, count: int, delay: float = 1, unit: str = "image"
) -> Iterator[T]:
    """A bar that appears after `delay` seconds, and does not flood a log file."""
    interval = 0.1 if sys.stderr.isatty() else 10
    # `leave=None` clears a bar that ran below another.
    bar = ProgressBar(items, title, count, leave=None, unit=unit, delay=delay, mininterval=interval)
    return iter(bar)


def file_stamp(path: str) -> list[int] | None:
    try:
        status = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return None
    # Copying and unzipping can keep a file's mtime, but never its ctime.
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


@contextmanager
def _cache(folder: Path, kind: str) -> Iterator[dict[str, Any]]:
    """Entries to read and add to. A cache that is damaged or cannot be written only costs time."""
    home = Path(os.environ.get("SWIN_MM_CACHE") or user_cache_path("swin_mm"), "checked")
    key = os.fsencode(f"{_CACHE_FORMAT} {kind} {folder}")
    file = home / f"{hashlib.sha256(key).hexdigest()[:32]}.json"
    saved = {}
    with ExitStack() as stack:
        with suppress(OSError, ValueError):
            home.mkdir(parents=True, exist_ok=True)
            # Of a job's processes one does the work, and the others then find it done.
            stack.enter_context(FileLock(file.with_suffix(".lock")))
            saved = json.loads(file.read_bytes())
        entries = dict(saved)
        try:
            yield entries
        finally:  # an interrupted check keeps what it has done
            if entries != saved:
                with suppress(OSError):
                    file.write_text(json.dumps(entries))
