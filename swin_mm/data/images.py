"""Facts about image files, from their headers."""

from pathlib import Path

from PIL import ExifTags, Image

from swin_mm.errors import UserError

IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp"})
_QUARTER_TURNS = (5, 6, 7, 8)


def displayed_size(path: Path) -> tuple[int, int]:
    """(width, height) after EXIF rotation, which is how the training pipeline reads the image."""
    try:
        with Image.open(path) as image:
            width, height = image.size
            # The base class's method: PNG's own decodes every pixel to look for late metadata.
            turned = Image.Image.getexif(image).get(ExifTags.Base.Orientation) in _QUARTER_TURNS
    except FileNotFoundError:
        raise UserError(f"{path} is missing") from None
    except (OSError, Image.DecompressionBombError) as error:
        raise UserError(f"{path} is not a readable image: {error}") from None
    return (height, width) if turned else (width, height)


def list_images(folder: Path) -> list[Path]:
    """The image files under `folder`, without the hidden ones that systems leave behind."""
    return sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in IMAGE_SUFFIXES
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )
