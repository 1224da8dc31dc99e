"""A task's predictions for new files, as CSV."""

import csv
import io
import re
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch

from featmix.console import complain
from featmix.errors import FeatmixError
from featmix.files import writing_outputs
from featmix.inference.load import Trained
from featmix.training.runtime import explaining_out_of_memory

# What a spreadsheet would compute. A signed number it only shows.
FORMULA = re.compile(r"(?![+-]\d+(\.\d+)?\Z)[=+\-@\t\r]")


class Written(NamedTuple):
    rows: int
    failures: int


def write_predictions(trained: Trained, paths: list[Path], out: Path) -> Written:
    """Names each input that fails on standard error, and goes on. Without a row, writes nothing."""
    runtime, failures = trained.task.context.runtime, []

    def successes() -> Iterator[Mapping[str, Any]]:
        for row in trained.task.predict(trained.net, paths):
            if isinstance(row, FeatmixError):
                failures.append(getattr(row, "summary", "") or str(row))
                complain(f"Left out {failures[-1]}")
            else:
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
        count = _write(out, list(first), chain([first], rows))
    return Written(count, len(failures))


def _write(out: Path, columns: list[str], rows: Iterator[Mapping[str, Any]]) -> int:
    count = 0
    try:
        with writing_outputs(out.parent) as scratch, (scratch / out.name).open("wb") as file:
            file.write(_line(columns))
            for row in rows:
                file.write(_line([row[column] for column in columns]))
                count += 1
    except (PermissionError, FileExistsError, NotADirectoryError) as error:
        raise FeatmixError(f"Cannot write {out}: {error.strerror}. Give another --out.") from error
    return count


def _line(values: list[Any]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerow(map(_no_formula, values))
    return text.getvalue().encode(errors="surrogateescape")  # a file's name may not be UTF-8


def _no_formula(value: Any) -> Any:
    """A path still leads to its file. A spreadsheet takes what follows an apostrophe as text."""
    if isinstance(value, Path | str) and FORMULA.match(str(value)):
        return f"./{value}" if isinstance(value, Path) else f"'{value}"
    return value
