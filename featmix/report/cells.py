"""From a table file to its `TableSpec`: composes the config of each cell.

Call `compose_cells` while Hydra is `composing`.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields, replace
from functools import partial

from featmix.config.compose import checking, compose_job
from featmix.config.overrides import count_values, parse, refuse_unused
from featmix.config.schema import Config
from featmix.data.catalog import open_dataset
from featmix.errors import FeatmixError
from featmix.launch.job import TRIAL_VAL_FRACTION
from featmix.registry import METHODS
from featmix.report.recipes import (
    ACCUMULATION,
    PRECISION,
    PRETRAINING,
    ROOT,
    UNHASHED_SECTIONS,
    WEIGHTS,
    Flat,
    differing,
    settings_of,
)
from featmix.report.selection import Candidate, select
from featmix.report.table import GUESS, Ablation, CellSpec, Place, Remark, TableSpec
from featmix.report.table_file import MAX_SEEDS, TableFile
from featmix.runs.result import is_folder_dataset
from featmix.settings import as_typed, flatten

# An override of one of these does not mark a table's runs as reduced.
HARMLESS = (*UNHASHED_SECTIONS, "hydra.", "hydra/", ROOT, ACCUMULATION)
# In Hydra a key beats its group in any order. So a later `backbone=` must drop these keys.
NAMED_BY = {
    "backbone": ("backbone.name", "backbone.depth", "backbone.width"),
    "optim": ("optim.name",),
}


@dataclass(frozen=True, kw_only=True, eq=False)
class ComposedCell(CellSpec):
    overrides: list[str]
    config: Config

    @property
    def own_files(self) -> list[str]:
        """The user's weights, pools and image folders that it names. Their content may change."""
        keys = [WEIGHTS, PRETRAINING + WEIGHTS, PRETRAINING + ROOT, *_method_files()]
        if is_folder_dataset(self.settings["dataset.name"]):
            keys.append(ROOT)
        return [self.setup[key] for key in keys if self.setup.get(key)]


def split_seeds(typed: Sequence[str], default: list[int]) -> tuple[list[int], list[str]]:
    """Return the seeds of a command, and its other overrides."""
    seeds, others = default, []
    for override in parse(typed):
        line = str(override.input_line)
        if override.key_or_group == "seed":
            is_listed = override.is_discrete_sweep() and count_values(override) <= MAX_SEEDS
            values = override.sweep_iterator() if is_listed else override.value()
            seeds = list(values) if isinstance(values, list | Iterator) else [values]  # type: ignore[arg-type,list-item]
            if not 0 < len(seeds) <= MAX_SEEDS or any(type(s) is not int or s < 0 for s in seeds):
                raise FeatmixError(
                    f"{line} must be 1 to {MAX_SEEDS:,} whole numbers from 0, as in seed=0,1,2."
                )
        elif override.is_sweep_override() or override.key_or_group.startswith("hydra/sweeper"):
            raise FeatmixError(
                f"{line} asks for a sweep, but a table sweeps only its rows, columns and seeds. "
                "Write a table file, or use `featmix train -m` and `featmix report`."
            )
        else:
            others.append(line)
    return list(dict.fromkeys(seeds)), others


def compose_cells(file: TableFile, typed: Sequence[str] = ()) -> list[ComposedCell]:
    """Return the cells that `where` chooses.

    Later overrides win: the table's, the row's, the column's, and then the `typed` ones.
    """
    prefixes = (*HARMLESS, *_method_files())
    # A table that leaves settings to the command has no recipe to be reduced from.
    harmless = [line for line in typed if file.needs or line.lstrip("+~").startswith(prefixes)]
    as_written, cells = [], []
    for row, column in checking(file.places(), "cells"):
        as_written.append(cell := _compose(file, row, column, harmless))
        if harmless != list(typed):
            cell = _compose(file, row, column, typed)
        cells.append(replace(cell, changes=_changes(as_written[-1], cell)))
    _check_file(file, as_written)
    refuse_unused(typed, [cell.config for cell in cells])
    if any(cell.config.run.trial for cell in cells):
        raise FeatmixError("run.trial is for searches. In a table, set dataset.val_fraction.")
    if len({cell.config.run.root for cell in cells}) > 1:
        raise FeatmixError(f"The cells of {file.name} differ in run.root. Give them one.")
    return _selected(file, cells)


