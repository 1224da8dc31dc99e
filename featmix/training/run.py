"""A run that trains a network. Runs that build on stages extend it."""

from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch

from featmix import rng
from featmix.augment.method import pastes_twice
from featmix.backbones.create import Started, start_backbone
from featmix.backbones.weights import weights_fingerprint
from featmix.config.schema import Config
from featmix.config.training import TrainSettings
from featmix.console import say
from featmix.data.dataset import Dataset
from featmix.data.splits import has_uneven_classes
from featmix.registry import TASKS
from featmix.runs.folder import RunFolder
from featmix.runs.job import Job, Result
from featmix.runs.provenance import other_code
from featmix.runs.tracker import Tracker
from featmix.training.context import RunContext
from featmix.training.jobs import batch_split, has_outside_layers, identity_of, make_job
from featmix.training.loop import Training, make_training, train, warmup_steps
from featmix.training.task import Task
from featmix.training.trainer import Trainer, augmentations, make_net, make_trainer

PLOTTED_SAMPLES = 8


def seeded_start(config: Config, dataset: Dataset) -> Started:
    rng.seed_global_generators(rng.seed_for(config.seed, "weights"))
    channels, size = config.task_settings.backbone_input(config)
    return start_backbone(config.backbone, len(dataset.classes), size, channels)


class Workload(NamedTuple):
    """What a job does, for an estimate of its time."""

    train: TrainSettings | None  # None if it only evaluates
    samples: int  # in an epoch; or in all, if it only evaluates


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

    def workload(self, stage: str) -> Workload:
        """Of a stage, or else of the run itself."""
        context = self.run_of(stage).context
        return Workload(context.config.train, len(context.dataset.train))

    def with_seed(self, seed: int) -> "Run":
        """For its hash and folder, not to train: it keeps this seed's initial weights."""
        return replace(self, context=self.context.with_config(seed=seed))

    def blank_task(self) -> Task:
        """As far as it can be set up without the stages."""
        config = self.context.config
        task: Task = TASKS[str(config.task.name)].create(config.task_settings)
        task.setup(self.context)
        return task

    def blank_trainer(self) -> Trainer:
        """Likewise. Raises what can be known beforehand."""
        return make_trainer(self.blank_task(), augmentations(self.context.config))

    def validate(self) -> None:
        """Build the network, to find errors early and to suit the methods' defaults to it."""
        trainer = self.blank_trainer()
        suited = trainer.net.suited_settings(trainer.task.example_batch())
        self.context.suited_settings.update(suited)

    def trainer(self) -> Trainer:
        return self.blank_trainer()

    def training(self) -> Training:
        return make_training(self.trainer())

    def work(self, folder: RunFolder, tracker: Tracker) -> Result:
        for name, values in self.context.suited_settings.items():
            say(
                "To suit this network: "
                + " ".join(f"aug.{name}.{k}={v}" for k, v in values.items())
            )
        training = self.training()
        result = train(training, folder, tracker, self.context.config.run)
        if self.context.runtime.ranks.is_main:
            training.trainer.task.plot_results(folder.path, training.trainer.net)
        # Results are copied off clusters without their stages, and tables must tell them apart.
        stages = {stage.hash: stage.identity for stage in self.stages.values()}
        changes = {
            name: other_code(stage.folder.read_provenance() or {})
            for name, stage in self.stages.items()
        }
        facts = {"stages": stages, "other_code": {n: text for n, text in changes.items() if text}}
        splits = self.context.dataset.splits()
        result["uneven_splits"] = [n for n in splits if has_uneven_classes(splits[n].labels)]
        result["left_out"] = self.context.dataset.left_out
        return result | {key: fact for key, fact in facts.items() if fact}

    def identity(self) -> dict[str, Any]:
        config = self.context.config
        edited = {n: d for stage in self.stages.values() for n, d in stage.edited_files().items()}
        loaded = self.loaded_weights() if has_outside_layers(self.context) else None
        task, recipe = self.blank_task(), config.recipe()
        warmup = warmup_steps(task)
        is_shortened = warmup != recipe["optim"].get("warmup_steps", 0)
        revisions, suited = config.method_revisions(), self.context.suited_settings
        if pastes_twice(config.aug.methods, config.aug.alternatives):
            revisions["overlapping_pastes"] = 2
        return identity_of(task, recipe, revisions) | {
            **({"suited_settings": suited} if suited else {}),
            **({"warmup_steps": warmup} if is_shortened else {}),
            **({"edited_files": edited} if edited else {}),
            **({"loaded_weights": loaded} if loaded else {}),
            "batch_split": batch_split(self.context, "train", config.train),
            "stages": {name: stage.hash for name, stage in self.stages.items()},
        }

    def loaded_weights(self) -> str | None:
        """The fingerprint of the weights that outside code loads by itself, such as a teacher's.
        They are the ones that come out alike for two seeds."""
        one, other = self._initial_tensors(seed=0), self._initial_tensors(seed=1)
        alike = {name: one[name] for name in one.keys() & other if one[name].equal(other[name])}
        return weights_fingerprint(alike) if alike else None

    def _initial_tensors(self, seed: int) -> dict[str, torch.Tensor]:
        """Without the starting weights, which have a fingerprint, and without constant fillings."""
        backbone = replace(self.context.config.backbone, pretrained=False, weights=None)
        context = self.context.with_config(seed=seed, backbone=backbone)
        context = replace(context, start=seeded_start(context.config, context.dataset))
        net = make_net(replace(self, context=context).blank_task(), augmentations(context.config))
        parameters = [*net.model.named_parameters("model"), *net.weights.named_parameters()]
        frozen = tuple(
            f"{name}."
            for name, weights in net.weights.items()
            if not any(parameter.requires_grad for parameter in weights.parameters())
        )
        return {
            name: tensor.detach().to("cpu", torch.float32)
            for name, tensor in (*parameters, *net.weights.named_buffers())
            if name.startswith(frozen) or (tensor != tensor.flatten()[:1]).any()
        }

    def job(self) -> Job:
        config = self.context.config
        earlier = config.pretraining_config()
        task = f"{config.task.name}-" if config.task.name != config.dataset.task else ""
        label = task + config.aug.label + (f"-after_{earlier.aug.label}" if earlier else "")
        return make_job(self.context, "train", label, self.identity(), self.work, self.contents)

    def contents(self) -> dict[str, str]:
        """Digests of the files that it depends on, besides its dataset's."""
        return {}

    def prepare_plots(self, command: str) -> None:
        """Finish the stages that `plot_inputs` and `plot_samples` need."""
        for stage in self.stages.values():
            stage.finish(command, wait=True)

    def plot_inputs(self, folder: Path) -> None:
        """What the stages hand to this run."""

    def plot_samples(self, path: Path) -> None:
        trainer = self.trainer()
        samples = trainer.task.train_samples()
        order = rng.generator(self.context.config.seed, "picture").permutation(len(samples))
        with closing(trainer.task.build_loader(samples, "train")) as loader:
            (batch,) = loader.batches([order[:PLOTTED_SAMPLES]], 0)
        trainer.task.plot_batch(path, trainer.net, batch)
