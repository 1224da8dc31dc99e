"""The one training loop, for every task and device."""

import math
import time
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from featmix.config.training import USUAL_WARMUP_STEPS
from featmix.console import Advance, progress, say
from featmix.data.loader import BatchSource
from featmix.errors import FeatmixError
from featmix.rng import seed_for
from featmix.runs.folder import Row, RunFolder, append_rows, rewind
from featmix.runs.result import without_test
from featmix.runs.settings import RunSettings
from featmix.runs.stop import Stopped, pending_signal, stop_if_requested
from featmix.runs.tracker import Tracker
from featmix.training import checkpoint
from featmix.training.distributed import ProcessGroup
from featmix.training.evaluation import Split, evaluate, held_out_splits
from featmix.training.optim import Ema, EpochAverage, Schedule
from featmix.training.record import EMA_PREFIX, Record, describe_epoch
from featmix.training.task import Task
from featmix.training.trainer import Trainer


@dataclass(frozen=True)
class Training:
    """Everything that the loop trains and evaluates with."""

    trainer: Trainer
    schedule: Schedule
    loader: BatchSource
    splits: dict[str, Split]  # "test", and "val" if some images are held out.
    keeps_best: bool = True  # Whether to save the weights of the best epoch on "val".
    # Error messages advise changing these settings.
    lr_keys: str = "optim.lr, or set optim.warmup_epochs"
    accumulation_key: str = "train.accumulation"


