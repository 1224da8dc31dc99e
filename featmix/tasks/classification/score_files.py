"""The files beside a classifier's scores: predictions, errors by class, and plots.

The plots have fixed layouts, which are quicker to draw than matplotlib's automatic ones.
"""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from featmix.augment.tiles import save_figure
from featmix.inference.predict import as_text, write_csv
from featmix.tasks.classification.metrics import CALIBRATION_BINS, Predictions, confidence_bins

MAX_NAMED = 25  # With more classes, the axes show their numbers.
MAX_CELLS = 200  # This many along a side leaves a few pixels for each.
MAX_MISTAKES = 20
NAME_WIDTH = 24

Pairs = Counter[tuple[int, int]]  # the number of images, by label and prediction


def write_outputs(
    folder: Path,
    title: str,
    classes: list[str],
    parts: Mapping[Any, Predictions],
    columns: Sequence[str] = (),
    pooled: Iterable[Any] | None = None,
) -> None:
    """Write every part's predictions, and sum up the `pooled` parts, by default all.

    A part's key is a tuple with its value for each of the further `columns`.
    """
    names = list(map(as_text, classes))
    write_csv(
        folder / ("predictions.csv.gz" if len(parts) > 1 else "predictions.csv"),
        [*columns, "file", "label", "class", "probability", "correct"],
        ([*key, *row] for key, part in parts.items() for row in _image_rows(part, names)),
    )
    shown = [parts[key] for key in pooled or parts]
    labels = np.concatenate([part.samples.labels for part in shown])
    predicted = np.concatenate([part.predicted for part in shown])
    confidence = np.concatenate([part.confidence for part in shown])
    pairs = Counter(zip(labels.tolist(), predicted.tolist(), strict=True))
    write_csv(
        folder / "confusion.csv",
        ["label", "class", "images"],
        ([names[label], names[taken], pairs[label, taken]] for label, taken in sorted(pairs)),
    )
    write_csv(
        folder / "classes.csv",
        ["index", "label", "images", "errors", "top1_error", "most_often_taken_for"],
        _class_rows(pairs, names),
    )
    draw_confusion(folder / "confusion.png", title, pairs, classes)
    draw_reliability(folder / "reliability.png", title, confidence, predicted == labels)


def _image_rows(part: Predictions, names: list[str]) -> Iterator[list[Any]]:
    columns = (part.samples.labels, part.predicted, part.confidence.round(6))
    for index, (label, taken, p) in enumerate(zip(*(c.tolist() for c in columns), strict=True)):
        file = as_text(part.samples.name(index), is_path=True)
        yield [file, names[label], names[taken], p, int(label == taken)]


def _class_rows(pairs: Pairs, names: list[str]) -> Iterator[list[Any]]:
    """Yield a row for each class that has images."""
    images: Counter[int] = Counter()
    rivals: dict[int, str] = {}
    for (label, taken), count in sorted(pairs.items(), key=lambda pair: (-pair[1], pair[0])):
        images[label] += count
        if taken != label:
            rivals.setdefault(label, names[taken])
    for label, count in sorted(images.items()):
        errors = count - pairs[label, label]
        yield [label, names[label], count, errors, 100 * errors / count, rivals.get(label, "")]


def draw_confusion(path: Path, title: str, pairs: Pairs, classes: list[str]) -> None:
    """Show the classes that are some image's label or prediction."""
    shown = sorted({index for pair in pairs for index in pair})
    names = {index: _short_name(classes[index], index) for index in shown}
    labels, predicted = np.searchsorted(shown, np.array(list(pairs)).T)
    counts = np.array(list(pairs.values()))
    shares = 100 * counts / np.bincount(labels, counts)[labels]
    if len(shown) <= MAX_NAMED:
        figure = Figure(figsize=(8.5, 8.5))
        axes = figure.add_axes((0.26, 0.22, 0.7, 0.7))
        _named_matrix(axes, labels, predicted, shares, list(names.values()))
    else:
        figure = Figure(figsize=(14, 7.5))
        axes = figure.add_axes((0.055, 0.09, 0.44, 0.82))
        _large_matrix(axes, labels, predicted, shares, shown)
        _mistakes(figure.add_axes((0.82, 0.09, 0.16, 0.82)), pairs, names)
    axes.set(xlabel="predicted class", ylabel="true class")
    figure.suptitle(f"{title}: {counts.sum():,} images", parse_math=False)
    _save(path, figure)


