"""Batches that hold several views of each image, as mmcv's `TestTimeAug` makes them."""

from abc import abstractmethod
from typing import Any

from mmengine.model import BaseModel
from torch import Tensor, nn


class ViewMerger(BaseModel):
    """Wraps a model to test it on one image's views at a time.

    mmengine's `BaseTTAModel` would finish and keep every view's predictions before merging them.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module: Any = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def test_step(self, data: dict[str, Any]) -> list[Any]:
        by_image = (zip(*data[key], strict=True) for key in ("inputs", "data_samples"))
        return [self.predict(*views) for views in zip(*by_image, strict=True)]

    @abstractmethod
    def predict(self, images: list[Tensor], samples: list[Any]) -> Any:
        """One sample with the merged predictions."""
