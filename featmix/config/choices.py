"""The `aug` and `task` sections. `assembly` gives each a subsection for all that is registered."""

from typing import Any

from featmix.augment.settings import MethodSettings, in_order
from featmix.errors import FeatmixError
from featmix.registry import METHODS, TASKS
from featmix.settings import Settings, setting


class AugChoice(Settings):
    """`aug=` only chooses methods. Every method's settings are always there, so that an
    experiment's `aug.moex.p` does no harm beside `aug=none`."""

    key = "aug"

    active: dict[str, bool] = setting({}, "Set by `aug=`.", in_recipe=False)

    @property
    def chosen(self) -> dict[str, Any]:
        """The settings of all that is active, in the order of application."""
        return in_order(getattr(self, name) for name in METHODS if self.active.get(name))

    @property
    def methods(self) -> dict[str, MethodSettings]:
        """Those that act on a batch."""
        return {name: each for name, each in self.chosen.items() if not each.extends}

    @property
    def label(self) -> str:
        extended = {each.extends for each in self.chosen.values()}
        return "+".join(name for name in self.chosen if name not in extended) or "none"

    def inactive(self) -> dict[str, str]:
        unused = (name for name in METHODS if not self.active.get(name))
        return {name: f"aug= does not include {name}" for name in unused}

    def check(self) -> None:
        for name in self.active:
            METHODS.require(name)
        for name, each in self.chosen.items():
            if each.extends and each.extends not in self.chosen:
                raise FeatmixError(f"{name} builds on {each.extends}. Use aug={name}.")
        super().check()


class TaskChoice(Settings):
    key = "task"

    name: str | None = setting(None, "Set by `task=`. Default: the dataset's.", in_recipe=False)

    def inactive(self) -> dict[str, str]:
        return {name: f"the task is {self.name}" for name in TASKS if name != self.name}
