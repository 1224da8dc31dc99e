"""Messages and progress: a bar with the time left in a terminal, plain lines in a log."""

import errno
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import TextIO

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    TaskProgressColumn,
    TextColumn,
    TimeRemainingColumn,
)

SECONDS_BETWEEN_LOG_LINES = 60

Advance = Callable[[int], None]

_bars: list[Progress] = []  # the live display, while there is one


def say(message: str) -> None:
    _write(message, sys.stdout)


def warn(message: str) -> None:
    complain(f"warning: {message}")


def complain(message: str) -> None:
    _write(message, sys.stderr)


# A command prepares its run several times, and a sweep each of its jobs.
say_once = cache(say)
complain_once = cache(complain)


def _write(message: str, stream: TextIO) -> None:
    """A run must not fail because the pipe or the terminal that it reports to has closed."""
    try:
        print(message, file=stream, flush=True)
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.EIO):
            raise
        # Libraries write there too, and Python flushes the unsent text again at exit.
        with Path(os.devnull).open("wb") as nowhere:
            for lost in [fd for fd in (1, 2) if os.path.sameopenfile(fd, stream.fileno())]:
                os.dup2(nowhere.fileno(), lost)


@contextmanager
def progress(description: str | None, total: int | None, done: int = 0) -> Iterator[Advance]:
    """Yields a function to call with each amount of finished work. No description, no bar."""
    if description is None:
        yield lambda amount: None
        return
    if not sys.stdout.isatty():
        yield _log_lines(description, total, done)
        return
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        TextColumn("left"),
    )
    with ExitStack() as stack:
        # A terminal has one live display, so a bar within a bar joins it.
        if not _bars:
            console = Console(soft_wrap=True)
            bars = Progress(*columns, console=console, transient=True, speed_estimate_period=600)
            _bars.append(stack.enter_context(bars))
            stack.callback(_bars.clear)
        (bars,) = _bars
        task = bars.add_task(description, total=total, completed=done)
        stack.callback(bars.remove_task, task)
        yield lambda amount: bars.advance(task, amount)


def _log_lines(description: str, total: int | None, done: int) -> Advance:
    began = last_line = time.monotonic()
    done_before = done

    def advance(amount: int) -> None:
        nonlocal done, last_line
        done += amount
        now = time.monotonic()
        if now - last_line < SECONDS_BETWEEN_LOG_LINES or done == done_before:
            return
        last_line = now
        if total is None:
            say(f"{description}: {done:,}")
        else:
            left = timedelta(seconds=round((now - began) * (total - done) / (done - done_before)))
            say(f"{description}: {done:,} of {total:,}, {left} left")

    return advance
