"""The images of each optimizer step.

Which images a step gets, and how they are augmented, follows from the seed and the step's place in
the run alone. So a run resumes anywhere without reading what came before, with any number of
workers.
"""

import math
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import batched, chain, count, islice, zip_longest
from threading import Thread
from typing import Any

import numpy as np
import torch
from mmengine.dist import get_dist_info
from mmengine.runner import set_random_seed
from torch.utils.data import DataLoader, Dataset, Sampler

from swin_mm.engine.feeding import PinnableBatch
from swin_mm.engine.signals import STOP_SIGNALS
from swin_mm.errors import UserError

# Each use of the seed draws from a stream of its own.
AUGMENTATION, SPARE_IMAGES, FORWARD_PASS = range(3)

type Draw = tuple[int, Sequence[int]]  # an image's index, and the key to its augmentation


def seed_everything(key: Sequence[int]) -> None:
    set_random_seed(int(np.random.SeedSequence(key).generate_state(1)[0]))


def count_passes(batch_size: int, per_pass: int, devices: int) -> int:
    """The forward passes on each device that make up one optimizer step."""
    if batch_size < devices:
        raise UserError(
            f"A batch of {batch_size} cannot be shared by {devices} processes. Pass a larger "
            "--batch-size, or use fewer."
        )
    # Batch norms are poor on a lone image, so an odd one out joins another pass.
    most = batch_size // (devices * min(per_pass, 2))
    return max(min(math.ceil(batch_size / (devices * per_pass)), most), 1)


class StepLoader:
    """Deals steps of `batch_size` images out to the devices and their passes.

    `source`, a DataLoader, gives the dataset, the samplers and the workers' settings. An epoch is
    a whole number of steps: the last one is filled up with the epoch's first images.
    """

    def __init__(self, source: Any, batch_size: int) -> None:
        self._source = source
        self.dataset = source.dataset
        self.batch_size = batch_size
        self.per_pass = source.batch_sampler.batch_size
        self._rank, self._devices = get_dist_info()
        self.passes = count_passes(batch_size, self.per_pass, self._devices)

    def __len__(self) -> int:
        return math.ceil(len(self.dataset) / self.batch_size)

    @contextmanager
    def load(self, seed: int, epoch: int, step: int, steps: int) -> Iterator[Iterator[Any]]:
        """This device's batches, one per pass, for `steps` steps from `step` of `epoch`."""
        stream = chain.from_iterable(self._epoch(seed, number) for number in count(epoch))
        source = self._source
        pins = source.pin_memory and torch.cuda.is_available()
        loader = DataLoader(
            _SeededDataset(self.dataset),
            batch_sampler=chain.from_iterable(map(self._share, islice(stream, step, step + steps))),
            collate_fn=partial(PinnableBatch, source.collate_fn) if pins else source.collate_fn,
            num_workers=source.num_workers,
            pin_memory=pins,
            prefetch_factor=source.prefetch_factor,
            worker_init_fn=partial(_start_worker, source.worker_init_fn),
        )
        batches: Any = iter(loader)
        try:
            yield batches
        finally:
            if source.num_workers:  # they would ignore the SIGTERM that Python ends them with
                batches._shutdown_workers()

    def load_spare(self, seed: int, step: int, attempt: int) -> Iterator[Any]:
        """Batches of random images, in place of a step's that could not be learnt from."""
        key = (seed, SPARE_IMAGES, step, attempt)
        indices = np.random.default_rng(key).integers(len(self.dataset), size=self.batch_size)
        draws = [(index, (*key, place)) for place, index in enumerate(indices.tolist())]
        dataset = _SeededDataset(self.dataset)
        for share in self._share(draws):
            yield self._source.collate_fn([dataset[draw] for draw in share])

    def _epoch(self, seed: int, epoch: int) -> Iterator[Sequence[Draw]]:
        stock = self._source.batch_sampler
        order = np.resize(self._shuffle(stock.sampler, seed, epoch), len(self) * self.batch_size)
        # mmdet's batch sampler keeps upright and wide images apart, which saves padding.
        groups = type(stock)(_Order(self.dataset, order.tolist()), self.per_pass, drop_last=False)
        draws = (
            (index, (seed, AUGMENTATION, epoch, place))
            for place, index in enumerate(chain.from_iterable(groups))
        )
        return batched(draws, self.batch_size)

    def _shuffle(self, sampler: Any, seed: int, epoch: int) -> list[int]:
        """The epoch's order over all devices, of which a sampler only gives one rank's part."""
        sampler.seed = seed
        sampler.set_epoch(epoch)
        parts = []
        for rank in range(self._devices):
            sampler.rank = rank
            parts.append(list(sampler))
        order = [index for row in zip_longest(*parts) for index in row if index is not None]
        return order[: len(self.dataset)]

    def _share(self, step: Sequence[Draw]) -> list[list[Draw]]:
        parts = np.array_split(range(len(step)), self.passes * self._devices)
        return [[step[place] for place in part] for part in parts[self._rank :: self._devices]]


class _Order(Sampler[int]):
    def __init__(self, dataset: Dataset, indices: Iterable[int]) -> None:
        self.dataset = dataset
        self._indices = indices

    def __iter__(self) -> Iterator[int]:
        return iter(self._indices)


class _SeededDataset(Dataset):
    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset

    def __getitem__(self, draw: Draw) -> Any:
        index, key = draw
        seed_everything(key)
        return self._dataset[index]


def _start_worker(configured: Callable[[int], None] | None, worker: int) -> None:
    # Terminals, torchrun and job schedulers signal the whole process group, and a worker's death
    # would raise an error in the main process while it saves.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    Thread(target=_exit_with_parent, daemon=True).start()
    if configured:
        configured(worker)


def _exit_with_parent() -> None:
    """After a SIGKILL, a worker would wait for ever to hand over its last batch."""
    parent: Any = multiprocessing.parent_process()
    parent.join()
    os._exit(1)
