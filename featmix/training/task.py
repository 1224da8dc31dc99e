"""What differs between tasks, handed to the one training loop."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from featmix.augment.augmented import Augmented, Plan
from featmix.augment.tiles import Column
from featmix.backbones.settings import BackboneSettings
from featmix.backbones.weights import patch_grid
from featmix.config.schema import TaskSettings
from featmix.data.loader import BatchSource
from featmix.data.samples import SampleSet
from featmix.errors import FeatmixError
from featmix.registry import TASKS
from featmix.training.context import RunContext
from featmix.training.optim import balanced_batches, shuffled_batches

REQUIRED = ("build_loader", "example_batch", "train_step", "eval_step", "compute_metrics")


@dataclass(frozen=True)
class Metric:
    name: str
    direction: str  # "min" or "max"


class StepOutput(NamedTuple):
    loss: Tensor  # The micro-batch's mean, weighted by `sample_weights`.
    num_mixed: Tensor | int = 0  # How many of its samples were mixed with another.
    logs: Mapping[str, Tensor] = {}  # More means for metrics.jsonl; the same keys in each step.


class Task(TaskSettings):
    """Subclass this for a new kind of data or loss. A subclass must set `metric` and define the
    methods in `REQUIRED`. Its fields are settings, under `task.NAME`."""

    metric: ClassVar[Metric]

    def setup(self, context: RunContext) -> None:
        """Called first. A run may set up several instances, so this should be quick."""
        self.context = context

    # The model

    def build_model(self) -> nn.Module:
        """Build the model on the CPU. `model(inputs)` must call the layers at which methods act."""
        return self.context.backbone()

    def example_batch(self) -> Tensor:
        """Return the model's input for two samples, on the device, for dry runs."""
        raise NotImplementedError

    def freeze(self, model: nn.Module) -> list[nn.Module]:
        """Turn off the gradients that the task never needs. Return what stays in `eval()` mode."""
        return []

    def param_groups(self, model: nn.Module) -> list[dict[str, Any]]:
        """Return optimiser groups, with "lr" or "lr_scale". Other parameters get `optim.lr`."""
        return [{"params": self.context.new_parameters(model), "lr": self.context.new_lr}]

    # The data

    @property
    def data_seed(self) -> int:
        return self.context.config.seed

    def train_samples(self) -> Any:
        return self.context.dataset.train

    def build_loader(self, samples: Any, split: str) -> BatchSource:
        """`split` is "train" or "test". A batch is any pytree on the device, with the model's
        input as its first tensor. It depends on `data_seed`, the epoch and its indices alone."""
        raise NotImplementedError

    def batch_indices(self, samples: Any, epoch: int) -> list[np.ndarray]:
        """Return an epoch's batches, for all ranks together. Every epoch must have as many."""
        train = self.context.config.train
        if train.balanced and "labels" in self.provides:
            return balanced_batches(samples.labels, train.batch_size, self.data_seed, epoch)
        return shuffled_batches(len(samples), train.batch_size, self.data_seed, epoch)

    def fewest_batches(self) -> int:
        """Return a lower bound on an epoch's batches, which is known before any stage has run."""
        return max(1, len(self.context.dataset.train) // self.context.config.train.batch_size)

    def sample_weights(self, samples: Any) -> np.ndarray:
        """Return each sample's weight in a batch's loss, such as its number of tokens."""
        return np.ones(len(samples))

    def eval_batch_size(self) -> int:
        return self.context.micro_batch_size

    def fingerprint(self) -> dict[str, Any]:
        """Return plain data for the hash: what else decides a result, besides config and data."""
        return {"classes": len(self.context.dataset.classes)}

    def model_card(self) -> dict[str, Any]:
        """Return what a user of the weights needs to know. The checkpoint stores it."""
        card: dict[str, Any] = {"classes": self.context.dataset.classes}
        if self._seen is not None:
            card["seen"] = self._seen
        if grid := patch_grid(self.context.start.model):
            card["patch_grid"] = grid
        if ":" in self.context.config.backbone.name:  # The hub or folder may be gone later.
            from featmix.backbones.timm_models import architecture_of  # timm is slow to import.

            card["architecture"] = architecture_of(self.context.start.model)
        return card

    @cached_property
    def _seen(self) -> Tensor | None:
        """The digests of all samples that the weights are trained on, in this run and before."""
        samples = self.train_samples()  # A pool adds samples to the dataset's.
        is_known = isinstance(samples, SampleSet) and samples.digests() is not None
        digests = (samples if is_known else self.context.dataset.train).digests()
        parts = [] if digests is None else [torch.from_numpy(digests.astype(np.int64))]
        if self.context.start.seen is not None:
            parts.append(self.context.start.seen)
        return torch.cat(parts).unique() if parts else None

    # Training

    def set_epoch(self, model: nn.Module, epoch: int) -> None:
        """Called before an epoch's steps, also after a resume. `epoch` counts from 0."""

    def draw(self, net: Augmented, batch: Any, position: tuple[int, ...], progress: float) -> Plan:
        """Draw all of a step's random values, on the host. `position` identifies the micro-batch,
        and `progress` is the fraction of the run that is done."""
        return net.draw(position, inputs_of(batch).shape, progress)

    def train_step(self, net: Augmented, batch: Any, plan: Plan) -> StepOutput:
        """Run the forward pass and compute the loss. The result may depend only on the tensors of
        `batch` and `plan`, so that a CUDA graph can replay it."""
        raise NotImplementedError

    def end_epoch(self, net: Augmented, epoch: int) -> None:
        """Called in evaluation mode; called again for the same epoch if the run stops in it."""

    def state_dict(self) -> dict[str, Any]:
        """Return tensors and plain data to keep in the checkpoint."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    # Evaluation

    def eval_step(self, net: Augmented, batch: Any) -> Any:
        """Return one evaluation batch's outputs, as tensors and plain data."""
        raise NotImplementedError

    def compute_metrics(self, outputs: list[Any]) -> dict[str, float]:
        """Turn all ranks' outputs on a split into finite metrics, which include `metric`."""
        raise NotImplementedError

    def plot_batch(self, path: Path, net: Augmented, batch: Any) -> None:
        """Save the picture that `featmix preview` shows."""
        raise FeatmixError(f"{type(self).__name__} has no plot_batch, so no preview.")

    def mixes_column(self, net: Augmented, batch: Any, is_trained: bool) -> Column:
        """Return the mixed samples, for a preview of several configs or of a run."""
        raise FeatmixError(f"task={self.context.config.task.name} previews one config at a time.")

    def maps_column(self, net: Augmented, batch: Any) -> Column:
        """Return the class activation maps, for a preview of a run."""
        raise self._lacks("class activation maps")

    def plot_results(self, folder: Path, net: Augmented) -> None:
        """Save plots of what a finished run has learned."""

    # Using a trained network. The dataset then has its classes, and no samples.

    def load_model_card(self, card: dict[str, Any]) -> None:
        """Receive what `model_card` returned. Called after `setup` and before `build_model`."""

    def predict(
        self, net: Augmented, paths: list[Path]
    ) -> Iterable[Mapping[str, Any] | FeatmixError]:
        """Yield the rows of `featmix predict` for these files and folders, all with the same keys.
        In place of an input that cannot be read, yield an error that names it."""
        raise self._lacks("featmix predict")

    def inference_model(self, net: Augmented, description: str) -> nn.Module:
        """Build the module that `featmix.load_run` returns."""
        raise self._lacks("featmix.load_run")

    def plain_backbone(self, model: nn.Module) -> tuple[BackboneSettings, dict[str, Tensor]]:
        """Return, for `featmix export`, a backbone that gives the class logits, and its weights."""
        raise self._lacks("featmix export")

    def _lacks(self, feature: str) -> FeatmixError:
        return FeatmixError(
            f"task={self.context.config.task.name} does not support {feature}. "
            "`featmix eval` scores its runs."
        )

    @classmethod
    def check_contract(cls) -> None:
        """Called when an outside class is registered."""
        missing = [name for name in REQUIRED if getattr(cls, name) is getattr(Task, name)]
        if getattr(getattr(cls, "metric", None), "direction", None) not in ("min", "max"):
            missing.append('metric = Metric(NAME, "min" or "max")')
        if missing:
            raise FeatmixError(f"The task {cls.__name__} lacks {', '.join(missing)}.")


def tensors_of(batch: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Tensor], Any], batch: Any) -> Any:
    return tree_map_only(Tensor, function, batch)


def inputs_of(batch: Any) -> Tensor:
    """Return the batch's first tensor (B, ...), which is the input that the methods see."""
    return tensors_of(batch)[0]


AnyTask = TypeVar("AnyTask", bound=TaskSettings)


def register_task(name: str) -> Callable[[type[AnyTask]], type[AnyTask]]:
    """Class decorator: makes a subclass of `Task` the option `task=NAME`."""
    return TASKS.decorator(name)
