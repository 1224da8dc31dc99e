"""Weights from a file or a finished run, and their strict loading into a model."""

import argparse
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from featmix.backbones.cifar_resnet import CifarResNet
from featmix.backbones.pyramidnet import STEM_WIDTH, block_widths
from featmix.backbones.settings import FAMILIES
from featmix.errors import FeatmixError

StateDict = dict[str, Tensor]

CHECKPOINT_FORMAT = 1
# What DataParallel and torch.compile put before the names.
WRAPPER_PREFIXES = re.compile(r"^(?:module\.|_orig_mod\.)+")
# A model with a head of its own keeps its backbone under this name.
INNER = "backbone."

# Training scripts save their best error as a NumPy scalar, and their arguments, beside the weights.
_numpy_scalar = np.float64(0).__reduce__()[0]
PLAIN_DATA: list[Any] = [
    (_numpy_scalar, "numpy.core.multiarray.scalar"),
    (_numpy_scalar, "numpy._core.multiarray.scalar"),
    np.dtype,
    *(type(np.dtype(code)) for code in "?bBhHiIlLqQefd"),
    argparse.Namespace,
]


class Weights(NamedTuple):
    """`mean` and `std` are the input normalisation that the weights were trained with, if known."""

    state_dict: StateDict
    mean: list[float] | None
    std: list[float] | None
    # Of a run's checkpoint: its classes, and the methods that act in evaluation too.
    classes: list[str] | None = None
    part_of_network: Sequence[str] = ()


def read_weights(path: str | Path) -> Weights:
    path = Path(path).expanduser()
    if path.is_dir():
        path = _finished_checkpoint(path)
    content = _read(path)
    state_dict = {WRAPPER_PREFIXES.sub("", n): t for n, t in _find_tensors(content, path).items()}
    if "format" not in content or "model" not in content:
        return Weights(state_dict, None, None)
    if content["format"] != CHECKPOINT_FORMAT:
        raise FeatmixError(
            f"{path} has checkpoint format {content['format']}, and this featmix reads format "
            f"{CHECKPOINT_FORMAT}. Upgrade featmix."
        )
    known = {key: content[key] for key in ("classes", "part_of_network") if key in content}
    return Weights(state_dict, content.get("mean"), content.get("std"), **known)


def load_backbone(
    model: nn.Module, state_dict: StateDict, source: str, keep_fitting_classifier: bool = False
) -> list[str]:
    """Load all but the classifier, and return the names loaded. The rest must match exactly:
    a ResNet-34's tensors would otherwise fill a ResNet-18."""
    own = model.state_dict()
    skipped = _classifier_prefixes(model)
    inner = {n.removeprefix(INNER): t for n, t in state_dict.items() if n.startswith(INNER)}
    if inner and not any(name.startswith(INNER) for name in own):
        state_dict = {name: t for name, t in inner.items() if not name.startswith(skipped)}
    if skipped == ("fc.",) and "fc.weight" not in state_dict:
        # Most CIFAR code calls its classifier `linear`.
        state_dict = {re.sub(r"^linear\.", "fc.", n): t for n, t in state_dict.items()}
    if keep_fitting_classifier and all(
        name in state_dict and state_dict[name].shape == tensor.shape
        for name, tensor in own.items()
        if name.startswith(skipped)
    ):
        state_dict = {n: t for n, t in state_dict.items() if n in own or not n.startswith(skipped)}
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


def _read(path: Path) -> Any:
    if not path.is_file():
        raise FeatmixError(f"There is no weights file or run folder at {path}.")
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(PLAIN_DATA):
            return torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError as error:
        raise FeatmixError(f"{path} cannot be read: {error.strerror}.") from error
    except Exception as error:  # a damaged pickle fails in every way
        raise FeatmixError(
            f"{path} cannot be read as weights: it is damaged, or holds Python objects, which "
            "featmix never unpickles. Copy it again, or save the model's state_dict() alone."
        ) from error


def _find_tensors(content: Any, path: Path) -> StateDict:
    if isinstance(content, dict):
        for found in (content.get("model"), content.get("state_dict"), content):
            if isinstance(found, dict) and found and all(map(_is_named_tensor, found.items())):
                return found
    raise FeatmixError(f'{path} holds no state dict, bare or under "model" or "state_dict".')


def _is_named_tensor(item: tuple[Any, Any]) -> bool:
    return isinstance(item[0], str) and isinstance(item[1], Tensor)


def _classifier_prefixes(model: Any) -> tuple[str, ...]:
    if hasattr(model, "get_classifier"):
        found = model.get_classifier()
    else:
        found = tuple(each for each in model.modules() if isinstance(each, nn.Linear))[-1:]
    heads = found if isinstance(found, tuple) else (found,)  # distilled models have two
    return tuple(f"{path}." for path, module in model.named_modules() if module in heads)
