"""Mask heads whose masks take the image's size only if someone reads their pixels."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from mmdet.models import CrossEntropyLoss, FCNMaskHead, HTCMaskHead
from mmdet.models.task_modules import SamplingResult
from mmdet.registry import MODELS
from mmdet.structures.mask import encode_mask_results
from mmengine.structures import InstanceData
from pycocotools import mask as coco_mask
from torch import Tensor
from torch.utils._pytree import tree_map_only

from swin_mm.det.mask_targets import mask_targets
from swin_mm.ops.eager import is_eager, is_hooked
from swin_mm.ops.early_backward import early_backward
from swin_mm.ops.paste_masks import BoxMaps, paste_masks, run_lengths

_COCO_CLASSES = 80
# On a CPU, where the allocator reuses tensors up to 32 MB; larger ones cost a page fault per 4 kB.
_ROIS_UPSAMPLED_AT_ONCE = 40
# Each part transforms the weights for Winograd's method anew, and keeps gradients of its own.
_ROIS_TRAINED_AT_ONCE = 80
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
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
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

    def is_usual(self) -> bool:
        """Whether `own_logits` and `loss` stand for `forward` and `loss_and_target`."""
        return (
            is_eager()
            and type(self).forward is FCNMaskHead.forward
            and type(self).loss_and_target is FCNMaskHead.loss_and_target
            and self.norm_cfg is None
            and self.upsample_cfg == {"type": "deconv"}
            and self.predictor_cfg == {"type": "Conv"}
            and not any(map(is_hooked, (self, self.upsample, self.conv_logits)))
            and type(self.loss_mask) is CrossEntropyLoss
            and (self.loss_mask.use_mask, self.loss_mask.reduction) == (True, "mean")
        )

    def own_logits(self, x: Tensor, labels: Tensor) -> Tensor:
        """The channel of `forward(x)` for each RoI's label: float32 [RoIs, 1, height, width]."""
        for conv in self.convs:
            x = conv(x)
        # The deconvolution's blocks do not overlap, so it is a 1×1 convolution that gives each
        # cell all of its block. Only the logits are then moved to their places.
        scale, deconv, channels = self.scale_factor, self.upsample, self._channels(labels)
        weight = deconv.weight.permute(2, 3, 1, 0).reshape(-1, deconv.in_channels, 1, 1)
        bias = deconv.bias.repeat(scale**2)
        predictors = self.conv_logits.weight.flatten(1).index_select(0, channels)[:, None]
        parts = []
        for cells, predictor in _in_parts(_ROIS_UPSAMPLED_AT_ONCE, x, predictors):
            blocks = F.conv2d(cells, weight, bias).relu_().permute(0, 2, 3, 1)
            parts.append(predictor @ blocks.reshape(len(cells), -1, deconv.out_channels).mT)
        own = torch.cat(parts).float()
        own = own + self.conv_logits.bias.index_select(0, channels)[:, None, None]
        return F.pixel_shuffle(own.view(len(x), *x.shape[2:], -1).permute(0, 3, 1, 2), scale)

    def loss(
        self, x: Tensor, samples: list[SamplingResult], objects: list[InstanceData], cfg: Any
    ) -> dict[str, Tensor]:
        """The loss of `loss_and_target(forward(x), …)`."""
        labels = torch.cat([sample.pos_gt_labels for sample in samples])
        targets = self.get_targets(samples, objects, cfg)
        shares = [
            early_backward(partial(self._share_of_loss, len(x), *wanted), part, self)[0]
            for part, *wanted in _in_parts(_ROIS_TRAINED_AT_ONCE, x, labels, targets)
        ]
        return dict(loss_mask=sum(shares[1:], shares[0]))

    def get_targets(
        self,
        sampling_results: list[SamplingResult],
        batch_gt_instances: list[InstanceData],
        rcnn_train_cfg: Any,
    ) -> Tensor:
        return mask_targets(sampling_results, batch_gt_instances, rcnn_train_cfg)

    def _share_of_loss(
        self, total: int, labels: Tensor, targets: Tensor, x: Tensor
    ) -> list[Tensor]:
        mean = self.loss_mask(self.own_logits(x, labels), targets, torch.zeros_like(labels))
        return [mean * (len(x) / total)]

    def _channels(self, labels: Tensor) -> Tensor:
        return torch.zeros_like(labels) if self.class_agnostic else labels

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
        mask_preds = mask_preds.expand(-1, self.conv_logits.out_channels, -1, -1)  # from own_logits
        threshold = rcnn_test_cfg.mask_thr_binary  # a negative one asks for grey levels
        if threshold <= 0 or torch.jit.is_tracing() or torch.compiler.is_compiling():
            return super()._predict_by_feat_single(
                mask_preds.float(), bboxes, labels, img_meta, rcnn_test_cfg, rescale, activate_map
            )
        channels = self._channels(labels)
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


def _in_parts(most: int, *tensors: Tensor) -> Iterable[tuple[Tensor, ...]]:
    """The RoIs' tensors in even parts on a CPU, and whole on a GPU."""
    count = math.ceil(len(tensors[0]) / most) if tensors[0].is_cpu else 1
    if count == 1:
        return [tensors]
    return zip(*(tensor.chunk(count) for tensor in tensors), strict=True)
