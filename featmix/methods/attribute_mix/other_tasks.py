"""Attribute Mix for a task that keeps its own heads and losses."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from featmix.augment.augmented import Augmented, Plan
from featmix.errors import FeatmixError
from featmix.methods.attribute_mix.masks import empty_masks
from featmix.methods.attribute_mix.runs import AttributeRun
from featmix.runs.folder import RunFolder
from featmix.runs.job import Job, Result
from featmix.runs.tracker import Tracker
from featmix.tasks.classification.task import Classification
from featmix.training.run import Run
from featmix.training.task import StepOutput
from featmix.training.trainer import Trainer, augmentations, make_trainer


@dataclass
class OtherTaskRun(AttributeRun):
    """Takes only the masks from mining, whose network has another head."""

    @cached_property
    def stages(self) -> dict[str, Job]:
        return self.run_of("mining").stages

    def run_of(self, stage: str) -> Run:
        """Mining is the plain classifier's, so all tasks share it."""
        plain = replace(self.context.config.task, name="classification")
        return AttributeRun(self.context.with_config(task=plain)) if stage == "mining" else self

    def blank_task(self) -> Classification:  # type: ignore[override]
        task, context = Run.blank_task(self), self.context
        assert isinstance(task, Classification)
        if task.train_samples() is not context.dataset.train:
            raise FeatmixError(
                f"task={context.config.task.name} has its own train_samples, and Attribute "
                "Mix has masks only for the dataset's."
            )
        task.train_masks = empty_masks(
            len(context.dataset.train), context.config.dataset.image_size
        )
        task.train_step = partial(_step_with_masks, task.train_step)  # type: ignore[method-assign]
        return task

    def trainer(self) -> Trainer:
        task = self.blank_task()
        task.train_masks = self._masks
        return make_trainer(task, augmentations(self.context.config))

    def work(self, folder: RunFolder, tracker: Tracker) -> Result:
        """Without `mining_epochs`, as this model has not had them."""
        result = super().work(folder, tracker)
        return {key: value for key, value in result.items() if key != "mining_epochs"}


def _step_with_masks(train_step: Any, net: Augmented, batch: Any, plan: Plan) -> StepOutput:
    """The masks go with the plan, since a task that knows nothing of them passes only that on."""
    if getattr(batch, "masks", None) is None:
        raise FeatmixError(
            "Attribute Mix needs masks, and this task's batches have none. Its build_loader must "
            "pass on the batches that Classification's makes of the same samples."
        )
    name = "attribute_mix"
    draws = plan.draws | {name: plan.draws[name] | {"masks": batch.masks}}
    return train_step(net, batch, replace(plan, draws=draws))
