"""A table's plots, as SVG and as PDF."""

import io
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from featmix.report.labels import rounded, unique_slug
from featmix.report.layout import DASH, printable
from featmix.report.measures import STATISTICS, Measure, find_measure
from featmix.report.recipes import value_order
from featmix.report.table import Ablation, Cell, Table
from featmix.settings import as_typed

# More than these cannot be told apart; the table itself always has every row.
MAX_CURVES, MAX_DIFFERENCES, MAX_ABLATIONS, MAX_TICKS, MAX_NUMBERS = 14, 30, 6, 20, 150
MAX_MEASURES, MAX_SEARCHED = 3, 8
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7b5aa6")
STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "featmix",
    "pdf.fonttype": 42,  # TrueType: conferences refuse Type 3
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


class Plot(NamedTuple):
    file: str  # the PDF's name
    caption: str
    svg: bytes
    pdf: bytes


class Drawing(NamedTuple):
    kind: str
    title: str
    caption: str
    figure: Figure


def draw_plots(table: Table) -> list[Plot]:
    taken: set[str] = set()
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        # The browser draws the SVG's text, with fonts that matplotlib lacks.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        return [
            _saved(
                drawing, table.prefix + unique_slug(f"{drawing.kind} {of} {drawing.title}", taken)
            )
            for of, drawing in drawings(table)
        ]


def drawings(table: Table) -> Iterator[tuple[str, Drawing]]:
    """Yield each drawing after the name of the metric that it shows."""
    measures = table.measures[:MAX_MEASURES]
    for measure in measures:
        name = f"{measure.split} {measure.name}"
        if table.spec.searched:
            yield name, _search(table.cells, table.spec.searched, measure)
        for ablation in table.spec.ablations[:MAX_ABLATIONS]:
            cells = {levels: table.cell_at[place] for levels, place in ablation.places.items()}
            if any(cell.by_seed(measure) for cell in cells.values()):
                draw = _line if len(ablation.factors) == 1 else _heat_map
                yield name, draw(ablation, cells, measure)
        if compared := [cell for cell in table.cells if cell.difference(measure)]:
            yield name, _differences(compared, measure)
    scored = {m.name: m for m in reversed(measures) if m.split in ("test", "val")}
    for name in [*reversed(scored)] or [run.metric.name for run in table.runs[:1] if measures]:
        for column, own in table.columns.items():
            if drawn := [cell for cell in own if cell.runs and cell.runs[0].history]:
                yield name, _curves(column, drawn, name, scored.get(name, measures[0]))


def _line(ablation: Ablation, at: dict[tuple[str, ...], Cell], measure: Measure) -> Drawing:
    axes, cells = _axes(6.4, 3.6), list(at.values())
    mean, std = np.array([_spread(cell, measure) for cell in cells]).T
    axes.plot(mean, "o-", color=COLOURS[0])
    axes.fill_between(range(len(cells)), mean - std, mean + std, alpha=0.2, linewidth=0)
    for x, cell in enumerate(cells):
        values = list(cell.by_seed(measure).values())
        axes.plot([x] * len(values), values, ".", color=COLOURS[0], ms=3)
    baseline = cells[0].baseline
    is_shared = all(cell.baseline is baseline and cell != baseline for cell in cells)
    if baseline and is_shared and (level := baseline.mean(measure)) is not None:
        line = axes.axhline(level, color="black", linestyle="--", linewidth=1)
        axes.legend(
            [line], [_wrapped(baseline.spec.short)], loc="lower right", bbox_to_anchor=(1, 1)
        )
    _ticks(axes, [level for (level,) in at])
    axes.set(xlabel=printable(ablation.factors[0]), ylabel=printable(measure.title))
    caption = "the mean, a band of one standard deviation, and a dot for each seed."
    return Drawing("line", ablation.title, f"{_when(measure)}: {caption}", _figure(axes))


