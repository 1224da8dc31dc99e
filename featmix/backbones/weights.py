"""Weights from a file, a finished run or an export, and their strict loading into a model."""

import argparse
import json
import math
import re
import zipfile
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from featmix.backbones import foreign
from featmix.backbones.cifar import CifarResNet
from featmix.backbones.foreign import StateDict
from featmix.backbones.pyramidnet import STEM_WIDTH, block_widths
from featmix.backbones.settings import FAMILIES
from featmix.backbones.stated import TRAINING, Statement, statements
from featmix.errors import FeatmixError
from featmix.runs.folder import refuse_if_dropped

CHECKPOINT_FORMAT = 1
# Auxiliary heads, such as Inception's AuxLogits and GoogLeNet's aux1.
AUXILIARY = re.compile(r"(?:^|\.)aux", re.IGNORECASE)


class Weights(NamedTuple):
    """`mean` and `std` are the input normalisation of featmix's own weights, or of timm's."""

    state_dict: StateDict
    mean: list[float] | None
    std: list[float] | None
    # Of a run's checkpoint: its classes, and the methods that act in evaluation too.
    classes: list[str] | None = None
    part_of_network: Sequence[str] = ()
    patch_grid: list[int] | None = None
    decoding: dict[str, Any] = {}  # how its image files were read
    # The content digests of all samples that the weights have seen. None without a record.
    seen: Tensor | None = None
    # Of another tool's file: which of its weights these are, in words, and what saved it.
    which: str = ""
    timm_arguments: dict[str, Any] | None = None
    is_torchvisions: bool = False
    stated: Sequence[Statement] = ()
    beside: StateDict = {}  # the layers that were saved apart from the state dict
    # Set by `find_network`: what a layer that normalises states, and whether the classifier fits.
    normaliser: Sequence[Statement] = ()
    has_classifier: bool = False

    def without(self, ignored: Sequence[str]) -> "Weights":
        """Without the tensors, entries and methods that `backbone.ignore` names."""

        def is_kept(name: str) -> bool:
            return not f"{name}.".startswith(tuple(f"{start}." for start in ignored))

        return self._replace(
            state_dict={name: t for name, t in self.state_dict.items() if is_kept(name)},
            beside={name: t for name, t in self.beside.items() if is_kept(name)},
            stated=[one for one in self.stated if is_kept(one.place)],
            part_of_network=list(filter(is_kept, self.part_of_network)),
        )


def weights_from(path: str | Path, ema: bool = True) -> Weights:
    path = Path(path).expanduser()
    export = ExportFolder(path if path.is_dir() else path.parent)
    if export.is_export and path in (export.path, export.model):
        card = export.read_card()
        known = {
            key: card[key] for key in ("mean", "std", "classes", "part_of_network", "decoding")
        }
        if export.seen.exists():
            known["seen"] = read_file(export.seen)["seen"]
        known["stated"] = foreign.stated_in({}, export.model)
        return Weights(read_file(export.model), **known, patch_grid=card.get("patch_grid"))
    if path.is_dir():
        path = _finished_checkpoint(path)
    content = read_file(path)
    state_dict, which = foreign.find_state_dict(content, path, ema)
    if "format" not in content or "model" not in content:
        return Weights(
            state_dict,
            None,
            None,
            which=which,
            timm_arguments=foreign.timm_arguments(content),
            is_torchvisions=foreign.is_torchvisions(content),
            stated=foreign.stated_in(content, path),
            beside=foreign.layers_beside(content, state_dict),
        )
    if content["format"] != CHECKPOINT_FORMAT:
        raise FeatmixError(
            f"{path} has checkpoint format {content['format']}, and this featmix reads format "
            f"{CHECKPOINT_FORMAT}. Upgrade featmix."
        )
    keys = ("classes", "part_of_network", "patch_grid", "decoding", "seen")
    known = {key: content[key] for key in keys if key in content}
    return Weights(state_dict, content.get("mean"), content.get("std"), **known)


