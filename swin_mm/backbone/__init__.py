"""The Swin Transformer's modules. Their attribute names are the keys of mmdet's checkpoints."""

from swin_mm.backbone.swin import SwinBackbone

__all__ = ["SwinBackbone"]
