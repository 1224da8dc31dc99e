"""Writes a task's predictions for new files as CSV."""

import csv
import gzip
import inspect
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from featmix.augment.augmented import Augmented
from featmix.console import complain
from featmix.errors import FeatmixError
from featmix.files import writing_outputs
from featmix.training.runtime import explaining_out_of_memory
from featmix.training.task import Task

# A spreadsheet would compute a cell that begins like this, unless it is a signed number.
FORMULA = re.compile(r"(?![+-]\d+(\.\d+)?\Z)[=+\-@\t\r]")


def write_predictions(
    task: Task, net: Augmented, paths: list[Path], out: Path, top: int = 1
) -> tuple[int, int]:
    """Return the numbers of rows and of failed inputs. Each failure is named on standard error."""
    runtime, written, failed = task.context.runtime, 0, 0
    options = {"top": top} if top > 1 else {}
    if options and "top" not in inspect.signature(task.predict).parameters:
        raise FeatmixError(f"task={task.context.config.task.name} does not support --top.")

    def successes() -> Iterator[Mapping[str, Any]]:
        nonlocal written, failed
        for row in task.predict(net, paths, **options):
            if isinstance(row, FeatmixError):
                failed += 1
                complain(f"Left out {getattr(row, 'summary', '') or row}")
            else:
                written += 1
                yield row

    remedy = "Lower train.batch_size, or set runtime.device=cpu."
    with (
        runtime.configured(),
        explaining_out_of_memory("while predicting", remedy),
        torch.no_grad(),
        runtime.autocast(),
    ):
        rows = successes()
        if (first := next(rows, None)) is None:
            raise FeatmixError(f"There is nothing to predict, so {out} was not written.")
        cells = ([as_text(row[column]) for column in first] for row in chain([first], rows))
        try:
            with writing_outputs(out.parent) as scratch:
                write_csv(scratch / out.name, list(map(as_text, first)), cells)
        except (PermissionError, FileExistsError, NotADirectoryError) as error:
            raise FeatmixError(
                f"Cannot write {out}: {error.strerror}. Give another --out."
            ) from error
    return written, failed


def as_text(value: Any, is_path: bool = False) -> Any:
    """Keep a spreadsheet from computing a cell. A path still leads to its file."""
    if isinstance(value, Path | str) and FORMULA.match(str(value)):
        return f"./{value}" if is_path or isinstance(value, Path) else f"'{value}"
    return value


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Compress the file if its name ends in .gz."""
    # A file's name may not be UTF-8.
    text: dict[str, Any] = {"encoding": "utf-8", "errors": "surrogateescape", "newline": ""}
    is_packed = path.suffix == ".gz"
    with gzip.open(path, "wt", 4, **text) if is_packed else path.open("w", **text) as file:
        csv.writer(file).writerows(chain([header], rows))
