"""Reads a YAML file within limits, or says in a line what is wrong with it."""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from featmix.errors import FeatmixError

MAX_BYTES = 2**20
MAX_LEVELS = 20
# Names count too, and so does each use of an alias. A long text counts once for every 100 letters.
MAX_VALUES = 10_000


class _Loader(yaml.SafeLoader):
    level = values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Stops early, as the parser needs seconds for a large file."""
        is_alias = self.check_event(yaml.AliasEvent)
        line = self.peek_event().start_mark.line + 1  # type: ignore[no-untyped-call,unused-ignore]
        self.level += 1
        self._count(self.level, 0, line)
        node = super().compose_node(parent, index)
        assert node is not None
        left = [(node, self.level)]
        while left:
            item, level = left.pop()
            is_text = isinstance(item, yaml.ScalarNode)
            self._count(level, 1 + len(item.value) // 100 if is_text else 1, line)
            if is_alias and item.end_mark is None:
                raise FeatmixError(f"{self.name}, line {line}: this alias contains itself.")
            if is_alias and not is_text:
                pairs = item.value if isinstance(item, yaml.MappingNode) else [item.value]
                left += [(child, level + 1) for pair in pairs for child in pair]
        self.level -= 1
        return node

    def _count(self, level: int, values: int, line: int) -> None:
        self.values += values
        if level > MAX_LEVELS:
            raise FeatmixError(
                f"{self.name}, line {line}: this is nested too deeply. The limit is "
                f"{MAX_LEVELS} levels."
            )
        if self.values > MAX_VALUES:
            raise FeatmixError(
                f"{self.name}, line {line}: too many values, counting each use of an alias. The "
                f"limit is {MAX_VALUES:,}."
            )


class _Dumper(yaml.SafeDumper):
    """Quotes a text such as 1e3, which PyYAML reads as text and OmegaConf as a number."""


_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[\d_.]+[eE][-+]?\d+$"), list("-+.0123456789")
)


def dump_settings(settings: dict[str, Any]) -> str:
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False)


def leaves(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value of nested dicts, under its key as that is typed."""
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def read_nodes(path: Path) -> yaml.Node | None:
    """The file's tree of nodes, which is safe to expand; None if the file is empty."""
    try:
        with path.open("rb") as file:
            stream = io.BytesIO(content := file.read(MAX_BYTES + 1))
        if len(content) > MAX_BYTES:
            raise FeatmixError(f"{path} is too large. The limit for a YAML file is 1 MiB.")
        stream.name = str(path)
        return yaml.compose(stream, _Loader)
    except OSError as error:
        raise FeatmixError(f"Cannot read {path}: {error.strerror}.") from error
    except yaml.reader.ReaderError as error:
        if error.encoding == "unicode":
            raise FeatmixError(
                f"{path} holds the control character U+{error.character:04X}. Remove it, and save "
                "the file as UTF-8."
            ) from error
        raise FeatmixError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except yaml.MarkedYAMLError as error:
        assert error.problem_mark is not None
        raise FeatmixError(
            f"{path}, line {error.problem_mark.line + 1}: this is not YAML ({error.problem}). "
            "Indent with spaces, and put quotes around text with `: `, ` #` or a leading sign."
        ) from error


def read_settings(path: Path) -> yaml.Node | None:
    """As `read_nodes`, for a file of `KEY: VALUE` lines in which no key comes twice."""
    root = read_nodes(path)
    if root is not None and root.value != "" and not isinstance(root, yaml.MappingNode):
        raise FeatmixError(f"{path} must hold `KEY: VALUE` lines.")
    left = [root]
    while left:
        if isinstance(node := left.pop(), yaml.SequenceNode):
            left += node.value
        elif isinstance(node, yaml.MappingNode):
            firsts: dict[str, yaml.Node] = {}
            for key, value in node.value:
                left.append(value)
                first = firsts.setdefault(str(key.value), key)
                if first is not key and key.value != "<<":
                    lines = " and ".join(str(twin.start_mark.line + 1) for twin in (first, key))
                    raise FeatmixError(
                        f"{path}, lines {lines}: duplicate key {key.value}. Keep one."
                    )
    return root
