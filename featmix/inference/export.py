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
from featmix.config.schema import Config
from featmix.data.settings import DatasetSettings
from featmix.errors import FeatmixError
from featmix.files import OUTPUT_RECORD, is_output, replacing, write_text, writing_outputs
from featmix.inference.load import LoadedModel, load_model, load_run
from featmix.inference.onnx_export import ONNX_FILES, load_onnx, require_onnx, write_onnx
from featmix.registry import DATASETS
from featmix.runs.result import FORMAT
from featmix.yaml_files import dump_settings

CHECKED_IMAGES = 4
# This is a fraction of the largest logit, or of 1. Rounding in float32 stays well below it.
TOLERANCE = 1e-4
TEST_CROP_KEYS = ("image_size", "crop", "crop_fraction", "squash", "interpolation", "cut_banner")

# From an export's folder to a function from images to logits.
Loader = Callable[[Path], Callable[[Tensor], Any]]


class Exported(NamedTuple):
    description: str
    not_in_timm: list[str]  # the network and the methods that plain timm lacks
    differences: dict[str, float]  # by library, the most that a logit differs from the run's
    pixel_range: list[float] | None


def export(path: Path, weights: str, out: Path, onnx: bool = False) -> Exported:
    """`out` gets its files only once they have given the run's logits."""
    if onnx:
        require_onnx()
    _clear_unfinished_export(ExportFolder(out))
    model, is_new = load_model(path, weights, ["runtime.device=cpu"]), not out.exists()
    try:
        # timm's config comes last, since nothing loads without it.
        with writing_outputs(out, last=ExportFolder(out).timm_config.name) as scratch:
            not_in_timm = _write(model, ExportFolder(scratch))
            loaders: dict[str, Loader] = {"featmix": load_run}
            if not not_in_timm:
                loaders["timm"] = _load_with_timm
            if onnx:
                write_onnx(model, scratch)
                loaders["onnxruntime"] = load_onnx
            differences = _verify(model, scratch, loaders)
        # An export gets published, and is never replaced: it may be the last copy of its weights.
        (out / OUTPUT_RECORD).unlink()
    except (PermissionError, FileExistsError, NotADirectoryError) as error:
        raise FeatmixError(f"Cannot write {out}: {error.strerror}. Give another --out.") from error
    finally:
        if is_new:
            with suppress(OSError):  # A folder with files stays.
                out.rmdir()
    pixel_range = model.task.model_card()["decoding"]["pixel_range"]
    return Exported(model.description, not_in_timm, differences, pixel_range)


def _clear_unfinished_export(folder: ExportFolder) -> None:
    """Delete what a killed export has left. Refuse a folder that holds anything else."""
    found = set(folder.path.glob("[!.]*"))
    parts = {folder.model, folder.augmentations, folder.seen, folder.config}
    parts.update(folder.path / name for name in ONNX_FILES)
    if folder.path.is_file() or found - {path for path in parts if is_output(path)}:
        raise FeatmixError(
            f"--out {folder.path} exists, and is no empty folder. Remove it, or give another."
        )
    for path in found:
        path.unlink()


def _write(model: LoadedModel, folder: ExportFolder) -> list[str]:
    """Return the names of the parts that plain timm lacks."""
    task, net, context = model.task, model.net, model.task.context
    backbone, state_dict = task.plain_backbone(net.model)
    methods = [name for name, method in net.methods.items() if method.acts_in_eval]
    not_in_timm = [backbone.name, *methods] if backbone.name in own_networks() else methods

    _save(state_dict, folder.model)
    kept = tuple(f"weights.{name}." for name in methods)
    if tensors := {name: t for name, t in net.state_dict().items() if name.startswith(kept)}:
        _save(tensors, folder.augmentations)
    if context.start.seen is not None:
        _save({"seen": context.start.seen}, folder.seen)
    write_text(folder.config, dump_settings(_featmix_config(context.config, backbone, methods)))

    card, source = task.model_card(), getattr(context.start.model, "pretrained_cfg", {})
    copied = ("first_conv", "classifier", "fixed_input_size")
    # timm refuses a name that it does not know, and so cannot load a part of the network.
    name = "+".join(["featmix", backbone.label, *methods])
    config = {
        "architecture": name if not_in_timm else source["architecture"],
        "num_classes": len(card["classes"]),
        "label_names": card["classes"],
        "model_args": network_options(backbone, context.config.dataset.image_size),
        "pretrained_cfg": {
            **{key: source[key] for key in copied if key in source},
            **timm_test_crop(context.config.dataset),
            "mean": card["mean"],
            "std": card["std"],
        },
        "featmix": {
            "format": FORMAT,
            "description": model.description,
            "part_of_network": methods,
            "decoding": card["decoding"],
            "patch_grid": card.get("patch_grid"),
        },
    }
    write_text(folder.timm_config, json.dumps(config, indent=1) + "\n")
    return not_in_timm


def timm_test_crop(settings: DatasetSettings) -> dict[str, Any]:
    """Return the keys with which `timm.data.create_transform` resizes and crops as the run does."""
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
    config: Config, backbone: BackboneSettings, methods: list[str]
) -> dict[str, Any]:
    """Leave out paths and accounts, since an export gets published, and training's plugins."""
    dataset, aug = config.dataset, config.aug
    needs_no_source = DATASETS[dataset.name].is_builtin and dataset.repo is None
    return {
        "dataset": {
            "name": dataset.name if needs_no_source else "folder",
            "root": ".",
            **{key: getattr(dataset, key) for key in TEST_CROP_KEYS},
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


def _verify(model: LoadedModel, folder: Path, loaders: dict[str, Loader]) -> dict[str, float]:
    """Load the files as their users will. Return each loader's largest difference of a logit."""
    task, net = model.task, model.net
    shape = (CHECKED_IMAGES, *task.example_batch().shape[1:])
    images = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    differences = {}
    with torch.no_grad():
        expected = task.inference_model(net, model.description)(images)
        allowed = TOLERANCE * max(1.0, expected.abs().max().item())
        for name, load in loaders.items():
            # Two batch sizes show whether a graph has kept the size that it was traced with.
            outputs = map(load(folder), (images[:1], images[1:]))
            logits = torch.cat([main_logits(output, net.num_classes) for output in outputs])
            differences[name] = (logits - expected).abs().max().item()
            if not differences[name] <= allowed:
                raise FeatmixError(
                    f"Nothing was exported: loaded with {name}, the model would miss the run's "
                    f"logits by {differences[name]:.2g}. featmix.load_run takes the run's folder."
                )
    return differences


def _load_with_timm(path: Path) -> torch.nn.Module:
    import timm  # slow to import

    from featmix.backbones.timm_models import one_line

    try:
        return timm.create_model(f"local-dir:{path}", pretrained=True).eval()
    except Exception as error:  # Its config, constructor or weight filter may raise anything.
        raise FeatmixError(
            f"Nothing was exported: timm cannot load the model ({one_line(error)}). "
            "featmix.load_run takes the run's folder."
        ) from error
