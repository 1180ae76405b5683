"""Mask heads whose masks take the image's size only if someone reads their pixels."""

import math
from typing import Any, Self

import torch
from mmdet.models import FCNMaskHead, HTCMaskHead
from mmdet.registry import MODELS
from mmdet.structures.mask import encode_mask_results
from pycocotools import mask as coco_mask
from torch import Tensor
from torch.utils._pytree import tree_map_only

from swin_mm.ops.paste_masks import BoxMaps, paste_masks, run_lengths

_COCO_CLASSES = 80
_NEED_NO_PIXELS = {
    *(Tensor.__len__, Tensor.size, Tensor.dim, Tensor.is_floating_point),
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
}


class LazyMasks(Tensor):
    """mmdet's boolean [masks, height, width] tensor, pasted when it is first used as one.

    `encode_masks` does not count as a use. Indexing does, so encode first and choose afterwards.
    """

    maps: BoxMaps
    pasted: Tensor | None = None

    @staticmethod
    def __new__(cls: type[Self], maps: BoxMaps) -> Self:
        shape = (len(maps.boxes), maps.height, maps.width)
        masks = Tensor._make_wrapper_subclass(
            cls, shape, dtype=torch.bool, device=maps.boxes.device
        )
        masks.maps = maps
        return masks

    def _pixels(self) -> Tensor:
        if self.pasted is None:
            self.pasted = paste_masks(self.maps)
        return self.pasted

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _NEED_NO_PIXELS:
            return super().__torch_function__(func, types, args, kwargs)
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, cls._pixels, (args, kwargs or {}))
        return func(*args, **kwargs)


def encode_masks(masks: Tensor) -> list[dict[str, Any]]:
    """Any head's `pred_instances.masks` as COCO's RLE, ready for JSON."""
    if isinstance(masks, LazyMasks) and masks.pasted is None and len(masks):
        size = [masks.maps.height, masks.maps.width]
        runs = [{"size": size, "counts": counts} for counts in run_lengths(masks.maps)]
        encoded = coco_mask.frPyObjects(runs, *size)
    else:  # once pasted, they may have been edited
        encoded = encode_mask_results(masks.cpu().numpy())
    return [{"size": rle["size"], "counts": rle["counts"].decode()} for rle in encoded]


@MODELS.register_module()
class FastMaskHead(FCNMaskHead):
    """`FCNMaskHead`'s weights and masks, which come as `LazyMasks`."""

    def init_weights(self) -> None:
        super().init_weights()
        # mmdet's spread grows as the classes get fewer: with one, the first loss is near 10.
        weight = self.conv_logits.weight
        with torch.no_grad():
            weight *= math.sqrt(min(len(weight) / _COCO_CLASSES, 1))

    def _predict_by_feat_single(
        self,
        mask_preds: Tensor,
        bboxes: Tensor,
        labels: Tensor,
        img_meta: dict[str, Any],
        rcnn_test_cfg: Any,
        rescale: bool = False,
        activate_map: bool = False,
    ) -> Tensor:
        threshold = rcnn_test_cfg.mask_thr_binary  # a negative one asks for grey levels
        if threshold <= 0 or torch.jit.is_tracing() or torch.compiler.is_compiling():
            return super()._predict_by_feat_single(
                mask_preds.float(), bboxes, labels, img_meta, rcnn_test_cfg, rescale, activate_map
            )
        channels = torch.zeros_like(labels) if self.class_agnostic else labels
        own = mask_preds.detach()[torch.arange(len(labels), device=labels.device), channels].float()
        height, width = map(int, img_meta["ori_shape"][:2])
        scale = torch.tensor(img_meta["scale_factor"], dtype=torch.float32)
        if rescale:
            bboxes /= scale.repeat(2).to(bboxes)  # in place: the RoI head leaves this to us
        else:
            height, width = round(height * scale[1].item()), round(width * scale[0].item())
        boxes = bboxes.detach().to(torch.float32, copy=True)
        probabilities = own if activate_map else own.sigmoid()
        return LazyMasks(BoxMaps(probabilities, boxes, height, width, threshold))


@MODELS.register_module()
class FastHTCMaskHead(FastMaskHead, HTCMaskHead):
    """The same for `HTCMaskHead`."""
