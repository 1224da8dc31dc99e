"""The `run` and `wandb` sections of the config. Neither moves a result."""

from featmix.settings import Settings, setting


class RunSettings(Settings):
    key = "run"

    root: str = setting("runs", "Where run folders go.", is_path=True)
    fresh: bool = setting(
        False,
        "Train afresh, and with the run any stage that other code made. Earlier folders move to "
        "`<root>/.replaced/`.",
    )
    log_every: int = setting(
        50, "Steps between writes to metrics.jsonl, and between points in W&B.", minimum=1
    )
    checkpoint_minutes: float = setting(
        10.0, "Save this often within an epoch, besides at its end.", minimum=0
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
