"""count a model's parameters and FLOPs"""

from argparse import ArgumentParser

from swin_mm.cli.flags import integer_in
from swin_mm.engine.published import PUBLISHED

_LARGEST_SIDE = 100_000


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a file, or a recipe's name")
    parser.add_argument(
        "--shape",
        type=integer_in(32, _LARGEST_SIDE),
        nargs=2,
        metavar=("HEIGHT", "WIDTH"),
        help="default: the paper's, 800 1280 for detection and the test size for segmentation",
    )


def run(config: str, shape: list[int] | None) -> None:
    from swin_mm.engine.config import RECIPES, find_config, load_config
    from swin_mm.engine.flops import Cost, count_costs

    path = find_config(config)
    (height, width), parts = count_costs(load_config(path), shape)
    print(f"{path.stem} on one {height}×{width} image; FLOPs are multiply-adds")
    total = Cost(*map(sum, zip(*parts.values(), strict=True)))
    for name, cost in (parts | {"total": total}).items():
        print(f"{name:16}{cost.parameters / 1e6:7.1f}M parameters{cost.flops / 1e9:10.1f}G FLOPs")
    if path.resolve().parent == RECIPES.resolve() and (paper := PUBLISHED.get(path.stem)):
        flops = f"{paper.giga_flops:10}G FLOPs" if paper.giga_flops and not shape else ""
        print(f"{'published':16}{paper.million_parameters:7}M parameters{flops}")
    if total.unseen_flops:
        print(
            f"The total leaves out {total.unseen_flops / 1e9:.1f}G in the RoI head's attention and "
            "dynamic convolutions, as the authors' counter does."
        )
