"""The text lists that come with datasets: one record a line, in fields separated by white space."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from featmix.errors import FeatmixError


def read_lines(path: Path) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        raise FeatmixError(f"{path} is missing. Restore it from the dataset's archive.") from None
    except UnicodeDecodeError:
        raise FeatmixError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if not text.strip():
        raise FeatmixError(f"{path} is empty. Restore it from the dataset's archive.")
    return text.split("\n")


def words(text: str) -> str:
    """Normalise the spaces in a name, which an editor may have turned into tabs."""
    return " ".join(text.split())


def records(path: Path, /, **fields: Callable[[str], Any]) -> Iterator[tuple[str, list[Any]]]:
    """Yield each line's place, for messages, and its fields. The last field may hold spaces."""
    for number, line in enumerate(read_lines(path), start=1):
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        texts = line.strip().split(maxsplit=len(fields) - 1)
        try:
            yield place, [read(text) for read, text in zip(fields.values(), texts, strict=True)]
        except ValueError:
            form = " ".join(fields).upper()
            raise FeatmixError(f"{place}: expected `{form}`, found {line[:80]!r}.") from None


def read_table(path: Path, /, **fields: Callable[[str], Any]) -> dict[Any, Any]:
    """Return the last field by the first, in the file's order."""
    table = {}
    for place, values in records(path, **fields):
        key = values[0]
        if key in table:
            raise FeatmixError(f"{place}: {key} is listed twice. Remove one of the lines.")
        table[key] = values[-1]
    return table


def read_names(path: Path) -> list[str]:
    """Read one name from each line."""
    return list(read_table(path, name=words))
