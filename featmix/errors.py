"""The one error that users are meant to read."""

import difflib
import re
from collections.abc import Iterable


class FeatmixError(ValueError):
    """A `ValueError` about your settings or files. Commands print it without a traceback."""


class DeviceLost(FeatmixError):
    """CUDA will fail every further call of this process."""


def did_you_mean(typed: str, known: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing when no known name is close."""
    # A shared section alone, as in train.ema and train.epochs, does not make two names close.
    alike = [name for name in known if _ends_alike(typed, name)]
    close = sorted(difflib.get_close_matches(typed, alike), key=len)
    closest = max(close, key=lambda n: difflib.SequenceMatcher(a=n, b=typed).ratio(), default="")
    return f" Did you mean {closest}?" if closest else ""


def _ends_alike(typed: str, name: str) -> bool:
    ours, theirs = re.split("[./]", typed), re.split("[./]", name)
    return min(len(ours), len(theirs)) == 1 or bool(
        theirs[-1].startswith(ours[-1]) or difflib.get_close_matches(ours[-1], theirs[-1:])
    )
