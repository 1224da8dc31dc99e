"""The whole config, typed. Imports no torch, so errors and recipes come at once."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, make_dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

from featmix.methods.attribute_mix.settings import MiningSettings, PoolSettings
from featmix.augment.settings import METHODS, check_stack
from featmix.backbones.settings import BackboneSettings
from featmix.config.fit import PART_OF_NETWORK, check_fit
from featmix.config.pretraining import OWN_BACKBONE_KEYS, PretrainingSettings
from featmix.data.settings import DatasetSettings
from featmix.tasks.detection.settings import DetectorSettings
from featmix.errors import FeatmixError, did_you_mean
from featmix.runs.settings import RunSettings, WandbSettings
from featmix.settings import Settings, setting
from featmix.training.settings import (
    TRAINING_REVISION,
    OptimSettings,
    RuntimeSettings,
    TrainSettings,
)

CHOICES: dict[str, type[Settings]] = {"attribute_mix_plus": PoolSettings, **METHODS}


@dataclass(kw_only=True)
class AugChoice(Settings):
    """`aug=` only chooses methods. Every method's settings are always there, so that an
    experiment's `aug.moex.p` does no harm beside `aug=none`."""

    key: ClassVar[str] = "aug"

    active: dict[str, bool] = setting({}, "Set by `aug=`.", in_recipe=False)

    @property
    def chosen(self) -> dict[str, Any]:
        """The settings of all that is active, in the order of application."""
        return {name: getattr(self, name) for name in CHOICES if self.active.get(name)}

    @property
    def methods(self) -> dict[str, Any]:
        """Those that act on a batch; Attribute Mix+ only adds images."""
        return {name: settings for name, settings in self.chosen.items() if name in METHODS}

    @property
    def k(self) -> int:
        return self.chosen["attribute_mix"].k

    @property
    def pool(self) -> PoolSettings:
        return self.chosen["attribute_mix_plus"]

    @property
    def label(self) -> str:
        label = "+".join(self.chosen).replace(
            "attribute_mix_plus+attribute_mix", "attribute_mix_plus"
        )
        return label or "none"

    def inactive(self) -> dict[str, str]:
        return {
            name: f"aug= does not include {name}" for name in CHOICES if name not in self.chosen
        }

    def check(self) -> None:
        for name in self.active.keys() - CHOICES.keys():
            raise FeatmixError(f"aug.active.{name} is not a method.{did_you_mean(name, CHOICES)}")
        if "attribute_mix_plus" in self.chosen and "attribute_mix" not in self.chosen:
            raise FeatmixError(
                "Attribute Mix+ builds on Attribute Mix. Use aug=attribute_mix_plus."
            )
        check_stack(list(self.methods))
        super().check()


if TYPE_CHECKING:
    AugSettings = AugChoice
else:
    AugSettings = make_dataclass(
        "AugSettings",
        [(name, section, field(default_factory=section)) for name, section in CHOICES.items()],
        bases=(AugChoice,),
        kw_only=True,
    )
    AugSettings.__module__ = __name__  # so that launchers can pickle it


