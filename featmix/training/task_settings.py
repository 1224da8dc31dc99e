"""What a task declares to the config. Imports no torch."""

from collections.abc import Callable, Mapping, Sequence, Set
from typing import TYPE_CHECKING, ClassVar, TypeVar

from featmix.augment.method import Augmentation
from featmix.data.settings import CLASS_KEYS, CROP_KEYS, PIXEL_KEYS
from featmix.registry import TASKS, Component

if TYPE_CHECKING:
    from featmix.config.schema import Config
    from featmix.training.run import Run


class TaskSettings(Component):
    # What its datasets hold, and what its backbones read. Tasks that agree in these share them.
    samples: ClassVar[str] = "images"
    inputs: ClassVar[str] = "images"
    # A method suits the task if it needs nothing else: of "grid", "labels" and "eval_hooks".
    provides: ClassVar[Set[str]] = frozenset()
    # False if tensors change size from step to step. No step is then compiled or replayed.
    static_shapes: ClassVar[bool] = True
    # How often a training step calls each layer of its backbone.
    passes: ClassVar[int] = 1
    # The keys of `dataset` that it reads, beside those that all tasks read.
    dataset_keys: ClassVar[tuple[str, ...]] = (*CLASS_KEYS, *PIXEL_KEYS, *CROP_KEYS)
    # Its own keys that `featmix eval` may change.
    eval_keys: ClassVar[tuple[str, ...]] = ()
    # How tables write its metrics' names.
    metric_titles: ClassVar[Mapping[str, str]] = {}

    def wrap_run(self, run: "Run") -> "Run":
        """A run with the task's stages."""
        return run

    def suits(self, method: Augmentation) -> bool:
        """`method` may be the class."""
        return {*method.needs, *["eval_hooks"] * method.acts_in_eval} <= self.provides

    def backbone_input(self, config: "Config") -> tuple[int, int | Sequence[int]]:
        """What an image network is built for: 3 channels or 1, and a side or (H, W)."""
        return 3, config.dataset.image_size

    def why_unsuitable(self, method: Augmentation) -> str:
        """Sentences, for a method that needs more than the task provides."""
        return (
            f"it needs {' and '.join(sorted(method.needs - self.provides))}, which the task lacks."
        )


AnyTask = TypeVar("AnyTask", bound=TaskSettings)


def register_task(name: str) -> Callable[[type[AnyTask]], type[AnyTask]]:
    """Class decorator: makes a subclass of `Task` the option `task=NAME`."""
    return TASKS.decorator(name)
