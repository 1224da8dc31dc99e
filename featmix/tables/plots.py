"""A table's plots, as SVG."""

import io
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from featmix.tables.layout import metric_in_words, printable
from featmix.tables.results import Metric
from featmix.tables.table import Ablation, Cell, Table

# More than these cannot be told apart; the table itself always has every row.
MOST_CURVES, MOST_DIFFERENCES, MOST_ABLATIONS, MOST_TICKS, MOST_NUMBERS = 14, 30, 6, 20, 150
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7b5aa6")
STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "featmix",
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


class Plot(NamedTuple):
    caption: str
    svg: bytes


def plots(table: Table) -> list[Plot]:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        # The browser draws the text, with fonts that matplotlib lacks.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        return list(_plots(table, table.metric)) if table.metric else []


def _plots(table: Table, metric: Metric) -> Iterator[Plot]:
    for ablation in table.ablations[:MOST_ABLATIONS]:
        if any(cell.runs for cell in ablation.cells.values()):
            yield (_line if len(ablation.factors) == 1 else _heat_map)(ablation, metric)
    if compared := [cell for cell in table.cells if cell.difference()]:
        yield _differences(compared, metric)
    for column, cells in table.by_column().items():
        if drawn := [cell for cell in cells if cell.runs and cell.runs[0].curve]:
            yield _curves(column, drawn, metric)


def _line(ablation: Ablation, metric: Metric) -> Plot:
    axes, cells = _axes(6.4, 3.6), list(ablation.cells.values())
    mean, std = np.array([_spread(cell) for cell in cells]).T
    axes.plot(mean, "o-", color=COLOURS[0])
    axes.fill_between(range(len(cells)), mean - std, mean + std, alpha=0.2, linewidth=0)
    for x, cell in enumerate(cells):
        axes.plot([x] * len(cell.runs), list(cell.by_seed().values()), ".", color=COLOURS[0], ms=3)
    baseline = cells[0].baseline
    if baseline and baseline.runs and all(c.baseline is baseline and c != baseline for c in cells):
        line = axes.axhline(_spread(baseline)[0], color="black", linestyle="--", linewidth=1)
        axes.legend([line], [_wrapped(baseline.row)], loc="lower right", bbox_to_anchor=(1, 1))
    _ticks(axes, [level for (level,) in ablation.cells])
    axes.set(xlabel=printable(ablation.factors[0]), ylabel=metric_in_words(metric.name))
    caption = "Last epoch: the mean, a band of one standard deviation, and a dot for each seed."
    return _plot(axes, ablation.title, caption)


