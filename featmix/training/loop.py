"""The one training loop, for every task and device."""

import math
import time
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, distributed

from featmix.console import Advance, progress, say
from featmix.data.batch import BatchSource
from featmix.errors import FeatmixError
from featmix.rng import seed_for
from featmix.runs.folder import Row, RunFolder, append_rows, rewind
from featmix.runs.result import without_test
from featmix.runs.settings import RunSettings
from featmix.runs.stop import Stopped, pending_signal, stop_if_requested
from featmix.runs.tracker import Tracker
from featmix.training import checkpoint
from featmix.training.averaging import EpochAverage
from featmix.training.evaluation import Split, evaluate
from featmix.training.process_group import ProcessGroup
from featmix.training.record import EMA, Record, describe_epoch
from featmix.training.schedule import Schedule
from featmix.training.trainer import Trainer


@dataclass(frozen=True)
class Training:
    """Everything that the loop trains and tests with."""

    trainer: Trainer
    schedule: Schedule
    loader: BatchSource
    splits: dict[str, Split]  # "test", and "val" if some images are held out
    keeps_best: bool = True  # the weights of the best epoch on "val"
    # The settings that messages advise changing.
    lr_keys: str = "optim.lr, or set optim.warmup_epochs"
    accumulation_key: str = "train.accumulation"


def train(
    training: Training, folder: RunFolder, tracker: Tracker, settings: RunSettings
) -> dict[str, Any]:
    """Train from the folder's checkpoint, or from the start, to the last epoch."""
    with ExitStack() as stack:
        stack.enter_context(training.trainer.runtime.configured())
        for loader in (training.loader, *(split.loader for split in training.splits.values())):
            stack.enter_context(closing(loader))
        record = _Loop(training, folder, tracker, settings).run()
    return {
        **record.result(training.trainer.task.metric),
        "train_examples": training.schedule.examples,
        **{f"{name}_examples": split.examples for name, split in training.splits.items()},
    }


