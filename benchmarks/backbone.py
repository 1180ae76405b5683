"""Time SwinBackbone against mmdet, torchvision, timm and transformers, and print a table.

Each peer must agree with ours, given its weights, before it is timed. Training is forward and
backward, and bf16 is autocast. Times are medians, or means for a stream, in milliseconds.
"""

import argparse
import statistics
from collections.abc import Sequence
from itertools import groupby, islice
from pathlib import Path

import peers
import torch
from cases import SUITES, Case
from jobs import model_job, products_job, saved_megabytes, without_onednn
from matplotlib.figure import Figure
from timing import hardware, take_turns
from torch import nn

OURS, COMPILED, FLOOR, ON_MKL = "swin_mm", "mmdet compiled", "products alone", "swin_mm on MKL"
PEERS = (*peers.NAMES, COMPILED)

type Times = dict[str, float]


def checked_models(cases: Sequence[Case], options: argparse.Namespace) -> dict[str, nn.Module]:
    """For cases that share an architecture and a window."""
    models: dict[str, nn.Module] = {}
    for name in options.peers:
        peer = models[name] = peers.Peer(name, cases[0].arch, cases[0].window).to(options.device)
        models[OURS] = peer.as_ours(options.backend)
        for case in {case.size: case for case in cases}.values():
            images = next(case.images(options.device))[:1]
            peers.check_agreement(models[OURS], peer, peer.comparable(images))
    return models


def measure(case: Case, models: dict[str, nn.Module], options: argparse.Namespace) -> Times:
    jobs = {name: model_job(model, case) for name, model in models.items()}
    is_headline = case in map(Case.parse, SUITES["headline"])
    # On a stream, the compiler would start again for almost every image.
    if is_headline and case.size and case.precision in options.compile:
        torch.compiler.reset()
        jobs[COMPILED] = model_job(torch.compile(models["mmdet"], dynamic=False), case)
    if is_headline and options.device == "cpu":
        jobs[FLOOR] = products_job(models[OURS], case)
        if case.precision == "fp32":
            jobs[ON_MKL] = without_onednn(jobs[OURS])

    images = case.images(options.device)
    take_turns(jobs, islice(images, 1))  # warm-up
    rounds = options.rounds * (1 if case.size else 2)
    average = statistics.median if case.size else statistics.fmean
    seconds = take_turns(jobs, islice(images, rounds))
    return {name: 1000 * average(values) for name, values in seconds.items()}


def speed_up(times: Times) -> float:
    return min(times[name] for name in PEERS if name in times) / times[OURS]


def plot(results: dict[Case, Times], title: str, path: Path) -> None:
    figure = Figure((8, 1.4 + 0.27 * len(results)), layout="constrained")
    axes = figure.subplots()
    rows = [str(case) for case in results]
    bars = axes.barh(rows, [speed_up(times) for times in results.values()], color="#c6dbef")
    axes.bar_label(bars, fmt="%.1f×", label_type="center")
    for name, marker in zip(PEERS, "os^Dx", strict=True):
        ratios = [times.get(name, float("nan")) / times[OURS] for times in results.values()]
        axes.plot(ratios, rows, marker, markersize=4, label=name)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set(xlabel="Peer's time ÷ swin_mm's (bar: the fastest peer)", ymargin=0.01)
    axes.invert_yaxis()
    figure.suptitle(title, fontsize=10)
    figure.legend(loc="outside lower center", ncols=len(PEERS), frameon=False)
    figure.savefig(path, dpi=110)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "cases",
        nargs="*",
        default=["headline", "sweep"],
        help=f"suites ({', '.join(SUITES)}), or cases such as tiny:7:2x512x512:bf16:train",
    )
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--backend", choices=("auto", "torch", "triton"), default="auto")
    add("--peers", nargs="+", choices=peers.NAMES, default=peers.NAMES)
    add(
        "--compile",
        nargs="*",
        choices=("fp32", "bf16"),
        default=("fp32", "bf16"),
        help="the precisions in which mmdet is also compiled, which takes minutes",
    )
    add("--rounds", type=int, default=5, help="twice as many for a stream")
    add("--plot", type=Path, metavar="FILE")
    options = parser.parse_args()
    if "mmdet" not in options.peers:
        parser.error("--peers must include mmdet")
    return options


def main() -> None:
    options = parse_options()
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    cases = [Case.parse(text) for name in options.cases for text in SUITES.get(name, [name])]
    columns = (OURS, *PEERS, *((FLOOR, ON_MKL) if options.device == "cpu" else ()))
    print(f"{hardware(options.device)}\n")
    print("| Case | Over the fastest | Over mmdet |", " | ".join(columns), "|")
    print("|---" * (len(columns) + 3) + "|")

    results, memory = {}, []
    for _, group in groupby(cases, lambda case: (case.arch, case.window)):
        alike = list(group)
        models = checked_models(alike, options)
        for case in alike:
            try:
                times = results[case] = measure(case, models, options)
            except torch.OutOfMemoryError:
                print(f"| {case} | does not fit |")
                continue
            digits = 0 if options.device == "cpu" else 1
            cells = [f"{speed_up(times):.2f}×", f"{times['mmdet'] / times[OURS]:.2f}×"]
            cells += [f"{times[name]:.{digits}f}" if name in times else "" for name in columns]
            print(f"| {case} |", " | ".join(cells), "|", flush=True)
            if case.trains and case.size == (800, 1333) and case.batch == 1:
                images = next(case.images(options.device))
                ours, stock = (saved_megabytes(models[n], case, images) for n in (OURS, "mmdet"))
                memory.append(f"{case}: {ours:.0f} MB saved for backward; mmdet {stock:.0f} MB")
    print("", *memory, sep="\n")
    if options.plot:
        plot(results, hardware(options.device), options.plot)


if __name__ == "__main__":
    main()
