"""Tries a fast path on the device at hand: does it compute what the plain step does, and faster?

A trial changes no weight, buffer or loss scale, and each real step seeds its own generators.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from statistics import median
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from featmix.augment.plan import Plan
from featmix.training.agreement import Reference, Rejected, Results
from featmix.training.batches import inputs_of, map_tensors
from featmix.training.buffers import restoring_buffers
from featmix.training.trainer import Pass, Trainer

TIMED_TURNS = 5
# float16's scale starts too high on purpose, and gradients that overflow cannot be compared.
LOSS_SCALE = 256.0
# The rest is for the allocator's gaps, the loader and evaluation.
USABLE_MEMORY = 0.8


@contextmanager
def _rejecting_failures() -> Iterator[None]:
    """An error that is not the fast path's own comes again in the plain step."""
    try:
        yield
    except Rejected:
        raise
    except torch.OutOfMemoryError as error:
        raise Rejected("memory is short") from error
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        raise Rejected(f"it failed ({first_line or type(error).__name__})") from error


class Trial:
    def __init__(self, trainer: Trainer, sample: Any) -> None:
        self.trainer, self.sample = trainer, sample

    def verified(self, plain: Pass, make: Callable[[], Pass], same_kernels: bool) -> Pass:
        """Returns `make()` if its loss, gradients and buffers are those of `plain`, with every
        method on and with every method off. Otherwise raises `Rejected`."""
        # The two cases differ in data and seed too, so that nothing stale can serve both.
        inputs = inputs_of(self.sample)
        reversed_images = map_tensors(lambda x: x.flip(0) if x is inputs else x, self.sample)
        cases = [
            partial(self._results, reversed_images, self._plan(0).forced(True)),
            partial(self._results, self.sample, self._plan(1).forced(False)),
        ]
        references = [
            Reference(partial(case, plain), self.trainer.runtime, seed, same_kernels)
            for seed, case in enumerate(cases)
        ]
        with _rejecting_failures():
            fast = make()
            for case, reference in zip(cases, references, strict=True):
                reference.require(partial(case, fast))
        return fast

    def speedup(self, plain: Pass, fast: Pass) -> float:
        """The median over turns, each with a draw of its own."""
        with _rejecting_failures():
            plans = map(self._plan, range(TIMED_TURNS))
            return median(self._seconds(plain, plan) / self._seconds(fast, plan) for plan in plans)

    def require_memory_for_two_steps(self, plain: Pass) -> None:
        """A graph keeps a step's memory to itself, and an epoch's short batch runs beside it."""
        device, plan = self.trainer.runtime.device, self._plan(0).forced(True)
        self._seconds(plain, plan)  # in which cuDNN tries out its workspaces
        torch.cuda.reset_peak_memory_stats(device)
        self._seconds(plain, plan)
        needed = 2 * torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
        total = torch.cuda.get_device_properties(device).total_memory
        if needed > USABLE_MEMORY * total / self.trainer.runtime.jobs_per_gpu:
            raise Rejected(f"memory is short (it would take {needed / 2**30:.1f} GiB)")

    def _plan(self, number: int) -> Plan:
        return self.trainer.task.draw(self.trainer.net, self.sample, (number,), 0.0)

    def _results(
        self, batch: Any, plan: Plan, backpropagate: Pass, change: Callable[[Tensor], Tensor]
    ) -> Results:
        net, batch = self.trainer.net, map_tensors(change, batch)
        with self._leaving_no_trace() as before:
            loss, mixed, *_ = backpropagate(batch, plan, 1.0, True)
            changes = {
                name: (buffer.float() - before[name].float()).nan_to_num()
                for name, buffer in net.named_buffers()
            }
            return {
                "loss": {"loss": loss, "mixed": mixed},
                "gradients": {n: p.grad for n, p in net.named_parameters() if p.grad is not None},
                "running statistics": changes,
            }

    def _seconds(self, backpropagate: Pass, plan: Plan) -> float:
        with self._leaving_no_trace():
            self.trainer.runtime.synchronize()
            began = perf_counter()
            backpropagate(self.sample, plan, 1.0, True)
            self.trainer.runtime.synchronize()
            return perf_counter() - began

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[dict[str, Tensor]]:
        """Yields the buffers' earlier values. All is put back in place, where a graph reads it."""
        trainer, scaling = self.trainer, self.trainer.scaler.state_dict()
        trainer.enter_training_mode()
        trainer.scaler.load_state_dict(scaling | {"scale": LOSS_SCALE})
        try:
            with restoring_buffers(trainer.net) as before:
                yield before
        finally:
            trainer.optimizer.zero_grad()
            trainer.scaler.load_state_dict(scaling)
