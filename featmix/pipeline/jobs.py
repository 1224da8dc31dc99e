"""What all the jobs of one command are made from: the data, the device and the backbone.

`RunContext` itself is for classifying images. Another task's subclass replaces what differs.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from featmix import rng
from featmix.backbones.start import Started, start_backbone
from featmix.config.schema import Config
from featmix.data.batch import Batch, BatchSource
from featmix.data.catalog import open_dataset
from featmix.data.dataset import Dataset
from featmix.data.image_set import ImageSet
from featmix.data.loaders import make_loader
from featmix.data.samples import SampleSet
from featmix.data.transforms import View
from featmix.errors import FeatmixError
from featmix.ranks import Ranks
from featmix.runs.folder import RunFolder
from featmix.runs.job import Job, Result
from featmix.runs.tracker import Tracker
from featmix.tasks.classification.task import Classification
from featmix.training.evaluation import Split
from featmix.training.runtime import Runtime, resolve_runtime
from featmix.training.settings import TRAINING_REVISION, TrainSettings, check_devices
from featmix.training.trainer import Trainer
from featmix.training.task import Task

# Without gradients, small images can go in larger batches than in training.
SMALL_IMAGE_SIDE, SMALL_IMAGE_BATCH = 64, 256


def seeded_start(config: Config, dataset: Dataset) -> Started:
    torch.default_generator.manual_seed(rng.seed_for(config.seed, "weights"))
    return start_backbone(config.backbone, len(dataset.classes), config.dataset.image_size)


@dataclass(frozen=True)
class RunContext:
    config: Config
    runtime: Runtime
    dataset: Dataset
    start: Started
    mean: Sequence[float]
    std: Sequence[float]

    @classmethod
    def gather(cls, config: Config, ranks: Ranks) -> Self:
        runtime = resolve_runtime(config.runtime, ranks)
        if not config.has_fixed_shapes:
            cuda_graph = runtime.cuda_graph and "auto"  # of single modules, at most
            runtime = replace(runtime, compile=False, cuda_graph=cuda_graph, fixed_shapes=False)
        dataset = open_dataset(config.dataset)
        start = seeded_start(config, dataset)
        mean = config.dataset.mean or start.mean or dataset.mean
        std = config.dataset.std or start.std or dataset.std
        return cls(config, runtime, dataset, start, mean, std)

    def backbone(self) -> nn.Module:
        """A new copy, with the starting weights."""
        return deepcopy(self.start.model)

    def model(self) -> tuple[nn.Module, set[str]]:
        """The task's network, and the names of the parameters that the starting weights lack."""
        return self.backbone(), self.start.new_parameters

    def task(self) -> Task:
        return Classification(self.dataset.per_class_metric)

    def freeze(self, model: nn.Module) -> list[nn.Module]:
        """Fixes what the task never trains. Returns the layers that stay in evaluation mode."""
        return []

    def loader(
        self, samples: SampleSet, view: View, masks: np.ndarray | None = None
    ) -> BatchSource:
        assert isinstance(samples, ImageSet)
        return make_loader(
            samples,
            self.config.dataset,
            view=view,
            mean=self.mean,
            std=self.std,
            seed=self.config.seed,
            device=self.runtime.device,
            workers=self.runtime.workers,
            masks=masks,
        )

    def test_batch_size(self) -> int:
        is_small = self.config.dataset.image_size <= SMALL_IMAGE_SIDE
        return max(self.part_size(), SMALL_IMAGE_BATCH * is_small)

    def blank_inputs(self) -> torch.Tensor:
        """A batch for passes that only look at shapes."""
        side = self.config.dataset.image_size
        return torch.zeros(2, 3, side, side, device=self.runtime.device)

    def draw_batch(self, path: Path, trainer: Trainer, batch: Batch) -> None:
        """What `featmix preview` shows."""
        from featmix.tasks.classification.plots import MixingPicture  # matplotlib is slow to import

        assert isinstance(trainer.task, Classification)
        picture = MixingPicture(trainer.net, self.dataset.classes, self.mean, self.std)
        picture.draw(path, batch, trainer.task.targets(batch, trainer.net.num_classes))

    def draw_results(self, folder: Path, trainer: Trainer) -> None:
        """Pictures of what a finished run has learned."""

    def part_size(self) -> int:
        train = self.config.train
        return max(1, train.batch_size // train.accumulation // self.runtime.ranks.size)

    def split(self, samples: SampleSet, view: View = "test") -> Split:
        loader = self.loader(samples, view)
        return Split(loader, len(samples), self.test_batch_size(), self.runtime.ranks)

    def held_out(self) -> dict[str, Split]:
        splits = self.dataset.splits().items()
        return {name: self.split(images) for name, images in splits if name != "train"}

    def model_card(self) -> dict[str, Any]:
        return {"classes": self.dataset.classes, **self._normalisation()}

    def identity(self, recipe: dict[str, Any], revisions: dict[str, int]) -> dict[str, Any]:
        """A recipe, and what else moves its result."""
        return {
            "recipe": recipe,
            "data": self.dataset.fingerprint(),
            "classes": len(self.dataset.classes),
            "normalisation": self._normalisation(),
            "weights": self.start.fingerprint,
            "precision": self.runtime.precision,
            "revisions": {"training": TRAINING_REVISION, **revisions},
        }

    def batch_split(self, section: str, train: TrainSettings) -> dict[str, int]:
        """How a batch is split, for the hash. Refuses a split that cannot work."""
        runtime = self.runtime
        check_devices(section, train.batch_size, train.accumulation, runtime.devices)
        is_split = runtime.devices * train.accumulation > 1
        if runtime.cuda_graph is True and (runtime.recompute or is_split):
            raise FeatmixError(
                "runtime.cuda_graph=true does not work beside several devices, runtime.recompute "
                f"or {section}.accumulation. Set runtime.cuda_graph=auto."
            )
        return {"devices": runtime.devices, "accumulation": train.accumulation}

    def job(
        self,
        kind: str,
        label: str,
        identity: dict[str, Any],
        work: Callable[[RunFolder, Tracker], Result],
    ) -> Job:
        config, facts = self.config, {"data_shortfalls": self.dataset.shortfalls}
        return Job(
            kind=kind,
            label=f"{config.dataset.name}-{config.backbone.label}-{label}-s{config.seed}",
            identity=identity,
            config=asdict(replace(config, run=replace(config.run, fresh=False))),
            shown_config=config.in_effect(),
            device=self.runtime.description,
            run=config.run,
            wandb=config.wandb,
            work=lambda folder, tracker: facts | work(folder, tracker),
            ranks=self.runtime.ranks,
        )

    def _normalisation(self) -> dict[str, list[float]]:
        return {"mean": list(map(float, self.mean)), "std": list(map(float, self.std))}
