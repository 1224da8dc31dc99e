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
from featmix.backbones.settings import BackboneSettings
from featmix.backbones.weights import patch_grid
from featmix.config.schema import TaskSettings
from featmix.data.loader import BatchSource
from featmix.data.samples import SampleSet
from featmix.errors import FeatmixError
from featmix.registry import TASKS
from featmix.training.context import RunContext
from featmix.training.optim import shuffled_batches

REQUIRED = ("build_loader", "example_batch", "train_step", "eval_step", "compute_metrics")


@dataclass(frozen=True)
class Metric:
    name: str
    direction: str  # "min" or "max"


class StepOutput(NamedTuple):
    loss: Tensor  # the micro-batch's mean, weighted by `sample_weights`
    num_mixed: Tensor | int = 0  # its samples that were mixed with another
    logs: Mapping[str, Tensor] = {}  # further means for metrics.jsonl; the same keys in each step


class Task(TaskSettings):
    """Its fields are settings, under `task.NAME`. Those in `REQUIRED` have no default."""

    metric: ClassVar[Metric]
    # Whether `load_model_card` is called even where the training samples are at hand.
    needs_model_card: ClassVar[bool] = False

    def setup(self, context: RunContext) -> None:
        """Called first. A run may set up several instances, so this should be quick."""
        self.context = context

    # The model

    def build_model(self) -> nn.Module:
        """On the CPU. `model(inputs)` must work, and call the layers at which methods act."""
        return self.context.backbone()

    def example_batch(self) -> Tensor:
        """The model's input for two samples, on the device, for dry runs."""
        raise NotImplementedError

    def freeze(self, model: nn.Module) -> list[nn.Module]:
        """Turn off the gradients that the task never needs. Return what stays in `eval()` mode."""
        return []

    def param_groups(self, model: nn.Module) -> list[dict[str, Any]]:
        """As for a torch optimiser, with "lr" or "lr_scale". Other parameters get `optim.lr`."""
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
        """The global batches of an epoch; as many in every epoch."""
        batch_size = self.context.config.train.batch_size
        return shuffled_batches(len(samples), batch_size, self.data_seed, epoch)

    def fewest_batches(self) -> int:
        """A lower bound on an epoch's batches, which needs no stage."""
        return max(1, len(self.context.dataset.train) // self.context.config.train.batch_size)

    def sample_weights(self, samples: Any) -> np.ndarray:
        """What each sample counts in a batch's loss, such as its number of tokens."""
        return np.ones(len(samples))

    def eval_batch_size(self) -> int:
        return self.context.micro_batch_size

    def fingerprint(self) -> dict[str, Any]:
        """For the hash: plain data that moves a result, beside the config and the samples."""
        return {"classes": len(self.context.dataset.classes)}

    def model_card(self) -> dict[str, Any]:
        """For the checkpoint: what a reader of the weights needs."""
        card: dict[str, Any] = {"classes": self.context.dataset.classes}
        if self._seen is not None:
            card["seen"] = self._seen
        if grid := patch_grid(self.context.start.model):
            card["patch_grid"] = grid
        if ":" in self.context.config.backbone.name:  # its source may be gone by then
            from featmix.backbones.timm_models import architecture_of  # slow to import

            card["architecture"] = architecture_of(self.context.start.model)
        return card

    @cached_property
    def _seen(self) -> Tensor | None:
        """The digests of all that the weights are trained on, in this run and before it."""
        samples = self.train_samples()  # with a pool, more than the dataset's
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
        """All that is random, on the host. `position` names the micro-batch; `progress` is the
        fraction of the run that is done."""
        return net.draw(position, inputs_of(batch).shape, progress)

    def train_step(self, net: Augmented, batch: Any, plan: Plan) -> StepOutput:
        """Depends on the tensors of `batch` and `plan` alone, so that it can be replayed."""
        raise NotImplementedError

    def end_epoch(self, net: Augmented, epoch: int) -> None:
        """Called in evaluation mode; called again for the same epoch if the run stops in it."""

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain data to keep in the checkpoint."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    # Evaluation

    def eval_step(self, net: Augmented, batch: Any) -> Any:
        """Return one evaluation batch's outputs, as tensors and plain data."""
        raise NotImplementedError

    def compute_metrics(self, outputs: list[Any]) -> dict[str, float]:
        """From all ranks' outputs on a split; `metric` among them. All must be finite."""
        raise NotImplementedError

    def plot_batch(self, path: Path, net: Augmented, batch: Any) -> None:
        """What `featmix preview` shows."""
        raise FeatmixError(f"{type(self).__name__} has no plot_batch, so no preview.")

    def plot_results(self, folder: Path, net: Augmented) -> None:
        """Plots of what a finished run has learned."""

    # Using a trained network. The dataset then has its classes, and no samples.

    def load_model_card(self, card: dict[str, Any]) -> None:
        """Takes what `model_card` gave. Called after `setup` and before `build_model`."""

    def predict(
        self, net: Augmented, paths: list[Path]
    ) -> Iterable[Mapping[str, Any] | FeatmixError]:
        """The rows of `featmix predict` for these files and folders, all with the same keys.
        In place of an input that cannot be read, yield an error that names it."""
        raise self._lacks("featmix predict")

    def inference_model(self, net: Augmented, description: str) -> nn.Module:
        """What `featmix.load_run` returns."""
        raise self._lacks("featmix.load_run")

    def plain_backbone(self, model: nn.Module) -> tuple[BackboneSettings, dict[str, Tensor]]:
        """For `featmix export`: a backbone that gives the class logits, and its state dict."""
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
    """Its first tensor, (B, ...): what the methods see."""
    return tensors_of(batch)[0]


def signature(batch: Any) -> list[Any]:
    """Equal for batches that can share a CUDA graph."""
    return [leaf.shape if isinstance(leaf, Tensor) else leaf for leaf in tree_leaves(batch)]


AnyTask = TypeVar("AnyTask", bound=TaskSettings)


def register_task(name: str) -> Callable[[type[AnyTask]], type[AnyTask]]:
    """Class decorator: makes a subclass of `Task` the option `task=NAME`."""
    return TASKS.decorator(name)
