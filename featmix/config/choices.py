"""The `aug` and `task` sections. `assembly` gives each a subsection for all that is registered."""

from typing import Any

from featmix.augment.method import Augmentation, alternatives, in_order
from featmix.errors import FeatmixError
from featmix.registry import METHODS, TASKS
from featmix.runs.identity import stack_label
from featmix.settings import Settings, setting


class AugChoice(Settings):
    """`aug=` only chooses methods. Every method's settings are always there, so that an
    experiment's `aug.moex.p` does no harm beside `aug=none`."""

    key = "aug"

    active: dict[str, bool] = setting({}, "Set by `aug=`.", in_recipe=False)
    one_of: list[str] = setting([], "Each batch gets one of these, with equal chance.", neutral=[])

    @property
    def chosen(self) -> dict[str, Any]:
        """The settings of all that is active, in the order of application."""
        return in_order(getattr(self, name) for name in METHODS if self.active.get(name))

    @property
    def methods(self) -> dict[str, Augmentation]:
        """Those that act on a batch."""
        return {name: each for name, each in self.chosen.items() if not each.extends}

    @property
    def alternatives(self) -> list[str]:
        """The active methods of `one_of`, in the order of application, if there are several."""
        names = [name for name in self.methods if name in self.one_of]
        return names if len(names) > 1 else []

    @property
    def label(self) -> str:
        extended = {each.extends for each in self.chosen.values()}
        return stack_label((n for n in self.chosen if n not in extended), self.alternatives)

    def inactive(self) -> dict[str, str]:
        unused = (name for name in METHODS if not self.active.get(name))
        inactive = {name: f"aug= does not include {name}" for name in unused}
        if self.one_of and not self.alternatives:
            inactive["one_of"] = "aug= includes fewer than two of its methods"
        return inactive

    def recipe(self) -> dict[str, Any]:
        return super().recipe() | ({"one_of": self.alternatives} if self.alternatives else {})

    def check(self) -> None:
        for name in (*self.active, *self.one_of):
            if (base := METHODS.require(name).target.extends) and name in self.one_of:
                raise FeatmixError(f"{name} acts through {base}. Name that in aug.one_of.")
        alternatives(self.methods, self.alternatives)
        for name, each in self.chosen.items():
            if each.extends and each.extends not in self.chosen:
                raise FeatmixError(f"{name} builds on {each.extends}. Use aug={name}.")
        super().check()


class TaskChoice(Settings):
    key = "task"

    name: str | None = setting(None, "Set by `task=`. Default: the dataset's.", in_recipe=False)

    def inactive(self) -> dict[str, str]:
        return {name: f"the task is {self.name}" for name in TASKS if name != self.name}
