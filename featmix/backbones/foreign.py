"""Weights from outside the run: another run's, an export's or another tool's.

A file is read whole. Each tensor and each setting in it is applied, or else the file is refused.
"""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from featmix.backbones.settings import own_networks
from featmix.backbones.stated import (
    IMAGENET,
    TRAINING_ONLY,
    Normalisation,
    Statement,
    is_torchvisions,
    stated_in,
    stated_value,
    statements,
    timm_arguments,
)
from featmix.backbones.weights import (
    AUXILIARY,
    ExportFolder,
    StateDict,
    classifier_prefixes,
    read_file,
)
from featmix.data.dataset import Dataset
from featmix.data.settings import DatasetSettings
from featmix.errors import FeatmixError
from featmix.runs.folder import RunFolder, check_format
from featmix.settings import as_typed

USUAL_KEYS = ("model", "state_dict", "model_state_dict", "net")
CARD_KEYS = ("mean", "std", "classes", "part_of_network", "patch_grid", "decoding", "seen")
EMA = re.compile(r"(?<![a-z])ema(?![a-z])", re.IGNORECASE)
# DataParallel puts its mark before a tensor's name, and torch.compile anywhere in the name.
WRAPPERS = re.compile(r"^(?:module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")


class Weights(NamedTuple):
    """A state dict, and what its file says about it."""

    state_dict: StateDict
    # featmix's own files record these.
    mean: list[float] | None = None
    std: list[float] | None = None
    classes: list[str] | None = None
    part_of_network: Sequence[str] = ()  # the methods that act at test time too
    patch_grid: list[int] | None = None
    decoding: dict[str, Any] = {}  # how the image files were read
    seen: Tensor | None = None  # the digests of all samples that the weights were trained on
    # These come from another tool's file.
    which: str = ""  # says in words which of the file's weights were taken
    timm_arguments: dict[str, Any] | None = None
    is_torchvisions: bool = False
    stated: Sequence[Statement] = ()
    beside: StateDict = {}  # the layers that were saved apart from the state dict
    # `find_network` sets these.
    normaliser: Sequence[Statement] = ()  # the mean and std of a layer that normalises the input
    has_classifier: bool = False

    def without(self, ignored: Sequence[str]) -> "Weights":
        """Drop the tensors, entries and methods that `backbone.ignore` names."""

        def is_kept(name: str) -> bool:
            return not f"{name}.".startswith(tuple(f"{start}." for start in ignored))

        return self._replace(
            state_dict={name: t for name, t in self.state_dict.items() if is_kept(name)},
            beside={name: t for name, t in self.beside.items() if is_kept(name)},
            stated=[statement for statement in self.stated if is_kept(statement.place)],
            part_of_network=list(filter(is_kept, self.part_of_network)),
        )


def weights_from(path: str | Path, ema: bool = True) -> Weights:
    """Read a file, an export or a finished run. As in timm, another tool's EMA copy wins."""
    path = Path(path).expanduser()
    export, stated = ExportFolder(path if path.is_dir() else path.parent), []
    if export.is_export and path in (export.path, export.model):
        content, stated = export.read(), stated_in({}, export.model)
    else:
        path = _finished_checkpoint(path) if path.is_dir() else path
        content = read_file(path)
    state_dicts = _state_dicts(content)
    if "model" in state_dicts and isinstance(content.get("format"), int):
        check_format(content, path)
        card = {key: content[key] for key in CARD_KEYS if key in content}
        return Weights(state_dicts["model"], stated=stated, **card)
    if _is_state_dict(content):
        return Weights(_unwrapped(content), which="the weights", stated=stated_in({}, path))

    key, which = _choose_state_dict(content, state_dicts, path, ema)
    network = state_dicts[key]
    # A head may be saved under a key of its own. A further copy of the network is no such layer.
    beside = {
        f"{key}.{name}": tensor
        for key, state_dict in state_dicts.items()
        if 2 * len(state_dict.keys() & network) < len(network)
        for name, tensor in state_dict.items()
        if name.endswith(("weight", "bias"))
    }
    layers = {key for key in state_dicts if any(n.endswith("weight") for n in state_dicts[key])}
    return Weights(
        network,
        which=which,
        timm_arguments=timm_arguments(content),
        is_torchvisions=is_torchvisions(content),
        stated=stated_in(content | dict.fromkeys(layers), path),  # Their tensors are no settings.
        beside=beside,
    )


def _finished_checkpoint(path: Path) -> Path:
    if not (folder := RunFolder(path)).finished:
        raise FeatmixError(
            f"{path} is not a run folder, or its run has not finished: it has no "
            f"{folder.result.name}. Repeat the run's command, or give a weights file."
        )
    return folder.checkpoint


