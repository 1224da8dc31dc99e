"""A run that starts from the backbone of a classification run, which is its stage."""

import glob
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from featmix.backbones.weights import load_backbone
from featmix.console import warn
from featmix.errors import FeatmixError
from featmix.pipeline.run import Run, seeded_start
from featmix.runs.folder import RunFolder
from featmix.runs.identity import digest
from featmix.runs.job import Job, Result
from featmix.runs.tracker import Tracker
from featmix.training.context import RunContext
from featmix.training.trainer import Trainer

STAGE = "pretraining"


@dataclass
class PretrainedRun(Run):
    pretraining: Run

    @classmethod
    def after(cls, pretraining: Run, context: RunContext) -> "PretrainedRun":
        """`context` has no starting weights yet. The stage's hash stands for them."""
        earlier, dataset = pretraining.context, context.config.dataset
        # A ViT for another input size would otherwise be refused only after its training.
        load_backbone(context.backbone(), earlier.start.model.state_dict(), "the pre-training")
        started = replace(
            context,
            start=context.start._replace(fingerprint=STAGE),
            mean=dataset.mean or earlier.mean,
            std=dataset.std or earlier.std,
        )
        run = cls(started, pretraining)
        _warn_of_near_misses(run.stages[STAGE])
        return run

    @cached_property
    def stages(self) -> dict[str, Job]:
        job = self.pretraining.job()
        # It takes days and other tables show it, so only its own command trains it afresh.
        return {STAGE: replace(job, run=replace(job.run, fresh=False))}

    def with_seed(self, seed: int) -> Run:
        return replace(super().with_seed(seed), pretraining=self.pretraining.with_seed(seed))  # type: ignore[call-arg]

    def run_of(self, stage: str) -> Run:
        return self.pretraining if stage == STAGE else self

    def identity(self) -> dict[str, Any]:
        """With the stage's data and so on, so that tables pool only runs that agree in them."""
        stage = self.stages[STAGE].identity
        conditions = {key: stage[key] for key in stage if key not in ("recipe", "stages")}
        return super().identity() | {STAGE: conditions}

    def trainer(self) -> Trainer:
        context, folder = self.context, str(self.stages[STAGE].folder.path)
        backbone = replace(context.config.backbone, weights=folder)
        start = seeded_start(replace(context.config, backbone=backbone), context.dataset)
        return Run(replace(context, start=start)).trainer()

    def prepare_plots(self, command: str) -> None:
        """A plot is not worth days of pre-training."""

    def plot_samples(self, path: Path) -> None:
        Run(self.context).plot_samples(path)

    def work(self, folder: RunFolder, tracker: Tracker) -> Result:
        own, earlier = (run.context.dataset.shortfalls for run in (self, self.pretraining))
        shortfalls = [*own, *(f"Pre-training: {each}" for each in earlier)]
        return super().work(folder, tracker) | {"data_shortfalls": shortfalls}


def _warn_of_near_misses(stage: Job) -> None:
    if stage.reusable:
        return
    for path in sorted(Path(stage.run.root).glob(f"{glob.escape(stage.label)}-*")):
        with suppress(FeatmixError, OSError, KeyError):  # unfinished or damaged
            theirs = RunFolder(path).read_result()["provenance"]["identity"]
            unlike = [
                key.replace("batch_split", "devices or accumulation")
                for key, value in stage.identity.items()
                if digest({key: value}) != digest({key: theirs.get(key)})
            ]
            if "recipe" not in unlike:
                warn(
                    f"The pre-training will be trained again: {path} has its recipe, but other "
                    f"{' and '.join(unlike)}. To start from that run, give it as backbone.weights."
                )
