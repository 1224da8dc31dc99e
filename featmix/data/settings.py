"""The `dataset` section of the config."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

from featmix.data.hub import repository_files
from featmix.errors import FeatmixError
from featmix.registry import DATASETS, TASKS
from featmix.runs.result import is_folder_dataset
from featmix.settings import Settings, height_and_width, setting

Reader = TypeVar("Reader")
# A task lists the keys that apply to its datasets in `dataset_keys`, from these groups.
CLASS_KEYS = ("first_classes", "imbalance")
PIXEL_KEYS = ("image_size", "flip", "mean", "std", "pixel_range")
CROP_KEYS = (
    *("crop", "padding", "padding_mode", "crop_scale", "crop_fraction", "squash", "interpolation"),
    *("auto_augment", "color_jitter", "lighting", "random_erasing", "erasing_mode"),
)
# This is the default of torchvision's RandomResizedCrop.
CROP_SCALE = [0.08, 1.0]
# At these sizes `crop=pad` resamples nothing.
STORED_SHAPES = {"digits": (8, 8), "cifar10": (32, 32), "cifar100": (32, 32)}

TEST_FRACTION = 0.2

TORCHVISION_POLICIES = ("trivial", "cifar10", "imagenet", "svhn")
_DECIMAL = r"\d+(?:\.\d+)?"
_RAND_PARTS = {
    "m": r"\d\d?",
    "n": r"[1-9]",
    "p": r"0\.\d+|1(?:\.0+)?",
    "mstd": _DECIMAL,
    "mmax": r"[1-9]|[12]\d|30",
    "inc": r"[01]",
    "t": r"weights|3a|3aw",
}
# The values that may follow each key, by the first word of `dataset.auto_augment`.
_PARTS: dict[str, dict[str, str]] = {
    "rand": _RAND_PARTS,
    **{name: {"mstd": _DECIMAL} for name in ("original", "originalr", "v0", "v0r", "3a")},
    **{name: {} for name in TORCHVISION_POLICIES},
}
_DEFAULT_MAGNITUDE = 10


def register_dataset(name: str, task: str = "classification") -> Callable[[Reader], Reader]:
    """Make a reader the option `dataset=NAME`.

    Decorate a function `(settings: DatasetSettings, **options) -> Dataset`. Its keywords are set as
    in `+dataset.options.fold=1`.

    Args:
        name: A new name, of lower-case letters, digits and underscores.
        task: The task that trains on it by default.
    """
    return DATASETS.decorator(name, task)


class DatasetSettings(Settings):
    """The config's `dataset` section, which a reader receives. Each key is an attribute."""

    key = "dataset"

    name: str = setting("digits", "Set by `dataset=`.")
    root: str = setting(
        "data",
        "The dataset's folder or its parent. `$FEATMIX_DATA` sets the default.",
        in_recipe=False,
        is_path=True,
    )
    repo: str | None = setting(None, "The Hub repository, as OWNER/NAME.")
    revision: str | None = setting(None, "The repository's branch, tag or commit. Default: `main`.")
    subset: str | None = setting(None, "The folder of shards to read, if there are several.")
    first_classes: int | None = setting(None, "Use only the first N classes.", minimum=2)
    train_size: int | None = setting(
        None, "Train on a class-balanced subset of this size.", minimum=1
    )
    imbalance: float = setting(
        1.0,
        "Class c of C, counted from 0, keeps imbalance^(−c/(C−1)) of its training samples.",
        minimum=1,
        neutral=1.0,
    )
    test_size: int | None = setting(
        None, "Test on a class-balanced subset of this size.", minimum=1
    )
    val_fraction: float = setting(
        0.0, "Fraction of the training samples held out for validation.", minimum=0, below=1
    )
    test_fraction: float = setting(
        TEST_FRACTION,
        "Fraction held out for testing, if your data has no test split.",
        above=0,
        maximum=1,
        neutral=TEST_FRACTION,
    )
    # With `content`, adding files moves no other sample to another split.
    split_by: str = setting(
        "content",
        "Draw held-out samples by `content`, which keeps copies together, or by `position`, which "
        "gives exact fractions.",
        choices=("content", "position"),
        in_recipe=False,
    )
    lists: list[str] | None = setting(
        None, "Label or split files, relative to `root`. Default: found by name."
    )
    # A list's column is named by its header, or by its number counted from 1.
    file_column: str | None = setting(None, "The column of file names or images.")
    label_column: str | None = setting(None, "The column of labels.")
    ignore: list[str] | None = setting(
        None,
        "Path patterns to leave out. `[]` keeps even masks and unlabelled images.",
        in_recipe=False,
    )
    group_column: str | None = setting(
        None,
        "A column, such as a patient's id, whose groups are never split; or `none`.",
        in_recipe=False,
    )
    pixel_range: list[float] | None = setting(
        None,
        "The values that become black and white in images above 8 bits. Default: measured.",
        in_recipe=False,
    )
    # The type is int | list[int], which OmegaConf cannot express.
    image_size: Any = setting(
        32, "The input's side in pixels, or `[H,W]`.", minimum=1, maximum=4096
    )
    crop: str = setting(
        "pad",
        "The random crop: `pad` pads first, `resized` varies the area, and `window` first resizes "
        "as for testing.",
        choices=("pad", "resized", "window"),
    )
    padding: int = setting(4, "Pixels that `crop=pad` adds on each side.", minimum=0, maximum=512)
    padding_mode: str = setting(
        "constant",
        "Pad with black, or with a reflection.",
        choices=("constant", "reflect"),
        neutral="constant",
    )
    crop_scale: list[float] = setting(
        CROP_SCALE,
        "The range of relative areas for `crop=resized`.",
        above=0,
        maximum=1,
        neutral=CROP_SCALE,
    )
    crop_fraction: float = setting(
        0.875,
        "Test images are resized to `image_size/crop_fraction`, then centre-cropped.",
        minimum=0.1,
        maximum=1,
    )
    squash: bool = setting(False, "Resize without keeping the aspect ratio.")
    interpolation: str = setting(
        "bilinear",
        "The filter for resizing and `auto_augment`.",
        choices=("nearest", "bilinear", "bicubic"),
        neutral="bilinear",
    )
    flip: bool = setting(True, "Mirror half of the training images.")
    auto_augment: str | None = setting(
        None,
        "A timm policy such as `rand-m9-mstd0.5-inc1`, or `trivial`, `cifar10`, `imagenet` or "
        "`svhn`.",
    )
    color_jitter: float = setting(
        0.0, "Strength of brightness, contrast and saturation jitter.", minimum=0, maximum=1
    )
    lighting: float = setting(0.0, "Standard deviation of AlexNet's lighting noise.", minimum=0)
    random_erasing: float = setting(
        0.0, "Probability of erasing a box.", minimum=0, maximum=1, neutral=0.0
    )
    erasing_mode: str = setting(
        "pixel",
        "Fill the box with noise, a random colour or the mean colour.",
        choices=("pixel", "rand", "const"),
    )
    cut_banner: bool = setting(True, "Cut the 20-pixel banner off Aircraft's images.")
    mean: list[float] | None = setting(
        None,
        "Channel means. Default: the starting weights', else the dataset's.",
        minimum=0,
        maximum=1,
    )
    std: list[float] | None = setting(None, "Channel standard deviations.", above=0, maximum=1)
    options: dict[str, Any] = setting(
        {}, "A plugin's arguments, as in `+dataset.options.fold=1`.", neutral={}
    )

    def __post_init__(self) -> None:
        if isinstance(self.image_size, str) and self.image_size.isdecimal():
            self.image_size = int(self.image_size)  # ${oc.env:SIZE} gives text.

    @property
    def image_shape(self) -> tuple[int, int]:
        """The input's height and width."""
        return height_and_width(self.image_size)

    @property
    def task(self) -> str:
        """The task that this dataset is registered for."""
        return str(DATASETS.require(self.name).task)

    @property
    def is_published(self) -> bool:
        """Whether this is one of featmix's public datasets, and not the user's own."""
        is_own = self.name == "hub" or is_folder_dataset(self.name)
        return DATASETS.require(self.name).is_builtin and not is_own

    @property
    def splits_by_content(self) -> bool:
        return self.split_by == "content" and not self.is_published

    def measure_defaults(self) -> None:
        """Fill in the settings whose defaults follow the data, so that the recipe holds them."""
        if self.name == "hub":
            self.revision = repository_files(str(self.repo), self.revision or "main")[0]

    def inactive(self) -> dict[str, str]:
        inactive, own = {}, TASKS.require(self.task).target
        if self.name == "digits":
            inactive["root"] = "the digits come with scikit-learn; choose another dataset="
        if self.name != "aircraft":
            inactive["cut_banner"] = "only dataset=aircraft has a banner"
        if self.name == "hub":
            inactive["root"] = "dataset=hub reads the Hub's cache, which $HF_HOME moves"
        else:
            inactive["repo"] = inactive["revision"] = "it needs dataset=hub"
        if self.name != "folder":
            inactive["lists"] = "it needs dataset=folder"
        if self.name not in ("folder", "hub"):
            columns = ("file_column", "label_column", "group_column")
            for name in ("test_fraction", "subset", "ignore", *columns):
                inactive[name] = "it needs dataset=folder or dataset=hub"
        if self.is_published:
            for name in ("split_by", "pixel_range"):
                inactive[name] = f"dataset={self.name} is read as it is published"
        if not DATASETS[self.name].options():
            inactive["options"] = f"dataset={self.name} takes no options"
        for other in (entry.target for entry in TASKS.values()):
            for key in set(other.dataset_keys) - set(own.dataset_keys):
                holds = f"dataset={self.name} holds {own.samples}"
                inactive.setdefault(key, f"it is for {other.samples}, and {holds}")
        return self._inactive_transforms() | inactive

    def _inactive_transforms(self) -> dict[str, str]:
        inactive = {}
        if self.crop == "pad":
            for name in ("crop_fraction", "squash"):
                inactive[name] = "dataset.crop=pad uses the whole image"
            if not self.padding:
                inactive["padding_mode"] = "dataset.padding is 0"
            if STORED_SHAPES.get(self.name) == self.image_shape and not self.auto_augment:
                inactive["interpolation"] = f"dataset={self.name} is not resized at this size"
        else:
            inactive = dict.fromkeys(("padding", "padding_mode"), "it needs dataset.crop=pad")
        if self.crop != "resized":
            inactive["crop_scale"] = "it needs dataset.crop=resized"
        if not self.random_erasing:
            inactive["erasing_mode"] = "dataset.random_erasing is 0"
        return inactive

    def recipe(self) -> dict[str, Any]:
        recipe, (height, width) = super().recipe(), self.image_shape
        if "image_size" in recipe and height == width:
            recipe["image_size"] = height  # [S,S] is the same run as S
        return recipe

    def check(self) -> None:
        size = self.image_size
        sides = size if isinstance(size, list | tuple) and len(size) == 2 else [size]
        if not all(type(side) is int for side in sides):
            raise FeatmixError(
                f"dataset.image_size={size} is not allowed: it must be a whole number, or a height "
                "and a width, as in [256,128]."
            )
        super().check()
        if self.name == "hub" and not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", self.repo or ""):
            raise FeatmixError("dataset=hub needs dataset.repo=OWNER/NAME, as in uoft-cs/cifar10.")
        if len(self.crop_scale) != 2 or self.crop_scale[0] > self.crop_scale[1]:
            raise FeatmixError(
                "dataset.crop_scale needs the least and then the greatest area, as in [0.08,1]."
            )
        if self.pixel_range and not (
            len(self.pixel_range) == 2 and self.pixel_range[0] < self.pixel_range[1]
        ):
            raise FeatmixError("dataset.pixel_range needs a low and a high value, as in [0,4095].")
        if self.auto_augment is not None:
            _check_policy(self.auto_augment)
        if "options" not in self.inactive():
            DATASETS[self.name].check_options(self.options)
        for name, values in (("mean", self.mean), ("std", self.std)):
            if values is not None and len(values) != 3:
                raise FeatmixError(f"dataset.{name} needs three values, as in [0.5,0.5,0.5].")


