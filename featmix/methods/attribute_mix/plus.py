"""Attribute Mix+: a teacher labels a pool of images, and a student learns from the surest."""

import csv
import io
import math
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy
import torch
from torch import Tensor

from featmix.augment.method import Augmentation, Phase, register_method
from featmix.config.schema import Config, ConfigHooks
from featmix.console import say
from featmix.data.images import ImageSet, list_images, pixel_range_of, set_pixel_range
from featmix.data.loader import LabelledBatch
from featmix.data.samples import Concat
from featmix.errors import FeatmixError
from featmix.files import replacing
from featmix.methods.attribute_mix.clustering import PatchTokens, read_clusters
from featmix.methods.attribute_mix.duplicates import find_duplicates
from featmix.methods.attribute_mix.head import (
    Attributes,
    class_scores,
)
from featmix.methods.attribute_mix.masks import (
    MiningSettings,
    empty_masks,
    file_names,
    fill_arrays,
    read_arrays,
    write_arrays,
)
from featmix.methods.attribute_mix.method import AttributeMix, has_attribute_head
from featmix.methods.attribute_mix.mining import with_next_mask
from featmix.methods.attribute_mix.plots import draw_entropy, draw_extremes
from featmix.runs.folder import RunFolder
from featmix.runs.identity import digest
from featmix.runs.tracker import Tracker
from featmix.settings import setting
from featmix.training.checkpoint import read_checkpoint, restore_net
from featmix.training.context import RunContext
from featmix.training.evaluation import eval_split
from featmix.training.prepare import training_stage
from featmix.training.runtime import explaining_out_of_memory
from featmix.training.stage import (
    HasStages,
    Stage,
    Stages,
    Workload,
    new_stage,
)
from featmix.training.task import Task
from featmix.training.trainer import augmentations, make_net

