"""The `dataset` section of the config. Imports no torch."""

import re
from dataclasses import dataclass
from typing import ClassVar

from featmix.errors import FeatmixError
from featmix.settings import Settings, setting

# A dataset's kind decides the task: to classify images or shapes, or to find boxes.
KINDS = {
    **dict.fromkeys(("digits", "cifar10", "cifar100", "imagenet"), "images"),
    **dict.fromkeys(("cub", "aircraft", "cars", "folder"), "images"),
    **dict.fromkeys(("modelnet10", "modelnet40"), "shapes"),
    "voc": "boxes",
}
DATASETS = tuple(KINDS)
# The keys that only some kinds read.
_PIXEL_KEYS = ("image_size", "flip", "mean", "std")
_CROP_KEYS = ("crop", "padding", "crop_fraction", "squash", "color_jitter", "lighting")
KEYS_OF_KIND = {
    "images": (*_PIXEL_KEYS, *_CROP_KEYS),
    "shapes": ("points",),
    "boxes": (*_PIXEL_KEYS, "smallest_scale", "train_split", "test_split"),
}


@dataclass(kw_only=True)
class DatasetSettings(Settings):
    key: ClassVar[str] = "dataset"

    name: str = setting("digits", "Set by `dataset=`.", choices=DATASETS)
    root: str = setting(
        "data",
        "The dataset's folder or its parent; may be read-only. `$FEATMIX_DATA` sets the default.",
        in_recipe=False,
        is_path=True,
    )
    train_size: int | None = setting(
        None, "Train on a class-balanced subset, the same for every seed.", minimum=1
    )
    test_size: int | None = setting(None, "Test on a class-balanced subset.", minimum=1)
    val_fraction: float = setting(
        0.0,
        "Hold out this share of the training images. The best epoch and a sweeper's objective "
        "then come from them.",
        minimum=0,
        below=1,
    )
    image_size: int = setting(
        32, "Input side in pixels; for detection, the short side.", minimum=1, maximum=4096
    )
    crop: str = setting(
        "pad",
        "Training crop. `pad`: zero-pad, then crop. `resized`: random resized crop. "
        "`window`: resize as for testing, then crop at random.",
        choices=("pad", "resized", "window"),
    )
    padding: int = setting(
        4,
        "Pixels added on each side by `crop=pad`; for an image that is shrunk, after shrinking.",
        minimum=0,
        maximum=512,
    )
    crop_fraction: float = setting(
        0.875,
        "Images are resized to `image_size / crop_fraction`, and tested on their centre.",
        minimum=0.1,
        maximum=1,
    )
    squash: bool = setting(False, "Resize to a square, instead of resizing the short side.")
    flip: bool = setting(True, "Mirror half of the training images.")
    color_jitter: float = setting(
        0.0, "Strength of brightness, contrast and saturation jitter.", minimum=0, maximum=1
    )
    lighting: float = setting(0.0, "Deviation of AlexNet's lighting noise.", minimum=0)
    cut_banner: bool = setting(True, "Cut the 20-pixel banner off Aircraft's images.")
    mean: list[float] | None = setting(
        None,
        "Channel means, out of 1. Default: those of the starting weights, else the dataset's.",
        minimum=0,
        maximum=1,
    )
    std: list[float] | None = setting(None, "Channel deviations, likewise.", above=0, maximum=1)
    points: int = setting(1024, "Points taken from a shape's surface.", minimum=16, maximum=16384)
    smallest_scale: float = setting(
        0.6,
        "For detection, a training image's short side is drawn from this share of `image_size` "
        "to all of it.",
        above=0,
        maximum=1,
    )
    train_split: str | None = setting(
        None, "VOC's lists to train on. Default: `2007/trainval+2012/trainval`."
    )
    test_split: str | None = setting(None, "VOC's lists to test on. Default: `2007/test`.")

    @property
    def kind(self) -> str:
        return KINDS.get(self.name, "images")  # an unknown name is refused by `check`

    def inactive(self) -> dict[str, str]:
        inactive = {}
        if self.name == "digits":
            inactive["root"] = "the digits come with scikit-learn; choose another dataset="
        if self.name != "aircraft":
            inactive["cut_banner"] = "only dataset=aircraft has a banner"
        if self.crop == "pad":
            for name in ("crop_fraction", "squash"):
                inactive[name] = "dataset.crop=pad uses the whole image"
        else:
            inactive["padding"] = "it needs dataset.crop=pad"
        for kind, keys in KEYS_OF_KIND.items():
            for key in set(keys) - set(KEYS_OF_KIND[self.kind]):
                inactive[key] = f"it is for {kind}, and dataset={self.name} holds {self.kind}"
        return inactive

    def check(self) -> None:
        super().check()
        for name, values in (("mean", self.mean), ("std", self.std)):
            if values is not None and len(values) != 3:
                raise FeatmixError(f"dataset.{name} needs three values, as in [0.5,0.5,0.5].")
        for name, split in (("train_split", self.train_split), ("test_split", self.test_split)):
            parts = [] if split is None else split.split("+")
            if not all(re.fullmatch(r"(2007|2012)/[\w-]+", part) for part in parts):
                raise FeatmixError(
                    f"dataset.{name}={split} must name lists of 2007 or 2012, as in 2012/val or "
                    "2007/trainval+2012/trainval."
                )
