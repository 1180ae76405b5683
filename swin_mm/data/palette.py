"""Colours for classes that come with none."""

import colorsys

_GOLDEN_RATIO = 0.618034  # steps of this size never revisit a hue


def make_palette(count: int) -> list[tuple[int, ...]]:
    colours = (
        colorsys.hsv_to_rgb(index * _GOLDEN_RATIO % 1, 0.8, (1.0, 0.85, 0.6)[index % 3])
        for index in range(count)
    )
    return [tuple(round(255 * channel) for channel in colour) for colour in colours]
