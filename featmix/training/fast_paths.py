"""Switches on what `runtime` asks for and a trial confirms, around a run's steps."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from featmix.console import say, warn
from featmix.data.batch import Batch
from featmix.errors import FeatmixError
from featmix.runs.stop import stop_if_requested
from featmix.training.agreement import Rejected
from featmix.training.blocks import free_blocks
from featmix.training.compiling import Compiler, repays_compiling
from featmix.training.cuda_graph import replay_modules, replay_step, replayable_modules
from featmix.training.data_parallel import data_parallel
from featmix.training.folding import folding
from featmix.training.recompute import recomputing
from featmix.training.step import Learner, Pass
from featmix.training.trial import Trial

# This rank's parts of a step. Loading them may be slow, so only what needs them calls it.
Samples = Callable[[], list[Batch]]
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


def will_compile(learner: Learner, samples: Samples, images: int, began: bool | None) -> bool | str:
    """Yes, no, or "auto": if faster. A resumed run goes on as it `began`, so as to round alike."""
    runtime = learner.runtime
    if began is not None:
        if runtime.compile not in ("auto", began):
            say(f"This run keeps runtime.compile={str(began).lower()}, with which it began.")
        return began
    if runtime.compile == "auto":
        # A timing's verdict may change from one start to the next, and with it the rounding.
        may_try = not runtime.deterministic
        return may_try and repays_compiling(learner, samples()[0], images) and "auto"
    return bool(runtime.compile)


@contextmanager
def fast_paths(learner: Learner, samples: Samples, compile: bool | str) -> Iterator[InUse]:
    runtime, eager, has_blocks = learner.runtime, learner.backpropagate, free_blocks(learner.net)
    if (compile or runtime.recompute) and not has_blocks:
        warn(
            "Nothing is compiled or recomputed: this network has no repeated blocks, or a method "
            "acts inside each of them."
        )
        compile = False
    with ExitStack() as stack:
        stack.callback(setattr, learner, "backpropagate", eager)
        folded = stack.enter_context(folding(learner))
        if compile:
            stack.enter_context((compiler := Compiler(learner)).installed())
        # Around the compiled blocks, and before any pass, which might not fit without it.
        if runtime.recompute:
            stack.enter_context(recomputing(learner.net))
        compiled = _try_compiling(learner, compiler, samples(), compile) if compile else None
        stop_if_requested(runtime.ranks)
        replayed = _try_graph(learner, compiled or eager, samples)
        learner.backpropagate = replayed or compiled or eager
        if runtime.ranks.size > 1:
            stack.enter_context(data_parallel(learner, samples()[0]))
        recomputed = runtime.recompute and bool(has_blocks)
        yield InUse(bool(replayed), bool(compiled), folded and not compiled, recomputed)


def _try_compiling(
    learner: Learner, compiler: Compiler, samples: list[Batch], setting: bool | str
) -> Pass | None:
    """All ranks come to the same answer."""
    ranks, eager, trial = learner.runtime.ranks, learner.backpropagate, Trial(learner, samples[0])
    if setting == "auto":
        say("Trying whether compiled blocks are faster. runtime.compile=false skips this.")
    compiled, speedup, reason = None, 0.0, ""
    try:
        compiled = trial.verified(eager, lambda: compiler.compile(eager, samples), False)
        if setting == "auto":
            # A graph hides the host's share of a step, so each form is timed at its best.
            speedup = _best_speedup(trial, compiled, samples) / _best_speedup(trial, eager, samples)
    except Rejected as rejection:
        reason = str(rejection)
    stop_if_requested(ranks)
    if reason := next(filter(None, ranks.gather(reason)), ""):
        warn(f"No torch.compile: {reason}, so the run goes on uncompiled.")
        return None
    if setting != "auto":
        return compiled
    is_kept = ranks.from_leader(speedup >= LEAST_COMPILED_SPEEDUP)
    verdict = "so they stay" if is_kept else "so the run goes on without them"
    say(f"Compiled blocks are {speedup:.2f} times as fast here, {verdict}.")
    return compiled if is_kept else None


def _best_speedup(trial: Trial, plain: Pass, samples: list[Batch]) -> float:
    """Of `plain` or its graph, over the eager pass."""
    eager = trial.learner.backpropagate
    speedup = 1.0 if plain is eager else trial.speedup(eager, plain)
    if _may_replay(trial.learner, lambda: samples):
        with suppress(Rejected):
            return max(speedup, trial.speedup(eager, _verified_graph(trial, plain)))
    return speedup


def _try_graph(learner: Learner, plain: Pass, samples: Samples) -> Pass | None:
    if not _may_replay(learner, samples):
        return None
    trial, is_auto = Trial(learner, samples()[0]), learner.runtime.cuda_graph == "auto"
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


def _may_replay(learner: Learner, samples: Samples) -> bool:
    runtime = learner.runtime
    if not runtime.cuda_graph or runtime.device.type != "cuda" or runtime.devices > 1:
        return False
    if not runtime.fixed_shapes:
        return bool(replayable_modules(learner.net))
    return not runtime.recompute and len(samples()) == 1


def _verified_graph(trial: Trial, plain: Pass) -> Pass:
    learner, runtime = trial.learner, trial.learner.runtime
    if runtime.fixed_shapes and runtime.cuda_graph == "auto":
        trial.require_memory_for_two_steps(plain)
    replay = replay_step if runtime.fixed_shapes else replay_modules
    return trial.verified(plain, lambda: replay(learner, plain, trial.sample), True)
