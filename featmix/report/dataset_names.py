"""Calls each of the user's own datasets by the name of its folder."""

from collections.abc import Hashable, Iterable
from pathlib import PurePosixPath


def path_endings(root: str) -> list[str]:
    """The names that a folder can go by, the shortest first."""
    parts = PurePosixPath(root).parts
    return [str(PurePosixPath(*parts[start:])) for start in reversed(range(len(parts)))] or [root]


def folder_names(seen: Iterable[tuple[str, Hashable]]) -> dict[str, str]:
    """By root, the shortest end of its path that no root with other data shares.

    `seen` holds each run's dataset.root, with its data's fingerprint or None if that is unknown.
    """
    data: dict[str, set[Hashable]] = {}
    for root, fingerprint in seen:
        data.setdefault(root, set()).update({fingerprint} - {None})
    endings, names = {root: path_endings(root) for root in data}, {}
    for root, own in endings.items():
        others = (other for other in data if other != root and not data[other] & data[root])
        taken = {ending for other in others for ending in endings[other]}
        names[root] = next((ending for ending in own if ending not in taken), root)
    return names
