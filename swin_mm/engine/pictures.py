"""Pictures of predictions."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner

from swin_mm.data.drawing import Painter, as_jpeg
from swin_mm.data.images import read_image
from swin_mm.data.inputs import name_images, picture_name
from swin_mm.defaults import MIN_SCORE
from swin_mm.engine.background import behind
from swin_mm.engine.files import write_file
from swin_mm.engine.predictions import Detections, LabelMap, Prediction
from swin_mm.engine.trained import plain_meta


def save_picture(found: Prediction, folder: Path, name: str, min_score: float = MIN_SCORE) -> None:
    write_file(folder / picture_name(name), as_jpeg(found.paint(min_score)))


class PictureHook(Hook):
    """Saves each test image with its predictions drawn on it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._writers = ExitStack()

    def before_test(self, runner: Runner) -> None:
        dataset = runner.test_dataloader.dataset
        paths = [Path(dataset.get_data_info(index)["img_path"]) for index in range(len(dataset))]
        self._names = {path: name for name, path in name_images(paths).items()}
        self._meta = plain_meta(dataset.metainfo) or {}
        self._painter = Painter(self._meta["classes"], self._meta["palette"])
        self._start = self._writers.enter_context(behind())

    def after_test_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        for sample in outputs:
            self._start(self._save, sample)

    def after_test(self, runner: Runner) -> None:
        self._writers.close()

    def _save(self, sample: Any) -> None:
        source = Path(sample.img_path)
        image = read_image(source, self._meta.get("value_range"))
        kind = Detections if "pred_instances" in sample else LabelMap
        save_picture(kind.of_sample(sample, image, self._painter), self.folder, self._names[source])
