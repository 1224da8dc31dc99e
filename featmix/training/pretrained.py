"""A run that starts from the backbone of a classification run, which is its stage."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from featmix.backbones.weights import load_backbone, patch_grid, refuse_other_grid
from featmix.runs.folder import RunFolder, command_to_repeat
from featmix.runs.job import Job, Result
from featmix.runs.tracker import Tracker
from featmix.training.context import RunContext
from featmix.training.run import Run, seeded_start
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
        refuse_other_grid(context.start.model, patch_grid(earlier.start.model), "the pre-training")
        started = replace(
            context,
            start=context.start._replace(fingerprint=STAGE),
            mean=dataset.mean or earlier.mean,
            std=dataset.std or earlier.std,
        )
        return cls(started, pretraining)

    @cached_property
    def stages(self) -> dict[str, Job]:
        job = self.pretraining.job()
        # It takes days and other tables show it, so only its own command trains it afresh.
        own = command_to_repeat(job.folder.path.absolute())
        job = replace(job, is_stage=True, how_to_repeat=f"To train it afresh: {own}")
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

    def contents(self) -> dict[str, str]:
        return {f"pre-training {s}": each for s, each in self.stages[STAGE].contents().items()}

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
