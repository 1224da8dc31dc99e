"""Rewrite the tables in docs/results.md that show the runs in results/."""

import re
from dataclasses import replace
from pathlib import Path

from featmix.config.compose import composing
from featmix.files import CONF_DIR
from featmix.report.formats import markdown
from featmix.report.layout import lay_out
from featmix.report.reproduce import Reproduction
from featmix.report.table import Table
from featmix.report.table_file import find_table_file

PAGE = Path(__file__).parents[1] / "docs" / "results.md"
BLOCK = re.compile(
    r"(?P<start><!-- scripts/write_results.py writes the table (?P<name>\S+) here. -->\n)"
    r".*?(?P<end><!-- end -->)",
    re.DOTALL,
)


def table(name: str) -> Table:
    """Return the table's trained cells."""
    with composing():
        whole = Reproduction(find_table_file(name, [CONF_DIR])).shipped_table()
    trained = {key: [cell for cell in cells if cell.runs] for key, cells in whole.columns.items()}
    return replace(whole, columns={key: cells for key, cells in trained.items() if cells})


def page() -> str:
    def filled(block: re.Match[str]) -> str:
        return f"{block['start']}\n{markdown([lay_out(table(block['name']))])}\n{block['end']}"

    return BLOCK.sub(filled, PAGE.read_text(encoding="utf-8"))


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
