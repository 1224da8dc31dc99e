"""Table files. They are read as YAML nodes, so that a label such as `no` or `0.10` stays as it was
typed, a repeated label is noticed, and every message has its line."""

import re
import shlex
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import yaml

from featmix.config.overrides import MAX_JOBS
from featmix.errors import FeatmixError, did_you_mean
from featmix.report.measures import MEDIAN
from featmix.report.published import STANDINGS, PublishedResult
from featmix.report.view import PARSERS, View
from featmix.yaml_files import read_nodes

MOST_CELLS = MOST_SEEDS = 1000
TABLE_KEYS = (
    *("title", "base", "seeds", "rows", "columns", *PARSERS, "sort"),
    *("baselines", "factors", "guess", "published", "notes"),
)
ROW_KEYS = ("overrides", "guess", "columns", "shared", "latex", "quoted")
COLUMN_KEYS = ("overrides", "latex")
SOURCE_KEYS = ("source", "standing", "statistic", "figures")
STATISTIC = re.compile(
    r"not stated|((?P<epoch>best|last) epoch"
    r"|(?P<median>median[ _]of[ _](the )?last[ _]10( epochs)?))"
    r"(, (one run|(?P<over>mean|best) of (?P<runs>[1-9]\d*)))?"
)


@dataclass(frozen=True)
class Row:
    overrides: list[str]
    columns: list[str]
    guess: str = ""  # the part of its recipe that no source gives
    shared: bool = False  # its cells may have the recipe of another cell
    latex: str = ""  # its label in LaTeX, unescaped
    quoted: bool = False  # it has only published results, and is never trained


@dataclass(frozen=True, kw_only=True)
class Spec:
    name: str
    title: str
    base: list[str]
    seeds: list[int]
    view: View
    rows: dict[str, Row]
    columns: dict[str, list[str]]  # a table without columns has one, named ""
    latex_columns: dict[str, str]
    baselines: list[str]
    factors: list[str]  # what the rows vary, and the columns
    guess: str
    notes: list[str]
    # By row and column. None if the table is no paper's, and so has no Published column.
    published: dict[tuple[str, str], list[PublishedResult]] | None

    def places(self) -> list[tuple[str, str]]:
        """The row and column of each cell that is trained."""
        rows = {label: row for label, row in self.rows.items() if not row.quoted}
        return [(label, column) for label, row in rows.items() for column in row.columns]

    def baseline_of(self, label: str) -> str:
        """The nearest baseline at or above a row, or else the first."""
        labels = list(self.rows)
        upwards = labels[labels.index(label) :: -1]
        return next((above for above in upwards if above in self.baselines), self.baselines[0])


def read_spec(path: Path, name: str) -> Spec:
    root = read_nodes(path)
    if root is None:
        raise FeatmixError(f"{path} is empty. A table needs `rows:`.")
    return _spec(root, name)


def _spec(root: yaml.Node, name: str) -> Spec:
    given = _mapping(root, "the table", TABLE_KEYS, required=["rows"])
    nodes = _mapping(given.get("columns"), "columns")
    parts = {label: _column(node) for label, node in nodes.items()}
    columns = {label: _overrides(part.get("overrides")) for label, part in parts.items()} or {
        "": []
    }
    view = _view(given)
    rows = {label: _row(node, columns) for label, node in _mapping(given["rows"], "rows").items()}
    if not 0 < len(rows) * len(columns) <= MOST_CELLS:
        _refuse(given["rows"], f"a table has from 1 to {MOST_CELLS:,} cells.")
    if not (trained := [label for label, row in rows.items() if not row.quoted]):
        _refuse(given["rows"], "a table needs a row that is not quoted.")
    published = _published(given["published"], rows, view) if "published" in given else None
    for label in rows.keys() - {*trained, *(row for row, _ in published or ())}:
        _refuse(given["rows"], f"{label} is quoted, so it needs a figure under `published:`.")
    factors = [_text(node) for node in _items(given.get("factors"))]
    if len(factors) > (2 if len(columns) > 1 else 1):
        _refuse(given["factors"], "factors names what the rows vary, and what the columns do.")
    seeds = _seeds(given["seeds"]) if "seeds" in given else [0, 1, 2]
    if (runs := len(seeds) * sum(len(row.columns) for row in rows.values())) > MAX_JOBS:
        _refuse(given["seeds"], f"this table has {runs:,} runs, and the limit is {MAX_JOBS:,}.")
    return Spec(
        name=name,
        title=_text(given.get("title")) or name,
        base=_overrides(given.get("base")),
        seeds=seeds,
        view=view,
        rows=rows,
        columns=columns,
        latex_columns={label: _latex(part.get("latex")) for label, part in parts.items()},
        baselines=_chosen(given.get("baselines"), trained, "a row that is trained") or trained[:1],
        factors=factors,
        guess=_guess(given.get("guess")),
        notes=[_text(node) for node in _items(given.get("notes"))],
        published=published,
    )


