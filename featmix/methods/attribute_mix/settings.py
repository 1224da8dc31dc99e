"""The `mining` section of the config. Imports no torch."""

from featmix.config.training import OptimSettings, TrainSettings, check_accumulation
from featmix.errors import FeatmixError
from featmix.settings import Settings, setting

# The settings that each `method` reads.
READS = {
    "erase": (
        *("rule", "threshold", "area"),
        *("epochs", "batch_size", "accumulation", "optimizer", "lr", "new_lr"),
    ),
    "cluster": ("model", "image_size", "foreground"),
    "own": ("masks",),
}


class MiningSettings(Settings):
    """Mining has a schedule of its own, so that a sweep over `train` or `optim` mines once."""

    key = "mining"

    method: str = setting(
        "erase",
        "Where the masks come from. `erase`: the paper's rounds of training and erasing. "
        "`cluster`: a pretrained ViT's patch tokens. `own`: `mining.masks`.",
        choices=tuple(READS),
        neutral="erase",
    )
    masks: str | None = setting(
        None,
        "For `own`: a `masks.npz`, or a folder with a PNG for each training image.",
        in_recipe=False,
        is_path=True,
    )
    model: str = setting(
        "vit_small_patch14_reg4_dinov2.lvd142m", "For `cluster`: any of timm's pretrained ViTs."
    )
    image_size: int = setting(
        224, "For `cluster`: the side to which images are squashed.", minimum=1, maximum=1024
    )
    foreground: str = setting(
        "inner",
        "For `cluster`. `inner`: the kinds of patch that avoid the images' borders. `all`: every "
        "patch, for objects that fill the frame.",
        choices=("inner", "all"),
    )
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
        inactive = {}
        if self.rule != "peak":
            inactive = dict.fromkeys(("threshold", "area"), "it needs mining.rule=peak")
        for method, names in READS.items():
            if method != self.method:
                inactive |= dict.fromkeys(names, f"it needs mining.method={method}")
        return inactive

    def check(self) -> None:
        super().check()
        if self.method == "erase":
            check_accumulation(self.key, self.batch_size, self.accumulation)
        if self.method == "own" and self.masks is None:
            raise FeatmixError("mining.method=own needs mining.masks=FILE_OR_FOLDER.")

    def train(self, k: int) -> TrainSettings:
        return TrainSettings(
            epochs=k * self.epochs,
            batch_size=self.batch_size,
            accumulation=self.accumulation,
            eval_every=self.epochs,
        )

    def optim(self) -> OptimSettings:
        return OptimSettings(name=self.optimizer, lr=self.lr, new_lr=self.new_lr, schedule="cosine")
