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
    """The metric that picks the best epoch.

    Sweepers and tables follow it too.

    Args:
        name: A key of the dict that `Task.compute_metrics` returns.
        direction: "min" or "max".
    """

    name: str
    direction: str


class StepOutput(NamedTuple):
    """The result of `Task.train_step`.

    Args:
        loss: The micro-batch's mean loss, weighted by `Task.sample_weights`.
        num_mixed: How many of its samples were mixed with another.
        logs: Further means for metrics.jsonl, with the same keys in each step.
    """

    loss: Tensor
    num_mixed: Tensor | int = 0
    logs: Mapping[str, Tensor] = {}


class Task(TaskSettings):
    """The base class for a new kind of data or loss.

    A subclass sets `metric`, and defines `build_loader`, `example_batch`, `train_step`, `eval_step`
    and `compute_metrics`. Its annotated fields are settings, under `task.NAME`. For exact resumes
    and scores, it keeps three rules:

    - A batch depends only on `self.data_seed`, the epoch and its indices.
    - `train_step` depends only on the tensors of `batch` and `plan`, and no module keeps state
      outside its `state_dict`.
    - A test sample's outputs do not depend on its batch.

    The loop seeds the global generators of torch, NumPy and Python before each step, and at an
    epoch's start and end. It does not seed them in a loader's workers.

    Attributes:
        metric: The `Metric` that the best epoch, sweepers and tables follow.
        provides: Any of "grid", "labels" and "eval_hooks". A method that needs more is refused.
        passes: How often a training step calls each hooked layer.
        static_shapes: False if tensors change size between steps, which are then neither compiled
            nor replayed.
        samples: What its datasets hold, such as "images". Tasks that agree share datasets.
        inputs: What its backbones read. Tasks that agree share backbones.
    """

    metric: ClassVar[Metric]

    def setup(self, context: RunContext) -> None:
        """Runs before all other hooks.

        Call `super().setup(context)`, which sets `self.context`. A run may set up several
        instances, so this should be quick.
        """
        self.context = context

    # The model

    def build_model(self) -> nn.Module:
        """Build the model on the CPU.

        The default is one backbone. `model(inputs)` must call the layers at which methods act.
        """
        return self.context.backbone()

    def example_batch(self) -> Tensor:
        """Return the model's input for two samples (required). It is on the device."""
        raise NotImplementedError

    def freeze(self, model: nn.Module) -> list[nn.Module]:
        """Turn off unneeded gradients. Return the modules that stay in `eval()` mode."""
        return []

    def param_groups(self, model: nn.Module) -> list[dict[str, Any]]:
        """Return optimiser groups. Each has "lr" or "lr_scale"; other parameters get `optim.lr`."""
        return [{"params": self.context.new_parameters(model), "lr": self.context.new_lr}]

    # The data

    @property
    def data_seed(self) -> int:
        return self.context.config.seed

    def train_samples(self) -> Any:
        return self.context.dataset.train

    def build_loader(self, samples: Any, split: str) -> BatchSource:
        """Return a split's loader (required).

        The loader has `batches(index_batches, epoch)`, which yields a batch for each array of
        indices, and `close()`. A batch is any pytree on the device, whose first tensor is the
        model's input.

        Args:
            samples: One split of the dataset.
            split: "train" for training, or "test" for any evaluation.
        """
        raise NotImplementedError

    def batch_indices(self, samples: Any, epoch: int) -> list[np.ndarray]:
        """Return an epoch's batches of indices, for all ranks. Every epoch must have as many."""
        train = self.context.config.train
        if train.balanced and "labels" in self.provides:
            return balanced_batches(samples.labels, train.batch_size, self.data_seed, epoch)
        return shuffled_batches(len(samples), train.batch_size, self.data_seed, epoch)

    def fewest_batches(self) -> int:
        """Return a lower bound on an epoch's batches, which is known before any stage has run."""
        return max(1, len(self.context.dataset.train) // self.context.config.train.batch_size)

    def sample_weights(self, samples: Any) -> np.ndarray:
        """Return each sample's weight in the loss. Translation returns its number of tokens."""
        return np.ones(len(samples))

    def eval_batch_size(self) -> int:
        return self.context.micro_batch_size

    def fingerprint(self) -> dict[str, Any]:
        """Return further plain data for the hash. A vocabulary is an example."""
        return {"classes": len(self.context.dataset.classes)}

    def model_card(self) -> dict[str, Any]:
        """Return the data that predicting needs from training.

        Extend `super().model_card()`. The checkpoint stores the result.
        """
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
        """Runs before each epoch. It runs again after a resume, and `epoch` counts from 0."""

    def draw(self, net: Augmented, batch: Any, position: tuple[int, ...], progress: float) -> Plan:
        """Draw a step's `Plan`.

        This runs on the host, and draws all of the step's random values.

        Args:
            net: The model with its methods.
            batch: A micro-batch from the loader.
            position: Integers that identify the micro-batch.
            progress: The fraction of the run that is done.
        """
        return net.draw(position, inputs_of(batch).shape, progress)

    def train_step(self, net: Augmented, batch: Any, plan: Plan) -> StepOutput:
        """Compute the loss, as a `StepOutput` (required).

        The result may depend only on the tensors of `batch` and `plan`, so that a CUDA graph can
        replay the step. Each start of a run calls this in a dry run first.

        Args:
            net: The model with its methods. `net.run` or `net.augment` applies them.
            batch: A micro-batch from the loader.
            plan: The result of `draw`.
        """
        raise NotImplementedError

    def end_epoch(self, net: Augmented, epoch: int) -> None:
        """Runs after each epoch, in evaluation mode. It may run again after a resume."""

    def state_dict(self) -> dict[str, Any]:
        """Return state for the checkpoint. It may hold tensors and plain data."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""

    # Evaluation

    def eval_step(self, net: Augmented, batch: Any) -> Any:
        """Return one batch's outputs (required). They may be tensors and plain data."""
        raise NotImplementedError

    def compute_metrics(self, outputs: list[Any]) -> dict[str, float]:
        """Return a split's metrics (required).

        The dict must include `metric`. A value that is not finite ends the run.

        Args:
            outputs: What `eval_step` returned for each batch, on all ranks.
        """
        raise NotImplementedError

    def plot_batch(self, path: Path, net: Augmented, batch: Any) -> None:
        """Save the picture for `featmix preview`."""
        raise FeatmixError(f"{type(self).__name__} has no plot_batch, so no preview.")

    def mixes_column(self, net: Augmented, batch: Any, is_trained: bool) -> Column:
        """Return the mixed samples, for a preview of several configs or of a run."""
        raise FeatmixError(f"task={self.context.config.task.name} previews one config at a time.")

    def maps_column(self, net: Augmented, batch: Any) -> Column:
        """Return the class activation maps, for a preview of a run."""
        raise self._lacks("class activation maps")

    def plot_results(self, folder: Path, net: Augmented) -> None:
        """Save a finished run's plots."""

    # Using a trained network. The dataset then has its classes, and no samples.

    def load_model_card(self, card: dict[str, Any]) -> None:
        """Receive what `model_card` returned. This runs between `setup` and `build_model`."""

    def predict(
        self, net: Augmented, paths: list[Path]
    ) -> Iterable[Mapping[str, Any] | FeatmixError]:
        """Yield the rows of `featmix predict`.

        All rows are dicts with the same keys. In place of an input that cannot be read, yield a
        `FeatmixError` that names it. If you add a parameter `top=1`, it receives `--top`.

        Args:
            net: The trained network, in evaluation mode.
            paths: The files and folders that the user gave.
        """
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
    """Make a `Task` subclass the option `task=NAME`.

    Args:
        name: A new name, of lower-case letters, digits and underscores.
    """
    return TASKS.decorator(name)
