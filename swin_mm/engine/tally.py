"""The losses of a step, which stay on the device until all of them are read at once."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from mmengine import dist
from torch import Tensor


class Reading(NamedTuple):
    # On the CPU: each term's mean over the images. `loss` covers all the processes' images.
    losses: dict[str, Tensor]
    images: list[tuple[str, float]]  # each of this process's, with the loss of its pass
    gradient_norm: float


class Tally:
    def __init__(self) -> None:
        self._passes: list[tuple[Sequence[str], dict[str, Tensor]]] = []

    def add(self, images: Sequence[str], terms: Mapping[str, Tensor]) -> None:
        self._passes.append((images, {name: term.detach() for name, term in terms.items()}))

    def read(self, gradient_norm: Tensor) -> Reading:
        """The only time in a step that the loop waits for the device."""
        wanted = [term for _, terms in self._passes for term in terms.values()]
        if dist.is_distributed():
            count = sum(len(paths) for paths, _ in self._passes)
            sums = [terms["loss"] * len(paths) for paths, terms in self._passes]
            pooled = torch.stack(sums).sum() / count
            dist.all_reduce(pooled, "mean")
            wanted.append(pooled)
        wanted = [each.to(gradient_norm.device) for each in wanted]
        values = iter(torch.stack([gradient_norm, *wanted]).tolist())

        norm = next(values)
        totals: dict[str, float] = defaultdict(float)
        images = []
        for paths, terms in self._passes:
            found = dict(zip(terms, values, strict=False))
            images += [(path, found["loss"]) for path in paths]
            for name, value in found.items():
                totals[name] += value * len(paths)
        means = {name: total / len(images) for name, total in totals.items()}
        means["loss"] = next(values, means["loss"])
        return Reading({name: torch.tensor(mean) for name, mean in means.items()}, images, norm)
