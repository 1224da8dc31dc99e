"""Runs with Attribute Mix or Mix+, and the chain of stages before them."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from featmix.config.training import TrainSettings
from featmix.console import say
from featmix.data.images import FileImages, list_images, pixel_range_of, set_pixel_range
from featmix.data.samples import Concat
from featmix.errors import FeatmixError
from featmix.methods.attribute_mix import AttributeMixSettings, PoolSettings
from featmix.methods.attribute_mix.masks import MASKS_FILE, read_arrays
from featmix.methods.attribute_mix.plots import draw_entropy, draw_extremes, draw_masks
from featmix.methods.attribute_mix.pool import LABELS_FILE, PoolChoice
from featmix.methods.attribute_mix.settings import MiningSettings
from featmix.methods.attribute_mix.stages import mining_job, pool_contents, pool_job
from featmix.methods.attribute_mix.task import Attributes
from featmix.runs.folder import RunFolder
from featmix.runs.job import Job, Result
from featmix.runs.tracker import Tracker
from featmix.training.checkpoint import read_checkpoint
from featmix.training.run import Run, Workload
from featmix.training.trainer import Trainer, augmentations, make_trainer


@dataclass
class AttributeRun(Run):
    @cached_property
    def stages(self) -> dict[str, Job]:
        return {"mining": mining_job(self.context).as_stage()}

    def workload(self, stage: str) -> Workload:
        """Erasing is taken to cost as much an image as training, and clustering as testing."""
        own = super().workload(stage)
        if stage != "mining":
            return own
        is_given = self.context.config.section(MiningSettings).method == "own"
        return Workload(self._mining_schedule, 0 if is_given else own.samples)

    def blank_task(self) -> Attributes:
        return Attributes(self.context)

    def task(self) -> Attributes:
        task = self.blank_task()
        task.masks = self._masks
        return task

    def trainer(self) -> Trainer:
        trainer = make_trainer(self.task(), augmentations(self.context.config))
        if self._mining_schedule:
            mined = read_checkpoint(self.stages["mining"].folder.checkpoint)
            trainer.net.model.load_state_dict(mined["model"])
        return trainer

    def plot_inputs(self, folder: Path) -> None:
        dataset = self.context.dataset
        draw_masks(folder, dataset.train, self._masks, dataset.classes)

    def work(self, folder: RunFolder, tracker: Tracker) -> Result:
        if self.context.runtime.ranks.is_main:
            self.plot_inputs(folder.path)
            self.plot_samples(folder.path / "samples.png")
        result, schedule = super().work(folder, tracker), self._mining_schedule
        return result | {"mining_epochs": schedule.epochs} if schedule else result

    @property
    def _mining_schedule(self) -> TrainSettings | None:
        """None where mining trains no network, so the run starts from the backbone's weights."""
        config = self.context.config
        mining, k = config.section(MiningSettings), config.section(AttributeMixSettings).k
        return mining.train(k) if mining.method == "erase" else None

    @cached_property
    def _masks(self) -> np.ndarray:
        path = self.stages["mining"].folder.path / MASKS_FILE
        return read_arrays(path, self.context.dataset.train)["masks"]


@dataclass
class StudentRun(AttributeRun):
    """Starts from the weights that its teacher started from."""

    @cached_property
    def stages(self) -> dict[str, Job]:
        config = self.context.config
        without_pool = replace(config.aug, active=config.aug.active | {"attribute_mix_plus": False})
        context = self.context.with_config(aug=without_pool)
        teacher = AttributeRun(context)
        mining = teacher.stages["mining"]
        job = teacher.job().as_stage(after=mining)
        labelling = pool_job(context, mining, job, self._pool).as_stage(after=job)
        return {**teacher.stages, "teacher": job, "pool": labelling}

    def contents(self) -> dict[str, str]:
        return pool_contents(self._pool)

    def workload(self, stage: str) -> Workload:
        """The whole pool is taken to be kept."""
        own = super().workload(stage)
        if stage == "pool":
            return Workload(None, 2 * len(self._pool))
        return own if stage in self.stages else own._replace(samples=own.samples + len(self._pool))

    def task(self) -> Attributes:
        task, kept = super().task(), self._pool.subset(self._kept)
        kept.labels = self._choice.top_class[self._kept]
        task.images = Concat([task.images, kept])
        task.masks = np.concatenate([task.masks, self._labels["masks"][self._kept]])
        targets = torch.from_numpy(self._choice.targets[self._kept])
        task.pool_targets = targets.to(self.context.runtime.device)
        return task

    def plot_inputs(self, folder: Path) -> None:
        super().plot_inputs(folder)
        choice, classes = self._choice, self.context.dataset.classes
        draw_entropy(folder / "entropy.png", choice.entropy, choice.kept, choice.tau)
        names = [classes[index] for index in choice.top_class]
        draw_extremes(folder / "pool.png", self._pool, choice.entropy, choice.kept, names)

    def work(self, folder: RunFolder, tracker: Tracker) -> Result:
        if self.context.runtime.ranks.is_main:
            self._choice.write_csv(folder.path / "pool.csv")
        summary = self._choice.summary()
        say(
            f"Pool: {summary['kept']:,} of {summary['images']:,} images kept; "
            f"{summary['duplicates']:,} are copies of held-out images."
        )
        return super().work(folder, tracker) | {"pool": summary}

    @cached_property
    def _pool(self) -> FileImages:
        settings = self.context.config.section(PoolSettings)
        if settings.pool is None or not Path(settings.pool).is_dir():
            raise FeatmixError(f"{settings.path('pool')}={settings.pool} is not a folder.")
        pool = list_images(settings.pool)
        set_pixel_range(pool, pixel_range_of(self.context.dataset.train))
        return pool

    @cached_property
    def _labels(self) -> dict[str, np.ndarray]:
        return read_arrays(self.stages["pool"].folder.path / LABELS_FILE, self._pool)

    @cached_property
    def _choice(self) -> PoolChoice:
        section = self.context.config.section
        return PoolChoice.make(self._labels, section(AttributeMixSettings).k, section(PoolSettings))

    @cached_property
    def _kept(self) -> np.ndarray:
        self._choice.refuse_if_empty(self.context.config.section(PoolSettings))
        return np.flatnonzero(self._choice.kept)
