"""What a command hands to its ranks."""

from collections.abc import Callable
from typing import Any

from featmix.config.schema import Config
from featmix.ranks import Ranks

# Plain data that the work reads and adds to. The caller gets rank 0's, also after a failure.
Notes = dict[str, Any]
Work = Callable[[Config, Ranks, Notes], None]
