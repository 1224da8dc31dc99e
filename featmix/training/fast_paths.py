"""Faster or leaner ways to run a training pass: other forwards for blocks, and a CUDA graph.

A block is a repeated unit of the network, such as a residual block. It can be folded, recomputed
or compiled. Only its `forward` is replaced, so a method's hook on its output works as before.
Methods act between blocks, so no random draw can cause a recompilation.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from featmix.augment.augmented import Augmented, Plan
from featmix.console import say, warn
from featmix.errors import FeatmixError
from featmix.training.cuda_graph import StepGraph, replayed
from featmix.training.runtime import Runtime
from featmix.training.task import Task, inputs_of, map_tensors

Forward = Callable[..., Any]
ForwardBackward = Callable[[Any, Plan, float], Tensor]
# What a pass has computed: by kind, such as "gradients", and then by name.
PassResults = dict[str, dict[str, Tensor]]

CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
# One class of block may come in any number of shapes. DDP has nothing to split in a block.
DYNAMO_SETTINGS = {
    "recompile_limit": 10_000,
    "accumulated_recompile_limit": 10_000,
    "optimize_ddp": False,
}
# A fast pass may differ from the eager one by this many times the eager pass's own spread.
SPREAD_FACTOR = 4
# These are relative. Compiled kernels may tip a ReLU that the repeat did not, even in float32.
MIN_TOLERANCE, MIN_COMPILED_TOLERANCE = 1e-3, 0.05
# Some true gradients are zero, so a tensor's norm counts as at least this fraction of the median.
MIN_NORM = 0.1
# float16's loss scale starts too high on purpose, and gradients that overflow cannot be compared.
TRIAL_LOSS_SCALE = 256.0
# The rest of a GPU's memory is for the allocator's gaps, the loader and evaluation.
USABLE_MEMORY = 0.8


@dataclass(frozen=True)
class FastPaths:
    """The fast paths that a trainer uses."""

    # Folded and recomputed blocks serve any batch.
    forwards: dict[nn.Module, Forward]
    folded: bool
    recomputed: bool
    # Compiled blocks and replayed modules serve only inputs of these shapes.
    shapes: frozenset[torch.Size] = frozenset()
    fixed_forwards: dict[nn.Module, Forward] = field(default_factory=dict)
    graph: StepGraph | None = None
    compiled: bool = False
    cuda_graph: bool = False

    def run(self, eager: ForwardBackward, batch: Any, plan: Plan, weight: float) -> Tensor:
        """Compute `eager(batch, plan, weight)` in the fastest way that fits the batch."""
        if self.graph and weight == 1 and self.graph.fits(batch):
            return self.graph.replay(batch, plan)
        fixed = self.fixed_forwards if inputs_of(batch).shape in self.shapes else {}
        settings = torch._dynamo.config.patch(DYNAMO_SETTINGS) if self.compiled else nullcontext()
        with settings, replacing_forwards(self.forwards | fixed):
            return eager(batch, plan, weight)

    def names(self) -> list[str]:
        in_use = {
            "CUDA graph": self.cuda_graph,
            "compiled blocks": self.compiled,
            "folded BatchNorm": self.folded and not self.compiled,
            "recomputed blocks": self.recomputed,
        }
        return [name for name in in_use if in_use[name]]


def eager_paths(net: Augmented, runtime: Runtime) -> FastPaths:
    """Return the fast paths that need no trial on the device."""
    blocks = free_blocks(net)
    folded = any(is_folded(block, runtime) for block in blocks)
    return FastPaths(block_forwards(net, runtime), folded, runtime.recompute and bool(blocks))


def free_blocks(net: Augmented) -> list[nn.Module]:
    """Return the blocks inside which no method acts."""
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
    """For each block that has one, return the function to run in place of its `forward`."""
    forwards: dict[nn.Module, Forward] = {}
    block: Any
    for block in free_blocks(net):
        forward = block.forward
        if compile:
            # The compiler fuses what folding avoids, so it gets the plain forward. With torch's own
            # random kernels, the compiled dropout can be compared with the eager one.
            options: Any = {"fallback_random": runtime.device.type == "cuda"}
            plain = MethodType(type(block).forward, block)
            forward = torch.compile(plain, dynamic=False, options=options)
        elif is_folded(block, runtime):
            forward = block.folded_forward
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
        for module, own_forward in earlier.items():
            del module.forward
            if own_forward is not None:
                module.forward = own_forward


@contextmanager
def sparing_buffers(module: nn.Module, in_place: bool = False) -> Iterator[None]:
    """Keep a pass from changing the module's buffers, such as BatchNorm's statistics.

    The pass works on copies. A CUDA graph holds the buffers' addresses, and so needs `in_place`:
    the pass then works on the buffers themselves, whose values are written back afterwards.
    """
    saved = [
        (owner, name, buffer, buffer.clone())
        for owner in module.modules()
        for name, buffer in owner.named_buffers(recurse=False)
    ]
    for owner, name, buffer, copy in saved:
        setattr(owner, name, buffer if in_place else copy)
    try:
        yield
    finally:
        for owner, name, buffer, copy in saved:
            setattr(owner, name, buffer.copy_(copy) if in_place else buffer)


def _blocks(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """A block is an innermost entry of a container that has several layers with weights."""
    for name, child in module.named_children():
        if inner := list(_blocks(child, f"{prefix}{name}.")):
            yield from inner
        elif isinstance(module, CONTAINERS) and _count_weighted_layers(child) > 1:
            yield prefix + name, child


def _count_weighted_layers(module: nn.Module) -> int:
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


class FastPathRejected(Exception):
    """Its text says why a fast path is not used."""


class _TrialCase(NamedTuple):
    batch: Any
    methods_on: bool
    seed: int


@dataclass
class FastPathTrial:
    """Adds compiled blocks and a CUDA graph, each only if it matches the pass without it.

    No fixed tolerance would serve: in bfloat16, rounding alone changes a new ResNet-110's gradients
    by about their own size. So the plain pass runs twice, and its own spread sets the tolerance.
    A trial changes no weight, buffer or loss scale, and each real step seeds its own generators.
    """

    net: Augmented
    task: Task
    runtime: Runtime
    scaler: torch.amp.GradScaler
    eager: ForwardBackward
    micro_batches: list[Any]  # This rank's share of one step.

    def choose(self, paths: FastPaths, compile: bool) -> FastPaths:
        if (compile or self.runtime.recompute) and not free_blocks(self.net):
            warn(
                "Nothing is compiled or recomputed: this network has no repeated blocks, or a "
                "method acts inside each of them."
            )
            compile = False
        paths = replace(paths, shapes=frozenset(inputs_of(b).shape for b in self.micro_batches))
        return self._with_graph(self._with_compiled_blocks(paths) if compile else paths)

    def _with_compiled_blocks(self, plain: FastPaths) -> FastPaths:
        def compile() -> FastPaths:
            torch.compiler.reset()  # The jobs of a sweep share a process.
            forwards = block_forwards(self.net, self.runtime, compile=True)
            return replace(plain, fixed_forwards=forwards, compiled=True)

        say("Compiling the network's blocks, which may take minutes.")
        compiled, own_reason = plain, ""
        try:
            compiled = self._verified(plain, compile, same_kernels=False)
        except FastPathRejected as rejection:
            own_reason = str(rejection)
        # All ranks must come to the same answer.
        if reasons := [reason for reason in self.runtime.ranks.gather(own_reason) if reason]:
            warn(f"No torch.compile: {reasons[0]}, so the run goes on uncompiled.")
            return plain
        return compiled

    def _with_graph(self, plain: FastPaths) -> FastPaths:
        runtime = self.runtime
        if not runtime.cuda_graph or runtime.device.type != "cuda" or runtime.devices > 1:
            return plain
        try:
            if names := [n for n, method in self.net.methods.items() if not method.capturable]:
                raise FastPathRejected(f"aug={names[0]} needs the host during a step")
            if not runtime.fixed_shapes:
                return self._with_module_graphs(plain)
            if not runtime.recompute and len(self.micro_batches) == 1:
                return self._with_step_graph(plain)
        except FastPathRejected as reason:
            if runtime.cuda_graph is True:
                raise FeatmixError(
                    f"No CUDA graph: {reason}. Set runtime.cuda_graph=auto, to train without one."
                ) from reason
            say(f"No CUDA graph: {reason}, so the run trains eagerly.")
        gc.collect()  # A failure's traceback held the graph's memory.
        return plain

    def _with_module_graphs(self, plain: FastPaths) -> FastPaths:
        """Where a step's tensors vary in size, a module may still set `replayable = True`. It must
        map one tensor to one without gradients, and the input's shape must decide its kernels."""
        modules = [module for module in self.net.modules() if getattr(module, "replayable", False)]
        if not modules:
            return plain
        forwards = plain.fixed_forwards | {module: replayed(module.forward) for module in modules}
        shapes = frozenset({inputs_of(self.micro_batches[0]).shape})
        fast = replace(plain, shapes=shapes, fixed_forwards=forwards, cuda_graph=True)
        return self._verified(plain, lambda: fast)

    def _with_step_graph(self, plain: FastPaths) -> FastPaths:
        batch = self.micro_batches[0]
        if self.runtime.cuda_graph == "auto":
            self._require_memory_for_two_steps(plain)
        plan = self.task.draw(self.net, batch, (), 0.0)

        def capture() -> FastPaths:
            with self._leaving_no_trace():
                graph = StepGraph(self.net, partial(plain.run, self.eager), batch, plan)
            return replace(plain, graph=graph, cuda_graph=True)

        return self._verified(plain, capture)

    def _require_memory_for_two_steps(self, plain: FastPaths) -> None:
        """A graph keeps a step's memory to itself, and an epoch's short batch runs beside it."""
        device = self.runtime.device
        for _ in range(2):  # In the first pass, cuDNN tries out its workspaces.
            torch.cuda.reset_peak_memory_stats(device)
            self._results(plain, _TrialCase(self.micro_batches[0], methods_on=True, seed=0))
        needed = 2 * torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
        total = torch.cuda.get_device_properties(device).total_memory
        if needed > USABLE_MEMORY * total / self.runtime.jobs_per_gpu:
            raise FastPathRejected(f"memory is short (it would take {needed / 2**30:.1f} GiB)")

    def _verified(
        self, plain: FastPaths, make: Callable[[], FastPaths], same_kernels: bool = True
    ) -> FastPaths:
        """Return `make()` if it gives the loss, gradients and buffers that `plain` gives, with
        every method on and with every method off. Otherwise raise `FastPathRejected`."""
        batch, inputs = self.micro_batches[0], inputs_of(self.micro_batches[0])
        # The cases differ in data and seed too, so that no stale result can serve both.
        flipped = map_tensors(lambda x: x.flip(0) if x is inputs else x, batch)
        cases = [_TrialCase(flipped, True, 0), _TrialCase(batch, False, 1)]
        references = [self._reference(plain, case, same_kernels) for case in cases]
        try:
            fast = make()
            found = [self._results(fast, case) for case in cases]
        except torch.OutOfMemoryError as error:
            raise FastPathRejected("memory is short") from error
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            raise FastPathRejected(f"it failed ({first_line or type(error).__name__})") from error
        for results, reference in zip(found, references, strict=True):
            _require_close(results, *reference)
        return fast

    def _reference(
        self, plain: FastPaths, case: _TrialCase, same_kernels: bool
    ) -> tuple[PassResults, PassResults, float]:
        """Return the plain pass's results, those of a repeat, and the least relative tolerance."""
        expected = self._results(plain, case)
        eps = torch.finfo(getattr(torch, self.runtime.precision)).eps
        if same_kernels:  # Only the order of atomic sums may differ.
            tolerance = 0.0 if self.runtime.deterministic else max(MIN_TOLERANCE, eps)
            return expected, self._results(plain, case), tolerance
        # Other kernels round differently, so the repeat's inputs move by a rounding error.
        repeat = case._replace(batch=map_tensors(lambda x: _with_noise(x, eps), case.batch))
        if self.runtime.device.type == "cpu":  # There, compiled dropout has its own random stream.
            repeat = repeat._replace(seed=case.seed + 1)
        return expected, self._results(plain, repeat), MIN_COMPILED_TOLERANCE

    def _results(self, paths: FastPaths, case: _TrialCase) -> PassResults:
        net = self.net
        plan = self.task.draw(net, self.micro_batches[0], (int(case.methods_on),), 0.0)
        before = {name: buffer.to(torch.float32, copy=True) for name, buffer in net.named_buffers()}
        self.runtime.seed_global_generators(case.seed)
        with self._leaving_no_trace():
            batch = map_tensors(torch.clone, case.batch)
            loss, mixed, *_ = paths.run(self.eager, batch, plan.forced(case.methods_on), 1.0)
            changes = {n: (b.float() - before[n]).nan_to_num() for n, b in net.named_buffers()}
            results = {
                "loss": {"loss": loss, "mixed": mixed},
                "gradients": {n: p.grad for n, p in net.named_parameters() if p.grad is not None},
                "running statistics": changes,
            }
            # A graph's next replay would overwrite these tensors.
            return map_tensors(lambda x: x.detach().to("cpu", copy=True), results)

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        """Buffers and the loss scale are restored in place, because a graph reads them there."""
        scaling = self.scaler.state_dict()
        self.scaler.load_state_dict(scaling | {"scale": TRIAL_LOSS_SCALE})
        try:
            with sparing_buffers(self.net, in_place=True):
                yield
        finally:
            self.net.zero_grad()
            self.scaler.load_state_dict(scaling)


def _with_noise(x: Tensor, eps: float) -> Tensor:
    if not x.is_floating_point():
        return x
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
    return x.clone().mul_((1 + eps * noise).to(x.device))


def _require_close(
    found: PassResults, expected: PassResults, repeated: PassResults, least: float
) -> None:
    for kind, tensors in expected.items():
        if not tensors:
            continue
        norms = torch.stack([tensor.double().norm() for tensor in tensors.values()])
        norms = norms + MIN_NORM * norms.median()
        spreads = _distances(tensors, repeated[kind])
        # A small tensor's own spread may be near zero by chance.
        typical = (spreads / norms).nan_to_num().median() * norms
        tolerances = SPREAD_FACTOR * spreads.maximum(typical) + least * norms
        if not tolerances.isfinite().all():
            raise FastPathRejected(f"the plain step overflows in its {kind}")
        same_names = found[kind].keys() == tensors.keys()
        if not same_names or not (_distances(tensors, found[kind]) <= tolerances).all():
            raise FastPathRejected(f"it differs from the plain step in its {kind}")


def _distances(expected: dict[str, Tensor], found: dict[str, Tensor]) -> Tensor:
    return torch.stack([torch.dist(expected[n].double(), found[n].double()) for n in expected])
