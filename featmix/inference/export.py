"""Writes a trained classifier in timm's layout, and checks the files against the run."""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from featmix.augment.hooks import main_logits
from featmix.backbones.create import network_options
from featmix.backbones.settings import BackboneSettings, own_networks
from featmix.backbones.weights import ExportFolder
from featmix.data.settings import DatasetSettings
from featmix.errors import FeatmixError
from featmix.files import OUTPUT_RECORD, replacing, write_text, writing_outputs
from featmix.inference.load import Trained, load_run
from featmix.registry import DATASETS
from featmix.runs.result import FORMAT
from featmix.yaml_files import dump_settings

CHECKED_IMAGES = 4
# Of the largest logit, or of 1. Another order of summing in float32 stays well below it.
TOLERANCE = 1e-4
TEST_VIEW_KEYS = ("image_size", "crop", "crop_fraction", "squash", "interpolation", "cut_banner")


class Exported(NamedTuple):
    not_in_timm: list[str]  # the network or the methods that plain timm lacks, if any
    difference: float  # the largest from the run's logits
    card: dict[str, Any]


def export(trained: Trained, out: Path) -> Exported:
    """`out` gets its files only once they have given the run's logits."""
    is_new = not out.exists()
    try:
        # Nothing loads without config.json.
        with writing_outputs(out, last=ExportFolder(out).timm_config.name) as scratch:
            folder = ExportFolder(scratch)
            not_in_timm = _write(trained, folder)
            difference = _verify(trained, folder, with_timm=not not_in_timm)
        # An export gets published, and is never replaced: it may be the last copy of its weights.
        (out / OUTPUT_RECORD).unlink()
    except (PermissionError, FileExistsError, NotADirectoryError) as error:
        raise FeatmixError(f"Cannot write {out}: {error.strerror}. Give another --out.") from error
    finally:
        if is_new:
            with suppress(OSError):  # unless it has files
                out.rmdir()
    return Exported(not_in_timm, difference, ExportFolder(out).read())


def _write(trained: Trained, folder: ExportFolder) -> list[str]:
    task, net = trained.task, trained.net
    context = task.context
    backbone, state_dict = task.plain_backbone(net.model)
    methods = [name for name, method in net.methods.items() if method.acts_in_eval]
    not_in_timm = [backbone.name] * (backbone.name in own_networks()) + methods

    _save(state_dict, folder.model)
    kept = tuple(f"weights.{name}." for name in methods)
    if tensors := {name: t for name, t in net.state_dict().items() if name.startswith(kept)}:
        _save(tensors, folder.augmentations)
    if trained.seen is not None:
        _save({"seen": trained.seen}, folder.seen)
    write_text(folder.config, dump_settings(_featmix_config(trained, backbone, methods)))

    card, source = task.model_card(), getattr(context.start.model, "pretrained_cfg", {})
    classes = card.pop("classes")
    # timm refuses a name that it does not know, and so cannot load a part of the network.
    name = "+".join(["featmix", backbone.label, *methods])
    config = {
        "architecture": name if not_in_timm else source["architecture"],
        "num_classes": len(classes),
        "label_names": classes,
        "model_args": network_options(backbone, context.config.dataset.image_size),
        "pretrained_cfg": {
            **{
                k: source[k]
                for k in ("first_conv", "classifier", "fixed_input_size")
                if k in source
            },
            **timm_test_view(context.config.dataset),
            "mean": card.pop("mean"),
            "std": card.pop("std"),
        },
        "featmix": {
            "format": FORMAT,
            "description": trained.description,
            "part_of_network": methods,
            "decoding": card["decoding"],
            "patch_grid": card.get("patch_grid"),
        },
    }
    write_text(folder.timm_config, json.dumps(config, indent=1) + "\n")
    return not_in_timm


def timm_test_view(settings: DatasetSettings) -> dict[str, Any]:
    """The keys with which `timm.data.create_transform` resizes and crops as the run does."""
    shape, is_whole = settings.image_shape, settings.crop == "pad"
    fraction = 1.0 if is_whole else settings.crop_fraction
    # timm rounds the resized side down, and featmix to the nearest pixel.
    sides = [(side, round(side / fraction)) for side in shape]
    if any(math.floor(side / fraction) != resized for side, resized in sides):
        lowest = max(side / (resized + 1) for side, resized in sides)
        fraction = (lowest + min(side / resized for side, resized in sides)) / 2
    return {
        "input_size": [3, *shape],
        "interpolation": settings.interpolation,
        "crop_pct": fraction,
        "crop_mode": "squash" if is_whole or settings.squash else "center",
    }


def _featmix_config(
    trained: Trained, backbone: BackboneSettings, methods: list[str]
) -> dict[str, Any]:
    """Without paths and accounts, as it gets published, and without the plugins of training."""
    config = trained.task.context.config
    dataset, aug = config.dataset, config.aug
    return {
        "dataset": {
            "name": dataset.name if DATASETS[dataset.name].is_builtin else "folder",
            "root": ".",
            **{key: getattr(dataset, key) for key in TEST_VIEW_KEYS},
        },
        "backbone": asdict(backbone),
        "aug": {
            "active": dict.fromkeys(methods, True),
            **{name: asdict(aug.methods[name]) for name in methods},
        },
        "runtime": {"precision": "auto"},
    }


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    # safetensors takes neither channels-last tensors nor tied ones.
    own = {name: t.clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}
    with replacing(path) as file:
        file.write(safetensors.torch.save(own))


def _verify(trained: Trained, folder: ExportFolder, with_timm: bool) -> float:
    """Loads the files as their users will. Returns the largest difference of a logit."""
    task, net = trained.task, trained.net
    shape = (CHECKED_IMAGES, *task.example_batch().shape[1:])
    images = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    loaders: dict[str, Callable[[Path], torch.nn.Module]] = {"featmix": load_run}
    if with_timm:
        loaders["timm"] = _load_with_timm
    differences = []
    with torch.no_grad():
        expected = task.inference_model(net, trained.description)(images)
        allowed = TOLERANCE * max(1.0, expected.abs().max().item())
        for name, load in loaders.items():
            logits = main_logits(load(folder.path)(images), net.num_classes)
            differences.append((logits - expected).abs().max().item())
            if not differences[-1] <= allowed:
                raise FeatmixError(
                    f"Nothing was exported: loaded with {name}, the model would miss the run's "
                    f"logits by {differences[-1]:.2g}. featmix.load_run takes the run's folder."
                )
    return max(differences)


def _load_with_timm(path: Path) -> torch.nn.Module:
    import timm  # takes seconds, and featmix's own networks do without it

    from featmix.backbones.timm_models import one_line

    try:
        return timm.create_model(f"local-dir:{path}", pretrained=True).eval()
    except Exception as error:  # from its config, its constructor or its filter of the weights
        raise FeatmixError(
            f"Nothing was exported: timm cannot load the model ({one_line(error)}). "
            "featmix.load_run takes the run's folder."
        ) from error
