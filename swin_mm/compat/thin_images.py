"""Applied on import: resizing keeps at least one pixel a side.

mmcv rounds the short side of a 1×5000 image to 0, and OpenCV then fails. No other size changes.
"""

from typing import Any

from mmcv.image import geometric

_stock_scale_size = geometric._scale_size


def _scale_size(size: tuple[int, int], scale: Any) -> tuple[int, int]:
    width, height = _stock_scale_size(size, scale)
    return max(width, 1), max(height, 1)


geometric._scale_size = _scale_size
