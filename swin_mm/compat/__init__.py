"""Keeps the final OpenMMLab releases running on today's Python and torch, with no compiler.

This file runs at interpreter start-up, so it imports nothing but `sys` until it is needed.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec


class _MmcvOpsFinder:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if name != "mmcv._ext":
            return None
        from importlib.util import spec_from_file_location
        from pathlib import Path

        return spec_from_file_location(name, Path(__file__).with_name("mmcv_ext.py"))


def supply_mmcv_ops() -> None:
    """Answer `import mmcv._ext` with our stand-in. It is asked last, so a compiled one wins."""
    if _MmcvOpsFinder not in sys.meta_path:
        sys.meta_path.append(_MmcvOpsFinder)
