"""Attribute Mix (Li, Zhang, Xiong and Tian, 2020), and Attribute Mix+."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from featmix.augment.method import Augmentation, Phase, register_method
from featmix.config.schema import Config, ConfigHooks
from featmix.errors import FeatmixError
from featmix.methods.attribute_mix.settings import MiningSettings
from featmix.registry import TASKS
from featmix.settings import setting
from featmix.tasks.classification.task import Classification

if TYPE_CHECKING:
    from featmix.training.run import Run


def has_attribute_head(config: "Config") -> bool:
    """Any other task keeps its own heads."""
    return config.task.name == "classification"


@register_method("attribute_mix")
class AttributeMixSettings(Augmentation, ConfigHooks):
    implementation = "featmix.methods.attribute_mix.method:AttributeMix"
    phase, order = Phase.SALIENCY, 10
    sections = {"mining": MiningSettings}
    stage_revisions = {"mining": 1}

    # Masks are stored as uint8.
    k: int = setting(3, "attributes of each class", minimum=1, maximum=255)
    alpha: float = setting(1.0, "each sample's λ is drawn from Beta(α, α)", above=0)
    decay: str = setting(
        "cosine", "how the probability of mixing falls over the run", choices=("cosine", "none")
    )
    labels: str = setting(
        "all", "mix all k labels, or only the blended attribute's", choices=("all", "slot")
    )
    erased: float = setting(
        0.25,
        "fraction of the samples that are shown erased and unmixed, which keeps the k maps apart",
        minimum=0,
        maximum=1,
    )
    mix: bool = setting(True, "false trains the attribute head without mixing: the fair control")

    def inactive(self) -> dict[str, str]:
        inactive = {}
        if not self.mix:
            inactive = dict.fromkeys(("alpha", "decay", "labels"), f"{self.path('mix')} is false")
        if self.k == 1:
            inactive |= dict.fromkeys(("labels", "erased"), "it needs more than one attribute")
        return inactive

    def inactive_beside(self, config: "Config") -> dict[str, str]:
        if has_attribute_head(config):
            return {}
        return {"erased": f"task={config.task.name} has no attribute maps to keep apart"}

    def check_config(self, config: "Config") -> None:
        task = TASKS[name := str(config.task.name)].target
        if not issubclass(task, Classification) or task.samples != "images":
            raise FeatmixError(
                f"Attribute Mix needs a subclass of Classification for images, so it cannot serve "
                f"task={name}."
            )
        if not has_attribute_head(config) and not self.mix:
            raise FeatmixError(
                f"{self.path('mix')}=false trains the attribute head, which task={name} lacks. "
                "Its control is aug=none."
            )
        if not has_attribute_head(config) and "attribute_mix_plus" in config.aug.chosen:
            raise FeatmixError(
                f"Attribute Mix+ needs a teacher with the attribute head, which task={name} lacks. "
                "Set aug=attribute_mix."
            )

    @classmethod
    def remarks_on(cls, settings: Mapping[str, Any]) -> list[tuple[str, str]]:
        if settings.get("mining.method") == "cluster":
            model = settings["mining.model"]
            return [("extra model", f"Its masks come from {model}, which has seen other data.")]
        if settings.get("mining.method") == "own":
            return [("own masks", "Its masks were given as files, not mined in this run.")]
        return []

    def wrap_run(self, run: "Run") -> "Run":
        from featmix.methods.attribute_mix.other_tasks import OtherTaskRun  # imports torch
        from featmix.methods.attribute_mix.runs import AttributeRun

        return (AttributeRun if has_attribute_head(run.context.config) else OtherTaskRun)(
            run.context
        )


@register_method("attribute_mix_plus")
class PoolSettings(Augmentation, ConfigHooks):
    extends = "attribute_mix"
    phase, order = Phase.SALIENCY, 0
    stage_revisions = {"pool": 1}
    table_remark = (
        "extra data",
        "It also learns from a pool of unlabelled images. Its teacher's epochs are not counted.",
    )

    pool: str | None = setting(
        None, "A folder tree of unlabelled images.", in_recipe=False, is_path=True
    )
    temperature: float = setting(1.0, "T, which divides the teacher's logits.", above=0)
    tau: float = setting(1.5, "τ: an image with more bits of entropy is dropped.", minimum=0)
    keep: float | None = setting(
        None,
        "In place of τ, keep this fraction of the pool, lowest entropy first; 1 is no filter.",
        above=0,
        maximum=1,
    )
    labels: str = setting(
        "attribute",
        "`attribute`: the teacher's p for each attribute. `image`: its top class for all of them.",
        choices=("attribute", "image"),
    )

    def inactive(self) -> dict[str, str]:
        return {} if self.keep is None else {"tau": f"{self.path('keep')} takes its place"}

    def check(self) -> None:
        super().check()
        if not self.pool:
            raise FeatmixError(
                f"Attribute Mix+ needs unlabelled images: set {self.path('pool')}=FOLDER."
            )

    def check_config(self, config: "Config") -> None:
        if config.section(MiningSettings).method == "own":
            raise FeatmixError(
                "Attribute Mix+ needs masks for its pool, which mining.method=own cannot make. "
                "Set mining.method=cluster or erase."
            )

    def image_folders(self) -> dict[str, str]:
        return {"Pool": str(self.pool)}

    def wrap_run(self, run: "Run") -> "Run":
        from featmix.methods.attribute_mix.runs import StudentRun  # imports torch

        return StudentRun(run.context)