class _Unread(NamedTuple):
    """A step whose values are still on the device."""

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
        self.unread: list[_Unread] = []
        self.saved_step = 0
        self.saved_at = self.timed_from = time.monotonic()

    def run(self) -> Record:
        say(f"Training on {self.trainer.runtime}.")
        self.resume()
        record, schedule = self.record, self.schedule
        # The dry runs then check the steps that come next.
        self.trainer.task.set_epoch(self.trainer.net.model, len(record.history))
        try:
            with self.trainer.prepared(self.first_micro_batches(), self.compiles()) as in_use:
                record.compiled, record.cuda_graph = in_use.compiled, in_use.cuda_graph
                say(f"Fast paths: {', '.join(in_use.names()) or 'none'}.")
                with progress("training", schedule.steps, record.step) as advance:
                    for epoch in range(len(record.history), schedule.train.epochs):
                        self.train_epoch(epoch, advance)
                        self.close_epoch(epoch)
                        self.save()
        except Stopped:
            self.save()
            say(f"Saved after step {self.record.step}. Repeat the command to go on.")
            raise
        except torch.OutOfMemoryError as error:
            remedy = (
                "Set runtime.recompute=true, which changes no result; raise "
                f"{self.training.accumulation_key}, which splits each batch into micro-batches; or "
                "share each batch among more GPUs with runtime.devices."
            )
            if self.record.cuda_graph:
                remedy = "Set runtime.cuda_graph=false: a graph keeps a step's memory to itself."
            raise FeatmixError(
                f"The device ran out of memory after step {self.record.step}. {remedy}"
            ) from error
        return self.record

    def first_micro_batches(self) -> list[Any]:
        first = self.schedule.shards(0, self.ranks)[0]
        return list(self.training.loader.batches(first.micro_batches, 0))

    def compiles(self) -> bool:
        """Compiled steps round differently, so a resumed run goes on as it began."""
        asked, began = self.trainer.runtime.compile, self.record.compiled
        if not self.record.step:
            return asked
        if asked != began:
            say(f"This run keeps runtime.compile={str(began).lower()}, with which it began.")
        return began

    def train_epoch(self, epoch: int, advance: Advance) -> None:
        record, schedule = self.record, self.schedule
        self.seed_hooks("epoch", epoch)
        steps = schedule.shards(epoch, self.ranks)[record.step - epoch * schedule.steps_per_epoch :]
        self.trainer.task.set_epoch(self.trainer.net.model, epoch)
        if not steps:
            return
        stop_if_requested(self.ranks)
        self.trainer.enter_training_mode()
        self.timed_from = time.monotonic()
        indices = [each for shard in steps for each in shard.micro_batches]
        batches = self.training.loader.batches(indices, epoch)
        for _, loss_weights, batch_weight in steps:
            lr = self.trainer.set_lr(schedule.lr_factor(record.step))
            micro_batches = islice(batches, len(loss_weights))
            done = record.step / schedule.steps
            values = self.trainer.step(micro_batches, loss_weights, record.step, done)
            record.step += 1
            row = {"step": record.step, "epoch": epoch + 1, "lr": lr}
            self.unread.append(_Unread(row, batch_weight, values, self.trainer.log_names))
            advance(1)
            save_due, stopping = self.ranks.highest(
                time.monotonic() - self.saved_at >= 60 * self.settings.checkpoint_minutes,
                pending_signal(),
            )
            if save_due or stopping or record.step % self.settings.log_every == 0:
                self.read_steps()
                stop_if_requested(self.ranks)
                if save_due:
                    self.save()
        self.read_steps()

    def seed_hooks(self, purpose: str, epoch: int) -> None:
        """A task's hooks between steps must draw alike after a resume."""
        self.trainer.runtime.seed_global_generators(seed_for(self.trainer.seed, purpose, epoch))

    def read_steps(self) -> None:
        """The loop's one read-back: fetch the waiting losses, and write their rows."""
        if not self.unread:
            return
        record = self.record
        rows: list[Row] = []
        own = torch.stack([step.values for step in self.unread])
        summed = torch.stack(self.ranks.gather(own)).sum(0).tolist()
        for (row, weight, _, names), (loss, mixed, *logs) in zip(self.unread, summed, strict=True):
            if not math.isfinite(loss):
                self.write(rows)
                self.diverged(f"The loss is {loss} at step {row['step']}")
            record.loss += loss * weight
            record.mixed += mixed
            rows.append(row | {"loss": loss} | dict(zip(names, logs, strict=True)))
        self.unread.clear()
        if record.step % self.schedule.steps_per_epoch == 0:
            record.held_row = rows.pop()
        self.write(rows)
        now = time.monotonic()
        record.seconds += now - self.timed_from
        self.timed_from = now

    def close_epoch(self, epoch: int) -> None:
        net, task, record = self.trainer.net, self.trainer.task, self.record
        self.seed_hooks("epoch end", epoch)
        self.broadcast_buffers()
        self.average.after_epoch(net, epoch + 1, self.schedule.train)
        scores = self.scores() if self.schedule.evaluates_after(epoch + 1) else {}
        if scores and self.trainer.ema is not None:
            with self.trainer.ema.swapped_in():
                self.broadcast_buffers()
                for split, metrics in self.scores().items():
                    scores[split] |= {EMA + name: value for name, value in metrics.items()}
        task.end_epoch(net.eval(), epoch)
        row = record.close_epoch(*self.schedule.epoch_totals(epoch), scores)
        assert record.held_row is not None
        self.write([record.held_row | row])
        record.held_row = None
        shown = without_test(row) if self.settings.trial else row
        say(describe_epoch(shown, self.schedule.train.epochs, task.metric))

    def broadcast_buffers(self) -> None:
        """Each rank's BatchNorm has seen other images last. The checkpoint holds rank 0's."""
        if isinstance(self.ranks, ProcessGroup):
            group = self.ranks.for_tensors_on(self.trainer.runtime.device)
            for buffer in self.trainer.net.buffers():
                distributed.broadcast(buffer.detach(), 0, group)

    def scores(self) -> dict[str, dict[str, float]]:
        trainer, scores = self.trainer, {}
        for name, split in self.training.splits.items():
            scores[name] = evaluate(trainer.net, trainer.task, split, trainer.runtime)
            if not all(map(math.isfinite, scores[name].values())):
                self.diverged(f"The {name} metrics are not finite after step {self.record.step}")
        return scores

    def write(self, rows: list[Row]) -> None:
        if self.ranks.is_main:
            append_rows(self.folder.metrics, rows)
            self.mirror(rows)

    def mirror(self, rows: list[Row]) -> None:
        every = self.settings.log_every
        self.tracker.log(row for row in rows if row["step"] % every == 0 or "train/loss" in row)

    def save(self) -> None:
        began = time.monotonic()
        if self.ranks.is_main:
            self.write_checkpoint()
        self.saved_step, self.saved_at = self.record.step, time.monotonic()
        self.timed_from += self.saved_at - began

    def write_checkpoint(self) -> None:
        state = checkpoint.trainer_state(self.trainer)
        if not checkpoint.is_finite(state):
            self.diverged(f"The weights are not finite after step {self.record.step}")
        state |= {**self.trainer.task.model_card(), "record": asdict(self.record)}
        if self.average.count and len(self.record.history) < self.schedule.train.epochs:
            state["epoch_average"] = vars(self.average)
        checkpoint.write_checkpoint(self.folder.checkpoint, state)
        self.keep_if_best(state)

    def keep_if_best(self, state: dict[str, Any]) -> None:
        """After the checkpoint, and again on resuming from it, so that a kill loses neither."""
        best = self.record.best_row("val", self.trainer.task.metric)
        is_best = best and best["epoch"] * self.schedule.steps_per_epoch == self.record.step
        if best and is_best and self.training.keeps_best:
            for_resuming = {"optimizer", "scaler", "record", "epoch_average"}
            weights = {key: state[key] for key in state.keys() - for_resuming}
            checkpoint.write_checkpoint(self.folder.best, weights | {"epoch": best["epoch"]})

    def resume(self) -> None:
        path = self.folder.checkpoint
        stored = checkpoint.read_checkpoint(path) if self.ranks.is_main and path.exists() else None
        if state := self.ranks.broadcast(stored):
            checkpoint.restore_trainer(self.trainer, state)
            self.record = Record(**state["record"] | {"cuda_graph": False})
            self.average = EpochAverage(**state.get("epoch_average", {}))
            self.saved_step = self.record.step
            if self.ranks.is_main:
                self.keep_if_best(state)
            say(f"Resuming after step {self.record.step} of {self.schedule.steps}.")
        else:
            self.save()
        if self.ranks.is_main:
            written = self.record.step - (self.record.held_row is not None)
            self.mirror(rewind(self.folder.metrics, written))

    def diverged(self, symptom: str) -> NoReturn:
        raise FeatmixError(
            f"{symptom}, so the run has stopped. checkpoint.pt keeps step {self.saved_step}. "
            f"Lower {self.training.lr_keys}."
        )
