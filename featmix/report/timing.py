"""What a run costs on this machine, from a few real steps."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import cycle, islice
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch

from featmix.training.context import RunContext
from featmix.training.prepare import build_trainer
from featmix.training.trainer import Trainer

TIMED_STEPS, ENOUGH_SECONDS = 10, 2.0
# A CPU's time grows in step with the batch, and a batch past its memory would kill the process.
CPU_TRIAL_BYTES = 2**29


class Cost(NamedTuple):
    train_seconds: float  # for one image, loading included
    test_seconds: float
    memory: int  # bytes, for one step
    available: int
    fast_paths: str = ""  # those that were timed
    metrics: tuple[str, ...] = ()  # those that the timed evaluation gave
    mean_batch: int = 0  # where the task's batches vary in size

    @property
    def fits(self) -> bool:
        return self.memory <= self.available


def measure(context: RunContext) -> Cost:
    trainer = build_trainer(context)
    config, device, images = context.config, context.runtime.device, trainer.task.train_samples()
    devices = context.runtime.devices
    epoch, batch_size = trainer.task.batch_indices(images, 0), config.train.batch_size
    is_regular = all(len(each) == batch_size for each in epoch[:-1])
    if not is_regular:  # as batches by tokens, whose cost depends on which samples share one
        batch_size = round(fmean(map(len, epoch)))
    micro_size = min(-(-batch_size // (config.train.accumulation * devices)), len(images))

    with (
        trainer.runtime.configured(),
        closing(trainer.task.build_loader(images, "train")) as loader,
    ):

        def batches(size: int, count: int) -> Iterator[Any]:
            if is_regular:
                return loader.batches(np.split(np.arange(size * count) % len(images), count), 0)
            own = islice(cycle(epoch), count)
            return loader.batches([b[: -(-len(b) * size // batch_size)] for b in own], 0)

        # Whether the loss would diverge at the full learning rate is not the question here.
        trainer.set_lr(0.0)
        (pair,) = batches(2, 1)
        weights, per_image = _bytes_kept(trainer, pair)
        memory = weights + micro_size * per_image
        if device.type == "cuda":
            torch.cuda.empty_cache()
            size, available = micro_size, torch.cuda.get_device_properties(device).total_memory
        else:
            size = min(micro_size, max(2, CPU_TRIAL_BYTES // per_image))
            available = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")

        try:
            compile = context.runtime.compile
            in_use = trainer.prepare(list(batches(size, config.train.accumulation)), compile)
            if device.type == "cuda":
                torch.cuda.reset_peak_memory_stats(device)
            seconds, metrics = _seconds_an_image(
                trainer, lambda: batches(size, TIMED_STEPS + 1), size
            )
            if device.type == "cuda":
                memory = torch.cuda.max_memory_reserved(device)
                seconds = [each / devices for each in seconds]  # as if they scaled perfectly
        except torch.OutOfMemoryError:
            return Cost(float("nan"), float("nan"), max(memory, available + 1), available)
    notes = ", ".join(in_use.names())
    mean_batch = 0 if is_regular else batch_size
    return Cost(seconds[0], seconds[1], memory, available, notes, metrics, mean_batch)


def _seconds_an_image(
    trainer: Trainer, batches: Callable[[], Iterator[Any]], size: int
) -> tuple[list[float], tuple[str, ...]]:
    """In training and in testing, each after a batch that warms up; and the metrics' names."""
    metrics: set[str] = set()

    def train(step: int, batch: Any) -> None:
        trainer.step([batch], [1.0], step, 0.0)

    def test(_: int, batch: Any) -> None:
        with torch.no_grad(), trainer.runtime.autocast():
            outputs = trainer.task.eval_step(trainer.net.eval(), batch)
            metrics.update(trainer.task.compute_metrics([outputs]))

    def pace(act: Callable[[int, Any], None], batches: Iterator[Any]) -> float:
        act(0, next(batches))
        trainer.runtime.synchronize()
        began = time.perf_counter()
        for step, batch in enumerate(batches, 1):
            act(step, batch)
            if time.perf_counter() - began > ENOUGH_SECONDS:
                break
        trainer.runtime.synchronize()
        return (time.perf_counter() - began) / step

    trainer.enter_training_mode()
    return [pace(act, batches()) / size for act in (train, test)], tuple(metrics)


def _bytes_kept(trainer: Trainer, batch: Any) -> tuple[int, int]:
    """For the weights, gradients and momenta; and for each of the two samples' backward pass."""
    weights = {p.untyped_storage().data_ptr(): p.nbytes for p in trainer.net.parameters()}
    saved = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    trainer.enter_training_mode()
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        trainer.step([batch], [1.0], 0, 0.0)
    activations = sum(size for address, size in saved.items() if address not in weights)
    return 3 * sum(weights.values()), activations // 2
