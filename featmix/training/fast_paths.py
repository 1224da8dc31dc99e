"""Compiled blocks and a CUDA graph, each used only after a comparison with the eager step.

No fixed tolerance would serve: in bfloat16, rounding alone changes a new ResNet-110's gradients
by about their own size. So the eager step runs twice, and its own spread sets the tolerance.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from featmix.augment.augmented import Augmented, Plan
from featmix.console import say, warn
from featmix.errors import FeatmixError
from featmix.training.cuda_graph import (
    ForwardBackward,
    replay_step,
    replayed_forwards,
    restoring_buffers,
    sparing_buffers,
)
from featmix.training.runtime import Runtime
from featmix.training.task import Task, inputs_of, map_tensors

Forward = Callable[..., Any]
CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def free_blocks(net: Augmented) -> list[nn.Module]:
    """The blocks that no method reaches into."""
    paths = net.edited_paths()
    return [
        block
        for name, block in _blocks(net.model, "")
        if not any(path.startswith(f"{name}.") for path in paths)
    ]


def is_folded(block: nn.Module, runtime: Runtime) -> bool:
    """A block may have a `folded_forward` for the CPU. Its variances need full precision."""
    suits = runtime.device.type == "cpu" and runtime.precision == "float32"
    return suits and hasattr(block, "folded_forward")


def block_forwards(
    net: Augmented, runtime: Runtime, compile: bool = False
) -> dict[nn.Module, Forward]:
    """For each block that has one, the function to run in place of its `forward`."""
    forwards: dict[nn.Module, Forward] = {}
    block: Any
    for block in free_blocks(net):
        if compile:
            # The class's own forward, since the compiler fuses what folding avoids. With torch's
            # own random kernels, dropout can be compared with the eager block's.
            options: Any = {"fallback_random": runtime.device.type == "cuda"}
            own = MethodType(type(block).forward, block)
            forward = torch.compile(own, dynamic=False, options=options)
        else:
            forward = block.folded_forward if is_folded(block, runtime) else block.forward
        if runtime.recompute:
            forward = partial(_recompute, block, forward)
        if forward != block.forward:
            forwards[block] = _only_in_training(block, forward)
    return forwards


@contextmanager
def replacing_forwards(forwards: dict[nn.Module, Forward]) -> Iterator[None]:
    earlier = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        module.forward = forward
    try:
        yield
    finally:
        for module, own in earlier.items():
            del module.forward
            if own is not None:
                module.forward = own


def _blocks(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """A block is an innermost entry of a container that has several layers with weights."""
    for name, child in module.named_children():
        if inner := list(_blocks(child, f"{prefix}{name}.")):
            yield from inner
        elif isinstance(module, CONTAINERS) and _weighted_layers(child) > 1:
            yield prefix + name, child


def _weighted_layers(module: nn.Module) -> int:
    return sum(bool(list(layer.parameters(recurse=False))) for layer in module.modules())


def _only_in_training(block: nn.Module, forward: Forward) -> Forward:
    plain = block.forward

    def choose(*inputs: Any, **options: Any) -> Any:
        learns = block.training and torch.is_grad_enabled()
        return (forward if learns else plain)(*inputs, **options)

    return choose


def _recompute(block: nn.Module, forward: Forward, /, *inputs: Any, **options: Any) -> Any:
    """Keep only the block's input, and run the block again for its gradient."""
    # A DenseNet goes on appending to the list that it hands to a block.
    kept = [list(x) if isinstance(x, list) else x for x in inputs]
    return checkpoint(
        forward,
        *kept,
        use_reentrant=False,
        context_fn=lambda: (nullcontext(), sparing_buffers(block)),
        **options,
    )


# By kind, such as "gradients", and then by name.
Results = dict[str, dict[str, Tensor]]

TIMES_THE_SPREAD = 4
# Relative. Compiled kernels may tip a ReLU that the repeat did not, even in float32.
MIN_TOLERANCE, MIN_COMPILED_TOLERANCE = 1e-3, 0.05
# Some true gradients are zero, so a tensor counts as at least this fraction of the median one.
MIN_SIZE = 0.1
# float16's scale starts too high on purpose, and gradients that overflow cannot be compared.
LOSS_SCALE = 256.0
# The rest is for the allocator's gaps, the loader and evaluation.
USABLE_MEMORY = 0.8
# One class of block may come in any number of shapes. DDP has nothing to split in a block.
DYNAMO_SETTINGS = {
    "recompile_limit": 10_000,
    "accumulated_recompile_limit": 10_000,
    "optimize_ddp": False,
}


