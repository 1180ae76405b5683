"""Time SwinBackbone against mmdet's SwinTransformer, side by side on the CPU.

Both get the same random weights and input, and must agree before they are timed. They take turns,
so that a busy machine slows both alike. Nothing is compiled.
"""

import argparse
import platform
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from mmdet.models import SwinTransformer
from torch import Tensor, nn

from swin_mm import SwinBackbone
from swin_mm.ops.linear import linear
from swin_mm.weights.sizes import SIZES

type Job = Callable[[], object]


def processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    if not cpuinfo.exists():
        return platform.processor()
    lines = (line.partition(":") for line in cpuinfo.read_text().splitlines())
    facts = {key.strip(): value.strip() for key, _, value in lines}
    return (
        f"{facts.get('model name')} (family {facts.get('cpu family')}, model {facts.get('model')})"
    )


def build_models(arch: str, window: int) -> tuple[nn.Module, nn.Module]:
    ours = SwinBackbone(arch=arch, window_size=window)
    ours.init_weights()
    for parameter in ours.parameters():  # zero biases would hide a wrong result
        parameter.data += 0.02 * torch.randn_like(parameter)
    stock = SwinTransformer(**SIZES[arch]._asdict(), window_size=window)
    stock.load_state_dict(ours.state_dict())
    stock.eval()
    return ours.eval(), stock


@torch.no_grad()
def check_agreement(ours: nn.Module, stock: nn.Module, images: Tensor) -> None:
    for found, expected in zip(ours(images), stock(images), strict=True):
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-4 * expected.abs().max().item())


def model_job(model: nn.Module, images: Tensor, backward: bool) -> Job:
    def run() -> None:
        with torch.set_grad_enabled(backward):
            maps = model(images)
        if backward:
            torch.autograd.backward(maps, [feature.detach() for feature in maps])
            model.zero_grad()

    return run


@torch.no_grad()
def linear_layers_job(model: SwinBackbone, images: Tensor) -> Job:
    """The model's matrix products alone, on inputs that stay in cache: a floor for its time."""
    tokens = [feature[:, 0].numel() for feature in model(images)]
    products = []
    for index, stage in enumerate(model.stages):
        for name, layer in stage.named_modules():
            if isinstance(layer, nn.Linear):
                rows = tokens[index + name.startswith("downsample")]
                repeats = -(-rows // 2048)
                x = torch.randn(rows // repeats, layer.in_features)
                products += [(x, layer.weight.detach())] * repeats
    return lambda: [linear(x, weight).shape for x, weight in products]


def median_seconds(jobs: dict[str, Job], rounds: int) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(values) for name, values in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", choices=SIZES, default="tiny")
    parser.add_argument("--window", type=int, default=7)
    parser.add_argument("--shapes", nargs="+", default=["1x800x1333"], metavar="BxHxW")
    parser.add_argument("--backward", action="store_true", help="time forward and backward")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    ours, stock = build_models(arguments.arch, arguments.window)
    print(f"{processor()}, {torch.get_num_threads()} threads, torch {torch.__version__}, fp32")
    for shape in arguments.shapes:
        batch, height, width = map(int, shape.split("x"))
        images = torch.randn(batch, 3, height, width)
        check_agreement(ours, stock, images)
        jobs = {
            "mmdet": model_job(stock, images, arguments.backward),
            "swin_mm": model_job(ours, images, arguments.backward),
        }
        if not arguments.backward:
            jobs["linear layers alone"] = linear_layers_job(ours, images)
        seconds = median_seconds(jobs, arguments.rounds)
        times = ", ".join(f"{name} {1000 * value:.0f} ms" for name, value in seconds.items())
        print(f"{shape}: {times}; speed-up {seconds['mmdet'] / seconds['swin_mm']:.2f}×")


if __name__ == "__main__":
    main()
