"""featmix reproduce TABLE --plan."""

from collections.abc import Sequence

from featmix.console import progress, say
from featmix.report.cells import CellConfig
from featmix.report.layout import Block, Grid, Sheet
from featmix.report.plan import plan_cells
from featmix.report.spec import Spec
from featmix.report.terminal import print_sheet


def show_plan(spec: Spec, cells: Sequence[CellConfig], seeds: Sequence[int]) -> bool:
    """Returns whether every cell can run."""
    plans = []
    with progress("checking and timing cells", len(cells)) as advance:
        for plan in plan_cells(cells, seeds, list(spec.view.columns())):
            plans.append(plan)
            advance(1)
    problems = list(dict.fromkeys(plan.problem for plan in plans if plan.problem))
    lines = []
    for plan in plans:
        memory = _size(plan.memory) if plan.memory else ""
        if plan.problem:
            note = f"cannot run ({problems.index(plan.problem) + 1})"
            lines.append([plan.cell.label, "", "", "", memory, note])
        else:
            shared = "shared" if plan.done + plan.left < len(seeds) else ""
            note = ", ".join(filter(None, [shared, plan.fast_paths]))
            time = _duration(plan.seconds) if plan.left else ""
            lines.append([plan.cell.label, str(plan.done), str(plan.left), time, memory, note])
    grid = Grid(["", "Done", "Left", "Time", "Memory", "Notes"], [Block("", lines)])
    changes = dict.fromkeys(change for cell in cells for change in cell.changes)
    notes = [f"({number}) {problem}" for number, problem in enumerate(problems, 1)]
    if any(plan.memory for plan in plans):
        notes.append("Time is for all of a cell's runs that are left. Memory is for one step.")
    if changes:
        notes.append(f"Reduced, so there will be no verdict: {', '.join(changes)}.")
    print_sheet(Sheet(f"Plan: {spec.title}", [grid], notes))

    sound = [plan for plan in plans if not plan.problem]
    if left := sum(plan.left for plan in sound):
        time = _duration(sum(plan.seconds for plan in sound))
        say(f"Runs left: {left}. One after another they take about {time} on {sound[0].device}.")
    elif not problems:
        say("Nothing is left to train.")
    if problems:
        say(f"Cells that cannot run: {len(plans) - len(sound)} of {len(plans)}.")
    return not problems


def _size(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.{int(seconds < 10 * length)}f} {unit}"
    return f"{max(seconds, 1):.0f} s"
