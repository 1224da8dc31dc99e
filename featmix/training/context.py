"""What all the jobs of one run are made from: its config, device, data and backbone."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from torch import Tensor, nn

from featmix import rng
from featmix.backbones.create import Started
from featmix.console import complain, complain_once
from featmix.data.dataset import Dataset
from featmix.data.images import own_files
from featmix.data.samples import SampleSet
from featmix.data.splits import NOTHING, PUBLISHED_OVERLAP, describe_left_out, unseen, without_seen
from featmix.errors import FeatmixError
from featmix.runs.folder import RunFolder
from featmix.training.runtime import Runtime

if TYPE_CHECKING:
    from featmix.config.schema import Config


@dataclass(frozen=True)
class RunContext:
    config: "Config"
    runtime: Runtime
    dataset: Dataset
    start: Started
    mean: Sequence[float]
    std: Sequence[float]
    # By method, the defaults that differ for this network. `Run.validate` fills them in.
    suited_settings: dict[str, dict[str, Any]] = field(default_factory=dict)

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
        """A new copy, with the starting weights."""
        backbone = deepcopy(self.start.model)
        # On the module, so that they are found wherever a task's model holds it.
        vars(backbone)["_new_parameters"] = self.start.new_parameters
        return backbone

    def new_parameters(self, model: nn.Module) -> list[nn.Parameter]:
        """Those of `model` that did not come from the starting weights."""
        loaded = {
            id(parameter)
            for backbone in backbones_in(model).values()
            for name, parameter in backbone.named_parameters()
            if name not in vars(backbone)["_new_parameters"]
        }
        return [parameter for parameter in model.parameters() if id(parameter) not in loaded]

    def seed_weights(self, purpose: str) -> None:
        """Seeds the global generators for the layers that are built next."""
        rng.seed_global_generators(rng.seed_for(self.config.seed, purpose))

    def with_config(self, **changes: Any) -> Self:
        return replace(self, config=replace(self.config, **changes))


def backbones_in(model: nn.Module) -> dict[str, nn.Module]:
    """By path, the modules that `RunContext.backbone` made."""
    return {path: each for path, each in model.named_modules() if "_new_parameters" in vars(each)}


def having_seen(context: RunContext, seen: Tensor | None) -> RunContext:
    """The context of weights with this record: its held-out splits lack what they have seen."""
    context = replace(context, start=context.start._replace(seen=seen))
    dataset = without_seen(context.dataset, _record(context))
    for name, count in dataset.left_out.items() if context.runtime.ranks.is_main else ():
        complain_once(describe_left_out(name, dataset.splits()[name], count))
    return replace(context, dataset=dataset)


def unseen_part(samples: SampleSet, name: str, context: RunContext) -> SampleSet:
    """Of a further test set. A benchmark is scored as it is published, or not at all."""
    is_benchmark = not own_files(samples)
    kept = unseen(samples, name, _record(context), (), PUBLISHED_OVERLAP if is_benchmark else 0)
    if (count := len(samples) - len(kept)) and is_benchmark:
        raise FeatmixError(f"The network was trained on {count:,} images of the benchmark {name}.")
    if count and context.runtime.ranks.is_main:
        complain(describe_left_out(name, kept, count))
    return kept


def refuse_unrecorded_start(context: RunContext) -> None:
    """Weights of featmix 0.1 have no record, and that release drew its splits by position. Their
    classes tell whether they may have been trained on this dataset."""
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
