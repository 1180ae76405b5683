"""Test-time augmentation for segmentors."""

import torch
from mmengine.structures import PixelData
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from torch import Tensor

from swin_mm.data.views import ViewMerger
from swin_mm.errors import UserError


@MODELS.register_module()
class SegmentorTTA(ViewMerger):
    """Averages the views' softmax outputs as they come; `SegTTAModel` holds them all at once."""

    def predict(self, images: list[Tensor], samples: list[SegDataSample]) -> SegDataSample:
        if self.module.out_channels == 1:
            raise UserError("--tta averages softmax outputs, so it needs out_channels above 1")
        views = map(self._logits, images, samples)
        # The sum is kept as logits on the first view's scale. Probabilities would round close
        # logits to a tie.
        total = next(views)
        scale = total.logsumexp(0)
        for logits in views:
            torch.logaddexp(total, logits.add_(scale - logits.logsumexp(0)), out=total)
        sample = samples[0]
        sample.seg_logits = PixelData(data=total)
        sample.pred_sem_seg = PixelData(data=total.argmax(0, keepdim=True))
        return sample

    def _logits(self, image: Tensor, sample: SegDataSample) -> Tensor:
        """[classes, height, width] at the image's own size; mmseg undoes the flip."""
        # A sample of its own, which takes the predictions with it when it goes.
        data = {"inputs": [image], "data_samples": [SegDataSample(metainfo=sample.metainfo)]}
        return self.module.test_step(data)[0].seg_logits.data.float()
