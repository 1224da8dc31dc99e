"""Which class each logit of a weights file stands for."""

import re
import unicodedata
from pathlib import Path

from featmix.backbones.stated import stated_value
from featmix.backbones.weights import Weights
from featmix.errors import FeatmixError

# With these, timm's --dataset takes its labels from another library, and not from folder names.
TIMM_LABELLED = ("torch/", "tfds/", "hfds/", "hfids/", "wds/")
REMEDY = "give --class-map FILE, with a class name a line in the order of the logits"


def class_order(
    weights: Weights, classes: list[str], source: Path, class_map: Path | None = None
) -> tuple[list[str], str]:
    """The class of each logit, and in words where that order comes from."""
    timm = weights.timm_arguments
    if class_map is None and timm and timm.get("class_map"):
        class_map = Path(timm["class_map"])
        if class_map.suffix.lower() != ".txt" or not class_map.is_file():
            raise FeatmixError(
                f"{source} was trained with the class order of {class_map}, which is no text file "
                f"on this machine: {REMEDY}."
            )
    if class_map is not None:
        return _read_class_map(class_map, classes), f"the order of {class_map}"
    if weights.classes is not None:
        return weights.classes, "the order that it lists"
    if listed := _listed_order(weights, classes, source):
        return listed, f"the order that it lists ({_preview(listed)})"

    by_name, by_number = sorted(classes), sorted(classes, key=_natural_key)
    read_folders = timm is not None and not str(timm.get("dataset")).startswith(TIMM_LABELLED)
    # A dataset with an order of its own need not have had these names as its folders.
    if read_folders and classes == by_name:
        return by_number, f"timm's order ({_preview(by_number)})"
    is_open = classes == by_name and timm is None and not weights.is_torchvisions
    if classes != by_number and (read_folders or is_open):
        first = next(n for n, name in enumerate(classes) if name != by_number[n])
        raise FeatmixError(
            f"{source} does not list its classes. Logit {first} is {classes[first]} in the "
            f"dataset's order, and {by_number[first]} in timm's order of class folders: {REMEDY}."
        )
    return classes, f"the dataset's order ({_preview(classes)})"


def _listed_order(weights: Weights, classes: list[str], source: Path) -> list[str] | None:
    """Any list of just these names is their order, under whichever key the file holds it."""
    lists = [one for one in weights.stated if one.setting in ("classes", "names")]
    own = [one._replace(setting="classes") for one in lists if sorted(one.value) == sorted(classes)]
    other = [one for one in lists if one.setting == "classes" or len({*one.value} & {*classes}) > 1]
    if not own and (other := [one for one in other if len(one.value) == len(classes)]):
        raise FeatmixError(
            f"{source} lists the classes {_preview(other[0].value)} under {other[0].place}, and "
            f"the dataset has {_preview(classes)}. With the dataset's names, {REMEDY}."
        )
    return stated_value(own, "classes", source)


def _natural_key(name: str) -> list[int | str]:
    """As timm's, which takes seconds to import: 2 before 10, in either letter case."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"(\d+)", name.lower()))]


def _preview(classes: list[str]) -> str:
    return ", ".join(classes[:4] + ["…"] * (len(classes) > 4))


def class_names(path: Path) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise FeatmixError(f"The class map {path} cannot be read as UTF-8 text: {error}") from error
    names = [line.strip() for line in unicodedata.normalize("NFC", text).splitlines()]
    return [name for name in names if name]


def _read_class_map(path: Path, classes: list[str]) -> list[str]:
    names = class_names(path)
    for name in sorted(set(classes) - set(names)):
        raise FeatmixError(f"The class map {path} lacks the dataset's class {name}.")
    if len(names) != len(classes):
        raise FeatmixError(
            f"The class map {path} has {len(names)} names, and the dataset {len(classes)} classes."
        )
    return names
