"""A test set whose scoring also gives each image's prediction."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from featmix.data.samples import SampleSet
from featmix.errors import FeatmixError
from featmix.inference.eval_sets import EvalSet, OutputsOf, Scored
from featmix.tasks.classification.eval_sets.outputs import Predictions, write_outputs


@dataclass(kw_only=True)
class ClassifiedSet(EvalSet):
    # The classes that may be predicted, if not all.
    subset: np.ndarray | None = None

    def score(self, outputs_of: OutputsOf) -> Scored:
        outputs = outputs_of(self.samples, self.name)
        metrics, found = self.task.compute_metrics(outputs), predictions_in(outputs, self.samples)
        if self.subset is not None and not (found and np.isin(found.predicted, self.subset).all()):
            raise self.own_step_error("does not keep to a subset of the classes")
        if found is None:
            return Scored(metrics)
        classes = self.task.context.dataset.classes
        write = partial(write_outputs, title=self.name, classes=classes, parts={(): found})
        return Scored(metrics, write)

    def directions(self, metrics: Mapping[str, float]) -> dict[str, str]:
        lower = {name: "min" for name in metrics if name.endswith(("_error", "loss", "mce"))}
        higher = {name: "max" for name in metrics if name.endswith("_accuracy")}
        return lower | higher | super().directions(metrics)

    def own_step_error(self, fault: str) -> FeatmixError:
        return FeatmixError(
            f"The eval_step of task={self.task.context.config.task.name} {fault}, which "
            f"{self.name} needs. Override class_logits in its place."
        )


def predictions_in(outputs: list[Any], samples: SampleSet) -> Predictions | None:
    """From rows that begin as `sample_outputs` gives them. None for a subclass's own outputs."""
    if not all(isinstance(each, Tensor) and each.ndim == 2 for each in outputs):
        return None
    columns = np.concatenate([each.detach().cpu().double().numpy() for each in outputs]).T
    if len(columns) < 6 or not np.array_equal(columns[0], samples.labels):
        return None
    _, right, _, confidence, _, predicted = columns[:6]
    if not np.array_equal(right, predicted == samples.labels):
        return None
    return Predictions(samples, predicted.astype(np.int64), confidence)