def _named_matrix(
    axes: Axes, labels: np.ndarray, predicted: np.ndarray, shares: np.ndarray, names: list[str]
) -> None:
    matrix = np.zeros((len(names), len(names)))
    matrix[labels, predicted] = shares
    axes.imshow(matrix, cmap="Blues", norm=PowerNorm(0.5, 0, 100))
    size = 10 if len(names) <= 12 else 7
    for row, column, share in zip(labels, predicted, shares, strict=True):
        text, colour = f"{share:.0f}" if share >= 1 else "<1", "white" if share > 35 else "black"
        axes.text(column, row, text, ha="center", va="center", fontsize=size, color=colour)
    ticks = range(len(names))
    slanted: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    turn = slanted if max(map(len, names)) > 2 else {}
    axes.set_xticks(ticks, names, fontsize=9, parse_math=False, **turn)
    axes.set_yticks(ticks, names, fontsize=9, parse_math=False)
    axes.set_title("% of the true class's images", fontsize=10)


def _large_matrix(
    axes: Axes, labels: np.ndarray, predicted: np.ndarray, shares: np.ndarray, shown: list[int]
) -> None:
    """A cell that covers several classes shows its largest share, so that none is lost."""
    step = -(-len(shown) // MAX_CELLS)
    side = -(-len(shown) // step)
    matrix = np.zeros((side, side))
    np.maximum.at(matrix, (labels // step, predicted // step), shares.clip(min=1))
    ends = (-0.5, side * step - 0.5)
    image = axes.imshow(
        matrix,
        cmap="YlGnBu",
        norm=LogNorm(1, 100),
        interpolation="nearest",
        extent=(*ends, *ends[::-1]),
    )
    ticks = range(0, len(shown), -(-len(shown) // 5))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_ticks(ticks, [str(shown[tick]) for tick in ticks])
    axes.figure.colorbar(image, cax=axes.inset_axes((1.02, 0, 0.025, 1)), format="%g")
    pooling = f"; a cell shows the largest of {step} × {step}" if step > 1 else ""
    axes.set_title(f"% of the true class's images{pooling}", fontsize=10)


def _mistakes(axes: Axes, pairs: Pairs, names: dict[int, str]) -> None:
    wrong = [(pair, count) for pair, count in pairs.most_common() if pair[0] != pair[1]]
    wrong = wrong[:MAX_MISTAKES]
    axes.barh(range(len(wrong)), [count for _, count in wrong])
    texts = [f"{names[label]} → {names[taken]}" for (label, taken), _ in wrong]
    axes.set_yticks(range(len(wrong)), texts, fontsize=8, parse_math=False)
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.set(xlabel="images", ylim=(MAX_MISTAKES - 0.4, -0.6))
    axes.set_title("commonest mistakes: true → predicted", fontsize=10, loc="right")


def draw_reliability(path: Path, title: str, confidence: np.ndarray, right: np.ndarray) -> None:
    """Plot accuracy against confidence, in the bins of `calibration_error`."""
    bins = confidence_bins(torch.from_numpy(confidence)).numpy() - 1
    filled = np.unique(bins)
    counts = np.bincount(bins)[filled]
    accuracy, mean = (100 * np.bincount(bins, x)[filled] / counts for x in (right, confidence))
    width = 100 / CALIBRATION_BINS
    figure = Figure(figsize=(6, 7))
    top = figure.add_axes((0.13, 0.3, 0.82, 0.62))
    top.plot([0, 100], [0, 100], "--", color="grey", label="perfectly calibrated")
    top.plot(mean, accuracy, "o-", clip_on=False, label="a bin's mean confidence and accuracy")
    top.set(xlim=(0, 100), ylim=(0, 100), xticklabels=[], ylabel="accuracy (%)")
    top.legend(loc="lower center", bbox_to_anchor=(0.5, 0.99), ncols=2, fontsize=8, frameon=False)
    bottom = figure.add_axes((0.13, 0.08, 0.82, 0.18))
    bottom.bar(filled * width, 100 * counts / counts.sum(), width, align="edge", edgecolor="white")
    bottom.set(xlim=(0, 100), xlabel="confidence (%)", ylabel="images (%)")
    figure.suptitle(f"{title}: {counts.sum():,} images", y=0.99, fontsize=11, parse_math=False)
    _save(path, figure)


def draw_occlusion(path: Path, errors: Mapping[int, float], images: int) -> None:
    """`errors` are by the percentage of patches that were blanked."""
    figure = Figure(figsize=(6, 4.5))
    axes = figure.add_axes((0.12, 0.12, 0.84, 0.79))
    axes.plot(list(errors), list(errors.values()), "o-", clip_on=False)
    axes.set(xlabel="patches blanked (%)", xticks=list(errors))
    axes.set(ylabel="top-1 error (%)", ylim=(0, 100), title=f"occlusion: {images:,} images")
    axes.grid(alpha=0.3)
    _save(path, figure)


def _short_name(name: str, index: int) -> str:
    """Add the class's index if its name is cut, or if the font may lack its letters."""
    name = " ".join(name.encode(errors="replace").decode().split())
    if len(name) > NAME_WIDTH:
        return f"{name[: NAME_WIDTH - 7]}… ({index})"
    return name if name.isascii() else f"{name} ({index})"


def _save(path: Path, figure: Figure) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        save_figure(path, figure)
