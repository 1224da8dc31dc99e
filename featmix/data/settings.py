"""The `dataset` section of the config. Imports no torch."""

from collections.abc import Callable
from typing import Any, TypeVar

from featmix.errors import FeatmixError
from featmix.registry import DATASETS, TASKS
from featmix.settings import Settings, setting

Reader = TypeVar("Reader")
# For a task's `dataset_keys`.
PIXEL_KEYS = ("image_size", "flip", "mean", "std")
CROP_KEYS = ("crop", "padding", "crop_fraction", "squash", "color_jitter", "lighting")

TEST_FRACTION = 0.2


def register_dataset(name: str, task: str = "classification") -> Callable[[Reader], Reader]:
    """Decorator for `(settings, **options) -> Dataset`: makes it the option `dataset=NAME`."""
    return DATASETS.decorator(name, task)


class DatasetSettings(Settings):
    key = "dataset"

    name: str = setting("digits", "Set by `dataset=`.")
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
        "Hold out this fraction of the training images. The best epoch and a sweeper's objective "
        "then come from them.",
        minimum=0,
        below=1,
    )
    test_fraction: float = setting(
        TEST_FRACTION,
        "For `dataset=folder` without labelled test images: the fraction of each class to test "
        "on, the same for every seed.",
        above=0,
        maximum=1,
        neutral=TEST_FRACTION,
    )
    lists: list[str] | None = setting(
        None,
        "For `dataset=folder`, the lists of labels or splits, relative to `root`, as in "
        "`[train2.txt,test2.txt]`; `[]` for none. Default: found by their names.",
    )
    file_column: str | None = setting(
        None, "The lists' column of file names, by its header or its number from 1."
    )
    label_column: str | None = setting(None, "The lists' column of labels, likewise.")
    image_size: int = setting(
        32,
        "Input side in pixels, or the short side where images keep their shape.",
        minimum=1,
        maximum=4096,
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
    lighting: float = setting(0.0, "Standard deviation of AlexNet's lighting noise.", minimum=0)
    cut_banner: bool = setting(True, "Cut the 20-pixel banner off Aircraft's images.")
    mean: list[float] | None = setting(
        None,
        "Channel means, out of 1. Default: those of the starting weights, else the dataset's.",
        minimum=0,
        maximum=1,
    )
    std: list[float] | None = setting(
        None, "Channel standard deviations, likewise.", above=0, maximum=1
    )
    options: dict[str, Any] = setting(
        {}, "Arguments of a plugin's dataset, as in `+dataset.options.fold=1`.", neutral={}
    )

    @property
    def task(self) -> str:
        """The one that it is registered for."""
        return str(DATASETS.require(self.name).task)

    def inactive(self) -> dict[str, str]:
        inactive, own = {}, TASKS.require(self.task).target
        if self.name == "digits":
            inactive["root"] = "the digits come with scikit-learn; choose another dataset="
        if self.name != "aircraft":
            inactive["cut_banner"] = "only dataset=aircraft has a banner"
        if self.name != "folder":
            for name in ("test_fraction", "lists", "file_column", "label_column"):
                inactive[name] = "it needs dataset=folder"
        if not DATASETS[self.name].options():
            inactive["options"] = f"dataset={self.name} takes no options"
        if self.crop == "pad":
            for name in ("crop_fraction", "squash"):
                inactive[name] = "dataset.crop=pad uses the whole image"
        else:
            inactive["padding"] = "it needs dataset.crop=pad"
        for other in (entry.target for entry in TASKS.values()):
            for key in set(other.dataset_keys) - set(own.dataset_keys):
                holds = f"dataset={self.name} holds {own.samples}"
                inactive.setdefault(key, f"it is for {other.samples}, and {holds}")
        return inactive

    def check(self) -> None:
        super().check()
        if "options" not in self.inactive():
            DATASETS[self.name].check_options(self.options)
        for name, values in (("mean", self.mean), ("std", self.std)):
            if values is not None and len(values) != 3:
                raise FeatmixError(f"dataset.{name} needs three values, as in [0.5,0.5,0.5].")
