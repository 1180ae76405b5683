"""Text in any script, as pixels. matplotlib shapes it, and falls back from font to font."""

import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.ft2font import FT2Font
from numpy.typing import NDArray

_DEFAULT_FONT = str(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"))
_STYLES = re.compile(r"bold|black|italic|oblique|light|thin|medium|mono|serif|condensed", re.I)
_MOST_LETTERS = 40
_POINTS_PER_INCH = 72  # at this resolution a point is a pixel


def legible_names(names: Sequence[str]) -> list[str]:
    """Each on one short line. Its number stands in for letters that no font has, with a warning."""
    lines = [" ".join(name.split()) for name in names]
    lines = [line if len(line) <= _MOST_LETTERS else f"{line[:_MOST_LETTERS]}…" for line in lines]
    numbered = {
        label: " ".join([f"class {label}", *"".join(filter(_font_with, line)).split()])
        for label, line in enumerate(lines)
        if not (line and all(map(_font_with, line)))
    }
    if numbered:
        shown = [f"{names[label]!r} as '{stand_in}'" for label, stand_in in numbered.items()]
        warnings.warn(
            f"No installed font has the letters of {len(shown)} class names, so pictures show "
            f"{', '.join(shown[:5])}{' and so on' * (len(shown) > 5)}. Install one, as with: "
            "apt install fonts-noto-core fonts-noto-cjk",
            stacklevel=1,
        )
    return [numbered.get(label, line) for label, line in enumerate(lines)]


@lru_cache(1024)
def lettering(text: str, height: int) -> NDArray[np.uint8]:
    """[height, width]: the ink's opacity, with a margin on the left."""
    fonts = dict.fromkeys([_DEFAULT_FONT, *filter(None, map(_font_with, text))])
    font = font_manager.get_font(list(fonts))
    font.set_size(0.7 * height, _POINTS_PER_INCH)
    font.set_text(text)
    font.draw_glyphs_to_bitmap()
    ink = np.pad(font.get_image(), ((height, height), (height // 4, 0)))
    # All texts share a baseline, a quarter of the way up. FreeType counts in 64ths of a pixel.
    foot = len(ink) - height - 1 - round(font.get_descent() / 64) + height // 4
    return ink[foot - height : foot]


@cache
def _font_with(letter: str) -> str | None:
    if font_manager.get_font(_DEFAULT_FONT).get_char_index(ord(letter)):
        return _DEFAULT_FONT
    return next((path for path in _installed_fonts() if ord(letter) in _letters_of(path)), None)


@cache
def _installed_fonts() -> list[str]:
    """Plain faces first. matplotlib's own list is not renewed when a font is installed."""
    paths = (path for path in font_manager.findSystemFonts() if "LastResort" not in path)
    return sorted(paths, key=lambda path: (len(_STYLES.findall(Path(path).name)), path))


@cache
def _letters_of(path: str) -> NDArray[np.uint32]:
    with suppress(OSError, RuntimeError):  # one damaged font must not stop the search
        if (font := FT2Font(path)).scalable:
            return np.fromiter(font.get_charmap(), np.uint32)
    return np.empty(0, np.uint32)
