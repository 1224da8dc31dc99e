"""The one training loop, for every task and device."""

import math
import statistics
import time
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, NoReturn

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
from featmix.training.optim import EpochAverage, Schedule
from featmix.training.task import Metric, Task
from featmix.training.trainer import Trainer

EMA = "ema_"  # before the name of each metric of the averaged weights


@dataclass
class Record:
    """Plain data, kept in the checkpoint."""

    step: int = 0
    history: list[Row] = field(default_factory=list)  # one row for each finished epoch
    # Sums over the epoch under way:
    loss: float = 0.0
    mixed: float = 0.0
    seconds: float = 0.0
    # An epoch's last step waits here for the evaluation that shares its line.
    held_row: Row | None = None
    compiled: bool = False
    cuda_graph: bool = False  # since the last start

    def close_epoch(self, examples: int, weight: float, scores: dict[str, dict[str, float]]) -> Row:
        row = {
            "epoch": len(self.history) + 1,
            "train/loss": self.loss / weight,
            "train/mixed_share": self.mixed / examples,
            "train/images_per_second": examples / self.seconds,
        }
        for split, metrics in scores.items():
            row |= {f"{split}/{name}": value for name, value in metrics.items()}
        self.history.append(row)
        self.loss = self.mixed = self.seconds = 0.0
        return row

    def best_row(self, split: str, metric: Metric) -> Row | None:
        """The first epoch with the best metric on the split, if any was scored on it."""
        key, choose = f"{split}/{metric.name}", min if metric.direction == "min" else max
        scored = [row for row in self.history if key in row]
        return choose(scored, key=lambda row: row[key]) if scored else None

    def result(self, metric: Metric) -> dict[str, Any]:
        best = self.best_row("val", metric) or self.best_row("test", metric)
        assert best is not None
        return {
            "metric": asdict(metric),
            "last": _epoch_result(self.history[-1]),
            "best": _epoch_result(best),
            "train_images_per_second": statistics.median(
                row["train/images_per_second"] for row in self.history
            ),
            "mixed_share": statistics.fmean(row["train/mixed_share"] for row in self.history),
            "compiled": self.compiled,
            "cuda_graph": self.cuda_graph,
            "history": self.history,
        }


def describe_epoch(row: Row, epochs: int, metric: Metric) -> str:
    parts = [f"epoch {row['epoch']}/{epochs}", f"loss {row['train/loss']:.4f}"]
    for split in ("val", "test"):
        if not math.isnan(value := row.get(f"{split}/{metric.name}", math.nan)):
            parts.append(f"{split} {metric.name} {value:.2f}")
        if (averaged := row.get(f"{split}/{EMA}{metric.name}")) is not None:
            parts[-1] += f" (EMA {averaged:.2f})"
    parts.append(f"mixed {row['train/mixed_share']:.0%}")
    parts.append(f"{row['train/images_per_second']:,.0f} images/s")
    return "  ".join(parts)


def _epoch_result(row: Row) -> dict[str, Any]:
    def metrics(prefix: str) -> Row:
        return {key.removeprefix(prefix): row[key] for key in row if key.startswith(prefix)}

    held_out = {"val": metrics("val/")} if metrics("val/") else {}
    return {"epoch": row["epoch"], **metrics("test/"), **held_out}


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


def warmup_steps(task: Task) -> int:
    """`optim.warmup_steps`, or what its default comes to. It is known before any stage has run."""
    config = task.context.config
    if config.optim.warmup_steps is not None:
        return config.optim.warmup_steps
    steps = config.train.epochs * task.fewest_batches()
    return USUAL_WARMUP_STEPS if steps > USUAL_WARMUP_STEPS else max(1, steps // 5)


def make_training(trainer: Trainer, cycles: int = 1, **options: Any) -> Training:
    """`options` are further fields of `Training`."""
    task, config = trainer.task, trainer.task.context.config
    if config.train.ema_decay is not None:  # only now, as a stage may have given the weights
        trainer.start_ema(config.train.ema_decay)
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
