"""The `run` and `wandb` sections of the config. They are not part of any hash."""

from featmix.errors import FeatmixError
from featmix.settings import Settings, setting


class RunSettings(Settings):
    key = "run"

    root: str = setting("runs", "The folder of all runs.", is_path=True)
    name: str | None = setting(None, "A name for `featmix runs` and W&B. `''` clears it.")
    tags: list[str] | None = setting(None, "Tags to add. `[]` clears them.")
    # Shared stages are redone only if their code has changed.
    fresh: bool = setting(
        False, "Train from the start. The earlier folder moves to `<root>/.replaced/`."
    )
    # Optuna and W&B's agent switch this on.
    trial: bool = setting(
        False, "Run as a search's trial, which holds out validation data and shows no test score."
    )
    keep_other_code: bool = setting(
        False, "Reuse or resume a run whose code has since been edited."
    )
    log_every: int = setting(
        50, "Steps between W&B's points. `metrics.jsonl` holds every step.", minimum=1
    )
    checkpoint_minutes: float = setting(
        10.0, "Minutes between checkpoints within an epoch.", minimum=0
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
        "`auto` follows `$WANDB_MODE`, or is online if you are logged in.",
        choices=("auto", "online", "offline", "disabled"),
    )
    project: str | None = setting(
        None, "`PROJECT` or `ENTITY/PROJECT`. Default: `$WANDB_PROJECT`, else `featmix`."
    )
    entity: str | None = setting(None, "Default: `$WANDB_ENTITY`, else your account's.")
    group: str | None = setting(None, "Default: `$WANDB_RUN_GROUP`, else one per sweep.")
    log_plots: bool | None = setting(
        None,
        "Log plots, which show samples. Default: only for official public datasets, without a "
        "pool.",
    )
