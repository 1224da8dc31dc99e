"""A weights file without a run folder. The command, and what the file states, give its config."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from featmix.augment.augmented import Augmented
from featmix.augment.hooks import main_logits
from featmix.backbones.foreign import Weights, find_network, listed, normalisation_for, weights_from
from featmix.backbones.pyramidnet import STEM_WIDTH, block_widths
from featmix.backbones.settings import FAMILIES, own_networks
from featmix.backbones.stated import stated_value
from featmix.backbones.weights import StateDict, load_backbone
from featmix.config.compose import config_from
from featmix.config.overrides import parse
from featmix.config.schema import Config
from featmix.console import complain
from featmix.errors import FeatmixError
from featmix.settings import as_typed
from featmix.training.context import RunContext

CIFAR_BY_CLASSES = {10: "cifar10", 100: "cifar100"}
PREPROCESSING_KEYS = ("image_size", "crop_fraction", "squash", "interpolation", "mean", "std")
# With these, timm's --dataset takes its labels from another library, and not from folder names.
TIMM_LABELLED = ("torch/", "tfds/", "hfds/", "hfids/", "wds/")
CLASS_MAP_REMEDY = "give --class-map FILE, with a class name a line in the order of the logits"


class FileOptions(NamedTuple):
    no_ema: bool = False
    class_map: str | None = None
    config_dirs: Sequence[str] = ()


class WeightsFile:
    """Reads the file once. `with_normalisation` and then `load_into` apply what it holds."""

    def __init__(self, path: Path, overrides: Sequence[str], options: FileOptions) -> None:
        self.path, self.ema = path, not options.no_ema
        self.class_map = Path(options.class_map).expanduser() if options.class_map else None
        weights = weights_from(path, self.ema)
        if weights.part_of_network:
            raise FeatmixError(
                f"{path} was trained with {' and '.join(weights.part_of_network)}, which acts at "
                "test time too. Score its run folder, whose config.yaml has the settings."
            )
        typed = {override.key_or_group for override in parse(overrides)}
        if "backbone.weights" in typed:
            raise FeatmixError(f"backbone.weights would have no effect: {path} is what is scored.")
        implied = _implied_overrides(weights.state_dict, typed, path)
        config = config_from([*implied, *overrides], options.config_dirs)
        self.weights = weights = weights.without(config.backbone.ignore)
        _refuse_other_architecture(weights, config.backbone.name, path)

        # Only the methods that act at test time stay, such as ShakeDrop.
        active = {name: method.acts_in_eval for name, method in config.aug.methods.items()}
        config = replace(config, aug=replace(config.aug, active=active))
        if config.runtime.precision == "auto":  # bfloat16 would move a published score slightly.
            config.runtime.precision = "float32"
        if not config.dataset.pixel_range:
            config.dataset.pixel_range = weights.decoding.get("pixel_range")
        self.config = _with_stated_preprocessing(config, weights, typed, path)

        # Test images may lack some classes, so the dataset is told all that the weights know.
        lists = [statement.value for statement in weights.stated if statement.setting == "classes"]
        classes = weights.classes or max(lists, key=len, default=[])
        if self.class_map:
            classes = list(dict.fromkeys(_read_names(self.class_map)))
        self.card = {"classes": classes, "seen": weights.seen, "patch_grid": weights.patch_grid}

    def with_normalisation(self, context: RunContext) -> RunContext:
        config, model, source = context.config, context.start.model, str(self.path)
        self.weights = find_network(model, self.weights, source, self.ema)
        mean, std, self._normalised = normalisation_for(
            self.weights, source, config.backbone.name, model, config.dataset, context.dataset
        )
        return replace(context, mean=mean, std=std)

    def load_into(self, net: Augmented, context: RunContext) -> None:
        """Load every parameter, and put the logits into the order of the dataset's classes."""
        config, dataset, model, path = context.config, context.dataset, net.model, self.path
        if methods := ", ".join(net.weights):
            raise FeatmixError(f"{path} has no weights for {methods}. Leave it out of aug=.")
        if type(model) is not type(context.start.model):
            raise FeatmixError(
                f"The model of task={config.task.name} is scored from its run folder, not from "
                f"{path} alone."
            )
        tensors = self.weights.state_dict
        loaded = load_backbone(model, tensors, str(path), keep_fitting_classifier=True)
        if not {name for name, _ in model.named_parameters()} <= set(loaded):
            head = [f"{name} {tuple(t.shape)}" for name, t in tensors.items() if name not in loaded]
            hint = " If the test images lack some classes, list all in --class-map."
            raise FeatmixError(
                f"{path} has no classifier for the {net.num_classes} classes of "
                f"dataset={config.dataset.name}: its head has {listed(head) or 'no tensors'}. "
                "Choose the dataset and the backbone that it was trained with."
                + ("" if len(dataset.train) else hint)
            )
        order, ordered = class_order(self.weights, dataset.classes, path, self.class_map)
        if sorted(order) != sorted(dataset.classes):
            raise FeatmixError(
                f"{path} was trained on other classes than those of {dataset.folder}."
            )
        if order != dataset.classes:
            columns = [order.index(name) for name in dataset.classes]
            model.register_forward_hook(
                lambda _m, _x, out: main_logits(out, len(order))[:, columns]
            )
        which = self.weights.which or "the weights"
        complain(f"Taking {which} in {path}, with classes in {ordered}, {self._normalised}.")


