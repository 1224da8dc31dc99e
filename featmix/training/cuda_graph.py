"""CUDA graphs: kernels are recorded once, and each later call launches them all together."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from featmix.augment.augmented import Plan
from featmix.training.task import inputs_of, map_tensors, tensors_of
from featmix.upload import send

WARM_UP_PASSES = 3


class GraphInputs:
    """The tensors that a graph reads. Each step's batch and plan are copied into them."""

    def __init__(self, batch: Any, plan: Plan) -> None:
        device = inputs_of(batch).device
        self.batch = map_tensors(Tensor.clone, batch)
        perm, draws = map_tensors(lambda x: x.to(device, copy=True), (plan.perm, plan.draws))
        self.plan = Plan(perm, draws, skips=False)

    def load(self, batch: Any, plan: Plan) -> None:
        fixed, fresh = _tensors(self.batch, self.plan), _tensors(batch, plan)
        for target, source in zip(fixed, fresh, strict=True):
            target.copy_(send(source, target.device))


class StepGraph:
    """A forward and backward pass as one graph. Capturing it runs `forward_backward` for real,
    so the caller must restore the network's buffers."""

    def __init__(
        self,
        net: nn.Module,
        forward_backward: Callable[[Any, Plan, float], Tensor],
        batch: Any,
        plan: Plan,
    ) -> None:
        self.inputs, self.signature = GraphInputs(batch, plan), _signature(batch)

        def run() -> Tensor:
            net.zero_grad()
            return forward_backward(self.inputs.batch, self.inputs.plan, 1.0)

        self.graph, self.outputs = _capture(run)
        self.gradients = [(parameter, parameter.grad) for parameter in net.parameters()]
        net.zero_grad()

    def fits(self, batch: Any) -> bool:
        return _signature(batch) == self.signature

    def replay(self, batch: Any, plan: Plan) -> Tensor:
        self.inputs.load(batch, plan)
        self.graph.replay()
        for parameter, gradient in self.gradients:
            parameter.grad = gradient
        return self.outputs.clone()


def replayed(forward: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Return `forward`, which needs no gradients, as a graph that its first call captures."""
    captured: list[Any] = []

    def replay(x: Tensor) -> Tensor:
        if not captured:
            fixed = x.clone()
            captured.extend([fixed, *_capture(lambda: forward(fixed))])
        fixed, graph, output = captured
        fixed.copy_(x)
        graph.replay()
        return output.clone()

    return replay


def _capture(work: Callable[[], Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    """Return the graph, and the tensor that each replay writes. A failure leaves CUDA usable."""
    gc.collect()  # Freeing an earlier graph in the middle of a capture would spoil the capture.
    torch.cuda.synchronize()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    pool = torch.cuda.graph_pool_handle()
    # When a capture fails, torch does not return to the earlier stream by itself.
    with torch.cuda.stream(stream):
        try:
            for _ in range(WARM_UP_PASSES):
                work()
        finally:
            torch.cuda.synchronize()
        # With "thread_local", other threads, such as a loader's, may go on using CUDA.
        capture = torch.cuda.graph(
            graph, pool=pool, stream=stream, capture_error_mode="thread_local"
        )
        try:
            with capture, _forbidding_syncs():
                return graph, work()
        except Exception:
            _abandon_capture(pool, stream)
            raise


@contextmanager
def _forbidding_syncs() -> Iterator[None]:
    """Make a call such as `item()` fail in torch, before CUDA can invalidate the capture."""
    earlier = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that this mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(earlier)


def _abandon_capture(pool: Any, stream: torch.cuda.Stream) -> None:
    """After an invalid capture, older torch versions leave the allocator and the random generator
    in capture mode: memory is never released again, and the next dropout fails."""
    device = torch.cuda.current_device()
    with suppress(RuntimeError):  # Newer versions have done this themselves.
        torch._C._cuda_endAllocateToPool(device, pool)
        torch._C._cuda_releasePool(device, pool)
    # The end of a valid capture resets the generator.
    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream, capture_error_mode="thread_local"):
        torch.zeros(1, device="cuda")


def _signature(batch: Any) -> list[Any]:
    return [leaf.shape if isinstance(leaf, Tensor) else leaf for leaf in tree_leaves(batch)]


def _tensors(batch: Any, plan: Plan) -> list[Tensor]:
    drawn = (draw[key] for draw in plan.draws.values() for key in sorted(draw))
    return [*tensors_of(batch), plan.perm, *drawn]