def find_network(
    model: nn.Module, weights: Weights, source: str, ema: bool = True, new_head: bool = False
) -> Weights:
    """The model's tensors under its own names, from a file that may hold a larger module.

    Whatever else the file holds must be for training alone, a layer that normalises the input,
    or the classifier under another name. With `new_head`, it may be any head. The rest is refused.
    """
    own, heads = model.state_dict(), _classifier_prefixes(model)
    prefix, copies = _network_prefix(weights.state_dict, own, heads, source, ema)
    inner, left = {}, dict(weights.beside)
    for name, tensor in weights.state_dict.items():
        copy = max(filter(name.startswith, copies), key=len, default=None)
        if copy is None:
            left[name] = tensor
        elif copy == prefix:
            inner[name.removeprefix(prefix)] = tensor
    extra = {prefix + name: tensor for name, tensor in inner.items() if name not in own}
    normaliser = [one for one in statements(left | extra) if one.setting in ("mean", "std")]
    explained = {one.place for one in normaliser}
    explained |= {name for name in left | extra if TRAINING.search(name.removeprefix(prefix))}
    # An EMA of the whole module holds each other layer again, and perhaps its counters.
    averaged = set(filter(foreign.EMA.search, left))
    if foreign.EMA.search(prefix) or weights.which.startswith("the EMA"):
        explained |= {n for n in left if any(twin.endswith(f".{n}") for twin in averaged)}
        averaged = {name for name in averaged if left[name].numel() == 1}
    explained |= averaged

    classifier = {n: t for n, t in own.items() if n.startswith(heads) and not AUXILIARY.search(n)}
    if not classifier.keys() & inner:
        unused = {name: t for name, t in (left | extra).items() if name not in explained}
        for name, found in _renamed_classifier(classifier, unused, new_head).items():
            inner[name] = unused[found]
            explained.add(found)
    if new_head:  # featmix's own files hold nothing else beside the backbone
        explained |= _head_layers(left, classifier) if weights.which else set(left)
    unexplained = [name for name in left if name not in explained]
    unexplained += [one.place for one in weights.stated if one.setting == "unread"]
    unexplained += weights.part_of_network
    if unexplained:
        raise FeatmixError(
            f"Beside this network, {source} holds {listed(unexplained)}, which featmix would not "
            f"apply. If the network is to go without them, set {ignoring(unexplained)}."
        )
    fits = all(name in inner and inner[name].shape == own[name].shape for name in classifier)
    which = f" named {prefix}*" if prefix else ""
    which += " (the EMA)" if foreign.EMA.search(prefix) else ""
    return weights._replace(
        state_dict={n: t for n, t in inner.items() if n in own or prefix + n not in explained},
        which=weights.which and weights.which + which,
        normaliser=normaliser,
        has_classifier=fits,
    )


def _network_prefix(
    state_dict: StateDict, own: StateDict, heads: tuple[str, ...], source: str, ema: bool
) -> tuple[str, list[str]]:
    """Where the network lies, as a LightningModule's `model.`, and where all its copies lie."""
    body = {name for name in own if not name.startswith(heads)}
    matches = Counter(
        name[: dot.end()]
        for name in state_dict
        for dot in re.finditer(r"^|\.", name)
        if name[dot.end() :] in body and not name.endswith("num_batches_tracked")
    )
    most = max(matches.values(), default=0)
    if 4 * most <= len(body):  # a few names may match by chance
        return "", [""]
    copies = [prefix for prefix, count in matches.items() if count == most]
    chosen = [prefix for prefix in copies if bool(foreign.EMA.search(prefix)) == ema] or copies
    if len(chosen) > 1:
        raise FeatmixError(
            f"{source} holds this network several times: as {', '.join(p + '*' for p in chosen)}. "
            "Name those that are not to be used in backbone.ignore=[…]."
        )
    return chosen[0], copies


def _renamed_classifier(classifier: StateDict, unused: StateDict, new_head: bool) -> dict[str, str]:
    """The file's name for each of the classifier's tensors, if just one layer has their shapes."""
    first = 1 if new_head else 0  # a head that is replaced may have had other classes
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
    """Those that read the features that the classifier reads, or the outputs of such a layer."""
    widths = {tensor.shape[1] for tensor in classifier.values() if tensor.ndim > 1}
    for _ in tensors:
        widths |= {len(t) for t in tensors.values() if t.ndim > 1 and t.shape[1] in widths}
    return {name for name, t in tensors.items() if t.ndim and t.shape[:2][-1] in widths}


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def ignoring(names: Sequence[str]) -> str:
    """The override that leaves out these tensors and entries."""
    layers = (re.sub(r"\.(weight|bias|running_\w+|num_batches_tracked)$", "", n) for n in names)
    return f"backbone.ignore=[{','.join(dict.fromkeys(layers))}]"


