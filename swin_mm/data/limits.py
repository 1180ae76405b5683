"""The largest inputs that are read."""

from pathlib import Path

from swin_mm.errors import UserError

MOST_PIXELS = 150_000_000
MOST_IMAGE_BYTES = 1_000_000_000
MOST_COCO_BYTES = 2_000_000_000
MOST_TEXT_BYTES = 50_000_000


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        if (size := path.stat().st_size) > limit:
            raise UserError(f"{path} has {size:,} bytes, and the limit is {limit:,}")
        return path.read_bytes()
    except FileNotFoundError:
        raise UserError(f"{path} is missing") from None
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}") from None
