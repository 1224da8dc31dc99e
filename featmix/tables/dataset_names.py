"""Calls each of the user's own datasets by the name of its folder."""

from collections.abc import Hashable, Iterable
from pathlib import PurePosixPath

OWN = "folder"  # their dataset.name


def folder_names(seen: Iterable[tuple[str, Hashable]]) -> dict[str, str]:
    """By root, the shortest end of its path that no root with other data shares.

    `seen` holds each run's dataset.root, with its data's fingerprint or None if that is unknown.
    """
    data: dict[str, set[Hashable]] = {}
    for root, fingerprint in seen:
        data.setdefault(root, set()).update({fingerprint} - {None})
    parts = {root: PurePosixPath(root).parts for root in data}
    names = {}
    for root, own in parts.items():
        others = [parts[other] for other in data if other != root and not data[other] & data[root]]
        length = 1
        while length < len(own) and any(other[-length:] == own[-length:] for other in others):
            length += 1
        names[root] = str(PurePosixPath(*own[-length:]))
    return names
