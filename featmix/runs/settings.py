"""The `run` and `wandb` sections of the config. They are not part of any hash."""

from featmix.errors import FeatmixError
from featmix.settings import Settings, setting


class RunSettings(Settings):
    key = "run"

    root: str = setting("runs", "Where run folders go.", is_path=True)
    name: str | None = setting(
        None, "A name for `featmix runs` and W&B. It replaces the run's earlier one; `''` clears."
    )
    tags: list[str] | None = setting(
        None, "Tags, as in `[search,final]`. They are added to the run's earlier ones; `[]` clears."
    )
    fresh: bool = setting(
        False,
        "Train from the start. Shared stages are redone if their code has changed. Earlier folders "
        "move to `<root>/.replaced/`.",
    )
    trial: bool = setting(
        False,
        "The run is a trial of a search: it holds out validation samples if the dataset has none, "
        "and prints and logs no test figure. Optuna and W&B's agent switch it on.",
    )
    keep_other_code: bool = setting(
        False, "Reuse or resume a run or stage, although the code that made it has been edited."
    )
    log_every: int = setting(
        50, "Steps between writes to metrics.jsonl, and between points in W&B.", minimum=1
    )
    checkpoint_minutes: float = setting(
        10.0, "Save this often within an epoch, besides at its end.", minimum=0
    )

    def check(self) -> None:
        super().check()
        for tag in self.tags or ():
            # --tag takes a list with commas, and W&B refuses longer tags.
            if not isinstance(tag, str) or not 0 < len(tag.strip()) <= len(tag) <= 64 or "," in tag:
                raise FeatmixError(
                    f"run.tags has {tag!r}. A tag is 1 to 64 characters of text, without a comma."
                )


class WandbSettings(Settings):
    key = "wandb"

    mode: str = setting(
        "auto",
        "`auto` follows `$WANDB_MODE`, else is online if you are logged in, else offline.",
        choices=("auto", "online", "offline", "disabled"),
    )
    project: str | None = setting(
        None, "`PROJECT` or `ENTITY/PROJECT`. Default: `$WANDB_PROJECT`, else `featmix`."
    )
    entity: str | None = setting(None, "Default: `$WANDB_ENTITY`, else your W&B account's.")
    group: str | None = setting(None, "Default: `$WANDB_RUN_GROUP`, else one for each sweep.")
    log_plots: bool | None = setting(
        None,
        "Log a run's plots, which show its samples. Default: only for an official copy of a "
        "built-in public dataset, without a pool.",
    )
