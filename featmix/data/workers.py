"""A pool of worker processes that write their results into shared memory.

torch's DataLoader is not used, for three reasons. It ends a stuck worker with SIGTERM, which these
workers must ignore, so that the main process can still save after a signal to the whole process
group. It raises a worker's death from a SIGCHLD handler, wherever the main process then is. And it
needs /dev/shm for tensors. Piping arrays instead was about a tenth slower than this pool, and a
loader on concurrent.futures was 27 % slower.
"""

import gc
import mmap
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from multiprocessing.connection import Connection
from multiprocessing.util import Finalize
from typing import Any

import numpy as np
import torch
from torch import Tensor

from featmix.errors import FeatmixError

FORK = sys.platform == "linux"
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)
# A worker needs this many jobs to stay busy, and its pipe holds this many without blocking.
MIN_JOBS_A_WORKER, MAX_JOBS_A_WORKER = 3, 64

# The uint8 tensors in shared memory that take one job's result.
Slot = tuple[Tensor, ...]


class WorkerPool:
    """Runs `fill(job, *slot)` in processes. Worker w of W fills the slots w, w + W, and so on."""

    def __init__(
        self,
        fill: Callable[..., None],
        slot_shapes: Sequence[tuple[int, ...]],
        workers: int,
        jobs_ahead: int,
    ) -> None:
        jobs_a_worker = min(max(-(-jobs_ahead // workers), MIN_JOBS_A_WORKER), MAX_JOBS_A_WORKER)
        buffers = [_shared((workers * jobs_a_worker, *shape)) for shape in slot_shapes]
        self.slots: list[Slot] = list(zip(*buffers, strict=True))
        self.pipes: list[Connection] = []
        self.processes: list[Any] = []
        self._pending: deque[int] = deque()
        self._runs = 0
        # This also runs when the pool is collected, and at exit, before multiprocessing would wait
        # for the workers.
        self.stop = Finalize(self, _kill, (self.processes, self.pipes), exitpriority=10)
        context: Any = multiprocessing.get_context("fork" if FORK else "spawn")
        # Workers inherit the signal mask, so no signal reaches a worker before it ignores them.
        unblocked = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            for _ in range(workers):
                ours, theirs = context.Pipe()
                arguments = (fill, self.slots, theirs, os.getpid())
                process = context.Process(target=_work, args=arguments, daemon=True)
                process.start()
                theirs.close()
                self.pipes.append(ours)
                self.processes.append(process)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, unblocked)

    def run(self, jobs: Iterator[Any]) -> Iterator[Slot]:
        """Yield the results in order. Each is valid until the next one is asked for."""
        self._runs = this_run = self._runs + 1
        while self._pending:  # An abandoned run has left these jobs.
            self._exchange(self._pending.popleft())
        for slot, job in enumerate(islice(jobs, len(self.slots))):
            self._exchange(slot, job)
        while self._pending:
            slot = self._pending.popleft()
            if (error := self._exchange(slot)) is not None:
                raise error
            yield self.slots[slot]
            if this_run != self._runs or not self.stop.still_active():
                raise RuntimeError("These batches were ended by a later call, or by close().")
            if (job := next(jobs, None)) is not None:
                self._exchange(slot, job)

    def _exchange(self, slot: int, job: Any = None) -> Exception | None:
        """Send a job to the slot's worker. Without a job, wait for that worker's answer."""
        worker = slot % len(self.pipes)
        try:
            if job is None:
                return self.pipes[worker].recv()
            self.pipes[worker].send((slot, job))
            self._pending.append(slot)
            return None
        except (EOFError, OSError):
            self.stop()
            raise FeatmixError(
                f"A loader worker died with exit code {self.processes[worker].exitcode}. "
                "If memory ran out, lower runtime.workers."
            ) from None
        except BaseException:  # An interrupt may have left half a message in the pipe.
            self.stop()
            raise


def _shared(shape: tuple[int, ...]) -> Tensor:
    if not FORK:
        return torch.empty(shape, dtype=torch.uint8).share_memory_()
    # Anonymous memory is not limited by /dev/shm, which is tiny in containers.
    return torch.frombuffer(mmap.mmap(-1, int(np.prod(shape))), dtype=torch.uint8).view(shape)


def _kill(processes: list[Any], pipes: list[Connection]) -> None:
    for process in processes:
        process.kill()
    for process, pipe in zip(processes, pipes, strict=True):
        process.join()
        pipe.close()


def _work(fill: Callable[..., None], slots: list[Slot], pipe: Connection, parent: int) -> None:
    for stop_signal in STOP_SIGNALS:
        signal.signal(stop_signal, signal.SIG_IGN)
    gc.freeze()  # A collection would copy the parent's pages, and could free its CUDA tensors.
    torch.set_num_threads(1)
    threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()
    while True:
        slot, job = pipe.recv()
        try:
            fill(job, *slots[slot])
        except FeatmixError as error:
            pipe.send(FeatmixError(str(error)))
        except Exception:
            pipe.send(RuntimeError(f"In a loader worker:\n{traceback.format_exc()}"))
        else:
            pipe.send(None)


def _exit_with_parent(parent: int) -> None:
    """The pipe does not show the parent's death, because forked workers hold it open too."""
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(0)