def _is_state_dict(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and bool(value)
        and all(isinstance(name, str) and isinstance(t, Tensor) for name, t in value.items())
    )


def _unwrapped(state_dict: StateDict) -> StateDict:
    """`n_averaged` is the step counter of torch's AveragedModel."""
    return {WRAPPERS.sub("", name): t for name, t in state_dict.items() if name != "n_averaged"}


def _state_dicts(content: Any) -> dict[str, StateDict]:
    entries = content.items() if isinstance(content, dict) else ()
    return {str(key): _unwrapped(value) for key, value in entries if _is_state_dict(value)}


def _choose_state_dict(
    content: Any, found: dict[str, StateDict], path: Path, ema: bool
) -> tuple[str, str]:
    """Return the key of the network's state dict, and that choice in words."""
    sizes = {key: len(found[key]) for key in found if not EMA.search(key)}
    largest = [key for key in sizes if sizes[key] == max(sizes.values())]
    plain = [key for key in USUAL_KEYS if key in found][:1] or largest
    # An average of the parameters alone lacks BatchNorm's statistics, and is smaller.
    size = min((len(found[key]) for key in plain), default=0)
    averages = [key for key in found if EMA.search(key) and len(found[key]) >= size]
    chosen = averages if ema and averages else plain
    if not chosen:
        raise FeatmixError(f'{path} holds no state dict, bare or under a key such as "state_dict".')
    if len(chosen) > 1:
        raise FeatmixError(
            f"{path} holds several state dicts: {', '.join(chosen)}. Save the one to use alone."
        )
    (key,) = chosen
    if key in averages:
        return key, f'the EMA weights under "{key}"'
    # Lightning's WeightAveraging puts the average in the usual place.
    if key == "state_dict" and "current_model_state" in found:
        if ema:
            return key, f'the averaged weights under "{key}"'
        key = "current_model_state"
    unused = [name for name in content if EMA.search(str(name)) and content[name] is not None]
    note = f' (not the EMA under "{unused[0]}")' if unused else ""
    return key, f'the weights under "{key}"{note}'


def find_network(
    model: nn.Module, weights: Weights, source: str, ema: bool = True, new_head: bool = False
) -> Weights:
    """Return the model's tensors under its own names, from a file that may hold a larger module.

    Any other tensor must serve training alone, normalise the input, or be the classifier under
    another name. With `new_head`, it may be part of any head. Everything else is refused.
    """
    own, heads = model.state_dict(), classifier_prefixes(model)
    prefix, copies = _network_prefix(weights.state_dict, own, heads, source, ema)
    inside, outside = {}, dict(weights.beside)
    for name, tensor in weights.state_dict.items():
        copy = max(filter(name.startswith, copies), key=len, default=None)
        if copy is None:
            outside[name] = tensor
        elif copy == prefix:
            inside[name.removeprefix(prefix)] = tensor
    others = outside | {prefix + name: t for name, t in inside.items() if name not in own}
    normaliser = [found for found in statements(others) if found.setting in ("mean", "std")]
    explained = {found.place for found in normaliser}
    explained |= {name for name in others if TRAINING_ONLY.search(name.removeprefix(prefix))}
    # An EMA of the whole module holds each other layer again, and perhaps its counters.
    averaged = set(filter(EMA.search, outside))
    if EMA.search(prefix) or weights.which.startswith("the EMA"):
        explained |= {n for n in outside if any(twin.endswith(f".{n}") for twin in averaged)}
        averaged = {name for name in averaged if outside[name].numel() == 1}
    explained |= averaged

    classifier = {n: t for n, t in own.items() if n.startswith(heads) and not AUXILIARY.search(n)}
    if not classifier.keys() & inside:
        unused = {name: t for name, t in others.items() if name not in explained}
        for name, name_in_file in _renamed_classifier(classifier, unused, new_head).items():
            inside[name] = unused[name_in_file]
            explained.add(name_in_file)
    if new_head:  # Beside the backbone, featmix's own files hold only heads.
        explained |= _head_layers(outside, classifier) if weights.which else set(outside)
    unexplained = [name for name in outside if name not in explained]
    unexplained += [found.place for found in weights.stated if found.setting == "unsupported"]
    unexplained += weights.part_of_network
    if unexplained:
        suffix = r"\.(weight|bias|running_\w+|num_batches_tracked)$"
        layers = dict.fromkeys(re.sub(suffix, "", name) for name in unexplained)
        raise FeatmixError(
            f"Beside this network, {source} holds {listed(unexplained)}, which featmix would not "
            f"apply. To go without them, set backbone.ignore=[{','.join(layers)}]."
        )
    which = f" named {prefix}*" if prefix else ""
    which += " (the EMA)" if EMA.search(prefix) else ""
    return weights._replace(
        state_dict={n: t for n, t in inside.items() if n in own or prefix + n not in explained},
        which=weights.which and weights.which + which,
        normaliser=normaliser,
        has_classifier=all(n in inside and inside[n].shape == own[n].shape for n in classifier),
    )


