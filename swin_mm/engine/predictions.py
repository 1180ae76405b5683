"""What a model finds in one image, in that image's own pixels."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from swin_mm.data.drawing import Drawn, Painter, Picture
from swin_mm.data.patches import Rle, patch_of
from swin_mm.defaults import MIN_SCORE
from swin_mm.det.masks import encode_masks


@dataclass(frozen=True, eq=False)
class Prediction(ABC):
    _image: Picture = field(repr=False)
    _painter: Painter = field(repr=False)

    @property
    def classes(self) -> Sequence[str]:
        """The name of each label."""
        return self._painter.classes

    def draw(self, min_score: float = MIN_SCORE) -> Image.Image:
        """The image with what was found on it. `min_score` leaves out unlikely objects."""
        return Image.fromarray(self.paint(min_score)[..., ::-1])

    @abstractmethod
    def paint(self, min_score: float = MIN_SCORE) -> Picture:
        """The same as an array in BGR order, for OpenCV."""


@dataclass(frozen=True, eq=False)
class Detections(Prediction):
    """Objects, the likeliest first."""

    boxes: NDArray[np.float32]  # [objects, 4] as left, top, right, bottom
    scores: NDArray[np.float32]
    labels: NDArray[np.int64]
    rles: list[Rle] | None = field(repr=False)  # COCO's encoding; None without a mask head
    _tile_side: int | None = field(default=None, repr=False)

    @classmethod
    def of_sample(cls, sample: Any, image: Picture, painter: Painter) -> Self:
        """From mmdet's `DetDataSample`."""
        found = sample.pred_instances
        boxes, scores = (part.float().numpy(force=True) for part in (found.bboxes, found.scores))
        rles = encode_masks(found.masks) if "masks" in found else None
        whole = cls(image, painter, boxes, scores, found.labels.numpy(force=True), rles)
        return whole.take(np.argsort(-scores, kind="stable"))

    def __len__(self) -> int:
        return len(self.scores)

    @property
    def names(self) -> list[str]:
        """Each object's class."""
        return [self.classes[label] for label in self.labels]

    def take(self, chosen: slice | Sequence[int] | NDArray[np.integer | np.bool_]) -> Self:
        """Some of the objects, as in `found.take(found.scores > 0.5)`."""
        kept = np.arange(len(self))[
            chosen if isinstance(chosen, np.ndarray | slice) else list(chosen)
        ]
        rles = self.rles and [self.rles[index] for index in kept]
        boxes, scores, labels = self.boxes[kept], self.scores[kept], self.labels[kept]
        return replace(self, boxes=boxes, scores=scores, labels=labels, rles=rles)

    def mask(self, index: int) -> NDArray[np.bool_]:
        """[height, width]: one object's pixels."""
        if self.rles is None:
            raise ValueError("This model predicts boxes, but no masks")
        patch, mask = patch_of(self.rles[index]), np.zeros(self._image.shape[:2], bool)
        mask[patch.region()] = patch.pixels
        return mask

    def paint(self, min_score: float = MIN_SCORE) -> Picture:
        shown = self.take(self.scores >= min_score)
        notes = (f"{score:.0%}" for score in shown.scores)
        masks: Sequence[Rle | None] = shown.rles if shown.rles else [None for _ in shown.scores]
        objects = list(map(Drawn, shown.boxes.tolist(), shown.labels.tolist(), notes, masks))
        return self._painter.objects(self._image, objects, self._tile_side)


@dataclass(frozen=True, eq=False)
class LabelMap(Prediction):
    labels: NDArray[np.uint8] | NDArray[np.uint16]  # [height, width]: each pixel's class

    @classmethod
    def of_sample(cls, sample: Any, image: Picture, painter: Painter) -> Self:
        """From mmseg's `SegDataSample`."""
        labels = sample.pred_sem_seg.data[0].numpy(force=True)
        return cls(image, painter, labels.astype(np.min_scalar_type(len(painter.classes))))

    def paint(self, min_score: float = MIN_SCORE) -> Picture:
        return self._painter.label_map(self._image, self.labels)
