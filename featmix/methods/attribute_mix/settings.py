"""The `mining` section of the config. Imports no torch."""

from featmix.settings import Settings, setting
from featmix.training.settings import OptimSettings, TrainSettings, check_accumulation


class MiningSettings(Settings):
    """Mining has a schedule of its own, so that a sweep over `train` or `optim` mines once."""

    key = "mining"

    rule: str = setting(
        "peak",
        "How a mask is cut from a map. `peak`: the region around its highest point. `mean`: "
        "all that is above its mean.",
        choices=("peak", "mean"),
    )
    threshold: float = setting(
        0.5, "A peak's region is above this fraction of it.", above=0, maximum=1
    )
    area: float = setting(
        0.08, "A peak's region is at most this fraction of the image.", above=0, maximum=1
    )
    epochs: int = setting(10, "Epochs in each of the k rounds.", minimum=1)
    batch_size: int = setting(64, "Images to a step.", minimum=1)
    accumulation: int = setting(1, "As `train.accumulation`.", minimum=1, neutral=1)
    optimizer: str = setting(
        "sgd", "With Nesterov momentum 0.9, or AdamW.", choices=("sgd", "adamw")
    )
    lr: float = setting(0.05, "Peak learning rate; it falls along a cosine in each round.", above=0)
    new_lr: float | None = setting(
        None, "Learning rate of the new layers. Default: `lr`.", above=0, needs_weights=True
    )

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