LABELS_FILE = "pool.npz"
UNFINISHED_FILE = "pool-unfinished.npz"
QUANTILES = (0, 0.05, 0.25, 0.5, 0.75, 1)
# A spreadsheet would run a cell that begins with one of these.
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@register_method("attribute_mix_plus")
class AttributeMixPlus(Augmentation, ConfigHooks, HasStages):
    """Add a teacher and a pool of unlabelled images to Attribute Mix.

    The student starts from the weights that its teacher started from.

    Li, Zhang, Xiong and Tian, "Attribute Mix: Semantic Data Augmentation for Fine Grained
    Recognition", arXiv:2004.02684.
    """

    extends = "attribute_mix"
    phase, order = Phase.SALIENCY, 0
    stage_revisions = {"pool": 1}

    pool: str | None = setting(
        None, "A folder tree of unlabelled images.", in_recipe=False, is_path=True
    )
    temperature: float = setting(1.0, "T, which divides the teacher's logits.", above=0)
    tau: float = setting(1.5, "An image with more bits of entropy than τ is dropped.", minimum=0)
    keep: float | None = setting(
        None,
        "In place of τ, keep this fraction of the pool, lowest entropy first; 1 is no filter.",
        above=0,
        maximum=1,
    )
    labels: str = setting(
        "attribute",
        "Use the teacher's probabilities for each `attribute`, or its top class for the `image`.",
        choices=("attribute", "image"),
    )

    def inactive(self) -> dict[str, str]:
        return {} if self.keep is None else {"tau": f"{self.path('keep')} takes its place"}

    def check(self) -> None:
        super().check()
        if not self.pool:
            raise FeatmixError(
                f"Attribute Mix+ needs unlabelled images: set {self.path('pool')}=FOLDER."
            )

    def check_config(self, config: Config) -> None:
        if not has_attribute_head(config):
            raise FeatmixError(
                "Attribute Mix+ needs a teacher with the attribute head, which "
                f"task={config.task.name} lacks. Set aug=attribute_mix."
            )
        if config.section(MiningSettings).method == "own":
            raise FeatmixError(
                "Attribute Mix+ needs masks for its pool, which mining.method=own cannot make. "
                "Set mining.method=cluster or erase."
            )

    def image_folders(self) -> dict[str, str]:
        return {"Pool": str(self.pool)}

    def stages(self, context: RunContext, earlier: Stages) -> Stages:
        if not Path(str(self.pool)).is_dir():
            raise FeatmixError(f"{self.path('pool')}={self.pool} is not a folder.")
        pool = list_images(str(self.pool))
        set_pixel_range(pool, pixel_range_of(context.dataset.train))
        aug = context.config.aug
        without_pool = replace(aug, active=aug.active | {self.method_name(): False})
        context = context.with_config(aug=without_pool)
        teacher = training_stage(context, earlier)
        labelling = _pool_stage(context, {**earlier, "teacher": teacher}, pool)
        return {"teacher": teacher, "pool": labelling}

    def report_stages(self, context: RunContext, stages: Stages, out: Path) -> dict[str, Any]:
        pool, _, choice = self._read(stages["pool"])
        choice.write_csv(out / "pool.csv")
        draw_entropy(out / "entropy.png", choice.entropy, choice.kept, choice.tau)
        names = [context.dataset.classes[index] for index in choice.top_class]
        draw_extremes(out / "pool.png", pool, choice.entropy, choice.kept, names)
        kept, duplicates = int(choice.kept.sum()), int(choice.duplicate.sum())
        say(
            f"Pool: {kept:,} of {len(pool):,} images kept; "
            f"{duplicates:,} are copies of held-out images."
        )
        counts = {"images": len(pool), "duplicates": duplicates, "kept": kept}
        return {"pool": counts | {"tau": choice.tau}}

    def use_stages(self, task: Task, stages: Stages) -> None:
        assert isinstance(task, Attributes)
        pool, masks, choice = self._read(stages["pool"])
        choice.refuse_if_empty(self)
        rows = np.flatnonzero(choice.kept)
        kept = pool.subset(rows)
        kept.labels = choice.top_class[rows]
        task.images = Concat([task.images, kept])
        task.train_masks = np.concatenate([task.train_masks, masks[rows]])
        task.pool_targets = torch.from_numpy(choice.targets[rows]).to(task.context.runtime.device)

    def _read(self, stage: Stage) -> tuple[ImageSet, np.ndarray, "PoolChoice"]:
        """Return the pool's images, their masks, and what these settings keep of them."""
        pool, k = stage.data["pool"], stage.context.config.section(AttributeMix).k
        stored = read_arrays(stage.folder.path / LABELS_FILE, pool)
        return pool, stored["masks"], PoolChoice.make(stored, k, self)


def _pool_stage(context: RunContext, needs: Stages, pool: ImageSet) -> Stage:
    """The teacher's one pass over the pool. It stores logits, so τ and T belong to the student."""
    splits = context.dataset.splits()
    # This decodes the whole pool, so a damaged file is named before any training.
    duplicates = find_duplicates(pool, [splits[name] for name in splits if name != "train"])

    def work(folder: RunFolder, _: Tracker) -> dict[str, Any]:
        say(f"Labelling the pool on {context.runtime}.")
        unfinished = folder.path / UNFINISHED_FILE
        arrays = _label_pool(context, needs, pool, unfinished)
        arrays |= {"files": file_names(pool), "duplicate": duplicates.whole | duplicates.cropped}
        if context.runtime.ranks.is_main:
            write_arrays(folder.path / LABELS_FILE, **arrays)
            unfinished.unlink(missing_ok=True)
        return {"pool_images": len(pool), "duplicates": int(arrays["duplicate"].sum())}

    identity = {
        "stages": {"teacher": needs["teacher"].hash},
        "pool": pool.fingerprint(),
        "revisions": dict(AttributeMixPlus.stage_revisions),
    }
    # This is not a new revision, so that a pool without cropped copies keeps its hash and runs.
    if cropped := np.flatnonzero(duplicates.cropped).tolist():
        identity["cropped_copies"] = digest({"rows": cropped})
    workload, data = Workload(None, 2 * len(pool)), splits | {"pool": pool}
    return new_stage(context, "pool", identity, work, needs=needs, data=data, workload=workload)