def _implied_overrides(state_dict: StateDict, typed: Collection[str], path: Path) -> list[str]:
    """A PyramidNet of the MoEx or CutMix authors shows its backbone and dataset by its shapes."""
    implied = {}
    if shape := pyramidnet_shape(state_dict):
        depth, alpha, classes = shape
        sizes = f"backbone.depth={depth}", f"backbone.alpha={alpha}"
        implied["backbone"] = ["backbone=pyramidnet200", *sizes]
        if classes in CIFAR_BY_CLASSES:
            implied["dataset"] = [f"dataset={CIFAR_BY_CLASSES[classes]}"]
    groups = [] if "experiment" in typed else [g for g in ("dataset", "backbone") if g not in typed]
    if unknown := [f"{group}=" for group in groups if group not in implied]:
        raise FeatmixError(
            f"{path} does not say what it was trained with. Add {' and '.join(unknown)}."
        )
    return ["backbone.pretrained=false", *(line for group in groups for line in implied[group])]


def pyramidnet_shape(state_dict: StateDict) -> tuple[int, float, int] | None:
    """Return (depth, α, classes) of a bottleneck PyramidNet for CIFAR, or else None."""
    blocks = sum(bool(re.fullmatch(r"layer1\.\d+\.bn4\.weight", name)) for name in state_dict)
    names = [f"layer{stage}.{b}.bn2.weight" for stage in (1, 2, 3) for b in range(blocks)]
    if not blocks or not state_dict.keys() >= {*names, "bn_final.weight", "fc.weight"}:
        return None
    widths = [len(state_dict[name]) for name in names]
    # Each rounded width bounds α. Any α within all the bounds builds the same network.
    gains = [(width - STEM_WIDTH, len(widths) / b) for b, width in enumerate(widths, start=1)]
    lowest = max((gain - 0.5) * scale for gain, scale in gains)
    highest = min((gain + 0.5) * scale for gain, scale in gains)
    for alpha in (float(widths[-1] - STEM_WIDTH), (lowest + highest) / 2):
        if block_widths(blocks, alpha) == widths:
            return FAMILIES["pyramidnet"].depth(blocks), alpha, len(state_dict["fc.weight"])
    return None


def _refuse_other_architecture(weights: Weights, name: str, path: Path) -> None:
    """Some timm models have the same tensors, as efficientnet_b0 and tf_efficientnet_b0 do."""
    if name in own_networks() or ":" in name:
        return
    from timm import is_model  # slow to import

    for _, place, value in (s for s in weights.stated if s.setting == "architecture"):
        if is_model(value) and value.partition(".")[0] != name.partition(".")[0]:
            raise FeatmixError(f"{path} states {place}={value}. Set backbone.name={value}.")


