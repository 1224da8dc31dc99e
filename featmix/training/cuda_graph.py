"""CUDA graphs: kernels recorded once, and then launched all together."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from featmix.augment.augmented import Plan
from featmix.training.task import inputs_of, map_tensors, signature, tensors_of
from featmix.upload import send

# `Trainer.forward_backward`, or a faster form of it.
ForwardBackward = Callable[[Any, Plan, float], Tensor]
WARM_UP_PASSES = 3


class Inputs:
    """The tensors that a graph reads. Each step's batch and plan are copied into them."""

    def __init__(self, batch: Any, plan: Plan) -> None:
        device = inputs_of(batch).device
        self.batch = map_tensors(Tensor.clone, batch)
        self.plan = Plan(
            plan.perm.to(device, copy=True),
            {
                name: {key: value.to(device, copy=True) for key, value in draw.items()}
                for name, draw in plan.draws.items()
            },
            skips=False,
        )

    def load(self, batch: Any, plan: Plan) -> None:
        fixed, fresh = _tensors(self.batch, self.plan), _tensors(batch, plan)
        for target, source in zip(fixed, fresh, strict=True):
            target.copy_(send(source, target.device))


def replay_step(net: nn.Module, plain: ForwardBackward, sample: Any, plan: Plan) -> ForwardBackward:
    """The forward and backward pass as one graph, for whole batches of the sample's size."""
    inputs = Inputs(sample, plan)

    def step() -> Tensor:
        net.zero_grad()
        return plain(inputs.batch, inputs.plan, 1.0)

    try:
        with restoring_buffers(net):
            graph, outputs = _capture(step)
        gradients = [(parameter, parameter.grad) for parameter in net.parameters()]
    finally:
        net.zero_grad()

    captured = signature(sample)

    def forward_backward(batch: Any, plan: Plan, weight: float) -> Tensor:
        if weight != 1 or signature(batch) != captured:
            return plain(batch, plan, weight)
        inputs.load(batch, plan)
        graph.replay()
        for parameter, gradient in gradients:
            parameter.grad = gradient
        return outputs.clone()

    return forward_backward


def replayed_forwards(net: nn.Module) -> dict[nn.Module, Callable[..., Any]]:
    """Where a step's tensors vary in size, a module may still set `replayable = True`: it maps
    one tensor to one without gradients, and its input's shape decides all of its kernels. Each
    such module gets a graph of its own, which is captured in its first call."""
    return {m: _replayed(m.forward) for m in net.modules() if getattr(m, "replayable", False)}


def _replayed(forward: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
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
    """The graph, and the tensor that each replay writes. A failure leaves CUDA fit for use."""
    gc.collect()  # to free an earlier graph in the middle of a capture would spoil it
    torch.cuda.synchronize()
    graph, stream, pool = (
        torch.cuda.CUDAGraph(),
        torch.cuda.Stream(),
        torch.cuda.graph_pool_handle(),
    )
    # When a capture fails, torch does not return to the earlier stream by itself.
    with torch.cuda.stream(stream):
        try:
            for _ in range(WARM_UP_PASSES):
                work()
        finally:
            torch.cuda.synchronize()
        try:
            # Other threads, such as a loader's, may go on using CUDA.
            with (
                torch.cuda.graph(
                    graph, pool=pool, stream=stream, capture_error_mode="thread_local"
                ),
                _refusing_to_wait(),
            ):
                return graph, work()
        except Exception:
            _abandon_capture(pool, stream)
            raise


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """A read-back then fails in torch, before it reaches CUDA and invalidates the capture."""
    earlier = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(earlier)


def _abandon_capture(pool: Any, stream: torch.cuda.Stream) -> None:
    """After an invalid capture, older torch versions leave the allocator and the random generator
    in capture mode: memory is never released again, and the next dropout fails."""
    device = torch.cuda.current_device()
    with suppress(RuntimeError):  # where torch has done this itself
        torch._C._cuda_endAllocateToPool(device, pool)
        torch._C._cuda_releasePool(device, pool)
    # The end of a sound capture resets the generator.
    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream, capture_error_mode="thread_local"):
        torch.zeros(1, device="cuda")


def _tensors(batch: Any, plan: Plan) -> list[Tensor]:
    drawn = (draw[key] for draw in plan.draws.values() for key in sorted(draw))
    return [*tensors_of(batch), plan.perm, *drawn]


@contextmanager
def sparing_buffers(module: nn.Module) -> Iterator[None]:
    """Within this the module has copies of its buffers."""
    with _putting_back(module) as owned:
        for owner, name, buffer in owned:
            setattr(owner, name, buffer.clone())
        yield


@contextmanager
def restoring_buffers(module: nn.Module) -> Iterator[dict[str, Tensor]]:
    """For CUDA graphs, which hold the buffers' addresses: the values are written back afterwards.
    Yields those values."""
    buffers = dict(module.named_buffers())
    before = {name: buffer.clone() for name, buffer in buffers.items()}
    try:
        with _putting_back(module):
            yield before
    finally:
        for name, buffer in buffers.items():
            buffer.copy_(before[name])


@contextmanager
def _putting_back(module: nn.Module) -> Iterator[list[tuple[nn.Module, str, Tensor]]]:
    owned = [
        (owner, name, buffer)
        for owner in module.modules()
        for name, buffer in owner.named_buffers(recurse=False)
    ]
    try:
        yield owned
    finally:
        for owner, name, buffer in owned:
            setattr(owner, name, buffer)
