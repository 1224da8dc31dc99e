"""torch.compile, block by block.

Methods act between the blocks, so no draw or learning rate can cause a recompilation. Equal blocks
share their code. Evaluation, and an epoch's short last batch, run uncompiled.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from featmix.augment.hooks import leaving_no_trace
from featmix.augment.plan import Plan
from featmix.console import Advance, progress
from featmix.runs.stop import pending_signal
from featmix.training.agreement import Reference, Rejected, Results
from featmix.training.batches import inputs_of, map_tensors, signature, tensors_of
from featmix.training.blocks import free_blocks, learning_through
from featmix.training.buffers import sparing_buffers
from featmix.training.trainer import Pass, Trainer

# The forward operations of a run that repay trying one distinct block: minutes of training
# against a quarter of a minute of compiling. The GPU's is an estimate.
OPERATIONS_TO_REPAY = {"cpu": 1e13, "cuda": 1e15}
# Of the gradient that a block is checked with: float16 must hold its sums over a whole batch.
GRADIENT_SCALE = 0.01
# One class of block may come in any number of shapes. DDP has nothing to split in a block.
DYNAMO_SETTINGS = {
    "recompile_limit": 10_000,
    "accumulated_recompile_limit": 10_000,
    "optimize_ddp": False,
}


def repays_compiling(trainer: Trainer, sample: Any, images: int) -> bool:
    """For a run in which this rank trains on that many images."""
    trainer.enter_training_mode()
    distinct = {repr(block) for block in free_blocks(trainer.net) if block.training}
    with leaving_no_trace(trainer.net), FlopCounterMode(display=False) as counter:
        trainer.net.model(inputs_of(sample)[:1])
    needed = len(distinct) * OPERATIONS_TO_REPAY[trainer.runtime.device.type]
    return 0 < needed <= counter.get_total_flops() * images


class Compiler:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._blocks = free_blocks(trainer.net)
        self._is_on = False
        self._advance: Advance | None = None  # while it warms up
        # While it warms up: the arguments of one block of each kind and input shape.
        self._examples: dict[str, tuple[nn.Module, Any]] = {}

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Within this, `compile` may be called, and its pass used."""
        with ExitStack() as stack:
            stack.callback(torch.compiler.reset)  # the jobs of a sweep share a process
            stack.enter_context(torch._dynamo.config.patch(DYNAMO_SETTINGS))
            for block in self._blocks:
                stack.enter_context(learning_through(block, self._forward_of(block)))
            yield

    def compile(self, plain: Pass, samples: list[Any]) -> Pass:
        """`plain` with compiled blocks, for batches of the samples' sizes. Raises `Rejected` if a
        block's compiled form is wrong."""
        signatures = list(map(signature, samples))
        distinct = [each for n, each in enumerate(samples) if signatures[n] not in signatures[:n]]

        def backpropagate(batch: Any, plan: Plan, weight: float, is_last: bool) -> Tensor:
            with self._switched(signature(batch) in signatures):
                return plain(batch, plan, weight, is_last)

        calls = self._trainer.net.passes * (2 if self._trainer.runtime.recompute else 1)
        try:
            with progress("compiling", len(self._blocks) * len(distinct) * calls) as self._advance:
                for sample in distinct:
                    self._trainer.dry_run(sample, backpropagate)
        finally:
            examples, self._examples, self._advance = self._examples, {}, None
        if pending_signal():
            raise Rejected("the run is stopping")
        # Rounding errors grow through a deep network, and can hide a wrong block in a whole step.
        for block, arguments in examples.values():
            plain_block, compiled_block = (
                partial(self._block_results, block, arguments, is_on) for is_on in (False, True)
            )
            Reference(plain_block, self._trainer.runtime, 0, False).require(compiled_block)
        return backpropagate

    @contextmanager
    def _switched(self, is_on: bool) -> Iterator[None]:
        self._is_on = is_on
        try:
            yield
        finally:
            self._is_on = False

    def _forward_of(self, block: nn.Module) -> Callable[..., Any]:
        plain = block.forward
        # With torch's own random kernels, dropout can be compared with the plain block's.
        settings: Any = {"fallback_random": self._trainer.runtime.device.type == "cuda"}
        # The class's own, since the compiler fuses what `folding` avoids.
        own = MethodType(type(block).forward, block)
        compiled = torch.compile(own, dynamic=False, options=settings)

        def forward(*inputs: Any, **options: Any) -> Any:
            # A run that is asked to stop does not first compile its other blocks.
            if not self._is_on or (self._advance and pending_signal()):
                return plain(*inputs, **options)
            if self._advance:
                self._keep_example(block, (inputs, options))
                self._advance(1)
            return compiled(*inputs, **options)

        return forward

    def _keep_example(self, block: nn.Module, arguments: Any) -> None:
        kind = f"{block}{map_tensors(Tensor.size, arguments)}"
        if kind not in self._examples:
            self._examples[kind] = block, map_tensors(_leaf_copy, arguments)

    def _block_results(
        self, block: nn.Module, arguments: Any, is_on: bool, change: Callable[[Tensor], Tensor]
    ) -> Results:
        """Its outputs, and the gradients of a fixed random sum of them."""
        inputs, options = map_tensors(change, arguments)
        sources = [x for x in tensors_of([arguments, list(block.parameters())]) if x.requires_grad]
        with self._switched(is_on), sparing_buffers(block):
            with self._trainer.runtime.autocast():
                outputs = tensors_of(block(*inputs, **options))
            draws = torch.Generator().manual_seed(1)
            sums = [(y * torch.randn(y.shape, generator=draws).to(y.device)).sum() for y in outputs]
            total = torch.stack(sums).sum() * GRADIENT_SCALE
            gradients = (
                torch.autograd.grad(total, sources, materialize_grads=True) if sources else ()
            )
        return {
            "block outputs": {str(n): y for n, y in enumerate(outputs)},
            "block gradients": {str(n): gradient for n, gradient in enumerate(gradients)},
        }


def _leaf_copy(x: Tensor) -> Tensor:
    return x.detach().clone().requires_grad_(x.requires_grad)
