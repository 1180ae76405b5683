"""Reading and writing on other threads while the model runs, with only a few images in memory."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

THREADS = min(os.cpu_count() or 1, 4)


def ahead[T, R](
    work: Callable[[T], R], items: Iterable[T], threads: int = THREADS
) -> Iterator[Future[R]]:
    """Each item's work in order, begun up to `threads` items before it is asked for."""
    begun: deque[Future[R]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            begun.append(pool.submit(work, item))
            if len(begun) > threads:
                yield begun.popleft()
        while begun:
            yield begun.popleft()


@contextmanager
def behind(threads: int = THREADS) -> Iterator[Callable[..., None]]:
    """Gives `start(work, *arguments)`, which waits if every thread is busy. No error is lost."""
    begun: deque[Future[object]] = deque()

    def start(work: Callable[..., object], *arguments: object) -> None:
        if len(begun) == threads:
            begun.popleft().result()
        begun.append(pool.submit(work, *arguments))

    with ThreadPoolExecutor(threads) as pool:
        yield start
        for job in begun:
            job.result()
