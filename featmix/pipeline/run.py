"""A run that trains a network. Runs that build on stages extend it."""

from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from featmix import rng
from featmix.pipeline.assemble import augmentations, make_learner, make_net
from featmix.pipeline.jobs import RunContext
from featmix.console import warn
from featmix.data.samples import SampleSet
from featmix.runs.folder import RunFolder
from featmix.runs.job import Job, Result
from featmix.runs.tracker import Tracker
from featmix.training.loop import Training, train
from featmix.training.schedule import Schedule
from featmix.training.trainer import Trainer

PICTURED_SAMPLES = 8


@dataclass
class Run:
    context: RunContext

    @cached_property
    def stages(self) -> dict[str, Job]:
        """The jobs that must finish first, in order. Their hashes are known before they run."""
        return {}

    def run_of(self, stage: str) -> "Run":
        """The run whose data and network a stage works with."""
        return self

    def with_seed(self, seed: int) -> "Run":
        """For its hash and folder, not to train: it keeps this seed's initial weights."""
        config = replace(self.context.config, seed=seed)
        return replace(self, context=replace(self.context, config=config))

    def blank_trainer(self) -> Trainer:
        """As far as it can be built without the stages. Raises what can be known beforehand."""
        context, config = self.context, self.context.config
        model, new_parameters = context.model()
        net = make_net(context, model, augmentations(config))
        return make_learner(context, net, context.task(), config.optim, new_parameters)

    def trainer(self) -> Trainer:
        return self.blank_trainer()

    def samples(self) -> tuple[SampleSet, np.ndarray | None]:
        """The training images, and their masks."""
        return self.context.dataset.train, None

    def training(self) -> Training:
        context, config = self.context, self.context.config
        images, masks = self.samples()
        if config.optim.warmup_epochs >= config.train.epochs:
            warn(f"optim.warmup_epochs={config.optim.warmup_epochs:g} takes up the whole run.")
        return Training(
            self.trainer(),
            Schedule(config.train, config.optim, len(images), config.seed),
            context.loader(images, "train", masks),
            context.held_out(),
            context.model_card(),
        )

    def work(self, folder: RunFolder, tracker: Tracker) -> Result:
        training = self.training()
        result = train(training, folder, tracker, self.context.config.run)
        if self.context.runtime.ranks.is_main:
            self.context.draw_results(folder.path, training.trainer)
        # Results are copied off clusters without their stages, and tables must tell them apart.
        stages = {stage.hash: stage.identity for stage in self.stages.values()}
        return result | ({"stages": stages} if stages else {})

    def identity(self) -> dict[str, Any]:
        config = self.context.config
        revisions = {name: method.revision for name, method in config.aug.chosen.items()}
        return self.context.identity(config.recipe(), revisions) | {
            "batch_split": self.context.batch_split("train", config.train),
            "stages": {name: stage.hash for name, stage in self.stages.items()},
        }

    def job(self) -> Job:
        config = self.context.config
        earlier = config.pretraining_config()
        label = config.aug.label + (f"-after_{earlier.aug.label}" if earlier else "")
        return self.context.job("train", label, self.identity(), self.work)

    def check_stage_inputs(self) -> None:
        """Slow checks of what a late stage reads, made before the first stage starts."""

    def prepare_pictures(self, command: str) -> None:
        """Finish the stages that `draw_inputs` and `draw_samples` need."""
        self.check_stage_inputs()
        for stage in self.stages.values():
            stage.finish(command, wait=True)

    def draw_inputs(self, folder: Path) -> None:
        """Pictures of what the stages hand to this run."""

    def draw_samples(self, path: Path) -> None:
        context, (images, masks), trainer = self.context, self.samples(), self.trainer()
        order = rng.generator(context.config.seed, "picture").permutation(len(images))
        with closing(context.loader(images, "train", masks)) as loader:
            (batch,) = loader.batches([order[:PICTURED_SAMPLES]], 0)
        context.draw_batch(path, trainer, batch)
