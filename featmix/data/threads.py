"""File work in threads: reads and decoding release the GIL, and network disks answer slowly."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from featmix import console

Item = TypeVar("Item")
Output = TypeVar("Output")


def in_threads(
    work: Callable[[Item], Output],
    items: Sequence[Item],
    threads: int = 8,
    chunk_size: int = 1,
    title: str | None = None,
) -> Iterator[Output]:
    """Yield `work(item)` in order. An error or Ctrl-C cancels the work that has not begun.

    A thread takes `chunk_size` items at a time. With a `title`, progress is shown.
    """

    def work_on(chunk: range) -> list[Output]:
        return [work(items[index]) for index in chunk]

    pool = ThreadPoolExecutor(threads)
    try:
        with console.progress(title, len(items)) as advance:
            for outputs in pool.map(work_on, batches(len(items), chunk_size)):
                yield from outputs
                advance(len(outputs))
    finally:
        pool.shutdown(cancel_futures=True)


def batches(count: int, size: int) -> list[range]:
    return [range(start, min(start + size, count)) for start in range(0, count, size)]
