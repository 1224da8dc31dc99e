"""Runs a trained classifier on new files."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from featmix.console import progress, warn
from featmix.data.dataset import Dataset
from featmix.data.decode import Decoding
from featmix.data.images import image_files
from featmix.data.listing import scan, skipped_notes
from featmix.data.settings import DatasetSettings
from featmix.data.threads import batches, in_threads
from featmix.datasets.aircraft import BANNER_ROWS
from featmix.errors import FeatmixError
from featmix.inference.classifier import Classifier


def decoding_of(dataset: Dataset) -> Decoding:
    if files := image_files(dataset.test):
        return files[0].decode
    return Decoding(dataset.official is not None, 0, None)


def stored_decoding(card: dict[str, Any], settings: DatasetSettings) -> Decoding:
    """Return how a trained network's new images are read.

    They are turned upright, as a viewer shows them. The exception is a run of the first release on
    the user's own images, which trained on the pixels as they were stored.
    """
    knew_viewers = "data.pixels" in card.get("provenance", {}).get("modules", {})
    trained = card.get("decoding", {"as_stored": not knew_viewers})
    has_banner = settings.name == "aircraft" and settings.cut_banner
    return Decoding(
        trained["as_stored"] and not settings.is_published,
        BANNER_ROWS if has_banner else 0,
        settings.pixel_range or trained.get("pixel_range"),
    )


def predict_files(
    model: Classifier, paths: list[Path], batch_size: int, device: torch.device, top: int
) -> Iterator[dict[str, Any] | FeatmixError]:
    """Yield a row for each image, or an error that names it."""

    def logits(images: Tensor) -> Tensor:
        return model(images.to(device, memory_format=torch.channels_last))

    files, errors = files_in(paths, _images_in)
    yield from errors
    yield from classify_files(files, model.preprocess, logits, model.classes, batch_size, top)


def files_in(
    paths: list[Path], list_folder: Callable[[Path], list[Path]]
) -> tuple[list[Path], list[FeatmixError]]:
    """Return the files, in order and once each, and an error for each folder that has none."""
    found: dict[Path, None] = {}
    errors = []
    for path in paths:
        try:
            found |= dict.fromkeys(list_folder(path) if os.path.isdir(path) else [path])  # noqa: PTH112
        except FeatmixError as error:
            errors.append(FeatmixError(f"{path}: {error}"))
    return list(found), errors


def classify_files(
    files: list[Path],
    read: Callable[[Path], Tensor],
    logits: Callable[[Tensor], Tensor],
    classes: list[str],
    batch_size: int,
    top: int,
) -> Iterator[dict[str, Any] | FeatmixError]:
    """`logits` takes a stack of what `read` gives. A row has the `top` likeliest classes."""

    def try_reading(file: Path) -> Tensor | FeatmixError:
        try:
            return read(file)
        except FeatmixError as error:
            return error

    with progress("predicting", len(files)) as advance:
        for batch in batches(len(files), batch_size):
            inputs, names = {}, files[batch.start : batch.stop]
            for file, sample in zip(names, in_threads(try_reading, names), strict=True):
                if isinstance(sample, FeatmixError):
                    yield sample
                else:
                    inputs[file] = sample
            if inputs:
                stacked = torch.stack([*inputs.values()])
                yield from _rows(list(inputs), logits(stacked).cpu(), classes, top)
            advance(len(batch))


def _images_in(folder: Path) -> list[Path]:
    listing = scan(folder)
    for note in skipped_notes(folder, listing):
        warn(note)
    if not len(listing.names):
        raise FeatmixError("it holds no images")
    return [folder / os.fsdecode(name) for name in sorted(listing.names)]


def _rows(
    files: list[Path], logits: Tensor, classes: list[str], top: int
) -> Iterator[dict[str, Any] | FeatmixError]:
    # A plugin's logits may be in half precision, whose softmax has only two or three digits.
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    for file, row in zip(files, logits, strict=True):
        if row.isfinite().all():
            cells: dict[str, Any] = {"file": file}
            probabilities, likeliest = row.softmax(0), row.argsort(descending=True, stable=True)
            for place, label in enumerate(likeliest[:top].tolist(), start=1):
                suffix = f"_{place}" if place > 1 else ""
                cells[f"class{suffix}"] = classes[label]
                cells[f"probability{suffix}"] = round(probabilities[label].item(), 6)
            yield cells
        else:
            yield FeatmixError(f"{file}: its logits are not finite; try runtime.precision=float32")
