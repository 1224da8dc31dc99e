"""Rewrite the tables in the docs that show the runs in results/."""

import re
from pathlib import Path

from featmix.config.compose import composing
from featmix.files import CONF_DIR
from featmix.report.formats import markdown
from featmix.report.layout import lay_out
from featmix.report.reproduce import Reproduction
from featmix.report.table import Table
from featmix.report.table_file import find_table_file

PAGES = [Path(__file__).parents[1] / "docs" / name for name in ("results.md", "reproduction.md")]
BLOCK = re.compile(
    r"(?P<start><!-- scripts/write_results.py writes the table (?P<name>\S+) here. -->\n)"
    r".*?(?P<end><!-- end -->)",
    re.DOTALL,
)


def table(name: str) -> Table:
    with composing():
        return Reproduction(find_table_file(name, [CONF_DIR])).shipped_table()


def page(path: Path) -> str:
    def filled(block: re.Match[str]) -> str:
        return f"{block['start']}\n{markdown([lay_out(table(block['name']))])}\n{block['end']}"

    return BLOCK.sub(filled, path.read_text(encoding="utf-8"))


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(page(path), encoding="utf-8")