def _heat_map(ablation: Ablation, metric: Metric) -> Plot:
    rows, columns = _in_order(ablation, 0), _in_order(ablation, 1)
    means = np.full((len(rows), len(columns)), np.nan)
    for (row, column), cell in ablation.cells.items():
        means[rows.index(row), columns.index(column)] = _spread(cell)[0]
    axes = _axes(min(3.4 + 0.75 * len(columns), 10), min(1.4 + 0.45 * len(rows), 7))
    colours = "viridis_r" if metric.direction == "min" else "viridis"
    image = axes.imshow(means, cmap=colours, aspect="auto", interpolation="none")
    axes.figure.colorbar(image, label=metric_in_words(metric.name))
    for (row, column), cell in ablation.cells.items() if means.size <= MOST_NUMBERS else ():
        y, x = rows.index(row), columns.index(column)
        dark = cell.runs and sum(image.cmap(image.norm(means[y, x]))[:3]) < 1.3
        text = f"{means[y, x]:.2f}" if cell.runs else "not run"
        axes.text(x, y, text, ha="center", va="center", color="white" if dark else "black")
    _ticks(axes, columns)
    every = -(-len(rows) // MOST_TICKS)
    axes.set_yticks(range(0, len(rows), every), map(_wrapped, rows[::every]))
    axes.set(ylabel=printable(ablation.factors[0]), xlabel=printable(ablation.factors[1]))
    return _plot(axes, ablation.title, "Last epoch, mean over seeds. Brighter is better.")


def _differences(cells: Sequence[Cell], metric: Metric) -> Plot:
    shown, selection = _best(cells, MOST_DIFFERENCES, metric)
    labels = [_wrapped(cell.label, 60) for cell in shown]
    lines = max(label.count("\n") for label in labels) + 1
    axes = _axes(8, 0.9 + len(shown) * (0.12 + 0.15 * lines))
    for y, cell in enumerate(shown):
        difference = cell.difference()
        assert difference is not None
        axes.plot(difference.interval or [difference.mean] * 2, [y, y], color=COLOURS[0])
        axes.plot(difference.mean, y, "o", color=COLOURS[0])
    axes.axvline(0, color="black", linewidth=1)
    axes.set_yticks(range(len(shown)), labels)
    axes.set(xlabel=f"Δ {metric_in_words(metric.name)}", ylim=(len(shown) - 0.5, -0.5))
    caption = "Difference from the baseline in the last epoch, with its 95 % interval."
    return _plot(axes, "", caption + selection)


def _curves(column: str, cells: Sequence[Cell], metric: Metric) -> Plot:
    shown, selection = _best(cells, MOST_CURVES, metric)
    axes, lines, late = _axes(9, 4.2), [], []
    for number, cell in enumerate(shown):
        epochs = sorted(set.intersection(*(set(run.curve) for run in cell.runs)))
        values = np.array([[run.curve[epoch] for epoch in epochs] for run in cell.runs])
        mean, colour = values.mean(0), COLOURS[number % len(COLOURS)]
        style = ("-" if number < len(COLOURS) else "--") + ("o" if len(epochs) < 4 else "")
        lines += axes.plot(epochs, mean, style, color=colour, linewidth=1.3)
        axes.fill_between(epochs, values.min(0), values.max(0), color=colour, alpha=0.12, lw=0)
        late += list(values[:, len(epochs) // 4 :].flat)
    if late and (room := 0.1 * np.ptp(late)):
        # The first epochs are far worse, and would flatten all that follows.
        axes.set_ylim(min(late) - room, max(late) + room)
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    axes.set(xlabel="epoch", ylabel=f"test {metric_in_words(metric.name)}")
    labels = [_wrapped(cell.row, 50) for cell in shown]
    axes.legend(lines, labels, loc="upper left", bbox_to_anchor=(1, 1), fontsize=8)
    caption = "Learning curves: the mean and range over seeds, scaled to the last three quarters."
    return _plot(axes, column, caption + selection)


def _best(cells: Sequence[Cell], most: int, metric: Metric) -> tuple[list[Cell], str]:
    """In the table's order, and the first always; with a sentence if that is not all of them."""
    ranked = sorted(cells[1:], key=lambda cell: _spread(cell)[0], reverse=metric.direction == "max")
    shown = [cell for cell in cells if cell is cells[0] or cell in ranked[: most - 1]]
    selection = f" Shown: the first row and the best {most - 1} of the other {len(ranked)}."
    return shown, selection if len(shown) < len(cells) else ""


def _in_order(ablation: Ablation, factor: int) -> list[str]:
    """Numbers by size, even where the grid has gaps; other levels as they come."""
    levels = list(dict.fromkeys(place[factor] for place in ablation.cells))
    try:
        return sorted(levels, key=float)
    except ValueError:
        return levels


def _spread(cell: Cell) -> tuple[float, float]:
    summary = cell.summary()
    return (summary.mean, summary.std or 0.0) if summary else (np.nan, np.nan)


def _axes(width: float, height: float) -> Axes:
    return Figure(figsize=(width, height), layout="constrained").add_subplot()


def _ticks(axes: Axes, labels: list[str]) -> None:
    every = -(-len(labels) // MOST_TICKS)
    shown = [_wrapped(label) for label in labels[::every]]
    crowded = len(shown) * max(map(len, shown)) > 70
    slant: dict[str, Any] = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks(range(0, len(labels), every), shown, **(slant if crowded else {}))
    axes.set_xlim(-0.5, len(labels) - 0.5)


def _wrapped(label: str, width: int = 30) -> str:
    return textwrap.fill(printable(label), width, max_lines=3, placeholder=" …")


def _plot(axes: Axes, title: str, caption: str) -> Plot:
    svg = io.BytesIO()
    axes.figure.savefig(svg, format="svg", metadata={"Date": None})  # type: ignore[union-attr]
    return Plot(f"{printable(title)}. {caption}" if title else caption, svg.getvalue())
