"""From the teacher's logits to the pool images that the student trains on, and their targets."""

import csv
import io
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import special

from featmix.errors import FeatmixError
from featmix.files import replacing
from featmix.methods.attribute_mix import PoolSettings

QUANTILES = (0, 0.05, 0.25, 0.5, 0.75, 1)
# A spreadsheet would run a cell that begins with one of these.
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def attribute_probabilities(logits: np.ndarray, k: int, temperature: float) -> np.ndarray:
    """(N, C · k) viewed as (N, C, k): for each attribute, a softmax over the classes of z / T."""
    return special.softmax(logits.reshape(len(logits), -1, k) / temperature, axis=1)


def entropy(p: np.ndarray) -> np.ndarray:
    """H = −Σ_j Σ_c p_jc · log2(p_jc), from (N, C, k)."""
    return special.entr(p).sum((1, 2), dtype=np.float64) / math.log(2)


@dataclass(frozen=True)
class PoolChoice:
    """Each array has a row for every pool image."""

    files: np.ndarray
    entropy: np.ndarray
    duplicate: np.ndarray
    kept: np.ndarray
    top_class: np.ndarray
    targets: np.ndarray  # (N, C, k)
    tau: float  # with `keep`, the highest entropy that was kept

    @classmethod
    def make(cls, stored: dict[str, np.ndarray], k: int, settings: PoolSettings) -> "PoolChoice":
        logits, duplicate = stored["logits"], stored["duplicate"]
        targets = attribute_probabilities(logits, k, settings.temperature)
        bits = entropy(targets)
        top_class = logits.reshape(targets.shape).mean(2).argmax(1)
        if settings.labels == "image":
            targets = np.zeros_like(targets)
            targets[np.arange(len(targets)), top_class] = 1
        if settings.keep is None:
            tau, kept = settings.tau, (bits <= settings.tau) & ~duplicate
        else:
            ranked = [row for row in bits.argsort(kind="stable") if not duplicate[row]]
            kept = np.isin(np.arange(len(bits)), ranked[: round(settings.keep * len(ranked))])
            tau = float(bits[kept].max(initial=0))
        return cls(stored["files"], bits, duplicate, kept, top_class, targets, tau)

    def refuse_if_empty(self, settings: PoolSettings) -> None:
        if self.kept.any():
            return
        if self.duplicate.all():
            raise FeatmixError(f"Every image in {settings.pool} is a copy of a held-out image.")
        levels = np.quantile(self.entropy[~self.duplicate], QUANTILES)
        shown = ", ".join(
            f"{q:.0%}: {level:.3g}" for q, level in zip(QUANTILES, levels, strict=True)
        )
        key = "tau" if settings.keep is None else "keep"
        raise FeatmixError(
            f"{settings.path(key)}={getattr(settings, key)} keeps none of the {len(self.kept):,} "
            f"pool images. Their entropy quantiles, in bits, are {shown}.\n"
            f"Raise it, or keep a fraction with {settings.path('keep')}=0.25. Stages are reused."
        )

    def summary(self) -> dict[str, float]:
        counts = {"images": len(self.kept), "duplicates": int(self.duplicate.sum())}
        return {**counts, "kept": int(self.kept.sum()), "tau": self.tau}

    def write_csv(self, path: Path) -> None:
        text = io.StringIO()
        table = csv.writer(text, lineterminator="\n")
        table.writerow(["file", "entropy", "kept", "duplicate"])
        for name, bits, kept, duplicate in zip(
            self.files, self.entropy, self.kept, self.duplicate, strict=True
        ):
            # Still the file's path, and no longer a formula.
            shown = f"./{name}" if name.startswith(FORMULA_STARTS) else name
            table.writerow([shown, float(bits), int(kept), int(duplicate)])
        with replacing(path) as file:
            file.write(text.getvalue().encode(errors="surrogateescape"))