def load_backbone(
    model: nn.Module, state_dict: StateDict, source: str, keep_fitting_classifier: bool = False
) -> list[str]:
    """Load all but the classifier, and return the names loaded. The rest must match exactly:
    a ResNet-34's tensors would otherwise fill a ResNet-18."""
    own = model.state_dict()
    skipped = _classifier_prefixes(model)
    if keep_fitting_classifier and all(
        name in state_dict and state_dict[name].shape == tensor.shape
        for name, tensor in own.items()
        if name.startswith(skipped)
    ):
        skipped = ()
    # Older files hold buffers that the model now computes, and lack BatchNorm's step counter.
    computed = {name for name, _ in model.named_buffers()} - own.keys()
    given = {n: t for n, t in state_dict.items() if not n.startswith(skipped) and n not in computed}
    needed = [n for n in own if not n.startswith(skipped) and not n.endswith("num_batches_tracked")]
    mismatches = [
        f"{name} is {tuple(tensor.shape)}, not {tuple(own[name].shape)}"
        for name, tensor in given.items()
        if name in own and tensor.shape != own[name].shape
    ]
    mismatches += [f"{name} is missing" for name in needed if name not in given]
    mismatches += [f"the network has no {name}" for name in given if name not in own]
    if mismatches:
        more = f" (and {len(mismatches) - 1} more differences)" if len(mismatches) > 1 else ""
        remedy = "Choose the backbone that they were trained with."
        if all(mismatch.startswith("the network has no") for mismatch in mismatches):
            remedy += " To go without them, put their full names in backbone.ignore=[…]."
        if isinstance(model, CifarResNet) and all(".downsample." in m for m in mismatches):
            kind = "projection" if any(".downsample." in name for name in given) else "pad"
            remedy = f"Set backbone.shortcut={kind}."
        raise FeatmixError(
            f"The weights of {source} do not fit this network: {mismatches[0]}{more}. {remedy}"
        )
    model.load_state_dict(own | given)
    return list(given)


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


def _finished_checkpoint(folder: Path) -> Path:
    if (folder / "result.json").is_file():
        return folder / "checkpoint.pt"
    if any((folder / name).exists() for name in ("config.yaml", "checkpoint.pt")):
        raise FeatmixError(
            f"The run {folder} has not finished: it has no result.json. Repeat its command first."
        )
    raise FeatmixError(
        f"{folder} is not a run folder, or its run has not finished: it has no result.json. "
        "Give one run's folder, or a weights file."
    )


def read_file(path: Path) -> Any:
    """What safetensors or `torch.save` wrote."""
    refuse_if_dropped(path)
    if not path.is_file():
        raise FeatmixError(f"There is no weights file or run folder at {path}.")
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        return load_torch_file(path)
    except OSError as error:
        raise FeatmixError(f"{path} cannot be read: {error.strerror or error}.") from error
    except (DamagedFile, safetensors.SafetensorError) as error:
        raise FeatmixError(
            f"{path} cannot be read: it is damaged, or no weights file. Copy it again."
        ) from error


def _classifier_prefixes(model: Any) -> tuple[str, ...]:
    """Of the main classifier, and of the auxiliary heads' own."""
    linear = {path: each for path, each in model.named_modules() if isinstance(each, nn.Linear)}
    if hasattr(model, "get_classifier"):
        found = model.get_classifier()
    else:
        found = tuple(each for path, each in linear.items() if not AUXILIARY.search(path))[-1:]
    heads = found if isinstance(found, tuple) else (found,)  # distilled models have two
    classes = {getattr(head, "out_features", None) for head in heads}
    heads += tuple(
        each
        for path, each in linear.items()
        if AUXILIARY.search(path) and each.out_features in classes
    )
    return tuple(f"{path}." for path, module in model.named_modules() if module in heads)


# Training scripts save their best error as a NumPy scalar, and their arguments, beside the weights.
_numpy_scalar = np.float64(0).__reduce__()[0]
PLAIN_DATA: list[Any] = [
    (_numpy_scalar, "numpy.core.multiarray.scalar"),
    (_numpy_scalar, "numpy._core.multiarray.scalar"),
    np.dtype,
    *(type(np.dtype(code)) for code in "?bBhHiIlLqQefd"),
    argparse.Namespace,
    *(
        (PurePosixPath, f"{module}.{name}")
        for module in ("pathlib", "pathlib._local")
        for name in ("PosixPath", "WindowsPath")
    ),
]
ZIP_MAGIC = b"PK\x03\x04"


