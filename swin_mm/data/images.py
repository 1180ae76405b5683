"""Finding and reading image files."""

import io
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from swin_mm.data.inspection import inspect_files
from swin_mm.data.limits import MOST_IMAGE_BYTES, MOST_PIXELS, read_bytes
from swin_mm.errors import UserError

IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp"})

type ImageSource = str | os.PathLike[str] | NDArray[np.uint8] | NDArray[np.uint16] | Image.Image


class ImageFacts(NamedTuple):
    width: int
    height: int
    extremes: Sequence[int] | None  # a 16-bit image's lowest and highest value


def list_images(folder: Path) -> list[Path]:
    """The image files under `folder`, without the hidden ones that systems leave behind."""
    found = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX", "@eaDir"))]
        found += [Path(parent, name) for name in files if not name.startswith(".")]
    return sorted(path for path in found if path.suffix.lower() in IMAGE_SUFFIXES)


def read_image(path: Path, value_range: Sequence[int] | None = None) -> NDArray[np.uint8]:
    """[height, width, 3] in BGR order, turned as its EXIF data says, without any alpha channel.

    `value_range` is the 16-bit values that stand for black and white, by default 0 and 65535.
    """
    return _in_8_bits(_decode(path), value_range)


def pixels_of(image: ImageSource, value_range: Sequence[int] | None = None) -> NDArray[np.uint8]:
    """`read_image` of a file, and the same of a PIL image or of a grey, RGB or RGBA array."""
    if isinstance(image, str | os.PathLike):
        return read_image(Path(image), value_range)
    if isinstance(image, Image.Image):
        image = ImageOps.exif_transpose(image)
        # Converting would clip grey levels of more than 8 bits.
        image = np.asarray(image if image.mode[0] in "IF" else image.convert("RGB"))
    if not isinstance(image, np.ndarray):
        raise UserError(f"An image is a path, an array or a PIL image, not {type(image).__name__}")
    channels = image[..., None] if image.ndim == 2 else image
    is_image = channels.ndim == 3 and channels.shape[2] in (1, 3, 4) and image.size
    if not is_image or image.dtype.kind != "u" or image.itemsize > 2:
        raise UserError(
            "An image is uint8 or uint16, as [height, width] or [height, width, 1, 3 or 4 "
            f"channels], but this one is {image.dtype} {list(image.shape)}"
        )
    if image.shape[0] * image.shape[1] > MOST_PIXELS:
        raise UserError(f"The image has more than the limit of {MOST_PIXELS:,} pixels")
    bgr = [0, 0, 0] if channels.shape[2] == 1 else [2, 1, 0]
    return _in_8_bits(np.dstack([channels[..., index] for index in bgr]), value_range)


def inspect_images(paths: Sequence[Path | str], folder: Path) -> list[ImageFacts | str]:
    """Each image's facts, or why it cannot be read."""
    findings = inspect_files(paths, _facts, folder, "images")
    return [found if isinstance(found, str) else ImageFacts(*found) for found in findings]


def find_value_range(images: Iterable[ImageFacts]) -> tuple[int, int] | None:
    """For `read_image`: the range of the bits that a dataset's 16-bit images use, such as 12."""
    values = [value for image in images for value in image.extremes or ()]
    if not values:
        return None
    lowest, highest = min(values), max(values)
    white = 2 ** max(highest.bit_length(), 8) - 1
    # A thermal camera fills a narrow band, which would come out as an even grey.
    return (lowest, highest) if 0 < highest - lowest < white / 4 else (0, white)


@contextmanager
def opening(path: Path) -> Iterator[tuple[Image.Image, bytes]]:
    """An image that is within the limits but not yet decoded, and its file's bytes."""
    contents = read_bytes(path, MOST_IMAGE_BYTES)
    try:
        with Image.open(io.BytesIO(contents)) as image:
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            yield image, contents
    except Image.DecompressionBombError:
        raise UserError(f"{path} has more than the limit of {MOST_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        cause = "its format is unknown" if contents else "it is empty"
        raise UserError(f"{path} is not a readable image: {cause}") from None
    except (OSError, ValueError, SyntaxError, cv2.error) as error:
        raise UserError(f"{path} is not a readable image: {error}") from None


def _decode(path: Path) -> NDArray:
    # OpenCV gives mmcv's pixels exactly, and Pillow would cut 16-bit colour down to its high byte.
    with opening(path) as (_, contents):
        flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH
        pixels = cv2.imdecode(np.frombuffer(contents, np.uint8), flags)
        if pixels is None:
            raise ValueError("it is cut short, damaged, or of an unusual kind")
        if pixels.dtype not in (np.uint8, np.uint16):
            raise ValueError(f"its pixels are {pixels.dtype}. Save it with 8 or 16 bits, unsigned.")
        return pixels


def _in_8_bits(pixels: NDArray, value_range: Sequence[int] | None) -> NDArray[np.uint8]:
    if pixels.dtype == np.uint8:
        return pixels
    black, white = value_range or (0, 2**16 - 1)
    return np.interp(np.arange(2**16), (black, white), (0, 255)).round().astype(np.uint8)[pixels]


def _facts(path: Path) -> ImageFacts:
    pixels = _decode(path)
    extremes = None if pixels.dtype == np.uint8 else (int(pixels.min()), int(pixels.max()))
    return ImageFacts(pixels.shape[1], pixels.shape[0], extremes)
