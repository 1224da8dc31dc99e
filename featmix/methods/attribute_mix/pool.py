"""From the teacher's logits to the pool images that the student trains on, and their targets."""

import csv
import io
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from scipy import special
from torch import Tensor

from featmix.augment.augmented import Augmented
from featmix.console import say
from featmix.data.images import ImageSet
from featmix.data.loader import Batch
from featmix.errors import FeatmixError
from featmix.files import replacing
from featmix.methods.attribute_mix import PoolSettings
from featmix.methods.attribute_mix.head import class_scores
from featmix.methods.attribute_mix.masks import (
    file_names,
    read_arrays,
    with_next_mask,
    write_arrays,
)
from featmix.methods.attribute_mix.settings import MiningSettings
from featmix.runs.stop import Stopped
from featmix.training.evaluation import Split
from featmix.training.runtime import Runtime, explaining_out_of_memory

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


LABELS_FILE = "pool.npz"
UNFINISHED_FILE = "pool-unfinished.npz"


@dataclass(frozen=True)
class PoolLabelling:
    teacher: Augmented
    k: int
    mining: MiningSettings
    # From whole images to their masks. Without it, they are cut from the teacher's maps.
    find_masks: Callable[[Tensor], Tensor] | None
    runtime: Runtime
    pool: ImageSet
    as_tested: Split  # the view that the logits come from
    whole: Split  # the view that the masks come from
    duplicate: np.ndarray  # (N,) bool: a copy of a held-out image
    empty_masks: np.ndarray

    def run(self, folder: Path, checkpoint_minutes: float) -> dict[str, int]:
        say(f"Labelling the pool on {self.runtime}.")
        # A smaller train.batch_size would be another teacher.
        remedy = "The teacher is kept; on a larger GPU, the same command goes on from here."
        with (
            self.runtime.configured(),
            explaining_out_of_memory("while labelling the pool", remedy),
            closing(self.as_tested.loader),
            closing(self.whole.loader),
        ):
            if self.runtime.ranks.is_main:
                return self._record(folder, checkpoint_minutes)
            deque(self._labels(self.runtime.ranks.broadcast(0)), maxlen=0)
            return {}

    def _record(self, folder: Path, checkpoint_minutes: float) -> dict[str, int]:
        unfinished = folder / UNFINISHED_FILE
        arrays = read_arrays(unfinished, self.pool) if unfinished.exists() else self._begin()
        done, saved_at = self.runtime.ranks.broadcast(int(arrays["done"])), time.monotonic()
        try:
            for rows, (logits, masks) in self._labels(done):
                arrays["logits"][rows], arrays["masks"][rows] = logits.numpy(), masks.numpy()
                arrays["done"] = np.array(rows.stop)
                if time.monotonic() - saved_at >= 60 * checkpoint_minutes:
                    _save(unfinished, arrays)
                    saved_at = time.monotonic()
        except (Stopped, torch.OutOfMemoryError):
            _save(unfinished, arrays)
            say(f"Saved after {arrays['done']:,} pool images. Repeat the command to go on.")
            raise
        del arrays["done"]
        _save(folder / LABELS_FILE, arrays)
        unfinished.unlink(missing_ok=True)
        return {"pool_images": len(self.pool), "duplicates": int(arrays["duplicate"].sum())}

    def _begin(self) -> dict[str, np.ndarray]:
        return {
            "files": file_names(self.pool),
            "duplicate": self.duplicate,
            "logits": np.zeros((len(self.pool), self.teacher.num_classes * self.k), np.float32),
            "masks": self.empty_masks,
            "done": np.array(0),
        }

    def _labels(self, start: int) -> Iterator[tuple[slice, tuple[Tensor, Tensor]]]:
        """Each batch's logits and masks."""
        self.teacher.eval()
        wholes = self.whole.batches(start)

        def label(rows: slice, tested: Batch) -> tuple[Tensor, Tensor]:
            with torch.no_grad(), self.runtime.autocast():
                logits = self.teacher(tested.images)
                if not logits.isfinite().all():
                    raise FeatmixError(
                        f"The teacher's logits near {self.pool.name(rows.start)} are not finite."
                    )
            whole = next(wholes)
            if self.find_masks:
                return logits.cpu(), self.find_masks(whole.images)
            with torch.no_grad(), self.runtime.autocast():
                top = class_scores(logits, self.k).argmax(1)
                masks = np.zeros_like(self.empty_masks[rows])
                for j in range(self.k):
                    masks = with_next_mask(self.teacher, whole.images, top, masks, j, self.mining)
            return logits.cpu(), torch.from_numpy(masks)

        return self.as_tested.map(label, "labelling the pool", start)


def _save(path: Path, arrays: dict[str, np.ndarray]) -> None:
    write_arrays(path, **{name: array for name, array in arrays.items() if name != "format"})