class DamagedFile(FeatmixError):
    """Callers know the remedy."""


def load_torch_file(path: Path) -> Any:
    """Tensors and plain data, on the CPU. A file that cannot be opened raises its `OSError`."""
    # One handle, as a running job may replace the file between the check and the load.
    with path.open("rb") as file:
        is_intact = False
        try:
            is_intact = _check_crcs(file)
            file.seek(0)
            with torch.serialization.safe_globals(PLAIN_DATA):
                return torch.load(file, map_location="cpu", weights_only=True)
        except MemoryError:
            raise
        except Exception as error:  # a damaged pickle fails in every way
            # Unlike get_unsafe_globals_in_checkpoint, the message serves torch's older format too.
            if named := re.search(r"GLOBAL ([\w.]+)", str(error)):
                held = f"a Python object, {named[1]}"
            elif is_intact and "TorchScript" in str(error):
                held = "a TorchScript program"
            elif is_intact:
                held = "more than the tensors and plain data of a default torch.save"
            else:
                raise DamagedFile(f"{path} is damaged.") from error
            raise FeatmixError(
                f"{path} holds {held}, which featmix never unpickles. If you trust the file, open "
                "it where it was made and save the model's state_dict() alone."
            ) from error


def _check_crcs(file: BinaryIO) -> bool:
    """Raises if a CRC fails, which `torch.load` never checks. Returns whether there were any."""
    if file.read(len(ZIP_MAGIC)) != ZIP_MAGIC:  # the format of torch before 1.6
        return False
    with zipfile.ZipFile(file) as archive:
        # After torch.serialization.set_crc32_options(False), every CRC is 0.
        has_crcs = any(member.CRC for member in archive.infolist())
        if has_crcs and (failed := archive.testzip()):
            raise zipfile.BadZipFile(f"The CRC of {failed} fails.")
    return has_crcs


FORMAT = 1


@dataclass(frozen=True)
class ExportFolder:
    path: Path

    @property
    def model(self) -> Path:
        """The backbone and its classifier, under their own names."""
        return self.path / "model.safetensors"

    @property
    def augmentations(self) -> Path:
        """Only if a method that is part of the network has weights."""
        return self.path / "augmentations.safetensors"

    @property
    def seen(self) -> Path:
        """Under the key "seen", the digests of the samples that the weights have seen."""
        return self.path / "seen.safetensors"

    @property
    def timm_config(self) -> Path:
        return self.path / "config.json"

    @property
    def config(self) -> Path:
        """The part of the run's config that inference needs."""
        return self.path / "featmix.yaml"

    @property
    def is_export(self) -> bool:
        return self.config.is_file()

    def read_card(self) -> dict[str, Any]:
        """What a run's checkpoint holds beside its tensors, under the same keys."""
        try:
            stored = json.loads(self.timm_config.read_bytes())
            normalisation = {key: stored["pretrained_cfg"][key] for key in ("mean", "std")}
            card = {**stored["featmix"], "classes": stored["label_names"], **normalisation}
            is_newer = card["format"] > FORMAT
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise FeatmixError(
                f"{self.timm_config} is missing or damaged. Copy it again, or export again."
            ) from error
        if is_newer:
            raise FeatmixError(
                f"{self.path} has format {card['format']}, and this featmix reads up to {FORMAT}. "
                "Upgrade featmix."
            )
        return card


def patch_grid(model: nn.Module) -> list[int] | None:
    """As timm's patch embeddings state it. None for a network without one."""
    grids = (getattr(module, "grid_size", None) for module in model.modules())
    return next((list(grid) for grid in grids if isinstance(grid, tuple)), None)


def refuse_other_grid(model: nn.Module, trained: list[int] | None, source: str) -> None:
    """A position table for 3 × 5 patches has the shape of one for 5 × 3, so it would load."""
    own = patch_grid(model)
    if own and trained and own != trained and math.prod(own) == math.prod(trained):
        raise FeatmixError(
            f"The weights of {source} are for {' × '.join(map(str, trained))} patches, and this "
            f"network takes {' × '.join(map(str, own))}. Set dataset.image_size to the "
            "[height,width] that they were trained at."
        )
