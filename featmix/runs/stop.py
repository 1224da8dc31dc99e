"""SIGINT, SIGTERM and SIGUSR2 ask a run to stop at the next point where it can save."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from featmix.ranks import ALONE, Ranks

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)

_received: list[int] = []


class Stopped(SystemExit):
    """It is a `SystemExit`, so that it also ends a sweep. Its code is 128 plus the signal."""


def pending_signal() -> int:
    """Return the first signal that has come, or 0."""
    return _received[0] if _received else 0


def stop_if_requested(ranks: Ranks = ALONE) -> None:
    """Stop all ranks together if any of them has got a signal."""
    (number,) = ranks.highest(pending_signal())
    if number:
        raise Stopped(128 + number)


@contextmanager
def stop_on_signals(ranks: Ranks = ALONE) -> Iterator[None]:
    """Note signals within the block. The earlier handlers come back, for a sweep's next job."""
    if threading.current_thread() is not threading.main_thread():
        yield
        stop_if_requested(ranks)
        return
    earlier = {number: signal.signal(number, _note) for number in SIGNALS}
    try:
        yield
        # A signal in the last moments must not be lost: the sweep's next job would start.
        stop_if_requested(ranks)
    finally:
        _received.clear()
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _note(number: int, _frame: FrameType | None) -> None:
    _received.append(number)
    # Wrappers forward Ctrl-C, so one key press can arrive twice. A third means "now".
    if _received.count(signal.SIGINT) > 2:
        raise KeyboardInterrupt
