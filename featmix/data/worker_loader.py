"""Images of any size: worker processes decode and crop them, and hand back uint8.

torch's DataLoader is not used: it ends a stuck worker with SIGTERM, which these must ignore so that
a signal to the whole process group leaves the main process able to save, and it raises a worker's
death from a SIGCHLD handler, wherever the main process then is. It also needs /dev/shm for tensors,
and piping arrays instead was about a tenth slower than this pool.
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
from collections.abc import Iterator, Sequence
from itertools import islice
from multiprocessing.connection import Connection
from multiprocessing.util import Finalize
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2 import functional as TF

from featmix.data.batch import Crops, Loader, with_zero_border
from featmix.data.image_set import ImageSet
from featmix.data.policies import Policy
from featmix.data.transforms import Span, Transform, resize
from featmix.errors import FeatmixError
from featmix.rng import seed_for

FORK = sys.platform == "linux"
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)
# Workers split a batch into jobs, so the memory in flight hardly grows with their number.
JOB_SIZE = 8
BATCHES_AHEAD = 2
# At least enough to keep a worker busy; at most what its pipe holds without blocking.
MIN_JOBS_A_WORKER, MAX_JOBS_A_WORKER = 3, 64
# Past this ratio of resized image to window, resampling the window alone is faster.
MAX_WASTE = 6


class Job(NamedTuple):
    epoch: int
    indices: list[int]
    placements: list[list[float]]


class Cutter:
    """Does jobs, in a worker or in the main process."""

    def __init__(
        self,
        images: ImageSet,
        transform: Transform,
        mean: Sequence[float],
        masks: np.ndarray | None,
    ) -> None:
        self.images, self.transform, self.masks = images, transform, masks
        self.shape = transform.settings.image_shape
        # For the pixels, and then for the masks.
        kinds = (False,) if masks is None else (False, True)
        self._policies = [
            Policy(transform.settings, mean, for_masks)
            for for_masks in kinds
            if transform.has_policy
        ]

    def fill(self, job: Job, pixels: Tensor, masks: Tensor) -> None:
        h, w = self.shape
        for row, index in enumerate(job.indices):
            down, across, flip = job.placements[row]
            image = self.images.load(index)
            rows, columns = self.transform.crop(
                image.height, image.width, down, across, job.epoch, index
            )
            cut = self._cut(image, rows, columns)
            pixels[row] = (TF.horizontal_flip(cut) if flip else cut).permute(1, 2, 0)
            if self.masks is not None:
                grid = with_zero_border(self.masks[index][None])[0]
                height, width = self.masks.shape[1:]
                mask = grid[rows.cells(height, h)][:, columns.cells(width, w)]
                masks.numpy()[row] = mask[:, ::-1] if flip else mask
            for policy, out in zip(self._policies, (pixels, masks), strict=False):
                seed = seed_for(self.transform.seed, "policy", job.epoch, index)
                out.numpy()[row] = policy(out.numpy()[row], seed)

    def _cut(self, image: Image.Image, rows: Span, columns: Span) -> Tensor:
        """(3, H, W) uint8."""
        (h, w), interpolation = self.shape, self.transform.settings.interpolation
        top, left = rows.start, columns.start
        bottom, right = top + rows.length, left + columns.length
        if self.transform.reflects:
            down, across = (span.cells(span.total, span.length) for span in (rows, columns))
            padded = np.asarray(image).take(down, 0).take(across, 1)
            return resize(_tensor(padded), self.shape, interpolation)
        if not self.transform.cuts_window:
            # Pillow fills what lies outside the image with zeros.
            return resize(
                _tensor(image.crop((left, top, right, bottom))), self.shape, interpolation
            )
        if rows.total * columns.total <= MAX_WASTE * h * w:
            resized = resize(_tensor(image), (rows.total, columns.total), interpolation)
            return resized[:, top:bottom, left:right]
        width, height = image.size
        box = (
            left * width / columns.total,
            top * height / rows.total,
            right * width / columns.total,
            bottom * height / rows.total,
        )
        return _tensor(image.resize((w, h), Image.Resampling[interpolation.upper()], box))


def _tensor(image: Image.Image | np.ndarray) -> Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


class WorkerLoader(Loader):
    def __init__(
        self,
        images: ImageSet,
        transform: Transform,
        mean: Sequence[float],
        std: Sequence[float],
        device: torch.device,
        masks: np.ndarray | None,
        workers: int,
    ) -> None:
        super().__init__(images, transform, mean, std, device)
        self.workers = workers
        self._cutter = Cutter(images, transform, mean, masks)
        self._pool: Pool | None = None
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def crops(
        self, order: np.ndarray, placements: np.ndarray, parts: list[slice], epoch: int
    ) -> Iterator[Crops]:
        def job(piece: slice) -> Job:
            return Job(epoch, order[piece].tolist(), placements[piece].tolist())

        if self.workers:
            if self._pool is None or not self._pool.stop.still_active():
                largest = max(len(_pieces(part)) for part in parts)
                self._pool = Pool(self._cutter, self.workers, BATCHES_AHEAD * largest)
            done = self._pool.run(job(piece) for part in parts for piece in _pieces(part))
        for part in parts:
            pixels, masks = (
                torch.empty(shape, dtype=torch.uint8, pin_memory=self._stream is not None)
                for shape in _shapes(self._cutter, part.stop - part.start)
            )
            if self.workers:
                for piece in _pieces(slice(0, len(pixels))):
                    next(done).copy_to(pixels[piece], masks[piece])
            else:
                self._cutter.fill(job(part), pixels, masks)
            yield self._send(pixels), None if self._cutter.masks is None else self._send(masks)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.stop()
            self._pool = None

    def _send(self, tensor: Tensor) -> Tensor:
        """The host runs ahead of a GPU, so this copy overlaps the steps that are still queued."""
        if self._stream is None:
            return tensor.to(self.device)
        with torch.cuda.stream(self._stream):
            sent = tensor.to(self.device, non_blocking=True)
        compute = torch.cuda.current_stream(self.device)
        compute.wait_stream(self._stream)
        sent.record_stream(compute)
        return sent


def _pieces(part: slice) -> list[slice]:
    starts = range(part.start, part.stop, JOB_SIZE)
    return [slice(start, min(start + JOB_SIZE, part.stop)) for start in starts]


def _shapes(cutter: Cutter, *leading: int) -> list[tuple[int, ...]]:
    """Of the pixels and the masks. Without masks, theirs is a dummy."""
    mask_shape = (1, 1) if cutter.masks is None else cutter.shape
    return [(*leading, *cutter.shape, 3), (*leading, *mask_shape)]


class Slot(NamedTuple):
    """Shared memory for one job's result."""

    pixels: Tensor
    masks: Tensor

    def copy_to(self, pixels: Tensor, masks: Tensor) -> None:
        pixels.numpy()[:] = self.pixels.numpy()[: len(pixels)]
        masks.numpy()[:] = self.masks.numpy()[: len(masks)]


