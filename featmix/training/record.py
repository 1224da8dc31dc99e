"""What a run has measured so far, and the result that it ends in."""

import math
import statistics
from dataclasses import asdict, dataclass, field
from typing import Any

from featmix.runs.folder import Row
from featmix.training.task import Metric

EMA_PREFIX = "ema_"  # It marks the metrics of the averaged weights.


@dataclass
class Record:
    """A run's progress, as plain data. The checkpoint stores these fields by name."""

    step: int = 0
    history: list[Row] = field(default_factory=list)  # One row for each finished epoch.
    # These three are sums over the current epoch.
    loss: float = 0.0
    mixed: float = 0.0
    seconds: float = 0.0
    # The row of an epoch's last step waits here, because the epoch's metrics join that row.
    held_row: Row | None = None
    compiled: bool = False
    cuda_graph: bool = False  # Whether the run has used one since it last started or resumed.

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
        """Return the first epoch with the best metric on the split, or None if none has one."""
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
        if (averaged := row.get(f"{split}/{EMA_PREFIX}{metric.name}")) is not None:
            parts[-1] += f" (EMA {averaged:.2f})"
    parts.append(f"mixed {row['train/mixed_share']:.0%}")
    parts.append(f"{row['train/images_per_second']:,.0f} images/s")
    return "  ".join(parts)


def _epoch_result(row: Row) -> dict[str, Any]:
    def metrics(prefix: str) -> Row:
        return {key.removeprefix(prefix): row[key] for key in row if key.startswith(prefix)}

    held_out = {"val": metrics("val/")} if metrics("val/") else {}
    return {"epoch": row["epoch"], **metrics("test/"), **held_out}
