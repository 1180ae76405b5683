"""Pictures of predictions."""

import os
from pathlib import Path
from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner

from swin_mm.data.images import read_image


class PictureHook(Hook):
    """Saves each test image with its predictions drawn on it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def before_test(self, runner: Runner) -> None:
        dataset = runner.test_dataloader.dataset
        paths = (Path(dataset.get_data_info(index)["img_path"]) for index in range(len(dataset)))
        self._image_root = os.path.commonpath([path.absolute().parent for path in paths])
        self._value_range = dataset.metainfo.get("value_range")
        # matplotlib would read the text between two dollar signs as a formula.
        self._classes = [name.replace("$", r"\$") for name in dataset.metainfo["classes"]]

    def after_test_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        visualizer = runner.visualizer
        for sample in outputs:
            if "pred_instances" in sample:
                visualizer.dataset_meta = visualizer.dataset_meta | {"classes": self._classes}
            source = Path(sample.img_path).absolute()
            # The added suffix keeps a picture from ever replacing the image itself.
            picture = self.folder / f"{source.relative_to(self._image_root)}.predicted.jpg"
            image = read_image(source, self._value_range)[..., ::-1].copy()
            visualizer.add_datasample(
                source.name, image, sample, draw_gt=False, out_file=str(picture)
            )