def refuse_missing(file: TableFile, typed: Sequence[str]) -> None:
    """Refuse a command that lacks a key which the table needs. An experiment may set any."""
    keys = {line.lstrip("+").partition("=")[0] for line in typed}
    if "experiment" not in keys and (missing := [key for key in file.needs if key not in keys]):
        example = ", such as dataset=folder dataset.root=PATH, or dataset=cifar10"
        raise FeatmixError(
            f"{file.name} needs {missing[0]}=… on the command line"
            f"{example if missing[0] == 'dataset' else ''}."
        )


def with_validation(file: TableFile, cells: Sequence[ComposedCell]) -> list[ComposedCell]:
    """Hold out training samples in each cell whose dataset has no validation split of its own."""
    datasets = {repr(c.config.dataset): c.config.dataset for c in cells}
    lacking = {k for k, d in datasets.items() if not d.val_fraction and open_dataset(d).val is None}
    held_out = f"dataset.val_fraction={TRIAL_VAL_FRACTION}"

    def holding_out(cell: ComposedCell) -> ComposedCell:
        new = _compose(file, cell.row, cell.column, [*cell.overrides, held_out])
        return replace(cell, settings=new.settings, overrides=new.overrides, config=new.config)

    return [holding_out(cell) if repr(cell.config.dataset) in lacking else cell for cell in cells]


def table_spec(file: TableFile, cells: Sequence[ComposedCell], seeds: Sequence[int]) -> TableSpec:
    at = {cell.place: cell for cell in cells}
    specs: list[CellSpec] = []
    for column in file.column_labels:
        if not (trained := [cell for cell in cells if cell.column == column]):
            continue
        specs += [_described(file, cell, cells) for cell in trained]
        specs += [
            CellSpec(row=row, column=column, published=results, is_quoted=True)
            for row in file.rows
            if file.rows[row].quoted and (results := file.published_results.get((row, column)))
        ]
    return TableSpec(
        name=file.name,
        title=file.title,
        options=file,
        cells=specs,
        seeds=seeds,
        overrides_of=lambda best, _: at[best.spec.place].overrides,
        is_published="published" in file.model_fields_set,
        ablations=_ablations(file, cells),
        notes=[*_on_setting(cells), *file.notes] if file.needs else file.notes,
        latex_rows={label: row.latex for label, row in file.rows.items()},
        latex_columns={label: column.latex for label, column in file.columns.items()},
    )


def _on_setting(cells: Sequence[ComposedCell]) -> list[str]:
    """Name what a table that leaves its settings to the command was trained on."""
    common = [line for line in cells[0].overrides if all(line in c.overrides for c in cells)]
    shown = [line for line in common if not line.lstrip("+").startswith(UNHASHED_SECTIONS)]
    return [f"Common to all rows: {' '.join(shown)}."] if shown else []


def _compose(file: TableFile, row: str, column: str, typed: Sequence[str]) -> ComposedCell:
    of_column = file.columns[column].overrides if column else []
    overrides = _merged([file.base, file.rows[row].overrides, of_column, typed])
    with _naming_place(file, row, column):
        config = compose_job(overrides)
        config.dataset.measure_defaults()
        is_ema = file.rows[row].weights == "ema"
        if is_ema and config.train.ema_decay is None:
            raise FeatmixError("`weights: ema` needs train.ema_decay, as in train.ema_decay=0.999.")
        return ComposedCell(
            row=row,
            column=column,
            settings=settings_of(config.recipe()),
            setup=_setup(config),
            is_baseline=file.baseline_of(row) == row,
            group=file.baseline_of(row),
            published=file.published_results.get((row, column), ()),
            is_ema=is_ema,
            overrides=overrides,
            config=config,
        )


def _merged(layers: Sequence[Sequence[str]]) -> list[str]:
    by_key: dict[str, str] = {}
    for layer in layers:
        for group, _, option in (line.partition("=") for line in layer):
            if option != "timm":  # `backbone=timm` names no network.
                for key in NAMED_BY.get(group, ()):
                    by_key.pop(key, None)
        by_key |= {line.partition("=")[0]: line for line in layer}
    return list(by_key.values())


def _setup(config: Config) -> Flat:
    """These keys are hashed indirectly, through the data, the weights and the batch's split."""
    flat = flatten(asdict(config))
    keys = [] if flat["dataset.name"] == "digits" else [ROOT]
    keys += [WEIGHTS, ACCUMULATION, PRECISION]
    keys += [key for key, method in _method_files().items() if flat.get(f"aug.active.{method}")]
    keys += [PRETRAINING + WEIGHTS, PRETRAINING + ACCUMULATION]
    if is_folder_dataset(flat.get(f"{PRETRAINING}dataset.name")):
        keys.append(PRETRAINING + ROOT)
    revisions = {f"revisions.{name}": number for name, number in config.revisions().items()}
    return {key: flat[key] for key in keys if flat.get(key, "auto") != "auto"} | revisions


