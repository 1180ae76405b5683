"""Gathering the faults of several files into one error."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from swin_mm.errors import UserError, refuse_if_any


class Faults:
    def __init__(self) -> None:
        self._messages: dict[str, None] = {}  # in order, each once

    @contextmanager
    def collecting(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self._messages[str(error)] = None

    def add(self, faults: Sequence[str], source: object) -> None:
        with self.collecting():
            refuse_if_any(faults, source)

    def refuse_if_any(self) -> None:
        if self._messages:
            raise UserError("\n".join(self._messages))


def repeats(what: str, values: Iterable[object]) -> list[str]:
    return [f"{what} {value} is used {n} times" for value, n in Counter(values).items() if n > 1]