def warmup_steps(task: Task) -> int:
    """Return `optim.warmup_steps`, or its default for this run. No stage needs to have run."""
    config = task.context.config
    if config.optim.warmup_steps is not None:
        return config.optim.warmup_steps
    steps = config.train.epochs * task.fewest_batches()
    return USUAL_WARMUP_STEPS if steps > USUAL_WARMUP_STEPS else max(1, steps // 5)


def make_training(trainer: Trainer, cycles: int = 1, **options: Any) -> Training:
    """The learning-rate schedule repeats `cycles` times. `options` are fields of `Training`."""
    task, config = trainer.task, trainer.task.context.config
    # The EMA starts only now, because a stage may have supplied the starting weights.
    if config.train.ema_decay is not None:
        trainer.ema = Ema(trainer.net, config.train.ema_decay)
    samples = task.train_samples()
    batches, weights = partial(task.batch_indices, samples), task.sample_weights(samples)
    optim = replace(config.optim, warmup_steps=warmup_steps(task))
    schedule = Schedule(config.train, optim, batches, weights, cycles)
    if config.optim.warmup_steps and config.optim.warmup_steps >= schedule.steps:
        raise FeatmixError(
            f"optim.warmup_steps={optim.warmup_steps} would take up all of the run's "
            f"{schedule.steps:,} steps. Lower it, or raise train.epochs."
        )
    return Training(
        trainer, schedule, task.build_loader(samples, "train"), held_out_splits(task), **options
    )


def train(
    training: Training, folder: RunFolder, tracker: Tracker, settings: RunSettings
) -> dict[str, Any]:
    """Train from the folder's checkpoint, or from the start, to the last epoch."""
    with ExitStack() as stack:
        stack.enter_context(training.trainer.runtime.configured())
        for loader in (training.loader, *(split.loader for split in training.splits.values())):
            stack.enter_context(closing(loader))
        record = _Loop(training, folder, tracker, settings).run()
    shown, _ = training.schedule.epoch_totals(0)
    return {
        **record.result(training.trainer.task.metric),
        "seconds": sum(shown / row["train/images_per_second"] for row in record.history),
        "train_examples": training.schedule.examples,
        **{f"{name}_examples": split.examples for name, split in training.splits.items()},
    }


class _PendingStep(NamedTuple):
    """A step whose loss and logs are still on the device."""

    row: Row
    batch_weight: float
    values: Tensor
    log_names: tuple[str, ...]


class _Loop:
    def __init__(
        self, training: Training, folder: RunFolder, tracker: Tracker, settings: RunSettings
    ) -> None:
        self.training, self.settings = training, settings
        self.folder, self.tracker = folder, tracker
        self.trainer, self.schedule = training.trainer, training.schedule
        self.ranks = training.trainer.runtime.ranks
        self.record, self.average = Record(), EpochAverage()
        self.pending: list[_PendingStep] = []
        self.saved_step = 0
        self.saved_at = self.timed_from = time.monotonic()

    def run(self) -> Record:
        say(f"Training on {self.trainer.runtime}.")
        self.resume()
        try:
            self.prepare_trainer()
            with progress("training", self.schedule.steps, self.record.step) as advance:
                for epoch in range(len(self.record.history), self.schedule.train.epochs):
                    self.train_epoch(epoch, advance)
                    self.end_epoch(epoch)
                    self.save()
        except Stopped:
            self.save()
            say(f"Saved after step {self.record.step}. Repeat the command to go on.")
            raise
        except torch.OutOfMemoryError as error:
            raise self.out_of_memory() from error
        return self.record

    def resume(self) -> None:
        """Load the checkpoint if there is one, and drop the rows that were logged after it."""
        path = self.folder.checkpoint
        stored = checkpoint.read_checkpoint(path) if self.ranks.is_main and path.exists() else None
        if state := self.ranks.broadcast(stored):
            checkpoint.restore_trainer(self.trainer, state)
            self.record = Record(**state["record"] | {"cuda_graph": False})
            self.average = EpochAverage(**state.get("epoch_average", {}))
            self.saved_step = self.record.step
            if self.ranks.is_main:  # A kill may have come between the two files.
                self.save_if_best(state)
            say(f"Resuming after step {self.record.step} of {self.schedule.steps}.")
        else:
            self.save()
        if self.ranks.is_main:
            last_written = self.record.step - 1 if self.record.held_row else self.record.step
            self.track(rewind(self.folder.metrics, last_written))

    def prepare_trainer(self) -> None:
        trainer, record = self.trainer, self.record
        # With the epoch set, the dry run checks the kind of step that comes next.
        trainer.task.set_epoch(trainer.net.model, len(record.history))
        # Compiled steps round differently, so a resumed run goes on as it began.
        compile = record.compiled if record.step else trainer.runtime.compile
        if compile != trainer.runtime.compile:
            say(f"This run keeps runtime.compile={str(compile).lower()}, with which it began.")
        indices = self.schedule.shards(0, self.ranks)[0].micro_batches
        paths = trainer.prepare(list(self.training.loader.batches(indices, 0)), compile)
        record.compiled, record.cuda_graph = paths.compiled, paths.cuda_graph
        say(f"Fast paths: {', '.join(paths.names()) or 'none'}.")

    def train_epoch(self, epoch: int, advance: Advance) -> None:
        """Take the epoch's remaining steps."""
        trainer, record, schedule = self.trainer, self.record, self.schedule
        steps_done = record.step - epoch * schedule.steps_per_epoch
        # A task's hooks between steps must draw the same numbers after a resume.
        trainer.runtime.seed_global_generators(seed_for(trainer.seed, "epoch", epoch))
        shards = schedule.shards(epoch, self.ranks)[steps_done:]
        trainer.task.set_epoch(trainer.net.model, epoch)
        if not shards:
            return
        stop_if_requested(self.ranks)
        trainer.enter_training_mode()
        self.timed_from = time.monotonic()
        all_indices = [indices for shard in shards for indices in shard.micro_batches]
        batches = self.training.loader.batches(all_indices, epoch)
        for shard in shards:
            lr = trainer.set_lr(schedule.lr_factor(record.step))
            micro_batches = islice(batches, len(shard.micro_batches))
            fraction_done = record.step / schedule.steps
            values = trainer.step(micro_batches, shard.loss_weights, record.step, fraction_done)
            record.step += 1
            row = {"step": record.step, "epoch": epoch + 1, "lr": lr}
            self.pending.append(_PendingStep(row, shard.batch_weight, values, trainer.log_names))
            advance(1)
            save_due, stopping = self.ranks.highest(
                time.monotonic() - self.saved_at >= 60 * self.settings.checkpoint_minutes,
                pending_signal(),
            )
            if save_due or stopping or record.step % self.settings.log_every == 0:
                self.log_pending_steps()
                stop_if_requested(self.ranks)
                if save_due:
                    self.save()
        self.log_pending_steps()

    def end_epoch(self, epoch: int) -> None:
        """Evaluate the network if that is due, and log the epoch."""
        trainer, record = self.trainer, self.record
        trainer.runtime.seed_global_generators(seed_for(trainer.seed, "epoch end", epoch))
        self.broadcast_buffers()
        self.average.after_epoch(trainer.net, epoch + 1, self.schedule.train)
        scores = self.score_splits() if self.schedule.evaluates_after(epoch + 1) else {}
        if scores and trainer.ema is not None:
            with trainer.ema.swapped_in():
                self.broadcast_buffers()
                for split, metrics in self.score_splits().items():
                    scores[split] |= {EMA_PREFIX + name: value for name, value in metrics.items()}
        trainer.task.end_epoch(trainer.net.eval(), epoch)
        row = record.close_epoch(*self.schedule.epoch_totals(epoch), scores)
        assert record.held_row is not None
        self.write([record.held_row | row])
        record.held_row = None
        shown = without_test(row) if self.settings.trial else row
        say(describe_epoch(shown, self.schedule.train.epochs, trainer.task.metric))

    def broadcast_buffers(self) -> None:
        """Each rank's BatchNorm has seen different images. The checkpoint holds rank 0's."""
        if isinstance(self.ranks, ProcessGroup):
            group = self.ranks.for_tensors_on(self.trainer.runtime.device)
            for buffer in self.trainer.net.buffers():
                distributed.broadcast(buffer.detach(), 0, group)

    def score_splits(self) -> dict[str, dict[str, float]]:
        trainer, scores = self.trainer, {}
        for name, split in self.training.splits.items():
            scores[name] = evaluate(trainer.net, trainer.task, split, trainer.runtime)
            if not all(map(math.isfinite, scores[name].values())):
                raise self.diverged(
                    f"The {name} metrics are not finite after step {self.record.step}"
                )
        return scores

    def log_pending_steps(self) -> None:
        """Fetch the pending losses and write their rows. Only here do steps wait for the device."""
        if not self.pending:
            return
        record = self.record
        rows: list[Row] = []
        own_values = torch.stack([step.values for step in self.pending])
        summed = torch.stack(self.ranks.gather(own_values)).sum(0).tolist()
        for step, (loss, mixed, *logs) in zip(self.pending, summed, strict=True):
            if not math.isfinite(loss):
                self.write(rows)
                raise self.diverged(f"The loss is {loss} at step {step.row['step']}")
            record.loss += loss * step.batch_weight
            record.mixed += mixed
            rows.append(step.row | {"loss": loss} | dict(zip(step.log_names, logs, strict=True)))
        self.pending.clear()
        if record.step % self.schedule.steps_per_epoch == 0:
            record.held_row = rows.pop()
        self.write(rows)
        now = time.monotonic()
        record.seconds += now - self.timed_from
        self.timed_from = now

    def write(self, rows: list[Row]) -> None:
        if self.ranks.is_main:
            append_rows(self.folder.metrics, rows)
            self.track(rows)

    def track(self, rows: list[Row]) -> None:
        """The tracker gets the rows that end an epoch, and one row in `log_every`."""
        every = self.settings.log_every
        self.tracker.log(row for row in rows if row["step"] % every == 0 or "train/loss" in row)

    def save(self) -> None:
        began, record = time.monotonic(), self.record
        if self.ranks.is_main:
            state = checkpoint.trainer_state(self.trainer)
            if not checkpoint.is_finite(state):
                raise self.diverged(f"The weights are not finite after step {record.step}")
            state |= {**self.trainer.task.model_card(), "record": asdict(record)}
            if self.average.count and len(record.history) < self.schedule.train.epochs:
                state["epoch_average"] = vars(self.average)
            checkpoint.write_checkpoint(self.folder.checkpoint, state)
            self.save_if_best(state)
        self.saved_step, self.saved_at = record.step, time.monotonic()
        self.timed_from += self.saved_at - began  # Saving does not count as training time.

    def save_if_best(self, state: dict[str, Any]) -> None:
        best = self.record.best_row("val", self.trainer.task.metric)
        if best is None or not self.training.keeps_best:
            return
        if best["epoch"] * self.schedule.steps_per_epoch == self.record.step:
            for_resuming = {"optimizer", "scaler", "record", "epoch_average"}
            weights = {key: state[key] for key in state.keys() - for_resuming}
            checkpoint.write_checkpoint(self.folder.best, weights | {"epoch": best["epoch"]})

    def diverged(self, symptom: str) -> FeatmixError:
        return FeatmixError(
            f"{symptom}, so the run has stopped. {self.folder.checkpoint.name} keeps step "
            f"{self.saved_step}. Lower {self.training.lr_keys}."
        )

    def out_of_memory(self) -> FeatmixError:
        remedy = (
            "Set runtime.recompute=true, which changes no result; raise "
            f"{self.training.accumulation_key}, which splits each batch into micro-batches; or "
            "share each batch among more GPUs with runtime.devices."
        )
        if self.record.cuda_graph:
            remedy = "Set runtime.cuda_graph=false: a graph keeps a step's memory to itself."
        return FeatmixError(f"The device ran out of memory after step {self.record.step}. {remedy}")
