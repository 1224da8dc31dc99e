"""The `mining` and `aug.attribute_mix_plus` sections of the config. Imports no torch."""

from dataclasses import dataclass
from typing import ClassVar

from featmix.errors import FeatmixError
from featmix.settings import Settings, setting
from featmix.training.settings import OptimSettings, TrainSettings, check_accumulation


@dataclass(kw_only=True)
class MiningSettings(Settings):
    """Mining has a schedule of its own, so that a sweep over `train` or `optim` mines once."""

    key: ClassVar[str] = "mining"
    revision: ClassVar[int] = 1

    rule: str = setting(
        "peak",
        "How a mask is cut from a map. `peak`: the region around its highest point. `mean`: "
        "all that is above its mean.",
        choices=("peak", "mean"),
    )
    threshold: float = setting(
        0.5, "A peak's region is above this share of it.", above=0, maximum=1
    )
    area: float = setting(
        0.08, "A peak's region is at most this share of the image.", above=0, maximum=1
    )
    epochs: int = setting(10, "Epochs in each of the k rounds.", minimum=1)
    batch_size: int = setting(64, "Images to a step.", minimum=1)
    accumulation: int = setting(1, "As `train.accumulation`.", minimum=1, neutral=1)
    optimizer: str = setting(
        "sgd", "With Nesterov momentum 0.9, or AdamW.", choices=("sgd", "adamw")
    )
    lr: float = setting(0.05, "Peak rate; it falls along a cosine in each round.", above=0)
    new_lr: float | None = setting(None, "Rate of the new layers. Default: `lr`.", above=0)

    def inactive(self) -> dict[str, str]:
        if self.rule == "peak":
            return {}
        return dict.fromkeys(("threshold", "area"), "it needs mining.rule=peak")

    def check(self) -> None:
        super().check()
        check_accumulation(self.key, self.batch_size, self.accumulation)

    def train(self, k: int) -> TrainSettings:
        return TrainSettings(
            epochs=k * self.epochs,
            batch_size=self.batch_size,
            accumulation=self.accumulation,
            eval_every=self.epochs,
        )

    def optim(self) -> OptimSettings:
        return OptimSettings(name=self.optimizer, lr=self.lr, new_lr=self.new_lr, schedule="cosine")


@dataclass(kw_only=True)
class PoolSettings(Settings):
    key: ClassVar[str] = "aug.attribute_mix_plus"
    revision: ClassVar[int] = 1

    pool: str | None = setting(
        None, "A folder tree of unlabelled images.", in_recipe=False, is_path=True
    )
    temperature: float = setting(1.0, "T, which divides the teacher's logits.", above=0)
    tau: float = setting(1.5, "τ: an image with more bits of entropy is dropped.", minimum=0)
    keep: float | None = setting(
        None,
        "In place of τ, keep this share of the pool, lowest entropy first; 1 is no filter.",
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