class FastPaths(NamedTuple):
    cuda_graph: bool
    compiled: bool
    folded: bool
    recomputed: bool

    def names(self) -> list[str]:
        names = ("CUDA graph", "compiled blocks", "folded BatchNorm", "recomputed blocks")
        return [name for name, is_on in zip(names, self, strict=True) if is_on]


class Rejected(Exception):
    """Why a fast path is not used."""


@dataclass
class Trial:
    """It changes no weight, buffer or loss scale, and each real step seeds its own generators."""

    net: Augmented
    task: Task
    runtime: Runtime
    scaler: torch.amp.GradScaler
    samples: list[Any]  # this rank's micro-batches of one step

    def choose(self, eager: ForwardBackward, compile: bool) -> tuple[ForwardBackward, FastPaths]:
        """Wrap `eager` in the fast paths that are wanted and that pass the comparison."""
        blocks = free_blocks(self.net)
        if (compile or self.runtime.recompute) and not blocks:
            warn(
                "Nothing is compiled or recomputed: this network has no repeated blocks, or a "
                "method acts inside each of them."
            )
        compiled = self._try_compiling(eager) if compile and blocks else None
        replayed = self._try_graph(compiled or eager)
        folded = not compiled and any(is_folded(block, self.runtime) for block in blocks)
        recomputed = self.runtime.recompute and bool(blocks)
        in_use = FastPaths(bool(replayed), bool(compiled), folded, recomputed)
        return replayed or compiled or eager, in_use

    def _try_compiling(self, eager: ForwardBackward) -> ForwardBackward | None:
        """All ranks come to the same answer."""

        def compile() -> ForwardBackward:
            torch.compiler.reset()  # the jobs of a sweep share a process
            forwards = block_forwards(self.net, self.runtime, compile=True)
            return torch._dynamo.config.patch(DYNAMO_SETTINGS)(
                _using(forwards, eager, self.samples)
            )

        say("Compiling the network's blocks, which may take minutes.")
        compiled, reason = None, ""
        try:
            compiled = self._verified(eager, compile, same_kernels=False)
        except Rejected as rejection:
            reason = str(rejection)
        if reason := next(filter(None, self.runtime.ranks.gather(reason)), ""):
            warn(f"No torch.compile: {reason}, so the run goes on uncompiled.")
            return None
        return compiled

    def _try_graph(self, plain: ForwardBackward) -> ForwardBackward | None:
        runtime, sample = self.runtime, self.samples[0]
        if not runtime.cuda_graph or runtime.device.type != "cuda" or runtime.devices > 1:
            return None
        try:
            if not runtime.fixed_shapes:
                forwards = replayed_forwards(self.net)
                if forwards:
                    return self._verified(plain, lambda: _using(forwards, plain, [sample]))
            elif not runtime.recompute and len(self.samples) == 1:
                if runtime.cuda_graph == "auto":
                    self._require_memory_for_two_steps(plain)
                plan = self.task.draw(self.net, sample, (), 0.0)
                return self._verified(plain, lambda: replay_step(self.net, plain, sample, plan))
        except Rejected as reason:
            if runtime.cuda_graph is True:
                raise FeatmixError(
                    f"No CUDA graph: {reason}. Set runtime.cuda_graph=auto, to train without one."
                ) from reason
            say(f"No CUDA graph: {reason}, so the run trains eagerly.")
        gc.collect()  # a failure's traceback held the graph's memory
        return None

    def _require_memory_for_two_steps(self, plain: ForwardBackward) -> None:
        """A graph keeps a step's memory to itself, and an epoch's short batch runs beside it."""
        device = self.runtime.device
        for _ in range(2):  # in the first pass, cuDNN tries out its workspaces
            torch.cuda.reset_peak_memory_stats(device)
            self._results(plain, self.samples[0], methods_on=True, seed=0)
        needed = 2 * torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
        total = torch.cuda.get_device_properties(device).total_memory
        if needed > USABLE_MEMORY * total / self.runtime.jobs_per_gpu:
            raise Rejected(f"memory is short (it would take {needed / 2**30:.1f} GiB)")

    def _verified(
        self, plain: ForwardBackward, make: Callable[[], ForwardBackward], same_kernels: bool = True
    ) -> ForwardBackward:
        """Return `make()` if its loss, gradients and buffers are those of `plain`, with every
        method on and with every method off. Otherwise raise `Rejected`."""
        # The two cases differ in data and seed too, so that nothing stale can serve both.
        sample, inputs = self.samples[0], inputs_of(self.samples[0])
        reversed_images = map_tensors(lambda x: x.flip(0) if x is inputs else x, sample)
        cases = [(reversed_images, True, 0), (sample, False, 1)]
        references = [self._reference(plain, *case, same_kernels) for case in cases]
        try:
            fast = make()
            found = [self._results(fast, *case) for case in cases]
        except torch.OutOfMemoryError as error:
            raise Rejected("memory is short") from error
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            raise Rejected(f"it failed ({first_line or type(error).__name__})") from error
        for results, reference in zip(found, references, strict=True):
            _require_close(results, *reference)
        return fast

    def _reference(
        self, plain: ForwardBackward, batch: Any, methods_on: bool, seed: int, same_kernels: bool
    ) -> tuple[Results, Results, float]:
        """The plain step's results, those of a repeat, and the smallest relative tolerance."""
        expected = self._results(plain, batch, methods_on, seed)
        eps = torch.finfo(getattr(torch, self.runtime.precision)).eps
        if same_kernels:  # only the order of atomic sums may differ
            tolerance = 0.0 if self.runtime.deterministic else max(MIN_TOLERANCE, eps)
            return expected, self._results(plain, batch, methods_on, seed), tolerance
        # Other kernels round differently, so the repeat's inputs move by a rounding error.
        nudged = map_tensors(lambda x: _nudged(x, eps), batch)
        # On a CPU, compiled dropout has a random stream of its own.
        other_seed = seed + 1 if self.runtime.device.type == "cpu" else seed
        repeated = self._results(plain, nudged, methods_on, other_seed)
        return expected, repeated, MIN_COMPILED_TOLERANCE

    def _results(self, run: ForwardBackward, batch: Any, methods_on: bool, seed: int) -> Results:
        """They are copied to the host, since a graph overwrites its own."""
        net, batch = self.net, map_tensors(torch.clone, batch)
        plan = self.task.draw(net, self.samples[0], (int(methods_on),), 0.0).forced(methods_on)
        self.runtime.seed_global_generators(seed)
        with self._leaving_no_trace() as before:
            loss, mixed, *_ = run(batch, plan, 1.0)
            changes = {
                name: (buffer.float() - before[name].float()).nan_to_num()
                for name, buffer in net.named_buffers()
            }
            results = {
                "loss": {"loss": loss, "mixed": mixed},
                "gradients": {n: p.grad for n, p in net.named_parameters() if p.grad is not None},
                "running statistics": changes,
            }
            return map_tensors(lambda x: x.detach().to("cpu", copy=True), results)

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[dict[str, Tensor]]:
        """Yield the buffers' earlier values. All is put back in place, where a graph reads it."""
        scaling = self.scaler.state_dict()
        self.scaler.load_state_dict(scaling | {"scale": LOSS_SCALE})
        try:
            with restoring_buffers(self.net) as before:
                yield before
        finally:
            self.net.zero_grad()
            self.scaler.load_state_dict(scaling)


