"""Switches on what `runtime` asks for and a trial confirms, around a run's steps."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

from featmix.console import say, warn
from featmix.errors import FeatmixError
from featmix.runs.stop import stop_if_requested
from featmix.training.agreement import Rejected
from featmix.training.blocks import free_blocks, learning_through
from featmix.training.compiling import Compiler, repays_compiling
from featmix.training.cuda_graph import replay_modules, replay_step, replayable_modules
from featmix.training.data_parallel import data_parallel
from featmix.training.recompute import recomputing
from featmix.training.trainer import Pass, Trainer
from featmix.training.trial import Trial

# This rank's micro-batches of a step. Loading them may be slow, so only what needs them calls it.
Samples = Callable[[], list[Any]]
# Compiled steps round differently, so they must be clearly faster.
LEAST_COMPILED_SPEEDUP = 1.1


class InUse(NamedTuple):
    cuda_graph: bool
    compiled: bool
    folded: bool
    recomputed: bool

    def names(self) -> list[str]:
        names = ("CUDA graph", "compiled blocks", "folded BatchNorm", "recomputed blocks")
        return [name for name, is_on in zip(names, self, strict=True) if is_on]


def will_compile(trainer: Trainer, samples: Samples, images: int, began: bool | None) -> bool | str:
    """Yes, no, or "auto": if faster. A resumed run goes on as it `began`, so as to round alike."""
    runtime = trainer.runtime
    if began is not None:
        if runtime.compile not in ("auto", began):
            say(f"This run keeps runtime.compile={str(began).lower()}, with which it began.")
        return began
    if runtime.compile == "auto":
        # A timing's outcome may change from one start to the next, and with it the rounding.
        may_try = not runtime.deterministic
        return may_try and repays_compiling(trainer, samples()[0], images) and "auto"
    return bool(runtime.compile)


@contextmanager
def fast_paths(trainer: Trainer, samples: Samples, compile: bool | str) -> Iterator[InUse]:
    runtime, eager, has_blocks = trainer.runtime, trainer.backpropagate, free_blocks(trainer.net)
    if (compile or runtime.recompute) and not has_blocks:
        warn(
            "Nothing is compiled or recomputed: this network has no repeated blocks, or a method "
            "acts inside each of them."
        )
        compile = False
    with ExitStack() as stack:
        stack.callback(setattr, trainer, "backpropagate", eager)
        folded = stack.enter_context(folding(trainer))
        if compile:
            stack.enter_context((compiler := Compiler(trainer)).installed())
        # Around the compiled blocks, and before any pass, which might not fit without it.
        if runtime.recompute:
            stack.enter_context(recomputing(trainer.net))
        compiled = _try_compiling(trainer, compiler, samples(), compile) if compile else None
        stop_if_requested(runtime.ranks)
        replayed = _try_graph(trainer, compiled or eager, samples)
        trainer.backpropagate = replayed or compiled or eager
        if runtime.ranks.size > 1:
            stack.enter_context(data_parallel(trainer, samples()[0]))
        recomputed = runtime.recompute and bool(has_blocks)
        yield InUse(bool(replayed), bool(compiled), folded and not compiled, recomputed)


@contextmanager
def folding(trainer: Trainer) -> Iterator[bool]:
    """A block may have a `folded_forward` for the CPU. Yields whether any has."""
    # A variance from a covariance needs full precision.
    suits = trainer.runtime.device.type == "cpu" and trainer.runtime.precision == "float32"
    blocks: list[Any] = [
        b for b in free_blocks(trainer.net) if suits and hasattr(b, "folded_forward")
    ]
    with ExitStack() as stack:
        for block in blocks:
            stack.enter_context(learning_through(block, block.folded_forward))
        yield bool(blocks)


def _try_compiling(
    trainer: Trainer, compiler: Compiler, samples: list[Any], setting: bool | str
) -> Pass | None:
    """All ranks come to the same answer."""
    ranks, eager, trial = trainer.runtime.ranks, trainer.backpropagate, Trial(trainer, samples[0])
    if setting == "auto":
        say("Trying whether compiled blocks are faster. runtime.compile=false skips this.")
    compiled, speedup, reason = None, 0.0, ""
    try:
        compiled = trial.verified(eager, lambda: compiler.compile(eager, samples), False)
        if setting == "auto":
            # A graph hides the host's time in a step, so each form is timed at its best.
            speedup = _best_speedup(trial, compiled, samples) / _best_speedup(trial, eager, samples)
    except Rejected as rejection:
        reason = str(rejection)
    stop_if_requested(ranks)
    if reason := next(filter(None, ranks.gather(reason)), ""):
        warn(f"No torch.compile: {reason}, so the run goes on uncompiled.")
        return None
    if setting != "auto":
        return compiled
    is_kept = ranks.broadcast(speedup >= LEAST_COMPILED_SPEEDUP)
    outcome = "so they stay" if is_kept else "so the run goes on without them"
    say(f"Compiled blocks are {speedup:.2f} times as fast here, {outcome}.")
    return compiled if is_kept else None


def _best_speedup(trial: Trial, plain: Pass, samples: list[Any]) -> float:
    """Of `plain` or its graph, over the eager pass."""
    eager = trial.trainer.backpropagate
    speedup = 1.0 if plain is eager else trial.speedup(eager, plain)
    if _may_replay(trial.trainer, lambda: samples):
        with suppress(Rejected):
            return max(speedup, trial.speedup(eager, _verified_graph(trial, plain)))
    return speedup


def _try_graph(trainer: Trainer, plain: Pass, samples: Samples) -> Pass | None:
    if not _may_replay(trainer, samples):
        return None
    trial, is_auto = Trial(trainer, samples()[0]), trainer.runtime.cuda_graph == "auto"
    try:
        replayed = _verified_graph(trial, plain)
        if is_auto and (speedup := trial.speedup(plain, replayed)) < 1:
            raise Rejected(f"it is slower ({speedup:.2f} times the speed)")
        return replayed
    except Rejected as reason:
        if not is_auto:
            raise FeatmixError(
                f"No CUDA graph: {reason}. Set runtime.cuda_graph=auto, to train without one."
            ) from reason
        say(f"No CUDA graph: {reason}, so the run trains eagerly.")
    gc.collect()  # the failure's traceback held the graph's memory
    return None


def _may_replay(trainer: Trainer, samples: Samples) -> bool:
    runtime = trainer.runtime
    if not runtime.cuda_graph or runtime.device.type != "cuda" or runtime.devices > 1:
        return False
    if not runtime.fixed_shapes:
        return bool(replayable_modules(trainer.net))
    return not runtime.recompute and len(samples()) == 1


def _verified_graph(trial: Trial, plain: Pass) -> Pass:
    trainer, runtime = trial.trainer, trial.trainer.runtime
    if runtime.fixed_shapes and runtime.cuda_graph == "auto":
        trial.require_memory_for_two_steps(plain)
    replay = replay_step if runtime.fixed_shapes else replay_modules
    return trial.verified(plain, lambda: replay(trainer, plain, trial.sample), True)