class Pool:
    """Worker w of W owns slots w, w + W, … and fills them in the order asked."""

    def __init__(self, cutter: Cutter, workers: int, jobs_ahead: int) -> None:
        each = min(max(-(-jobs_ahead // workers), MIN_JOBS_A_WORKER), MAX_JOBS_A_WORKER)
        pixels, masks = map(_shared, _shapes(cutter, workers * each, JOB_SIZE))
        self.slots = list(map(Slot, pixels, masks))
        self.pipes: list[Connection] = []
        self.processes: list[Any] = []
        self._pending: deque[int] = deque()
        self._runs = 0
        # Also runs at collection, and at exit before multiprocessing would wait for the workers.
        self.stop = Finalize(self, _kill, (self.processes, self.pipes), exitpriority=10)
        context: Any = multiprocessing.get_context("fork" if FORK else "spawn")
        # Workers inherit the mask, so no signal can reach one before it ignores them.
        unblocked = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            for _ in range(workers):
                ours, theirs = context.Pipe()
                arguments = (cutter, self.slots, theirs, os.getpid())
                process = context.Process(target=_work, args=arguments, daemon=True)
                process.start()
                theirs.close()
                self.pipes.append(ours)
                self.processes.append(process)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, unblocked)

    def run(self, jobs: Iterator[Job]) -> Iterator[Slot]:
        """The results in order. Each is valid until the next is asked for."""
        self._runs = this_run = self._runs + 1
        while self._pending:  # left by an abandoned run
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
            for job in islice(jobs, 1):
                self._exchange(slot, job)

    def _exchange(self, slot: int, job: Job | None = None) -> Exception | None:
        """Send a job to the slot's worker; or, without one, wait for its answer."""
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
        except BaseException:  # an interrupt may have left half a message in the pipe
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


def _work(cutter: Cutter, slots: list[Slot], pipe: Connection, parent: int) -> None:
    for stop_signal in STOP_SIGNALS:
        signal.signal(stop_signal, signal.SIG_IGN)
    gc.freeze()  # a collection would copy the parent's pages, and could free its CUDA tensors
    torch.set_num_threads(1)
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()
    while True:
        slot, job = pipe.recv()
        try:
            cutter.fill(job, *slots[slot])
        except FeatmixError as error:
            pipe.send(FeatmixError(str(error)))
        except Exception:
            pipe.send(RuntimeError(f"In a loader worker:\n{traceback.format_exc()}"))
        else:
            pipe.send(None)


def _die_with(parent: int) -> None:
    """The pipe cannot tell: forked siblings hold its other end open too."""
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(0)
