"""Hashes and training steps stay as they were released, but for the changes that are listed."""

import json
from pathlib import Path

import pytest

from tests.pins.measure import command_hash, first_steps, table_hashes

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "released.json").read_bytes())
CHANGED = {
    key: value
    for path in sorted(HERE.glob("changed/*.json"))
    for change in json.loads(path.read_bytes())
    for key, value in change["pins"].items()
}
PINS = RELEASED | CHANGED
STEPS = [key for key in PINS if key.startswith("steps: ")]
TABLES = sorted({key.partition(": ")[0] for key in PINS.keys() - STEPS if ": " in key})


@pytest.mark.parametrize("command", [key for key in PINS if ": " not in key])
def test_a_recipe_keeps_its_hash(command):
    assert command_hash(command) == PINS[command]


@pytest.mark.parametrize("table", TABLES)
def test_the_cells_of_a_table_keep_their_hashes(table):
    pinned = {key: value for key, value in PINS.items() if key.startswith(f"{table}: ")}
    assert {key: value for key, value in table_hashes(table).items() if key in pinned} == pinned


@pytest.mark.parametrize("key", STEPS)
def test_a_run_keeps_its_name_and_its_steps(key, tmp_path):
    found = first_steps(key.removeprefix("steps: "), tmp_path)
    assert found["run"] == PINS[key]["run"]
    # Another CPU rounds differently.
    assert found["losses"] == pytest.approx(PINS[key]["losses"], rel=1e-3)


def test_changed_steps_come_with_a_changed_hash():
    for key in CHANGED.keys() & RELEASED.keys() & set(STEPS):
        is_same_run = CHANGED[key]["run"] == RELEASED[key]["run"]
        assert is_same_run == (CHANGED[key]["losses"] == RELEASED[key]["losses"]), key