def _with_stated_preprocessing(
    config: Config, weights: Weights, typed: Collection[str], path: Path
) -> Config:
    """Resize, crop and normalise as the file states, except where the command says otherwise."""
    keys = [key for key in PREPROCESSING_KEYS if f"dataset.{key}" not in typed]
    values = {key: stated_value(weights.stated, key, path) for key in keys}
    values = {key: value for key, value in values.items() if value is not None}
    if "crop_fraction" in keys and (resize := stated_value(weights.stated, "resize", path)):
        size = stated_value(weights.stated, "image_size", path)
        size = size or values.setdefault("image_size", resize)
        values.setdefault("crop_fraction", np.min(size).item() / np.min(resize).item())
    if "crop_fraction" in values and config.dataset.crop == "pad" and "dataset.crop" not in typed:
        values["crop"] = "window"  # `pad` would test on the whole image.
    if not values or config.task_settings.samples != "images":
        return config
    overrides = " ".join(f"dataset.{key}={as_typed(value)}" for key, value in values.items())
    complain(f"Taking {overrides} from {path}.")
    dataset = replace(config.dataset, **values)
    dataset.check()
    return replace(config, dataset=dataset)


def class_order(
    weights: Weights, classes: list[str], source: Path, class_map: Path | None = None
) -> tuple[list[str], str]:
    """Return the class of each logit, and in words where that order comes from."""
    timm = weights.timm_arguments
    if class_map is None and timm and timm.get("class_map"):
        class_map = Path(timm["class_map"])
        if class_map.suffix.lower() != ".txt" or not class_map.is_file():
            raise FeatmixError(
                f"{source} was trained with the class order of {class_map}, which is no text file "
                f"on this machine: {CLASS_MAP_REMEDY}."
            )
    if class_map is not None:
        return _read_class_map(class_map, classes), f"the order of {class_map}"
    if order := weights.classes or _stated_order(weights, classes, source):
        return order, f"the order that it lists ({listed(order)})"

    by_name, by_number = sorted(classes), sorted(classes, key=_natural_key)
    read_folders = timm is not None and not str(timm.get("dataset")).startswith(TIMM_LABELLED)
    # A dataset with an order of its own need not have had these names as its folders.
    if read_folders and classes == by_name:
        return by_number, f"timm's order ({listed(by_number)})"
    is_unknown_tool = timm is None and not weights.is_torchvisions
    if classes != by_number and (read_folders or (is_unknown_tool and classes == by_name)):
        first = next(n for n, name in enumerate(classes) if name != by_number[n])
        raise FeatmixError(
            f"{source} does not list its classes. Logit {first} is {classes[first]} in the "
            f"dataset's order, and {by_number[first]} in timm's order of class folders: "
            f"{CLASS_MAP_REMEDY}."
        )
    return classes, f"the dataset's order ({listed(classes)})"


def _stated_order(weights: Weights, classes: list[str], source: Path) -> list[str] | None:
    """Any list of exactly the dataset's names is their order, under whichever key it lies."""
    lists = [s for s in weights.stated if s.setting in ("classes", "names")]
    if exact := [
        s._replace(setting="classes") for s in lists if sorted(s.value) == sorted(classes)
    ]:
        return stated_value(exact, "classes", source)
    for setting, place, names in lists:
        if len(names) == len(classes) and (setting == "classes" or len({*names} & {*classes}) > 1):
            raise FeatmixError(
                f"{source} lists the classes {listed(names)} under {place}, and the dataset has "
                f"{listed(classes)}. With the dataset's names, {CLASS_MAP_REMEDY}."
            )
    return None


def _natural_key(name: str) -> list[int | str]:
    """Sort as timm does, which is slow to import: 2 before 10, and in either letter case."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"(\d+)", name.lower()))]


def _read_names(path: Path) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise FeatmixError(f"The class map {path} cannot be read as UTF-8 text: {error}") from error
    names = [line.strip() for line in unicodedata.normalize("NFC", text).splitlines()]
    return [name for name in names if name]


def _read_class_map(path: Path, classes: list[str]) -> list[str]:
    names = _read_names(path)
    if missing := set(classes) - set(names):
        raise FeatmixError(f"The class map {path} lacks the dataset's class {min(missing)}.")
    if len(names) != len(classes):
        raise FeatmixError(
            f"The class map {path} has {len(names)} names, and the dataset {len(classes)} classes."
        )
    return names