def _view(given: dict[str, yaml.Node]) -> View:
    if "baseline" in given and "baselines" in given:
        _refuse(given["baseline"], "baseline and baselines both choose the baseline. Keep one.")
    view = View(sort=_flag(given.get("sort"), "sort"))
    for name, parse in PARSERS.items():
        node = given.get(name)
        if isinstance(node, yaml.MappingNode) and name in ("where", "baseline"):
            _refuse(node, f"write {name} as on the command line, as in `{name}: aug=mixup`.")
        typed = [_text(item) for item in _items(node)]
        try:
            view = replace(view, **{name: parse(typed)}) if typed else view
            view.columns()
        except FeatmixError as error:
            rows = " To name a row, write `baselines:`." * (name == "baseline")
            _refuse(given[name], f"{error}{rows}")
    return view


def _column(node: yaml.Node) -> dict[str, yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return _mapping(node, "a column", COLUMN_KEYS)
    return {"overrides": node}


def _flag(node: yaml.Node | None, name: str) -> bool:
    value = yaml.SafeLoader.bool_values.get(_text(node).lower() or "false")
    if node is not None and value is None:
        _refuse(node, f"{name} is true or false.")
    return bool(value)


def _latex(node: yaml.Node | None) -> str:
    """Refuses what would silently move or lose a table's entries."""
    text = _text(node)
    if node is None:
        return text
    if getattr(node, "style", "") == '"' and not node.value.isprintable():
        _refuse(node, "in double quotes, YAML takes \\t or \\b for a sign. Use single quotes.")
    plain = re.sub(r"\\[^\\]", "", text.replace("\\\\", ""))
    if re.search(r"[%&\\]", plain) or plain.count("{") != plain.count("}") or plain.count("$") % 2:
        _refuse(node, "in this LaTeX, write \\% and \\&, and close each { and $.")
    return text


def _row(node: yaml.Node, columns: Collection[str]) -> Row:
    if not isinstance(node, yaml.MappingNode):
        return Row(_overrides(node), list(columns))
    given = _mapping(node, "a row", ROW_KEYS)
    is_quoted = _flag(given.get("quoted"), "quoted")
    if is_quoted and (unused := given.keys() & {"overrides", "guess", "shared"}):
        _refuse(node, f"a quoted row is never trained, so it has no `{min(unused)}:`.")
    only = _chosen(given.get("columns"), columns, "a column") or columns
    return Row(
        _overrides(given.get("overrides")),
        [column for column in columns if column in only],
        _guess(given.get("guess")),
        _flag(given.get("shared"), "shared"),
        _latex(given.get("latex")),
        is_quoted,
    )


def _overrides(node: yaml.Node | None) -> list[str]:
    """As on a command line. A space within a value, as in `aug=[cutmix, moex]`, does no harm."""
    overrides: list[str] = []
    for item in _items(node):
        if not isinstance(item, yaml.ScalarNode):
            _refuse(item, "write overrides as on the command line: aug=moex aug.moex.p=0.25.")
        text = _text(item).replace(" \\ ", " ")  # a shell's way to continue a line
        if re.search(r"\\\w", text):
            _refuse(item, "a backslash would be lost here. Write a path with /.")
        try:
            words = shlex.split(text)
        except ValueError as error:
            _refuse(item, f"cannot read these overrides: {str(error).lower()}.")
        for word in words:
            if overrides and overrides[-1].count("[") > overrides[-1].count("]"):
                overrides[-1] += word
            elif re.match(r"~.+|[^=]+=.", word):
                overrides.append(word)
            else:
                _refuse(item, f"{word} is not KEY=VALUE. Put no space around the =.")
            if overrides[-1].lstrip("+").startswith("seed="):
                _refuse(item, "all cells have the same seeds: write `seeds: [0, 1, 2]` at the top.")
    overrides = [override.removesuffix(",") for override in overrides]
    if node is not None:
        _refuse_repeats(node, overrides)
    return overrides


def _refuse_repeats(node: yaml.Node, overrides: list[str]) -> None:
    firsts: dict[str, str] = {}
    for line in overrides:
        key = line.partition("=")[0]
        if (first := firsts.setdefault(key, line)) != line:
            stack = " To stack methods, write aug=[cutmix,moex]." if key == "aug" else ""
            _refuse(node, f"{line} undoes {first}. Keep one.{stack}")


def _guess(node: yaml.Node | None) -> str:
    text = _text(node)
    return "" if text.lower() in ("none", "null", "~", "false", "no") else text


def _seeds(node: yaml.Node) -> list[int]:
    words = " ".join(map(_text, _items(node))).replace(",", " ").split()
    if not all(re.fullmatch(r"[0-9]{1,18}", word) for word in words):
        _refuse(
            node,
            f"seeds are whole numbers from 0, as in [0, 1, 2]; at most {MOST_SEEDS:,}.",
        )
    if len(words) == 1 and isinstance(node, yaml.ScalarNode):
        _refuse(node, "this could be a seed or a count. List them, as in `seeds: [0, 1, 2]`.")
    seeds = [int(word) for word in words]
    if not 0 < len(set(seeds)) == len(seeds) <= MOST_SEEDS:
        _refuse(node, f"list from 1 to {MOST_SEEDS:,} seeds, each once.")
    return seeds


def _published(
    node: yaml.Node, rows: dict[str, Row], view: View
) -> dict[tuple[str, str], list[PublishedResult]]:
    published: dict[tuple[str, str], list[PublishedResult]] = {}
    for entry in _items(node):
        given = _mapping(entry, "a source", (*SOURCE_KEYS, "metric"), required=SOURCE_KEYS)
        named = _chosen(given.get("metric"), view.metric, "listed in this table's `metric:`")
        metric = next(iter(replace(view, metric=named or view.metric, decimals=()).columns()))
        origin = _origin(given)
        for place, value in _results(given["figures"], rows):
            printed = _text(value).removesuffix("%").strip()
            if not re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", printed):
                _refuse(value, f"{printed!r} is not a number such as 16.45.")
            result = PublishedResult(printed=printed, metric=metric, **origin)
            published.setdefault(place, []).append(result)
    return published


def _origin(given: dict[str, yaml.Node]) -> dict[str, Any]:
    standing, statistic = _text(given["standing"]).lower(), _text(given["statistic"]).lower()
    if standing not in STANDINGS:
        _refuse(given["standing"], f"standing is one of {', '.join(STANDINGS)}.")
    if not (parts := STATISTIC.fullmatch(statistic)):
        _refuse(
            given["statistic"],
            "statistic is `best epoch`, `last epoch` or `median of last 10 epochs`, which "
            "`, one run`, `, mean of N` or `, best of N` may follow; or it is `not stated`.",
        )
    origin = {"source": _text(given["source"]), "standing": standing, "statistic": statistic}
    runs = {f"{parts['over']}_of": int(parts["runs"])} if parts["over"] else {}
    return {**origin, "epoch": MEDIAN if parts["median"] else parts["epoch"], **runs}


def _results(node: yaml.Node, rows: dict[str, Row]) -> Iterator[tuple[tuple[str, str], yaml.Node]]:
    for label, value in _mapping(node, "figures", rows).items():
        columns = rows[label].columns
        if len(columns) == 1 and isinstance(value, yaml.ScalarNode):
            yield (label, columns[0]), value
        else:
            for column, result in _mapping(value, f"{label}'s figures by column", columns).items():
                yield (label, column), result


def _mapping(
    node: yaml.Node | None, what: str, keys: Collection[str] = (), required: Collection[str] = ()
) -> dict[str, yaml.Node]:
    if node is None or (_is_blank(node) and not required):
        return {}
    if not isinstance(node, yaml.MappingNode):
        _refuse(node, f"write {what} as `NAME: VALUE` lines, without dashes.")
    entries = {}
    for key, value in node.value:
        name = " ".join(key.value.split()) if isinstance(key, yaml.ScalarNode) else ""
        if not name:
            _refuse(key, "this name is empty or begins with a bracket. Put it in quotes.")
        if name in entries:
            _refuse(key, f"{name} comes twice in {what}.")
        if keys and name not in keys:
            known = f"{did_you_mean(name, keys)} The keys are: {', '.join(keys)}."
            example = " Write settings as aug=moex, not aug: moex." * ("overrides" in keys)
            _refuse(key, f"{name} is not a key of {what}.{known}{example}")
        entries[name] = value
    for name in required:
        if name not in entries:
            _refuse(node, f"{what} needs `{name}:`.")
    return entries


def _chosen(node: yaml.Node | None, labels: Collection[str], what: str) -> list[str]:
    for item in _items(node):
        if _text(item) not in labels:
            _refuse(item, f"{_text(item)} is not {what}.{did_you_mean(_text(item), labels)}")
    return [_text(item) for item in _items(node)]


def _items(node: yaml.Node | None) -> list[yaml.Node]:
    """A list of one needs no brackets."""
    if node is None or _is_blank(node):
        return []
    return node.value if isinstance(node, yaml.SequenceNode) else [node]


def _text(node: yaml.Node | None) -> str:
    if node is None or _is_blank(node):
        return ""
    if not isinstance(node, yaml.ScalarNode):
        _refuse(node, "this must be text. If it is, put quotes around it.")
    return " ".join(node.value.split())


def _is_blank(node: yaml.Node) -> bool:
    return node.value == ""


def _refuse(node: yaml.Node, message: str) -> NoReturn:
    raise FeatmixError(f"{node.start_mark.name}, line {node.start_mark.line + 1}: {message}")
