"""Writing files so that a crash never leaves half of one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from swin_mm.errors import UserError


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write, which takes `path`'s place only once it is whole and on the disk."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_file(path: Path, contents: bytes) -> None:
    """For the many small files that can be made again, and so are not worth a flush each."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        path.write_bytes(contents)
    except OSError as error:
        with suppress(OSError):
            path.unlink()
        raise UserError(f"Could not write {path}: {error.strerror}") from None