def _heat_map(ablation: Ablation, at: dict[tuple[str, ...], Cell], measure: Measure) -> Drawing:
    rows, columns = _in_order(ablation, 0), _in_order(ablation, 1)
    means = np.full((len(rows), len(columns)), np.nan)
    for (row, column), cell in at.items():
        means[rows.index(row), columns.index(column)] = _spread(cell, measure)[0]
    axes = _axes(min(3.4 + 0.75 * len(columns), 10), min(1.4 + 0.45 * len(rows), 7))
    colours = "viridis_r" if measure.direction == "min" else "viridis"
    # A mesh stays sharp in a PDF, where some viewers blur an image.
    edges = (np.arange(len(levels) + 1) - 0.5 for levels in (columns, rows))
    mesh = axes.pcolormesh(*edges, means, cmap=colours)
    axes.invert_yaxis()
    axes.figure.colorbar(mesh, label=textwrap.fill(printable(measure.title), 12 + 6 * len(rows)))
    for (row, column), cell in at.items() if means.size <= MAX_NUMBERS else ():
        y, x = rows.index(row), columns.index(column)
        has_value = not np.isnan(mean := means[y, x])
        dark = has_value and sum(mesh.cmap(mesh.norm(mean))[:3]) < 1.3
        text = f"{mean:.{measure.decimals}f}" if has_value else DASH if cell.runs else "not run"
        axes.text(x, y, text, ha="center", va="center", color="white" if dark else "black")
    _ticks(axes, columns)
    every = -(-len(rows) // MAX_TICKS)
    axes.set_yticks(range(0, len(rows), every), map(_wrapped, rows[::every]))
    axes.set(ylabel=printable(ablation.factors[0]), xlabel=printable(ablation.factors[1]))
    caption = f"{_when(measure)}, mean over seeds."
    if measure.direction:
        caption += " Brighter is better."
    return Drawing("heat_map", ablation.title, caption, _figure(axes))


def _search(cells: Sequence[Cell], keys: Sequence[str], measure: Measure) -> Drawing:
    """Draw a panel for each searched setting, with a dot for each row."""
    means = {cell: mean for cell in cells if (mean := cell.mean(measure)) is not None}
    best = min(means, key=lambda cell: measure.rank(means[cell]))
    keys = [key for key in keys if len({c.spec.settings.get(key) for c in means}) > 1] or keys
    across = min(len(keys := keys[:MAX_SEARCHED]), 4)
    down = -(-len(keys) // across)
    figure = Figure(figsize=(1.2 + 2.4 * across, 2.8 * down), layout="constrained")
    panels = figure.subplots(down, across, sharey=True, squeeze=False)
    for axes, key in zip(panels.flat, keys, strict=False):
        levels = {cell: cell.spec.settings[key] for cell in means if key in cell.spec.settings}
        distinct = sorted(set(levels.values()), key=value_order)
        if len(distinct) < 3 or not all(type(level) in (int, float) for level in distinct):
            levels = {cell: distinct.index(level) for cell, level in levels.items()}
            _ticks(axes, list(map(as_typed, rounded(distinct))) or [""], room=25)
        elif 0 < 30 * distinct[0] < distinct[-1]:
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_formatter("")
        axes.plot(list(levels.values()), [means[c] for c in levels], "o", color=COLOURS[0], ms=4)
        if best in levels and measure.direction:
            axes.plot(levels[best], means[best], "*", color=COLOURS[1], ms=13)
        axes.set_xlabel(_wrapped(key))
    for axes in panels.flat[len(keys) :]:
        axes.remove()
    for axes in panels[:, 0]:
        axes.set_ylabel(_wrapped(measure.title, 36))
    caption = f"{_when(measure)}: a dot for each row's mean"
    caption += ", and a star for the best." if measure.direction else "."
    return Drawing("search", "", caption, figure)


def _differences(cells: Sequence[Cell], measure: Measure) -> Drawing:
    shown, selection = _best(cells, MAX_DIFFERENCES, measure)
    labels = [_wrapped(cell.spec.label, 60) for cell in shown]
    lines = max(label.count("\n") for label in labels) + 1
    axes = _axes(8, 0.9 + len(shown) * (0.08 + 0.13 * lines))
    found = [difference for cell in shown if (difference := cell.difference(measure))]
    low, high = np.array([one.interval or [one.mean] * 2 for one in found]).T
    axes.hlines(range(len(found)), low, high, color=COLOURS[0])
    axes.plot([one.mean for one in found], range(len(found)), "o", color=COLOURS[0])
    axes.axvline(0, color="black", linewidth=1)
    axes.set_yticks(range(len(shown)), labels)
    axes.set(xlabel=printable(f"Δ {measure.title}"), ylim=(len(shown) - 0.5, -0.5))
    caption = f"{_when(measure)}: the difference from the baseline, with its 95 % interval."
    return Drawing("differences", "", caption + selection, _figure(axes))


def _curves(column: str, cells: Sequence[Cell], name: str, ranked_by: Measure) -> Drawing:
    """Draw a panel each for the training loss and for the metric on validation and on test."""
    shown, selection = _best(cells, MAX_CURVES, ranked_by)
    runs = [run for cell in shown for run in cell.runs]
    found = (find_measure(asked, runs) for asked in ("train/loss", f"val/{name}", f"test/{name}"))
    measures = [measure for measure in found if measure] or [ranked_by]
    labels = [_wrapped(cell.spec.short, 56) for cell in shown]
    width = 2 + 2.6 * len(measures)
    longest = max(len(line) for label in labels for line in label.split("\n"))
    across = max(1, min(len(shown), int(width / (0.6 + 0.066 * longest))))
    lines = -(-len(shown) // across) * max(label.count("\n") + 1 for label in labels)
    figure = Figure(figsize=(width, 3.1 + 0.17 * lines), layout="constrained")
    styles: list[dict[str, Any]] = [
        {"color": COLOURS[number % len(COLOURS)], "ls": "-" if number < len(COLOURS) else "--"}
        for number in range(len(shown))
    ]
    for axes, measure in zip(
        figure.subplots(1, len(measures), squeeze=False)[0], measures, strict=True
    ):
        late: list[float] = []
        for cell, style in zip(shown, styles, strict=True):
            epochs, values = _common_epochs(cell, measure)
            if values.size:
                marker = "o" if len(epochs) < 4 else ""
                axes.plot(epochs, values.mean(0), marker=marker, lw=1.1, **style)
                late += [(end := values[:, len(epochs) // 4 :]).min(), end.max()]
            if values.size and len(values) > 1:
                band = values.min(0), values.max(0)
                axes.fill_between(epochs, *band, color=style["color"], alpha=0.12, lw=0)
        if late and (room := 0.1 * np.ptp(late)):
            # The first epochs are far worse, and would flatten all that follows.
            axes.set_ylim(min(late) - room, max(late) + room)
        axes.xaxis.get_major_locator().set_params(integer=True, nbins=5)
        axes.set(xlabel="epoch", ylabel=_wrapped(measure.title, 40))
    handles = [Line2D([], [], **style) for style in styles]
    figure.legend(handles, labels, loc="outside lower center", ncols=across, fontsize=8)
    caption = "Learning curves: the mean and range over seeds, scaled to the last three quarters."
    return Drawing("curves", column, caption + selection, figure)


def _common_epochs(cell: Cell, measure: Measure) -> tuple[np.ndarray, np.ndarray]:
    """Return the epochs that every seed has, and the values in them: (seeds, epochs)."""
    curves = [cell.shown(measure).curve(run) for run in cell.runs]
    common = reduce(np.intersect1d, (epochs for epochs, _ in curves))
    return common, np.array([values[np.isin(epochs, common)] for epochs, values in curves])


def _best(cells: Sequence[Cell], most: int, measure: Measure) -> tuple[list[Cell], str]:
    """Return the best cells and their baseline in the table's order, and a sentence on that."""
    if len(cells) <= most:
        return list(cells), ""
    baselines = [cell for cell in cells if cell.spec.is_baseline]
    kept = baselines if len(baselines) == 1 else []
    ranked = sorted(
        (c for c in cells if c not in kept), key=lambda c: measure.rank(c.mean(measure))
    )
    chosen = {*kept, *ranked[: most - len(kept)]}
    which = "the best" if measure.direction else "the lowest"
    if kept:
        which = f"the baseline and {which}"
    sentence = f" Shown: {which} {most - len(kept)} of {len(ranked)} rows, by {measure.title}."
    return [cell for cell in cells if cell in chosen], sentence


def _in_order(ablation: Ablation, factor: int) -> list[str]:
    """Sort numbers by size, even where the grid has gaps. Other levels keep their order."""
    levels = list(dict.fromkeys(place[factor] for place in ablation.places))
    try:
        return sorted(levels, key=float)
    except ValueError:
        return levels


def _spread(cell: Cell, measure: Measure) -> tuple[float, float]:
    summary = cell.summary(measure)
    return (summary.mean, summary.std or 0.0) if summary else (np.nan, np.nan)


def _when(measure: Measure) -> str:
    return STATISTICS[measure.statistic] if measure.has_epochs else f"Score on {measure.split}"


def _axes(width: float, height: float) -> Axes:
    return Figure(figsize=(width, height), layout="constrained").add_subplot()


def _figure(axes: Axes) -> Figure:
    assert isinstance(axes.figure, Figure)
    return axes.figure


def _ticks(axes: Axes, labels: list[str], room: int = 70) -> None:
    every = -(-len(labels) // MAX_TICKS)
    shown = [_wrapped(label) for label in labels[::every]]
    crowded = len(shown) * max(map(len, shown)) > room
    slant: dict[str, Any] = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks(range(0, len(labels), every), shown, **(slant if crowded else {}))
    axes.set_xlim(-0.5, len(labels) - 0.5)


def _wrapped(label: str, width: int = 30) -> str:
    return textwrap.fill(printable(label), width, max_lines=3, placeholder=" …")


def _saved(drawing: Drawing, name: str) -> Plot:
    """The files have no dates, so that the same runs give the same files."""
    _, title, caption, figure = drawing
    svg, pdf = io.BytesIO(), io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    figure.set_layout_engine(None)  # Laying it out again would double the time.
    figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    caption = printable(f"{title}. {caption}" if title else caption)
    return Plot(f"{name}.pdf", caption, svg.getvalue(), pdf.getvalue())
