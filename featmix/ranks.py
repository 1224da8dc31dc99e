"""The processes that share a run. Imports no torch.

All ranks must call `gather`, `broadcast` and `highest` at the same points.
"""

from typing import TypeVar

T = TypeVar("T")


class Ranks:
    """A process on its own. `ProcessGroup` is the form for several."""

    rank = 0
    size = 1
    # Among those on this machine:
    local_rank = 0
    local_size = 1

    @property
    def is_main(self) -> bool:
        """Only rank 0 writes files and logs."""
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's tensors or plain data, in the ranks' order."""
        return [value]

    def broadcast(self, value: T) -> T:
        return self.gather(value if self.is_main else None)[0]  # type: ignore[return-value]

    def highest(self, *numbers: int) -> list[int]:
        """Each number's maximum over the ranks. Does not wait for the device."""
        return list(numbers)


ALONE = Ranks()