def _method_files() -> dict[str, str]:
    """Return the keys that name a method's own files, each with that method."""
    return {
        f"{key}.{field.name}": name
        for name, entry in METHODS.items()
        for key, section in {f"aug.{name}": entry.target, **entry.target.sections}.items()
        for field in fields(section)
        if (rule := field.metadata.get("rule")) and rule.is_path and not rule.in_recipe
    }


def _changes(as_written: CellSpec, as_asked: CellSpec) -> list[str]:
    old, new = (
        cell.settings | {key: cell.setup.get(key) for key in (WEIGHTS, PRETRAINING + WEIGHTS)}
        for cell in (as_written, as_asked)
    )
    keys = differing([new, old])
    # A setting that has lost its effect, as PyramidNet's α in a ResNet, needs no mention.
    set_sections = {key.partition(".")[0] for key in keys if new.get(key) is not None}
    return [
        f"{key}={as_typed(new.get(key))}"
        for key in keys
        if new.get(key) is not None or key.partition(".")[0] not in set_sections
    ]


def _check_file(file: TableFile, cells: Sequence[ComposedCell]) -> None:
    with _naming_place(file, "base"):
        refuse_unused(file.base, [cell.config for cell in cells])
    for label, row in file.rows.items():
        with _naming_place(file, label):
            refuse_unused(row.overrides, [cell.config for cell in cells if cell.row == label])
    for label, column in file.columns.items():
        with _naming_place(file, label):
            refuse_unused(column.overrides, [cell.config for cell in cells if cell.column == label])
    if len({PRECISION in cell.setup for cell in cells}) > 1:
        # Without the device, `auto` could mean any precision, so runs could land in a wrong cell.
        raise FeatmixError(f"{file.name}: set {PRECISION} in every cell, or in none.")
    firsts: dict[Hashable, ComposedCell] = {}
    for cell in cells:
        key = (cell.key, cell.is_ema)
        if not file.rows[cell.row].shared and firsts.setdefault(key, cell) is not cell:
            raise FeatmixError(
                f"{file.name}: ({firsts[key].label}) and ({cell.label}) are the same runs. "
                f"If that is meant, give the row {cell.row} `shared: true`."
            )


@contextmanager
def _naming_place(file: TableFile, *place: str) -> Iterator[None]:
    try:
        yield
    except FeatmixError as error:
        # A table has no -m.
        message = str(error).replace("Add -m to sweep them", "Give each a row or a column")
        raise FeatmixError(f"{', '.join(filter(None, [file.name, *place]))}: {message}") from error


def _selected(file: TableFile, cells: list[ComposedCell]) -> list[ComposedCell]:
    if any(key == "seed" for key, _ in file.where):
        raise FeatmixError("`where` chooses a table's cells. To choose its seeds, add seed=0,1.")
    candidates = {cell: Candidate(cell.settings, partial(asdict, cell.config)) for cell in cells}
    cells = select(candidates, file.where, f"{file.name}, where", "cell")
    if not file.baseline:
        return cells
    candidates = {cell: candidates[cell] for cell in cells}
    baselines = select(candidates, file.baseline, f"{file.name}, baseline", "cell")
    return [replace(cell, is_baseline=cell in baselines) for cell in cells]


def _described(file: TableFile, cell: CellSpec, cells: Sequence[CellSpec]) -> CellSpec:
    row, first = file.rows[cell.row], next(other for other in cells if other.key == cell.key)
    remarks = [Remark(GUESS, guess) for guess in (file.guess, row.guess) if guess]
    if cell.is_ema:
        remarks.append(Remark("averaged weights", "The scores are those of the weights' EMA."))
    if first.row != cell.row or (first is not cell and not row.shared):
        remarks.append(Remark("shared", f"These are the runs of {first.label}."))
    return replace(cell, remarks=remarks)


def _ablations(file: TableFile, cells: Sequence[CellSpec]) -> list[Ablation]:
    if not file.factors:
        return []
    # A baseline with other methods than the other rows is no level of the factor.
    methods = {cell.settings["aug"] for cell in cells if file.baseline_of(cell.row) != cell.row}
    places: list[Place] = [cell.place for cell in cells if cell.settings["aug"] in methods]
    if len(file.factors) == 2:
        return [Ablation("", file.factors, {place: place for place in places})]
    return [
        Ablation(column, file.factors, {(row,): (row, c) for row, c in places if c == column})
        for column in file.column_labels
    ]