def _check_policy(name: str) -> None:
    """timm skips the parts of a string that it cannot read, so a typo would change the recipe."""
    if fault := _policy_fault(name):
        raise FeatmixError(f"dataset.auto_augment={name} is not allowed: {fault}")


def _policy_fault(name: str) -> str | None:
    family, *parts = name.split("-")
    if family not in _PARTS:
        return f"it must be null, or begin with one of {', '.join(_PARTS)}."
    values: dict[str, str] = {}
    for part in parts:
        keys = (
            key
            for key, value in _PARTS[family].items()
            if re.fullmatch(f"(?a){key}({value})", part)
        )
        if (key := next(keys, None)) is None:
            return f"cannot read '-{part}'. {_policy_usage(family)}"
        if key in values:
            return f"it sets {key} twice."
        values[key] = part.removeprefix(key)
    magnitude, limit = (int(values.get(key, _DEFAULT_MAGNITUDE)) for key in ("m", "mmax"))
    if "m" in values and magnitude > limit:
        return f"timm would cut the magnitude to {limit}. Lower m, or raise mmax (at most 30)."
    return None


def _policy_usage(family: str) -> str:
    if family == "rand":
        return (
            "RandAugment takes m (a whole number), n (1 to 9), p (0 to 1), mstd, mmax (1 to 30), "
            "inc (0 or 1) and t (weights, 3a or 3aw), as in rand-m9-mstd0.5-inc1."
        )
    if _PARTS[family]:
        return f"{family} takes only mstd, as in {family}-mstd0.5."
    return f"{family} takes no further parts."