@dataclass(kw_only=True)
class Config(Settings):
    seed: int = setting(0, "Decides the initial weights, order, crops and mixing.", minimum=0)
    dataset: DatasetSettings = field(default_factory=DatasetSettings)
    backbone: BackboneSettings = field(default_factory=BackboneSettings)
    aug: AugSettings = field(default_factory=AugSettings)
    mining: MiningSettings = field(default_factory=MiningSettings)
    detector: DetectorSettings = field(default_factory=DetectorSettings)
    pretraining: PretrainingSettings = field(default_factory=PretrainingSettings)
    train: TrainSettings = field(default_factory=TrainSettings)
    optim: OptimSettings = field(default_factory=OptimSettings)
    runtime: RuntimeSettings = field(default_factory=RuntimeSettings)
    run: RunSettings = field(default_factory=RunSettings)
    wandb: WandbSettings = field(default_factory=WandbSettings)

    def inactive(self) -> dict[str, str]:
        inactive = {}
        if "attribute_mix" not in self.aug.chosen:
            inactive["mining"] = "aug= does not include attribute_mix"
        if self.dataset.kind != "boxes":
            inactive["detector"] = f"dataset={self.dataset.name} has no boxes"
        return inactive

    def check(self) -> None:
        self.dataset.check()
        check_fit(self.dataset, self.backbone, self.aug.methods)
        super().check()
        if not (earlier := self.pretraining_config()):
            return
        if self.backbone.weights is not None:
            raise FeatmixError("backbone.weights and pretraining both give the start. Drop one.")
        if "attribute_mix" in self.aug.chosen | earlier.aug.chosen:
            raise FeatmixError(
                "Attribute Mix has stages of its own, and does not work with pretraining. Train "
                "the first run, and give its folder to the second as backbone.weights."
            )
        for name in earlier.aug.chosen.keys() & PART_OF_NETWORK:
            raise FeatmixError(
                f"pretraining.aug={name} acts at test time too, and a run takes only the plain "
                "backbone of its pre-training. Choose another method."
            )
        earlier.check()

    def pretraining_config(self) -> "Config | None":
        """It follows this config's seed, network and plumbing, also after a `replace`."""
        if (own := self.pretraining.resolved) is None:
            return None
        start = {key: getattr(own.backbone, key) for key in OWN_BACKBONE_KEYS}
        shared = {key: getattr(self, key) for key in ("seed", "runtime", "run", "wandb")}
        return replace(own, backbone=replace(self.backbone, **start), **shared)

    @property
    def has_fixed_shapes(self) -> bool:
        return self.dataset.kind == "images"

    def inactive_keys(self) -> dict[str, str]:
        """Each key or section that has no effect on this job, with the reason."""
        inactive = dict(_inactive_below(self))
        earlier = self.pretraining_config()
        if earlier:
            inactive["backbone.pretrained"] = "the pre-training gives the starting weights"
        elif not self.backbone.pretrained and self.backbone.weights is None:
            inactive.setdefault("detector.freeze", "there are no starting weights to keep")
            for section in ("optim", "mining"):
                inactive[f"{section}.new_lr"] = f"without starting weights, all layers use {section}.lr"
        if not (self.has_fixed_shapes or (earlier and earlier.has_fixed_shapes)):
            for key in ("compile", "cuda_graph"):
                if getattr(self.runtime, key) is True:
                    inactive[f"runtime.{key}"] = "this task's tensors change size from step to step"
        return inactive

    def recipe(self) -> dict[str, Any]:
        """The config without paths, logging, speed switches and inactive settings."""
        plumbing = ["pretraining", "runtime", "run", "wandb"]
        recipe = _without(super().recipe(), [*plumbing, *self.inactive_keys()])
        if earlier := self.pretraining_config():
            recipe["pretraining"] = {"methods": earlier.aug.label} | earlier.recipe()
            del recipe["pretraining"]["seed"]
        return recipe

    def revisions(self) -> dict[str, int]:
        """Of all the code that a run and its stages go through."""
        revisions = {name: method.revision for name, method in self.aug.chosen.items()}
        if "attribute_mix" in revisions:
            revisions["mining"] = self.mining.revision
        if "attribute_mix_plus" in revisions:
            revisions["pool"] = self.aug.pool.revision
        if earlier := self.pretraining_config():
            revisions |= earlier.revisions()
        return {"training": TRAINING_REVISION, **revisions}

    def in_effect(self) -> dict[str, Any]:
        """The config without inactive settings, with the active methods as one name."""
        shown = _without(asdict(self), ["aug.active", "pretraining", *self.inactive_keys()])
        shown["aug"]["name"] = self.aug.label
        if earlier := self.pretraining_config():
            shown["pretraining"] = _without(earlier.in_effect(), ["runtime", "run", "wandb"])
        return shown


def _inactive_below(section: Settings) -> Iterator[tuple[str, str]]:
    inactive = section.inactive()
    for name, value, _ in section.entries():
        if name in inactive:
            yield section.path(name), inactive[name]
        elif isinstance(value, Settings):
            yield from _inactive_below(value)


def _without(tree: dict[str, Any], keys: list[str]) -> dict[str, Any]:
    for key in keys:
        *parents, last = key.split(".")
        branch = tree
        for parent in parents:
            branch = branch.get(parent, {})
        branch.pop(last, None)
    return tree
