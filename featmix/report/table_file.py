"""Finds and reads table files.

Every value is read as text, so that a label such as `no` or `0.10` stays as it was typed.
"""

import re
import shlex
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from featmix.config.overrides import MAX_JOBS
from featmix.errors import FeatmixError, did_you_mean
from featmix.report.measures import MEDIAN
from featmix.report.options import (
    TableOptions,
    Text,
    Texts,
    as_list,
    as_texts,
    first_problem,
    one_line,
)
from featmix.report.statistics import STANDINGS, PublishedResult
from featmix.report.table import Place
from featmix.yaml_files import read_settings

SUFFIXES = (".yaml", ".yml")
MAX_CELLS = MAX_SEEDS = 1000
STATISTIC = re.compile(
    r"not stated|((?P<epoch>best|last) epoch"
    r"|(?P<median>median[ _]of[ _](the )?last[ _]10( epochs)?))"
    r"(, (one run|(?P<over>mean|best) of (?P<runs>[1-9]\d*)))?"
)


def _split_overrides(value: Any) -> list[str]:
    """Split as a shell does. A space within a list, as in `aug=[cutmix, moex]`, does no harm."""
    words: list[str] = []
    for text in as_texts(value):
        if re.search(r"\\\w", text):
            raise ValueError("a backslash would be lost here. Write a path with /.")
        for word in shlex.split(text.replace(" \\ ", " ")):  # a shell's way to continue a line
            if words and words[-1].count("[") > words[-1].count("]"):
                words[-1] += word
            elif re.match(r"~.+|[^=]+=.", word):
                words.append(word)
            else:
                raise ValueError(f"{word} is not KEY=VALUE. Put no space around the =.")
    by_key: dict[str, str] = {}
    for override in (word.removesuffix(",") for word in words):
        key = override.partition("=")[0]
        if key.lstrip("+") == "seed":
            raise ValueError("all cells have the same seeds: write `seeds: [0, 1, 2]` at the top.")
        if (first := by_key.setdefault(key, override)) != override:
            stack = " To stack methods, write aug=[cutmix,moex]." if key == "aug" else ""
            raise ValueError(f"{override} undoes {first}. Keep one.{stack}")
    return list(by_key.values())


def _check_latex(text: str) -> str:
    """Refuse LaTeX that would silently move or lose a table's entries."""
    if not text.rstrip("\n").isprintable():
        raise ValueError("write it on one line in single quotes; in double quotes, \\t is a tab.")
    plain = re.sub(r"\\[^\\]", "", text.replace("\\\\", ""))
    if re.search(r"[%&\\]", plain) or plain.count("{") != plain.count("}") or plain.count("$") % 2:
        raise ValueError("in this LaTeX, write \\% and \\&, and close each { and $.")
    return one_line(text)


def _without_none(text: str) -> str:
    return "" if text.lower() in ("none", "null", "~", "false", "no") else text


def _by_label(value: Any) -> Any:
    """Labels are compared and shown without repeated spaces."""
    if not isinstance(value, dict):
        return value or {}
    entries = {one_line(label): entry for label, entry in value.items()}
    if "" in entries or len(entries) < len(value):
        raise ValueError("a label is empty, or comes twice.")
    return entries


def _check_known(names: Iterable[str], known: Collection[str], what: str) -> None:
    if unknown := [name for name in names if name not in known]:
        hint = f"{did_you_mean(unknown[0], known)} There are: {', '.join(known)}."
        raise ValueError(f"{unknown[0]} is not {what}.{hint}")


Overrides = Annotated[list[str], BeforeValidator(_split_overrides)]
Guess = Annotated[Text, AfterValidator(_without_none)]  # the part of a recipe that no source gives


class FileSection(BaseModel, frozen=True):
    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        """A row or a column may be written as its overrides alone."""
        keys = [name for name, field in cls.model_fields.items() if not field.exclude]
        if isinstance(given, dict):
            hint = ". Write settings as aug=moex, not aug: moex" if "overrides" in keys else ""
            _check_known(given, keys, f"a key{hint}")
        elif "overrides" in keys:
            return {"overrides": given}
        return given


class FileColumn(FileSection, frozen=True):
    overrides: Overrides = []
    latex: Annotated[str, AfterValidator(_check_latex)] = ""  # replaces the label, unescaped


