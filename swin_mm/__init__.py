"""The Swin Transformer for OpenMMLab.

Every Python process in the environment imports this file at start-up, so it must stay light.
"""

from swin_mm.compat import supply_mmcv_ops

TYPE_CHECKING = False  # importing typing would cost milliseconds
if TYPE_CHECKING:
    from swin_mm.backbone import SwinBackbone

__all__ = ["SwinBackbone"]

supply_mmcv_ops()  # a checkout that was never installed has no start-up file


def __getattr__(name: str) -> object:
    if name != "SwinBackbone":
        raise AttributeError(f"module 'swin_mm' has no attribute {name!r}")
    import swin_mm.backbone
    import swin_mm.compat.patches

    return swin_mm.backbone.SwinBackbone
