"""The one error that users are meant to read."""

import difflib
from collections.abc import Iterable


class FeatmixError(ValueError):
    """An error in the user's settings or files. Commands print it without a traceback."""


class DeviceLost(FeatmixError):
    """CUDA will fail every further call of this process."""


def did_you_mean(typed: str, known: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing when no known name is close."""
    close = sorted(difflib.get_close_matches(typed, list(known)), key=len)
    closest = max(close, key=lambda n: difflib.SequenceMatcher(a=n, b=typed).ratio(), default="")
    return f" Did you mean {closest}?" if closest else ""
