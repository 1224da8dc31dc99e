"""Scores a weights file or an export, whose network the command describes."""

import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from featmix.augment.hooks import main_logits
from featmix.backbones.foreign import Weights, find_network, listed, normalisation_for, weights_from
from featmix.backbones.pyramidnet import STEM_WIDTH, block_widths
from featmix.backbones.settings import FAMILIES, own_networks
from featmix.backbones.stated import stated_value
from featmix.backbones.weights import load_backbone, refuse_other_grid
from featmix.config.schema import Config
from featmix.console import complain
from featmix.errors import FeatmixError
from featmix.inference.eval_sets import OWN
from featmix.inference.evaluate import Keeper, Request, Score, refuse_other_classes, score_sets
from featmix.inference.load import rebuild_run
from featmix.ranks import Ranks
from featmix.settings import as_typed
from featmix.training.context import having_seen
from featmix.training.prepare import build_trainer

VIEW_KEYS = ("image_size", "crop_fraction", "squash", "interpolation", "mean", "std")


def score_weights(
    config: Config,
    source: Path,
    ranks: Ranks,
    request: Request,
    ema: bool = True,
    class_map: Path | None = None,
) -> Iterator[Score]:
    """Of the config's methods, those stay that act at test time, such as ShakeDrop."""
    active = {name: method.acts_in_eval for name, method in config.aug.methods.items()}
    aug = replace(config.aug, active=active)
    # Published scores are float32's, and bfloat16 would move them by a few images.
    precision = "float32" if config.runtime.precision == "auto" else config.runtime.precision
    config = replace(config, aug=aug, runtime=replace(config.runtime, precision=precision))
    weights = weights_from(source, ema).without(config.backbone.ignore)
    pixel_range = config.dataset.pixel_range or weights.decoding.get("pixel_range")
    config = replace(config, dataset=replace(config.dataset, pixel_range=pixel_range))
    lists = [one.value for one in weights.stated if one.setting == "classes"]
    known = weights.classes or max(lists, key=len, default=[])
    known = list(dict.fromkeys(class_names(class_map))) if class_map else known
    context = rebuild_run(config, {"classes": known}, ranks, with_data=True)
    context = having_seen(context, weights.seen)
    dataset = context.dataset
    is_drawn = dataset.is_test_drawn and len(dataset.train) and OWN in request.test_sets
    if is_drawn and weights.seen is None:
        raise FeatmixError(
            f"{source} has no record of the samples that it has seen, and may have been trained on "
            f"those that featmix would draw from {dataset.folder} for testing. If it has seen none "
            "of that folder, set dataset.test_fraction=1. Otherwise give --test-set FOLDER."
        )
    weights = find_network(context.start.model, weights, str(source), ema)
    _refuse_other_architecture(weights, config.backbone.name, source)
    mean, std, normalised = normalisation_for(
        weights, str(source), config.backbone.name, context.start.model, config.dataset, dataset
    )
    context = replace(context, mean=mean, std=std)
    trainer = build_trainer(context)
    for name in trainer.net.weights:
        raise FeatmixError(f"{source} has no weights for {name}. Leave it out of aug=.")
    model = trainer.net.model
    if type(model) is not type(context.start.model):
        raise FeatmixError(
            f"The model of task={config.task.name} is scored from its run folder, not from "
            f"{source} alone."
        )
    refuse_other_grid(model, weights.patch_grid, str(source))
    loaded = load_backbone(model, weights.state_dict, str(source), keep_fitting_classifier=True)
    if not {name for name, _ in model.named_parameters()} <= set(loaded):
        found = [f"{n} {tuple(t.shape)}" for n, t in weights.state_dict.items() if n not in loaded]
        hint = " If the test images lack some classes, list all in --class-map."
        raise FeatmixError(
            f"{source} has no classifier for the {trainer.net.num_classes} classes of "
            f"dataset={config.dataset.name}: its head has {listed(found) or 'no tensors'}. Choose "
            f"the dataset and the backbone that it was trained with."
            + ("" if len(dataset.train) else hint)
        )
    classes = dataset.classes
    order, ordered = class_order(weights, classes, source, class_map)
    if order != classes:
        if sorted(order) != sorted(classes):
            refuse_other_classes(order, context, source)
        _reorder_logits(model, [order.index(name) for name in classes], context.runtime.device)
    which = weights.which or "the weights"
    complain(f"Taking {which} in {source}, with classes in {ordered}, {normalised}.")
    keeper = Keeper(request.out, source)
    # Without a record, the weights may have seen what dataset.val_fraction holds out.
    with_val = weights.seen is not None or not config.dataset.val_fraction
    yield from score_sets(trainer, request, keeper, with_val)


def with_stated_view(
    config: Config, weights: Weights, source: Path, typed: Collection[str]
) -> Config:
    """The test images are resized and cropped as the file states, except where the command says."""
    stated = weights.without(config.backbone.ignore).stated
    keys = [key for key in VIEW_KEYS if f"dataset.{key}" not in typed]
    view = {key: value for key in keys if (value := stated_value(stated, key, source)) is not None}
    if "crop_fraction" in keys and (resize := stated_value(stated, "resize", source)):
        size = stated_value(stated, "image_size", source) or view.setdefault("image_size", resize)
        view.setdefault("crop_fraction", np.min(size).item() / np.min(resize).item())
    if "crop_fraction" in view and config.dataset.crop == "pad" and "dataset.crop" not in typed:
        view["crop"] = "window"  # `pad` tests on the whole image
    if not view or config.task_settings.samples != "images":
        return config
    overrides = " ".join(
        f"dataset.{key}={as_typed(value, rounded=True)}" for key, value in view.items()
    )
    complain(f"Taking {overrides} from {source}.")
    dataset = replace(config.dataset, **view)
    dataset.check()
    return replace(config, dataset=dataset)


def _refuse_other_architecture(weights: Weights, name: str, source: Path) -> None:
    """Some of timm's have the same tensors, as efficientnet_b0 and tf_efficientnet_b0 do."""
    if name in own_networks() or ":" in name:
        return
    from timm import is_model  # slow to import

    for _, place, stated in (one for one in weights.stated if one.setting == "architecture"):
        if is_model(stated) and stated.partition(".")[0] != name.partition(".")[0]:
            raise FeatmixError(f"{source} states {place}={stated}. Set backbone.name={stated}.")


def _reorder_logits(model: nn.Module, columns: list[int], device: torch.device) -> None:
    index = torch.tensor(columns, device=device)
    model.register_forward_hook(lambda _m, _x, output: main_logits(output, len(index))[:, index])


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


def pyramidnet_shape(state_dict: Mapping[str, Tensor]) -> tuple[int, float, int] | None:
    """(depth, α, classes) of a bottleneck PyramidNet for CIFAR; None for any other network."""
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