class FileRow(FileColumn, frozen=True):
    columns: Texts = []  # none means all
    guess: Guess = ""
    weights: Literal["last", "ema"] = "last"
    shared: bool = False  # Its cells may have the recipe of another cell.
    quoted: bool = False  # It has only published results, and is never trained.

    @model_validator(mode="after")
    def _check_quoted(self) -> Self:
        unused = self.model_fields_set & {"overrides", "guess", "weights", "shared"}
        if self.quoted and unused:
            raise ValueError(f"a quoted row is never trained, so it has no `{min(unused)}:`.")
        return self


class FileSource(FileSection, frozen=True):
    source: Text
    standing: Text
    statistic: Text
    metric: Text = ""  # none means the table's first
    figures: Annotated[dict[str, Any], BeforeValidator(_by_label)]  # by row, and then by column

    @field_validator("standing")
    @classmethod
    def _check_standing(cls, standing: str) -> str:
        _check_known([standing.lower()], STANDINGS, "a standing")
        return standing.lower()

    @field_validator("statistic")
    @classmethod
    def _check_statistic(cls, statistic: str) -> str:
        if not STATISTIC.fullmatch(statistic.lower()):
            raise ValueError(
                "statistic is `best epoch`, `last epoch` or `median of last 10 epochs`, which "
                "`, one run`, `, mean of N` or `, best of N` may follow; or it is `not stated`."
            )
        return statistic.lower()

    def result(self, figure: Any, metric: str) -> PublishedResult:
        printed = str(figure).removesuffix("%").strip()
        if not re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", printed):
            raise ValueError(f"published.figures: {printed!r} is not a number such as 16.45.")
        parts = STATISTIC.fullmatch(self.statistic)
        assert parts
        return PublishedResult(
            printed=printed,
            metric=metric,
            source=self.source,
            standing=self.standing,
            statistic=self.statistic,
            epoch=MEDIAN if parts["median"] else parts["epoch"],
            mean_of=int(parts["runs"]) if parts["over"] == "mean" else 1,
            best_of=int(parts["runs"]) if parts["over"] == "best" else 1,
        )


class TableFile(FileSection, TableOptions, frozen=True):
    """A table's file. docs/guides/tables.md describes the keys."""

    name: str = Field(default="", exclude=True)
    title: Text = ""
    base: Overrides = []
    # The keys that the command must set. No override marks such a table as reduced.
    needs: Texts = []
    seeds: list[int] = [0, 1, 2]
    rows: Annotated[dict[str, FileRow], BeforeValidator(_by_label)]
    columns: Annotated[dict[str, FileColumn], BeforeValidator(_by_label)] = {}
    baselines: Texts = []
    factors: Texts = []  # what the rows vary, and what the columns vary
    guess: Guess = ""
    notes: Texts = []
    published: Annotated[list[FileSource], BeforeValidator(as_list)] = []

    @field_validator("seeds", mode="before")
    @classmethod
    def _parse_seeds(cls, value: Any) -> list[int]:
        words = " ".join(map(str, as_list(value))).replace(",", " ").split()
        if not all(re.fullmatch(r"[0-9]{1,18}", word) for word in words):
            raise ValueError(f"list at most {MAX_SEEDS:,} whole numbers from 0, as in [0, 1, 2].")
        if len(words) == 1 and isinstance(value, str):
            raise ValueError("this could be a seed or a count. List them, as in [0, 1, 2].")
        seeds = list(map(int, words))
        if not 0 < len(set(seeds)) == len(seeds) <= MAX_SEEDS:
            raise ValueError(f"list from 1 to {MAX_SEEDS:,} seeds, each once.")
        return seeds

    @field_validator("baseline", mode="before")
    @classmethod
    def _check_not_a_row(cls, value: Any) -> Any:
        if any("=" not in text for text in as_texts(value)):
            raise ValueError("this is not KEY=VALUE. To name a row, write `baselines:`.")
        return value

    @model_validator(mode="after")
    def _check_whole(self) -> Self:
        trained = [label for label, row in self.rows.items() if not row.quoted]
        if not 0 < len(self.rows) * len(self.column_labels) <= MAX_CELLS:
            raise ValueError(f"rows: a table has from 1 to {MAX_CELLS:,} cells.")
        if not trained:
            raise ValueError("rows: a table needs a row that is not quoted.")
        if (runs := len(self.seeds) * len(self.places())) > MAX_JOBS:
            raise ValueError(f"seeds: the table has {runs:,} runs, and the limit is {MAX_JOBS:,}.")
        if len(self.factors) > (2 if len(self.columns) > 1 else 1):
            raise ValueError("factors names what the rows vary, and what the columns do.")
        if self.baseline and self.baselines:
            raise ValueError("baseline and baselines both choose the baseline. Keep one.")
        _check_known(self.baselines, trained, "a row that is trained, as `baselines:` needs")
        for label, row in self.rows.items():
            _check_known(row.columns, self.columns, f"a column, as rows.{label}.columns needs")
        self.measures()
        # The results are worked out now, before a typed --metric can replace the file's.
        if bare := self.rows.keys() - {*trained, *(row for row, _ in self.published_results)}:
            raise ValueError(f"{min(bare)} is quoted, so it needs a figure under `published:`.")
        return self

    @property
    def column_labels(self) -> list[str]:
        return list(self.columns) or [""]

    def columns_of(self, row: str) -> list[str]:
        only = self.rows[row].columns
        return [column for column in self.column_labels if not only or column in only]

    def places(self) -> list[Place]:
        """Return the row and column of each cell that is trained."""
        trained = (label for label, row in self.rows.items() if not row.quoted)
        return [(row, column) for row in trained for column in self.columns_of(row)]

    def baseline_of(self, row: str) -> str:
        """Return the nearest baseline at or above a row, or else the first baseline."""
        labels = list(self.rows)
        baselines = self.baselines or [next(r for r in labels if not self.rows[r].quoted)]
        upwards = labels[labels.index(row) :: -1]
        return next((above for above in upwards if above in baselines), baselines[0])

    @cached_property
    def published_results(self) -> dict[Place, list[PublishedResult]]:
        results: dict[Place, list[PublishedResult]] = {}
        for source in self.published:
            named = as_list(source.metric)
            _check_known(named, self.metric, "listed in this table's `metric:`")
            alone = TableOptions(metric=(named or self.metric)[:1], split=self.split)
            for place, figure in self._figures(source):
                result = source.result(figure, next(iter(alone.measures())))
                results.setdefault(place, []).append(result)
        return results

    def _figures(self, source: FileSource) -> Iterator[tuple[Place, Any]]:
        _check_known(source.figures, self.rows, "a row, as published.figures needs")
        for row, figures in source.figures.items():
            columns = self.columns_of(row)
            if len(columns) == 1 and isinstance(figures, str):
                figures = {columns[0]: figures}
            elif not isinstance(figures := _by_label(figures), dict):
                raise ValueError(f"published.figures.{row}: write `COLUMN: FIGURE` lines.")
            _check_known(figures, columns, f"a column, as published.figures.{row} needs")
            yield from (((row, column), figure) for column, figure in figures.items())


