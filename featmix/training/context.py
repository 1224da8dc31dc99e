"""What all stages of a run are made from: its config, device, data and backbone."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from torch import Tensor, nn

from featmix import rng
from featmix.backbones.create import Started, start_backbone
from featmix.backbones.foreign import normalisation_for
from featmix.config.schema import Config
from featmix.console import complain, complain_once
from featmix.data.catalog import open_dataset
from featmix.data.dataset import Dataset
from featmix.data.images import own_files
from featmix.data.samples import SampleSet
from featmix.data.splits import NOTHING, PUBLISHED_OVERLAP, describe_left_out, unseen, without_seen
from featmix.errors import FeatmixError
from featmix.ranks import ALONE, Ranks
from featmix.runs.folder import RunFolder
from featmix.training.runtime import Runtime, resolve_runtime


@dataclass(frozen=True)
class RunContext:
    """What a task knows of its run, as `self.context`.

    Attributes:
        config: The whole config, as in `config.train.epochs`.
        runtime: The `runtime` settings, resolved for this machine, as in `runtime.device`.
        dataset: The `Dataset`.
        mean: The channel means with which images are normalised.
        std: The channel standard deviations.
    """

    config: Config
    runtime: Runtime
    dataset: Dataset
    start: Started
    mean: Sequence[float]
    std: Sequence[float]
    # By method, the defaults that differ for this network.
    suited_settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    pretraining: "RunContext | None" = None  # of the run whose backbone this one starts from

    @property
    def has_starting_weights(self) -> bool:
        return self.start.fingerprint is not None

    @property
    def new_lr(self) -> float:
        """The learning rate of the layers that the starting weights lack."""
        optim = self.config.optim
        return (optim.new_lr if self.has_starting_weights else None) or optim.lr

    @property
    def micro_batch_size(self) -> int:
        train = self.config.train
        return max(1, train.batch_size // train.accumulation // self.runtime.ranks.size)

    def normalisation(self) -> dict[str, list[float]]:
        return {"mean": list(map(float, self.mean)), "std": list(map(float, self.std))}

    def backbone(self) -> nn.Module:
        """Return a new backbone with the starting weights."""
        backbone = deepcopy(self.start.model)
        # The names are kept on the module, so that they are found wherever a model holds it.
        vars(backbone)["_new_parameters"] = self.start.new_parameters
        return backbone

    def new_parameters(self, model: nn.Module) -> list[nn.Parameter]:
        """Return the parameters of `model` that did not come from the starting weights."""
        loaded = {
            id(parameter)
            for backbone in backbones_in(model).values()
            for name, parameter in backbone.named_parameters()
            if name not in vars(backbone)["_new_parameters"]
        }
        return [parameter for parameter in model.parameters() if id(parameter) not in loaded]

    def seed_weights(self, purpose: str) -> None:
        """Seed the global generators for the layers that are built next."""
        rng.seed_global_generators(rng.seed_for(self.config.seed, purpose))

    def with_config(self, **changes: Any) -> Self:
        return replace(self, config=replace(self.config, **changes))

    def with_seed(self, seed: int) -> Self:
        """Change the seed of the run and its pre-training, but keep their initial weights."""
        pretraining = self.pretraining and self.pretraining.with_seed(seed)
        return replace(self.with_config(seed=seed), pretraining=pretraining)


def open_context(
    config: Config, ranks: Ranks = ALONE, dataset: Dataset | None = None, seen: Tensor | None = None
) -> RunContext:
    """Choose the device, open the dataset unless it is given, and build the backbone.

    `seen` is the record of trained weights that the caller loads in place of starting weights.
    """
    runtime = resolve_runtime(config.runtime, ranks)
    if not config.task_settings.static_shapes:
        cuda_graph = runtime.cuda_graph and "auto"  # At most, single modules are replayed.
        runtime = replace(runtime, compile=False, cuda_graph=cuda_graph, fixed_shapes=False)
    dataset = dataset or open_dataset(config.dataset)
    start = seeded_start(config, dataset)
    mean = config.dataset.mean or start.mean or dataset.mean
    std = config.dataset.std or start.std or dataset.std
    if start.foreign:
        source = str(config.backbone.weights)
        mean, std, chosen = normalisation_for(
            start.foreign, source, config.backbone.name, start.model, config.dataset, dataset
        )
        complain_once(f"Starting from {start.foreign.which} in {source}, {chosen}.")
    context = RunContext(config, runtime, dataset, start, mean, std)
    return having_seen(context, start.seen if seen is None else seen)


def seeded_start(config: Config, dataset: Dataset) -> Started:
    """Build the backbone with the initial weights that the config's seed gives."""
    rng.seed_global_generators(rng.seed_for(config.seed, "weights"))
    channels, size = config.task_settings.backbone_input(config)
    return start_backbone(config.backbone, len(dataset.classes), size, channels)


def backbones_in(model: nn.Module) -> dict[str, nn.Module]:
    """Return the modules that `RunContext.backbone` made, by their paths."""
    return {path: part for path, part in model.named_modules() if "_new_parameters" in vars(part)}


def having_seen(context: RunContext, seen: Tensor | None) -> RunContext:
    """Leave out of the held-out splits what the weights have `seen`, a tensor of digests."""
    context = replace(context, start=context.start._replace(seen=seen))
    dataset = without_seen(context.dataset, _record(context))
    if context.runtime.ranks.is_main:
        for name, count in dataset.left_out.items():
            complain_once(describe_left_out(name, dataset.splits()[name], count))
    return replace(context, dataset=dataset)


def unseen_part(samples: SampleSet, name: str, context: RunContext) -> SampleSet:
    """Return the samples of a further test set that the weights have not seen.

    A benchmark is scored as it is published, or not at all.
    """
    is_benchmark = not own_files(samples)
    kept = unseen(samples, name, _record(context), (), PUBLISHED_OVERLAP if is_benchmark else 0)
    if (count := len(samples) - len(kept)) and is_benchmark:
        raise FeatmixError(f"The network was trained on {count:,} images of the benchmark {name}.")
    if count and context.runtime.ranks.is_main:
        complain(describe_left_out(name, kept, count))
    return kept


def refuse_unrecorded_start(context: RunContext) -> None:
    """Refuse starting weights from featmix 0.1 that may have been trained on held-out samples.

    That release kept no record of a run's samples, and drew its splits by position. The weights'
    classes tell whether they may come from this dataset.
    """
    config, dataset, classes = context.config, context.dataset, set(context.start.classes)
    is_drawn = dataset.is_test_drawn or config.dataset.val_fraction
    if not is_drawn or context.start.seen is not None or classes.isdisjoint(dataset.classes):
        return
    source = Path(str(config.backbone.weights))
    folder = RunFolder(source if source.is_dir() else source.parent)
    result = folder.read_result() if folder.finished else {}
    if result and result["provenance"]["identity"]["data"]["train"] == dataset.train.fingerprint():
        return
    is_same_folder = Path(result.get("dataset_root", "")).name == Path(config.dataset.root).name
    if is_same_folder or (config.dataset.splits_by_content and classes <= set(dataset.classes)):
        raise FeatmixError(
            f"{source} has no record of its samples, and may have been trained on those that are "
            f"now held out of {config.dataset.root}. Set dataset.split_by=position, with that "
            "run's fractions. If the files have changed since, put new samples into val/ and test/."
        )


def _record(context: RunContext) -> np.ndarray:
    seen = context.start.seen
    return NOTHING if seen is None else seen.numpy().view(np.uint64)
