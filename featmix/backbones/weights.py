"""Reads weights files without running any code in them, and loads weights strictly into a model."""

import argparse
import hashlib
import json
import math
import re
import zipfile
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from featmix.backbones.cifar import CifarResNet
from featmix.errors import FeatmixError
from featmix.runs.folder import check_format, refuse_if_dropped

StateDict = dict[str, Tensor]

# Training scripts save their best error as a NumPy scalar, and their arguments, beside the weights.
PLAIN_DATA: list[Any] = [
    *(
        (np.float64(0).__reduce__()[0], f"numpy.{module}.multiarray.scalar")
        for module in ("core", "_core")
    ),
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
# The names of auxiliary heads, such as Inception's AuxLogits and GoogLeNet's aux1.
AUXILIARY = re.compile(r"(?:^|\.)aux", re.IGNORECASE)


class DamagedFile(FeatmixError):
    """The caller catches this error and adds the remedy."""


def read_file(path: Path) -> Any:
    """Return what safetensors or `torch.save` wrote."""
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


def load_torch_file(path: Path) -> Any:
    """Load tensors and plain data onto the CPU. Raise `OSError` if the file cannot be opened."""
    # The file is opened once, as a running job may replace it between the check and the load.
    with path.open("rb") as file:
        is_intact = False
        try:
            is_intact = _check_crcs(file)
            file.seek(0)
            with torch.serialization.safe_globals(PLAIN_DATA):
                return torch.load(file, map_location="cpu", weights_only=True)
        except MemoryError:
            raise
        except Exception as error:  # A damaged pickle can raise any error.
            # torch's get_unsafe_globals_in_checkpoint cannot read the format from before 1.6.
            named = re.search(r"GLOBAL ([\w.]+)", str(error))
            if not (named or is_intact):
                raise DamagedFile(f"{path} is damaged.") from error
            held = f"a Python object, {named[1]}" if named else "more than tensors and plain data"
            raise FeatmixError(
                f"{path} holds {held}, which featmix never unpickles. If you trust the file, open "
                "it where it was made and save the model's state_dict() alone."
            ) from error


def _check_crcs(file: BinaryIO) -> bool:
    """Raise if a CRC fails, which `torch.load` never checks. Return False if there are none."""
    if file.read(len(ZIP_MAGIC)) != ZIP_MAGIC:  # This is the format of torch before 1.6.
        return False
    with zipfile.ZipFile(file) as archive:
        # After torch.serialization.set_crc32_options(False), every CRC is 0.
        has_crcs = any(member.CRC for member in archive.infolist())
        if has_crcs and (failed := archive.testzip()):
            raise zipfile.BadZipFile(f"The CRC of {failed} fails.")
    return has_crcs


class ExportFolder:
    """The files that `featmix export` writes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / "model.safetensors"
        self.augmentations = path / "augmentations.safetensors"  # of methods that act at test time
        self.seen = path / "seen.safetensors"  # the digests of the training samples
        self.timm_config = path / "config.json"
        self.config = path / "featmix.yaml"  # the part of the run's config that inference needs

    @property
    def is_export(self) -> bool:
        return self.config.is_file()

    def read(self) -> dict[str, Any]:
        """Return the tensors and the model card, under the keys of a run's checkpoint."""
        try:
            stored = json.loads(self.timm_config.read_bytes())
            normalisation = {key: stored["pretrained_cfg"][key] for key in ("mean", "std")}
            card = {**stored["featmix"], "classes": stored["label_names"], **normalisation}
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise FeatmixError(
                f"{self.timm_config} is missing or damaged. Copy it again, or export again."
            ) from error
        check_format(card, self.path)
        methods = read_file(self.augmentations) if self.augmentations.exists() else {}
        seen = read_file(self.seen) if self.seen.exists() else {}
        return card | seen | {"model": read_file(self.model), "augmentations": methods}


def load_backbone(
    model: nn.Module, state_dict: StateDict, source: str, keep_fitting_classifier: bool = False
) -> list[str]:
    """Load all but the classifier, and return the names that were loaded.

    The other tensors must match exactly, or a ResNet-34's would fill a ResNet-18.
    """
    own, skipped = model.state_dict(), classifier_prefixes(model)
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
    surplus = [f"the network has no {name}" for name in given if name not in own]
    if mismatches := mismatches + surplus:
        more = f" (and {len(mismatches) - 1} more differences)" if len(mismatches) > 1 else ""
        remedy = "Choose the backbone that they were trained with."
        if mismatches == surplus:
            remedy += " To go without them, put their full names in backbone.ignore=[…]."
        if isinstance(model, CifarResNet) and all(".downsample." in m for m in mismatches):
            remedy = f"Set backbone.shortcut={'projection' if surplus else 'pad'}."
        raise FeatmixError(
            f"The weights of {source} do not fit this network: {mismatches[0]}{more}. {remedy}"
        )
    model.load_state_dict(own | given)
    return list(given)


def classifier_prefixes(model: Any) -> tuple[str, ...]:
    """Return how the tensors' names begin in the main classifier and in the auxiliary ones."""
    linear = {path: layer for path, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    auxiliary = [layer for path, layer in linear.items() if AUXILIARY.search(path)]
    if hasattr(model, "get_classifier"):
        found = model.get_classifier()
    else:
        found = tuple(layer for layer in linear.values() if layer not in auxiliary)[-1:]
    heads = found if isinstance(found, tuple) else (found,)  # Distilled models have two.
    classes = {getattr(head, "out_features", None) for head in heads}
    heads += tuple(layer for layer in auxiliary if layer.out_features in classes)
    return tuple(f"{path}." for path, module in model.named_modules() if module in heads)


def patch_grid(model: nn.Module) -> list[int] | None:
    """Return the rows and columns of a timm patch embedding, or None if the model has none."""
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


def weights_fingerprint(state_dict: StateDict) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(state_dict.items()):
        digest.update(f"{name}{tuple(tensor.shape)}".encode())
        digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()[:16]
