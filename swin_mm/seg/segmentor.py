"""A segmentor that finds each pixel's class without holding the logits at the image's size."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from mmengine.structures import PixelData
from mmseg.models import EncoderDecoder
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from torch import Tensor

from swin_mm.ops.eager import is_eager
from swin_mm.ops.resampling import ResampledLogits, resize_matrix, then_resize


@MODELS.register_module()
class FastEncoderDecoder(EncoderDecoder):
    """`EncoderDecoder`'s predictions. Their `seg_logits.data` is computed when it is first read."""

    def predict(
        self, inputs: Tensor, data_samples: list[SegDataSample] | None = None
    ) -> list[SegDataSample]:
        if data_samples is None or not self._predicts_plainly():
            return super().predict(inputs, data_samples)

        if self.test_cfg.mode == "slide":
            logits, rows, columns = self._slide(inputs)
        else:
            logits, rows, columns = self._whole(inputs, data_samples[0].metainfo)
        for maps, sample in zip(logits, data_samples, strict=True):
            resampled = ResampledLogits(maps, *self._to_original(rows, columns, sample.metainfo))
            sample.pred_sem_seg = PixelData(data=resampled.argmax())
            sample.seg_logits = LazyLogits.of(resampled)
        return data_samples

    def _predicts_plainly(self) -> bool:
        head = type(self.decode_head)
        return (
            head.predict is BaseDecodeHead.predict
            and head.predict_by_feat is BaseDecodeHead.predict_by_feat
            and self.out_channels > 1
            and self.test_cfg.get("mode") in ("whole", "slide")
            and is_eager()
        )

    def _whole(self, inputs: Tensor, meta: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
        """The head's logits, and the matrices that resize their rows and columns to the input's."""
        logits = self._forward(inputs)
        # The head has its own rule for that size; one plane is enough to ask it.
        size = self.decode_head.predict_by_feat(logits[:1, :1], [meta]).shape[2:]
        rows = resize_matrix(logits.shape[2], size[0], logits.dtype, self.align_corners)
        columns = resize_matrix(logits.shape[3], size[1], logits.dtype, self.align_corners)
        return logits, rows, columns

    def _slide(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """As `_whole`, with the windows' logits side by side, and matrices that average them."""
        tops, lefts = map(_windows, inputs.shape[2:], self.test_cfg.crop_size, self.test_cfg.stride)
        logits = torch.cat(
            [torch.cat([self._forward(inputs[..., y, x]) for x in lefts], 3) for y in tops], 2
        )
        rows = self._averaging(tops, logits.shape[2], logits.dtype)
        return logits, rows, self._averaging(lefts, logits.shape[3], logits.dtype)

    def _averaging(self, windows: list[slice], sources: int, dtype: torch.dtype) -> Tensor:
        resize = resize_matrix(sources // len(windows), windows[0].stop, dtype, self.align_corners)
        matrix = resize.new_zeros(windows[-1].stop, len(windows), resize.shape[1])
        for index, window in enumerate(windows):
            matrix[window, index] = resize
        return matrix.div_(matrix.sum((1, 2), keepdim=True)).flatten(1)

    def _to_original(
        self, rows: Tensor, columns: Tensor, meta: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        """The matrices, with the pipeline's padding, flip and resize undone."""
        left, right, top, bottom = meta.get("img_padding_size", meta.get("padding_size", [0] * 4))
        matrices = {
            "vertical": rows[top : len(rows) - bottom],
            "horizontal": columns[left : len(columns) - right],
        }
        if meta.get("flip"):
            matrices[meta["flip_direction"]] = matrices[meta["flip_direction"]].flip(0)
        height, width = meta["ori_shape"]
        return (
            then_resize(matrices["vertical"], height, self.align_corners),
            then_resize(matrices["horizontal"], width, self.align_corners),
        )


def _windows(length: int, crop: int, stride: int) -> list[slice]:
    """The last one is moved back to end with the image."""
    last = max(length - crop, 0)
    return [slice(start, min(start + crop, length)) for start in (*range(0, last, stride), last)]


class LazyLogits(PixelData):
    """For 150 classes the logits take 600 bytes a pixel, and few callers want them."""

    @classmethod
    def of(cls, resampled: ResampledLogits) -> "LazyLogits":
        lazy = cls()
        lazy.__dict__["_resampled"] = resampled  # `setattr` takes only tensors
        lazy._data_fields.add("data")
        return lazy

    def __getattr__(self, name: str) -> Any:
        fields = self.__dict__
        if name != "data" or "_resampled" not in fields:
            raise AttributeError(name)
        fields["data"] = fields["_resampled"].compute()
        del fields["_resampled"]
        return fields["data"]

    def __delattr__(self, name: str) -> None:
        self.get(name)  # mmengine removes only what is stored
        super().__delattr__(name)

    def pop(self, name: str, *default: Any) -> Any:
        self.get(name)
        return super().pop(name, *default)

    def to_dict(self) -> Mapping[str, Any]:
        """An evaluator calls this on every field of every prediction."""
        return _LazyFields(self)


class _LazyFields(Mapping[str, Any]):
    def __init__(self, element: PixelData) -> None:
        self.element = element

    def __getitem__(self, name: str) -> Any:
        if name not in self.element:
            raise KeyError(name)
        return getattr(self.element, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.element.all_keys())

    def __len__(self) -> int:
        return len(self.element.all_keys())