def _using(
    forwards: dict[nn.Module, Forward], plain: ForwardBackward, samples: list[Any]
) -> ForwardBackward:
    """`plain` with these forwards. They serve fixed sizes, so a short batch runs without."""
    shapes = {inputs_of(sample).shape for sample in samples}

    def forward_backward(batch: Any, plan: Plan, weight: float) -> Tensor:
        with replacing_forwards(forwards if inputs_of(batch).shape in shapes else {}):
            return plain(batch, plan, weight)

    return forward_backward


def _nudged(x: Tensor, eps: float) -> Tensor:
    if not x.is_floating_point():
        return x
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
    return x.clone().mul_((1 + eps * noise).to(x.device))


def _require_close(found: Results, expected: Results, repeated: Results, least: float) -> None:
    for kind, tensors in expected.items():
        if not tensors:
            continue
        sizes = torch.stack([tensor.double().norm() for tensor in tensors.values()])
        sizes = sizes + MIN_SIZE * sizes.median()
        spreads = _distances(tensors, repeated[kind])
        # A small tensor's own spread may be near zero by chance.
        typical = (spreads / sizes).nan_to_num().median() * sizes
        tolerances = TIMES_THE_SPREAD * spreads.maximum(typical) + least * sizes
        if not tolerances.isfinite().all():
            raise Rejected(f"it cannot be checked, as the plain step overflows in its {kind}")
        if (
            found[kind].keys() != tensors.keys()
            or not (_distances(tensors, found[kind]) <= tolerances).all()
        ):
            raise Rejected(f"it differs from the plain step in its {kind}")


def _distances(expected: dict[str, Tensor], found: dict[str, Tensor]) -> Tensor:
    return torch.stack([torch.dist(expected[n].double(), found[n].double()) for n in expected])
