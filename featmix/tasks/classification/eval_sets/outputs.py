"""The files beside a classifier's scores: predictions, errors by class, and two plots."""

import csv
import gzip
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from featmix.data.samples import SampleSet
from featmix.inference.predict import FORMULA


class Predictions(NamedTuple):
    samples: SampleSet
    predicted: np.ndarray  # (N,) classes
    confidence: np.ndarray  # (N,) the probability of that class


def write_outputs(
    folder: Path,
    title: str,
    classes: list[str],
    parts: Mapping[Any, Predictions],
    columns: Sequence[str] = (),
    pooled: Iterable[Any] | None = None,
) -> None:
    """A part's key is its tuple of values for `columns`. All but the file of predictions show the
    `pooled` parts, by default every one."""
    from featmix.tasks.classification.eval_sets import plots  # matplotlib is slow to import

    names = [f"'{name}" if FORMULA.match(name) else name for name in classes]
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
    plots.draw_confusion(folder / "confusion.png", title, pairs, classes)
    plots.draw_reliability(folder / "reliability.png", title, confidence, predicted == labels)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    # A file's name may not be UTF-8.
    text: dict[str, Any] = {"encoding": "utf-8", "errors": "surrogateescape", "newline": ""}
    with (
        gzip.open(path, "wt", 4, **text) if path.suffix == ".gz" else path.open("w", **text) as file
    ):
        table = csv.writer(file)
        table.writerow(header)
        table.writerows(rows)


def _image_rows(part: Predictions, names: list[str]) -> Iterator[list[Any]]:
    columns = (part.samples.labels, part.predicted, part.confidence.round(6))
    for index, (label, taken, p) in enumerate(zip(*(c.tolist() for c in columns), strict=True)):
        file = part.samples.name(index)
        file = f"./{file}" if FORMULA.match(file) else file  # still its path
        yield [file, names[label], names[taken], p, int(label == taken)]


def _class_rows(pairs: Counter[tuple[int, int]], names: list[str]) -> Iterator[list[Any]]:
    """For the classes that have images."""
    images: Counter[int] = Counter()
    rivals: dict[int, str] = {}
    for (label, taken), count in sorted(pairs.items(), key=lambda pair: (-pair[1], pair[0])):
        images[label] += count
        if taken != label:
            rivals.setdefault(label, names[taken])
    for label, count in sorted(images.items()):
        errors = count - pairs[label, label]
        yield [label, names[label], count, errors, 100 * errors / count, rivals.get(label, "")]
