"""What the backbone benchmark times."""

import random
from collections.abc import Iterator
from typing import NamedTuple, Self

import torch

from swin_mm.ops.windows import round_up

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_PRECISIONS_AND_MODES = [f"{dtype}:{mode}" for mode in ("infer", "train") for dtype in DTYPES]
SUITES = {
    "headline": [
        f"tiny:7:{shape}:{rest}"
        for rest in _PRECISIONS_AND_MODES
        for shape in ("1x800x1333", "1xstream")
    ],
    "sweep": [
        "tiny:7:1x224x224:fp32:infer",
        "tiny:7:1x224x224:bf16:infer",
        "tiny:7:2x224x224:fp32:train",
        "tiny:7:16x224x224:bf16:infer",
        "tiny:7:1x1400x1600:fp32:infer",
        "tiny:12:1x800x1333:fp32:infer",
        "tiny:12:2x384x384:bf16:train",
        "base:7:1x800x1333:bf16:infer",
        "base:12:2x384x384:fp32:infer",
        "large:7:1x512x512:fp32:infer",
        "large:12:1x384x384:bf16:train",
    ],
    # Too slow for a small processor.
    "large": [
        f"{model}:{shape}:bf16:{mode}"
        for model, shape in [
            ("tiny:7", "2xstream"),
            ("tiny:7", "16x800x1333"),
            ("tiny:12", "4x800x1333"),
            ("base:7", "4x800x1333"),
            ("large:7", "1x1400x1600"),
            ("large:12", "1x1400x1600"),
        ]
        for mode in ("infer", "train")
    ],
}


class Case(NamedTuple):
    arch: str
    window: int
    batch: int
    size: tuple[int, int] | None  # None for a stream of the COCO recipe's random sizes
    precision: str
    trains: bool

    @classmethod
    def parse(cls, text: str) -> Self:
        arch, window, shape, precision, mode = text.split(":")
        batch, *sides = shape.split("x")
        size = None if sides == ["stream"] else (int(sides[0]), int(sides[1]))
        return cls(arch, int(window), int(batch), size, precision, mode == "train")

    def __str__(self) -> str:
        size = "{}×{}".format(*self.size) if self.size else "stream"
        batch = f"{self.batch} × " if self.batch > 1 else ""
        mode = "training" if self.trains else "inference"
        return f"{self.arch[0].upper()}/{self.window}, {batch}{size}, {self.precision} {mode}"

    def images(self, device: str) -> Iterator[torch.Tensor]:
        rng = random.Random(str(self))  # so that no case meets sizes that another has cached
        while True:
            yield torch.randn(self.batch, 3, *(self.size or _recipe_size(rng)), device=device)


def _recipe_size(rng: random.Random) -> tuple[int, int]:
    aspect = rng.choice([4 / 3, 3 / 2, 3 / 4])  # of common photos
    if rng.random() < 0.5:  # the branch that crops first
        aspect = rng.randint(384, 600) / rng.randint(384, 600)
    short = rng.randrange(480, 801, 32)
    long = round_up(round(short * max(aspect, 1 / aspect)), 32)
    return (short, long) if aspect > 1 else (long, short)
