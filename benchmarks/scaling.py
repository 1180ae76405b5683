"""Time Swin-T's fp32 inference on the CPU per megapixel, up to ten times 800×1333."""

import statistics

import torch
from timing import hardware, take_turns

from swin_mm import SwinBackbone

SIZES = [(400, 666), (800, 1333), (1400, 2285), (2530, 4215)]

if __name__ == "__main__":
    model = SwinBackbone().eval().requires_grad_(False)
    images = {f"{height}×{width}": torch.randn(1, 3, height, width) for height, width in SIZES}
    jobs = {name: lambda _, x=x: model(x) for name, x in images.items()}
    print(hardware("cpu"))
    for name, seconds in take_turns(jobs, range(3)).items():
        megapixels = images[name][0, 0].numel() / 1e6
        print(f"{name}: {1000 * statistics.median(seconds) / megapixels:.0f} ms per megapixel")