def read_table_file(path: Path, name: str) -> TableFile:
    if (root := read_settings(path)) is None:
        raise FeatmixError(f"{path} is empty. A table needs `rows:`.")
    try:
        file = TableFile.model_validate(yaml.BaseLoader("").construct_document(root))
    except yaml.constructor.ConstructorError:
        raise FeatmixError(f"{path}: a label begins with a bracket. Put it in quotes.") from None
    except ValidationError as error:
        raise FeatmixError(f"{path}: {first_problem(error)}") from None
    return file.model_copy(update={"name": name, "title": file.title or name})


def table_paths(config_dirs: Sequence[Path]) -> dict[str, Path]:
    """A table's name is its path below a config folder's table/, without the suffix."""
    paths: dict[str, Path] = {}
    for folder in config_dirs:
        if not folder.is_dir():
            raise FeatmixError(f"--config-dir {folder} is not a folder.")
        for path in sorted((folder / "table").rglob("*")):
            name = path.relative_to(folder / "table").with_suffix("").as_posix()
            if path.suffix.lower() not in SUFFIXES or "/." in f"/{name}":
                continue
            if not paths.setdefault(name, path).samefile(path):
                raise FeatmixError(f"{paths[name]} and {path} are both {name}. Rename yours.")
    return paths


def find_table_file(name: str, config_dirs: Sequence[Path]) -> TableFile:
    """`name` may also be the path of a file."""
    paths, path = table_paths(config_dirs), Path(name).expanduser()
    if path.suffix.lower() in SUFFIXES:
        if path.is_file():
            return read_table_file(path, path.stem)
        name = name.removesuffix(path.suffix)
    if name not in paths:
        raise FeatmixError(
            f"There is no table {name}.{did_you_mean(name, paths)} `featmix reproduce` lists "
            "them. Your own goes in FOLDER/table/NAME.yaml, with --config-dir FOLDER."
        )
    return read_table_file(paths[name], name)
