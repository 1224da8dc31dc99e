"""The `pretraining` section: the classification run whose backbone a run starts from."""

from collections.abc import Iterator
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from featmix.errors import FeatmixError
from featmix.settings import Rule, Settings, as_typed, setting
from featmix.yaml_files import leaves

GROUPS = ("experiment", "dataset", "aug")
# A pre-training takes these from the run that builds on it, except the keys below.
INHERITED = ("seed", "backbone", "runtime", "run", "wandb", "hydra", "pretraining")
OWN_BACKBONE_KEYS = ("pretrained", "weights", "freeze")


class PretrainingSettings(Settings):
    key = "pretraining"

    experiment: str | None = setting(None, "The pre-training's `experiment=`.")
    dataset: str | None = setting(
        None, "The pre-training's `dataset=`. Default: the experiment's, or `imagenet`."
    )
    aug: Any = setting(None, "The pre-training's `aug=`.")
    overrides: dict[str, Any] = setting(
        {}, "Further settings, as in `+pretraining.overrides.train.epochs=90`."
    )
    # Composing replaces the keys above by the whole `Config` that they lead to, so that a stored
    # config.yaml stands without the files that it was composed from.
    resolved: Any = None

    def entries(self) -> Iterator[tuple[str, Any, Rule | None]]:
        return (entry for entry in super().entries() if entry[0] != "resolved")

    def command_line(self) -> list[str]:
        """The overrides of the pre-training's own `featmix train`; none if there is none."""
        groups = {name: getattr(self, name) for name in GROUPS if getattr(self, name) is not None}
        if not groups and not self.overrides:
            return []
        if "experiment" not in groups:
            groups = {"dataset": "imagenet", **groups}
        lines = [f"{name}={as_typed(option)}" for name, option in groups.items()]
        for key, value in leaves(self.overrides):
            section, _, name = key.partition(".")
            if section in INHERITED and not (section == "backbone" and name in OWN_BACKBONE_KEYS):
                raise FeatmixError(
                    f"pretraining.overrides.{key} cannot be set: a pre-training has the {section} "
                    "of the run that builds on it."
                )
            lines.append(f"{key}={_as_value(value)}")
        return lines


def _as_value(value: Any) -> str:
    if isinstance(value, str):
        return QuotedString(value, Quote.single).with_quotes()
    return as_typed(value)
