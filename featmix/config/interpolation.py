"""A limit on `${...}` values that refer to each other many times over."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from omegaconf import Container, Node

from featmix.errors import FeatmixError

# For a whole config. A long result counts once for every 100 letters.
MOST_LOOKUPS = 1000


class _Spent(BaseException):
    """OmegaConf would catch any `Exception`, and go on."""


@contextmanager
def limited(where: str) -> Iterator[None]:
    lookups = 0
    resolve = Container.resolve_parse_tree

    def counted(container: Container, parse_tree: Any, *arguments: Any, **keywords: Any) -> Any:
        nonlocal lookups
        lookups += parse_tree.getText().count("${")
        if lookups > MOST_LOOKUPS:
            raise _Spent
        value = resolve(container, parse_tree, *arguments, **keywords)
        lookups += len(str(value)) // 100
        return value

    try:
        with patch.object(Container, "resolve_parse_tree", counted):
            yield
    except (_Spent, RecursionError):
        raise FeatmixError(
            f"{where}: the ${{...}} values multiply or contain each other. The limit is "
            f"{MOST_LOOKUPS:,} look-ups."
        ) from None


def try_resolving(node: Node | None) -> None:
    """Resolves all that can be. Other errors come later, where a value is needed."""
    target = node._maybe_dereference_node() if node is not None else None
    if isinstance(target, Container) and isinstance(content := target._value(), dict | list):
        for child in content.values() if isinstance(content, dict) else content:
            try_resolving(child)
