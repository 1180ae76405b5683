"""Putting off a request to stop until the work is safe."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

STOP_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collects Ctrl-C, SIGTERM and a lost terminal in a list; the first takes effect on leaving.

    A repeat does not cut this short, since launchers pass on signals that have already arrived.
    """
    received: list[int] = []
    previous = {}
    if threading.current_thread() is threading.main_thread():  # no other may set handlers
        for number in STOP_SIGNALS:
            if number.name == "SIGHUP" and signal.getsignal(number) is signal.SIG_IGN:  # nohup
                continue
            previous[number] = signal.signal(number, lambda found, _: received.append(found))
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(received[0])
