"""The config of each cell of a table. Hydra must be `composing`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace

from featmix.config.compose import checking, compose_job
from featmix.config.overrides import count_values, parse, refuse_unused
from featmix.config.schema import Config
from featmix.errors import FeatmixError
from featmix.report.fill import (
    ACCUMULATION,
    EARLIER,
    PRECISION,
    ROOT,
    WEIGHTS,
    Request,
    method_inputs,
    setup_of,
)
from featmix.report.results import Flat, differing, settings_of
from featmix.report.spec import MOST_SEEDS, Spec
from featmix.settings import as_typed

# To type one of these does not make a table's runs reduced.
PLUMBING = ("run.", "runtime.", "wandb.", "hydra.", "hydra/", ROOT, ACCUMULATION)
# What the name of a group's option stands for. In Hydra a key beats its group in any order.
NAMED_BY = {
    "backbone": ("backbone.name", "backbone.depth", "backbone.width"),
    "optim": ("optim.name",),
}


@dataclass(kw_only=True)
class CellConfig(Request):
    overrides: list[str]
    config: Config

    def with_seed(self, seed: int) -> Config:
        return replace(self.config, seed=seed)


def split_seeds(typed: Sequence[str], default: list[int]) -> tuple[list[int], list[str]]:
    """The seeds of a command, and its other overrides."""
    seeds, others = default, []
    for override in parse(typed):
        line = str(override.input_line)
        if override.key_or_group == "seed":
            is_listed = override.is_discrete_sweep() and count_values(override) <= MOST_SEEDS
            values = override.sweep_iterator() if is_listed else override.value()
            seeds = list(values) if isinstance(values, list | Iterator) else [values]  # type: ignore[arg-type,list-item]
            if not 0 < len(seeds) <= MOST_SEEDS or any(type(s) is not int or s < 0 for s in seeds):
                raise FeatmixError(
                    f"{line} must be 1 to {MOST_SEEDS:,} whole numbers from 0, as in seed=0,1,2."
                )
        elif override.is_sweep_override() or override.key_or_group.startswith("hydra/sweeper"):
            raise FeatmixError(
                f"{line} asks for a sweep, but a table sweeps only its rows, columns and seeds. "
                "Write a table file, or use `featmix train -m` and `featmix report`."
            )
        else:
            others.append(line)
    return list(dict.fromkeys(seeds)), others


def compose_cells(spec: Spec, typed: Sequence[str] = ()) -> list[CellConfig]:
    """Later overrides win: the table's, the row's, the column's, the command line's."""
    plumbing = [
        line for line in typed if line.lstrip("+~").startswith((*PLUMBING, *method_inputs()))
    ]
    own, cells = [], []
    for row, column in checking(spec.places(), "cells"):
        layers = [spec.base, spec.rows[row].overrides, spec.columns[column]]
        with _within(spec, row, column):
            own.append(_cell(row, column, [*layers, plumbing]))
            # A cell is composed twice only if the command changes a recipe.
            cells.append(
                own[-1] if plumbing == list(typed) else _cell(row, column, [*layers, typed])
            )
        cells[-1].changes = _changes(own[-1], cells[-1])
    _check_file(spec, own)
    refuse_unused(typed, [cell.config for cell in cells])
    if any(cell.config.run.trial for cell in cells):
        raise FeatmixError("run.trial is for searches. In a table, set dataset.val_fraction.")
    if len({cell.config.run.root for cell in cells}) > 1:
        raise FeatmixError(f"The cells of {spec.name} differ in run.root. Give them one.")
    return cells


def _merged(layers: Sequence[Sequence[str]]) -> list[str]:
    by_key: dict[str, str] = {}
    for layer in layers:
        for group, _, option in (line.partition("=") for line in layer):
            if option != "timm":  # it names no network
                for key in NAMED_BY.get(group, ()):
                    by_key.pop(key, None)
        by_key |= {line.partition("=")[0]: line for line in layer}
    return list(by_key.values())


def _cell(row: str, column: str, layers: Sequence[Sequence[str]]) -> CellConfig:
    overrides = _merged(layers)
    config = compose_job(overrides)
    config.dataset.measure_defaults()
    revisions = {f"revisions.{name}": number for name, number in config.revisions().items()}
    return CellConfig(
        row=row,
        column=column,
        settings=settings_of(config.recipe()),
        setup=setup_of(asdict(config)) | revisions,
        changes=[],
        overrides=overrides,
        config=config,
    )


def _changes(own: CellConfig, cell: CellConfig) -> list[str]:
    def decisive(each: CellConfig) -> Flat:
        return each.settings | {key: each.setup.get(key) for key in (WEIGHTS, EARLIER + WEIGHTS)}

    new = decisive(cell)
    keys = differing([new, decisive(own)])
    # A setting that has lost its effect, as PyramidNet's α in a ResNet, needs no mention.
    set_sections = {key.partition(".")[0] for key in keys if new.get(key) is not None}
    return [
        f"{key}={as_typed(new.get(key))}"
        for key in keys
        if new.get(key) is not None or key.partition(".")[0] not in set_sections
    ]


def _check_file(spec: Spec, cells: Sequence[CellConfig]) -> None:
    with _within(spec, "base"):
        refuse_unused(spec.base, [cell.config for cell in cells])
    for label, row in spec.rows.items():
        with _within(spec, label):
            refuse_unused(row.overrides, [cell.config for cell in cells if cell.row == label])
    for label, overrides in spec.columns.items():
        with _within(spec, label):
            refuse_unused(overrides, [cell.config for cell in cells if cell.column == label])
    if len({PRECISION in cell.setup for cell in cells}) > 1:
        # What `auto` came to is not known without the device, so runs could land in a wrong cell.
        raise FeatmixError(f"{spec.name}: set {PRECISION} in every cell, or in none.")
    firsts: dict[object, CellConfig] = {}
    for cell in cells:
        if not spec.rows[cell.row].shared and firsts.setdefault(cell.key, cell) is not cell:
            raise FeatmixError(
                f"{spec.name}: ({firsts[cell.key].label}) and ({cell.label}) are the same runs. "
                f"If that is meant, give the row {cell.row} `shared: true`."
            )


@contextmanager
def _within(spec: Spec, *place: str) -> Iterator[None]:
    try:
        yield
    except FeatmixError as error:
        # A table has no -m.
        message = str(error).replace("Add -m to sweep them", "Give each a row or a column")
        raise FeatmixError(f"{', '.join(filter(None, [spec.name, *place]))}: {message}") from error