def _network_prefix(
    state_dict: StateDict, own: StateDict, heads: tuple[str, ...], source: str, ema: bool
) -> tuple[str, list[str]]:
    """Return the network's prefix, such as Lightning's `model.`, and those of all its copies."""
    body = {name for name in own if not name.startswith(heads)}
    matches = Counter(
        name[: dot.end()]
        for name in state_dict
        for dot in re.finditer(r"^|\.", name)
        if name[dot.end() :] in body and not name.endswith("num_batches_tracked")
    )
    most = max(matches.values(), default=0)
    if 4 * most <= len(body):  # A few names may match by chance.
        return "", [""]
    copies = [prefix for prefix, count in matches.items() if count == most]
    chosen = [prefix for prefix in copies if bool(EMA.search(prefix)) == ema] or copies
    if len(chosen) > 1:
        raise FeatmixError(
            f"{source} holds this network several times: as {', '.join(p + '*' for p in chosen)}. "
            "Name those that are not to be used in backbone.ignore=[…]."
        )
    return chosen[0], copies


def _renamed_classifier(classifier: StateDict, unused: StateDict, new_head: bool) -> dict[str, str]:
    """Map the classifier's names to the file's, if exactly one unused layer has its shapes."""
    first = 1 if new_head else 0  # A head that is replaced may have had other classes.
    layers = [
        {name: layer + name.rpartition(".")[2] for name in classifier}
        for layer in (name.removesuffix("weight") for name in unused if name.endswith(".weight"))
    ]
    fitting = [
        names
        for names in layers
        if all(
            found in unused and unused[found].shape[first:] == classifier[name].shape[first:]
            for name, found in names.items()
        )
    ]
    return fitting[0] if len(fitting) == 1 else {}


def _head_layers(tensors: StateDict, classifier: StateDict) -> set[str]:
    """Return the tensors that read the classifier's input, or the output of such a layer."""
    widths = {tensor.shape[1] for tensor in classifier.values() if tensor.ndim > 1}
    for _ in tensors:
        widths |= {len(t) for t in tensors.values() if t.ndim > 1 and t.shape[1] in widths}
    return {name for name, t in tensors.items() if t.ndim and t.shape[:2][-1] in widths}


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def normalisation_for(
    weights: Weights,
    source: str,
    name: str,
    model: nn.Module,
    typed: DatasetSettings,
    dataset: Dataset,
) -> tuple[list[float], list[float], str]:
    """Return the mean and std for weights of the backbone `name`, and the choice in words.

    The config's values come first, then the file's, then timm's for `name`, then the dataset's.
    """

    def stated(key: str) -> Any:
        value = getattr(typed, key)
        given = [Statement(key, f"dataset.{key}", value)] if value else weights.stated
        # A normalising layer is part of the network, so the config cannot overrule it.
        return stated_value([*weights.normaliser, *given], key, source) or getattr(weights, key)

    mean, std = stated("mean"), stated("std")
    origin = "as set" if typed.mean or typed.std else "as it was trained"
    if not (mean and std):
        of_dataset, possible = (list(dataset.mean), list(dataset.std)), []
        if name not in own_networks():
            from featmix.backbones.timm_models import published_normalisations  # slow to import

            possible = published_normalisations(name, model)
        # ImageNet's is the default of most names, and says little about weights for these classes.
        if possible == [IMAGENET] and of_dataset != IMAGENET and weights.has_classifier:
            possible.append(of_dataset)
        if len(possible) > 1 and "mean" not in typed.inactive():
            raise FeatmixError(
                f"{source} does not state its normalisation, and {name} is trained with several. "
                f"Set the one that applies: {', or '.join(map(_as_overrides, possible))}."
            )
        default = possible[0] if len(possible) == 1 else of_dataset
        origin = "the dataset's" if default == of_dataset else f"timm's for {name}"
        origin = f"partly {origin}" if mean or std else origin
        mean, std = mean or default[0], std or default[1]
    return mean, std, f"normalised with {_as_overrides((mean, std))} ({origin})"


def _as_overrides(normalisation: Normalisation) -> str:
    return "dataset.mean={} dataset.std={}".format(*map(as_typed, normalisation))
