"""metrics.jsonl: one line a step. An epoch's last step also carries the epoch's metrics."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

Row = dict[str, float]


def append_rows(path: Path, rows: Iterable[Row]) -> None:
    """The rows are on the disk when this returns, so a checkpoint never runs ahead of them."""
    with path.open("a") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
        file.flush()
        os.fsync(file.fileno())


def rewind(path: Path, last_step: int) -> list[Row]:
    """Cut off the steps that a resumed run takes again, and return those that stay."""
    rows = []
    size = 0
    with path.open("a+b") as file:
        file.seek(0)
        for line in file:
            try:
                row = json.loads(line)
            except ValueError:  # a line that a kill cut short
                break
            if row["step"] > last_step:
                break
            rows.append(row)
            size += len(line)
        file.truncate(size)
    return rows