def _label_pool(
    context: RunContext, needs: Stages, pool: ImageSet, unfinished: Path
) -> dict[str, np.ndarray]:
    """Return the teacher's logits for the test crops, and the masks of the whole images."""
    config, runtime = context.config, context.runtime
    mining, k = config.section(MiningSettings), config.section(AttributeMix).k
    task = Attributes(context, k)
    teacher = make_net(task, augmentations(config)).eval()
    restore_net(teacher, read_checkpoint(needs["teacher"].folder.checkpoint))
    arrays = {
        "logits": np.zeros((len(pool), teacher.num_classes * k), np.float32),
        "masks": empty_masks(len(pool), config.dataset.image_size),
    }
    tested = eval_split(task, pool, "test")
    if mining.method == "cluster":
        tokens, clusters = PatchTokens(mining, runtime), read_clusters(needs["mining"].folder.path)
        whole = tokens.split(pool, tested.batch_size)
    else:
        whole = eval_split(task, pool, "whole")

    @torch.no_grad()
    def label(
        wholes: Iterator[LabelledBatch], rows: slice, batch: LabelledBatch
    ) -> dict[str, Tensor]:
        with runtime.autocast():
            logits = teacher(batch.images)
        if not logits.isfinite().all():
            raise FeatmixError(f"The teacher's logits near {pool.name(rows.start)} are not finite.")
        images, masks = next(wholes).images, np.zeros_like(arrays["masks"][rows])
        if mining.method == "cluster":
            return {"logits": logits.cpu(), "masks": clusters.masks(tokens(images), masks.shape[1])}
        with runtime.autocast():
            top_class = class_scores(logits, k).argmax(1)
            for j in range(k):
                masks = with_next_mask(teacher, images, top_class, masks, j, mining)
        return {"logits": logits.cpu(), "masks": torch.from_numpy(masks)}

    def compute(start: int) -> Iterable[tuple[slice, dict[str, Tensor]]]:
        return tested.map(partial(label, whole.batches(start)), "labelling the pool", start)

    # The advice is not a smaller train.batch_size, which would train another teacher.
    remedy = "The teacher is kept; on a larger GPU, the same command goes on from here."
    with (
        runtime.configured(),
        explaining_out_of_memory("while labelling the pool", remedy),
        closing(tested.loader),
        closing(whole.loader),
    ):
        fill_arrays(context, unfinished, pool, arrays, compute)
    return arrays


def attribute_probabilities(logits: np.ndarray, k: int, temperature: float) -> np.ndarray:
    """(N, C · k) viewed as (N, C, k): for each attribute, a softmax over the classes of z / T."""
    return scipy.special.softmax(logits.reshape(len(logits), -1, k) / temperature, axis=1)


def entropy(p: np.ndarray) -> np.ndarray:
    """H = −Σ_j Σ_c p_jc · log2(p_jc), from (N, C, k)."""
    return scipy.special.entr(p).sum((1, 2), dtype=np.float64) / math.log(2)


@dataclass(frozen=True)
class PoolChoice:
    """Which pool images the student trains on, and their targets. Arrays have a row for each."""

    files: np.ndarray
    entropy: np.ndarray
    duplicate: np.ndarray
    kept: np.ndarray
    top_class: np.ndarray
    targets: np.ndarray  # (N, C, k)
    tau: float  # with `keep`, the highest entropy that was kept

    @classmethod
    def make(
        cls, stored: dict[str, np.ndarray], k: int, settings: AttributeMixPlus
    ) -> "PoolChoice":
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

    def refuse_if_empty(self, settings: AttributeMixPlus) -> None:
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

    def write_csv(self, path: Path) -> None:
        text = io.StringIO()
        table = csv.writer(text, lineterminator="\n")
        table.writerow(["file", "entropy", "kept", "duplicate"])
        for name, bits, kept, duplicate in zip(
            self.files, self.entropy, self.kept, self.duplicate, strict=True
        ):
            # With ./ before it, the name is still the file's path, but no formula.
            shown = f"./{name}" if name.startswith(FORMULA_STARTS) else name
            table.writerow([shown, float(bits), int(kept), int(duplicate)])
        with replacing(path) as file:
            file.write(text.getvalue().encode(errors="surrogateescape"))
