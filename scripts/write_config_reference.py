"""Rewrite the list of keys in docs/config.md from the settings' own descriptions."""

import json
from pathlib import Path

from featmix.config.options import default_config
from featmix.settings import Settings

PAGE = Path(__file__).parents[1] / "docs" / "config.md"
MARK = "<!-- scripts/write_config_reference.py writes all that follows. -->\n"


def rows(section: Settings) -> list[str]:
    lines = []
    for name, value, rule in section.entries():
        if rule is not None:
            default = value if value and isinstance(value, str) else json.dumps(value)
            allowed = rule.allowed().removeprefix("one of ")
            lines.append(f"| `{section.path(name)}` | `{default}` | {allowed} | {rule.meaning} |")
        elif section.key == "task":
            lines += rows(value)
    return lines


def table(section: Settings) -> str:
    return "\n".join(["| Key | Default | Allowed | Meaning |", "|---|---|---|---|", *rows(section)])


def page() -> str:
    config = default_config()
    parts = [table(config)]
    for name, section, rule in config.entries():
        if rule is None and name != "aug":
            parts += [f"### `{name}`", table(section)]
    introduction = PAGE.read_text(encoding="utf-8").partition(MARK)[0]
    return introduction + MARK + "\n" + "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
