"""A region proposal network that learns from the sampled anchors alone."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmdet.models import RPNHead
from mmdet.models.task_modules import AnchorGenerator, SamplingResult, anchor_inside_flags
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor, nn

from swin_mm.det.proposals import are_usual_settings, proposals
from swin_mm.ops.conv import conv3x3
from swin_mm.ops.eager import is_eager, is_hooked

type Sizes = tuple[tuple[int, ...], ...]  # each level's height and width


@MODELS.register_module()
class FastRPNHead(RPNHead):
    """`RPNHead`'s weights, losses and proposals.

    The loss reads a few hundred anchors of each image, so it is computed from the 3×3 patches
    under those. The whole maps are convolved only for the proposals, which need no gradient.
    """

    def forward_single(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if not _is_plain_convolution(self.rpn_conv):
            return super().forward_single(x)
        x = conv3x3(x, self.rpn_conv.weight, self.rpn_conv.bias)
        x = F.relu(x, inplace=not x.requires_grad)
        return self.rpn_cls(x), self.rpn_reg(x)

    def loss_and_predict(
        self, x: Sequence[Tensor], batch_data_samples: list[DetDataSample], proposal_cfg: Any = None
    ) -> tuple[dict[str, Any], list[InstanceData]]:
        # In this order, or autocast may cache casts of the weights that have no gradient.
        losses = self.loss(x, batch_data_samples)
        with torch.no_grad():
            metas = [sample.metainfo for sample in batch_data_samples]
            logits, deltas = self(x)
            return losses, self.predict_by_feat(logits, deltas, None, metas, proposal_cfg)

    def loss(self, x: Sequence[Tensor], batch_data_samples: list[DetDataSample]) -> dict[str, Any]:
        layers = (self.rpn_conv, self.rpn_cls, self.rpn_reg)
        if not (self._is_usual() and all(map(_is_plain_convolution, layers))):
            return super().loss(x, batch_data_samples)

        sizes = _sizes(x)
        anchors = _anchors(self.prior_generator, sizes, x[0].device)
        samples, positives, negatives = zip(
            *(self._sample(anchors, sizes, sample) for sample in batch_data_samples), strict=True
        )
        chosen = torch.cat([*positives, *negatives])
        counts = [len(part) for part in (*positives, *negatives)]
        images = np.repeat(np.tile(np.arange(len(samples)), 2), counts)
        logits, deltas = self._forward_at(x, images, chosen)

        priors = anchors[chosen]
        targets = torch.cat([sample.pos_gt_bboxes for sample in samples])
        labels = torch.cat([sample.pos_gt_labels for sample in samples])
        if not self.reg_decoded_bbox:
            targets = self.bbox_coder.encode(priors[: len(targets)], targets)
        negative_count = len(chosen) - len(targets)
        loss_cls, loss_bbox = self.loss_by_feat_single(
            logits[..., None, None],
            deltas[..., None, None],
            priors,
            labels=F.pad(labels, (0, negative_count), value=self.num_classes),
            label_weights=priors.new_ones(len(priors)),
            bbox_targets=F.pad(targets, (0, 0, 0, negative_count)),
            bbox_weights=F.pad(torch.ones_like(targets), (0, 0, 0, negative_count)),
            avg_factor=sum(sample.avg_factor for sample in samples),
        )
        return dict(loss_rpn_cls=loss_cls, loss_rpn_bbox=loss_bbox)

    def predict_by_feat(
        self,
        cls_scores: list[Tensor],
        bbox_preds: list[Tensor],
        score_factors: Any = None,
        batch_img_metas: Any = None,
        cfg: Any = None,
        rescale: bool = False,
        with_nms: bool = True,
    ) -> list[InstanceData]:
        cfg = self.test_cfg if cfg is None else cfg
        is_usual = self._is_usual() and are_usual_settings(self.bbox_coder, cfg)
        if rescale or not (with_nms and is_usual):
            return super().predict_by_feat(
                cls_scores, bbox_preds, score_factors, batch_img_metas, cfg, rescale, with_nms
            )
        anchors = _anchors(self.prior_generator, _sizes(cls_scores), cls_scores[0].device)
        shapes = [meta["img_shape"] for meta in batch_img_metas]
        return proposals(cls_scores, bbox_preds, anchors, shapes, self.bbox_coder, cfg)

    def _is_usual(self) -> bool:
        return (
            is_eager()
            and type(self.prior_generator) is AnchorGenerator
            and not self.prior_generator.use_box_type
            and self.use_sigmoid_cls
            and (not self.train_cfg or self.train_cfg["pos_weight"] <= 0)
        )

    def _sample(
        self, anchors: Tensor, sizes: Sizes, image: DetDataSample
    ) -> tuple[SamplingResult, Tensor, Tensor]:
        """The image's sample, and the indices in `anchors` of its positives and its negatives."""
        is_valid = anchors.new_zeros(len(anchors), dtype=torch.bool)
        levels = is_valid.view(-1, self.num_base_priors).split([h * w for h, w in sizes])
        height, width = image.pad_shape[:2]
        strides = self.prior_generator.strides
        for flags, size, (across, down) in zip(levels, sizes, strides, strict=True):
            rows, columns = math.ceil(height / down), math.ceil(width / across)
            flags.view(*size, -1)[:rows, :columns].fill_(True)
        border = self.train_cfg["allowed_border"]
        usable = anchor_inside_flags(anchors, is_valid, image.img_shape, border).nonzero()[:, 0]

        candidates = InstanceData(priors=anchors.index_select(0, usable))
        objects, ignored = image.gt_instances, image.get("ignored_instances")
        matches = self.assigner.assign(candidates, objects, ignored)
        sample = self.sampler.sample(matches, candidates, objects)
        return sample, usable[sample.pos_inds], usable[sample.neg_inds]

    def _forward_at(
        self, x: Sequence[Tensor], images: np.ndarray, anchors: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The float32 logits and deltas of anchor number `anchors[i]` in image `images[i]`."""
        shapes = self.num_base_priors
        patches = _patches(x, images, anchors.cpu().numpy() // shapes)
        hidden = _convolve(self.rpn_conv, patches).relu()
        shape = (anchors % shapes)[:, None, None]
        logits, deltas = (
            _convolve(conv, hidden).unflatten(1, (shapes, -1)).take_along_dim(shape, 1)[:, 0]
            for conv in (self.rpn_cls, self.rpn_reg)
        )
        return logits.float(), deltas.float()


def _is_plain_convolution(layer: nn.Module) -> bool:
    return type(layer) is nn.Conv2d and not is_hooked(layer)


def _convolve(conv: Any, patches: Tensor) -> Tensor:
    return F.linear(patches.flatten(1), conv.weight.flatten(1), conv.bias)


def _sizes(maps: Sequence[Tensor]) -> Sizes:
    return tuple(tuple(level.shape[2:]) for level in maps)


@functools.lru_cache(maxsize=4)
def _anchors(generator: AnchorGenerator, sizes: Sizes, device: torch.device) -> Tensor:
    """`generator.grid_priors`, joined, with no wait for the device: most steps have a new size."""
    y, x = (torch.arange(max(sides), device=device) for sides in zip(*sizes, strict=True))
    cells = torch.stack(torch.meshgrid(x, y, indexing="xy") * 2, dim=-1)[:, :, None].float()
    bases = torch.stack(generator.base_anchors).float().to(device, non_blocking=True)
    steps = torch.tensor(generator.strides).repeat(1, 2).float().to(device, non_blocking=True)
    return torch.cat(
        [
            base.addcmul(cells[:height, :width], step).flatten(0, 2)
            for base, step, (height, width) in zip(bases, steps, sizes, strict=True)
        ]
    )


def _patches(maps: Sequence[Tensor], images: np.ndarray, cells: np.ndarray) -> Tensor:
    """The zero-padded 3×3 patches [N, C, 9] around `cells`, which count through all the levels."""
    sizes = np.array(_sizes(maps))
    areas = sizes.prod(1)
    levels = np.searchsorted(areas.cumsum(), cells, side="right")
    height, width = sizes[levels].T[..., None]
    y, x = np.divmod((cells - (areas.cumsum() - areas)[levels])[:, None], width)
    y, x = y + np.repeat([-1, 0, 1], 3), x + np.tile([-1, 0, 1], 3)
    is_inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    rows = (images[:, None] * height + y) * width + x

    # The cells are read level by level, after one row of zeros for all that lie outside.
    wanted = [is_inside & (levels == level)[:, None] for level in range(len(maps))]
    places, count = np.zeros_like(rows), 1
    for taps in wanted:
        places[taps] = count + np.arange(taps.sum())
        count += taps.sum()
    indices = [places.ravel(), *(rows[taps] for taps in wanted)]
    uploaded = torch.from_numpy(np.concatenate(indices)).to(maps[0].device, non_blocking=True)
    order, *by_level = uploaded.split([len(part) for part in indices])
    # Unlike plain indexing, index_select has a backward pass that is repeatable on a CPU.
    read = [
        level.permute(0, 2, 3, 1).flatten(0, 2).index_select(0, level_rows)
        for level, level_rows in zip(maps, by_level, strict=True)
    ]
    table = torch.cat([read[0].new_zeros(1, read[0].shape[1]), *read])
    return table.index_select(0, order).unflatten(0, (-1, 9)).mT
