"""The `featmix` command: picks a subcommand, and prints users' errors plainly."""

import argparse
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module, metadata
from pathlib import Path

from featmix import plugins
from featmix.errors import FeatmixError, did_you_mean
from featmix.files import cache_folder, naming_full_disk

# Each command's module, and its line in the help.
COMMANDS = {
    "train": ("train", "train one run or, with -m, a sweep"),
    "reproduce": ("reproduce", "train the runs of a paper's table, and show the table"),
    "report": ("report", "compare finished runs in tables and plots"),
    "runs": ("runs", "list runs, or free their disk space"),
    "eval": ("evaluate", "score runs or weights files, also on other test sets"),
    "predict": ("predict", "write a run's predictions for new files"),
    "export": ("export", "write a run's model for timm, as safetensors"),
    "preview": ("preview", "draw what methods do to a batch, or where trained runs look"),
    "data": ("data", "check or download a dataset"),
}


def main(arguments: list[str] | None = None) -> int:
    if arguments is None:  # This process is featmix's own command, and not a user's program.
        _set_torch_defaults()
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("-h", "--help"):
        print("usage: featmix COMMAND [--help] [KEY=VALUE ...]\n")
        for name, (_, summary) in COMMANDS.items():
            print(f"  {name:10} {summary}")
        return 0
    if command == "--version":
        print(f"featmix {metadata.version('featmix')}")
        return 0
    advice = ""
    try:
        if command not in COMMANDS:
            raise FeatmixError(
                f"{command} is not a command.{did_you_mean(command, COMMANDS)} "
                f"The commands are: {', '.join(COMMANDS)}."
            )
        with _plugins_in_environment(rest) as others, naming_full_disk():
            if command not in ("report", "runs"):
                plugins.load_plugins()
                advice = _advice_on_kept_plugins([command, *rest])
            return import_module(f"featmix.cli.{COMMANDS[command][0]}").main(others)
    except FeatmixError as error:
        print(f"error: {error}{advice}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130


def _advice_on_kept_plugins(arguments: list[str]) -> str:
    """If the command names runs whose plugins are not loaded, return lines to add to its error."""
    words = (word.partition("=")[2] if word.startswith("-") else word for word in arguments[1:])
    paths = (os.path.expanduser(word) for word in words if word)  # noqa: PTH111 - It never raises.
    folders = (
        Path(path).parent if path.endswith((".yaml", ".pt")) else Path(path) for path in paths
    )
    runs = [folder for folder in dict.fromkeys(folders) if plugins.missing_plugins(folder)]
    if not runs:
        return ""
    flags = [word for run in runs for word in ("--plugin", str(run))]
    return (
        f"\nThe plugins' source is in {', '.join(str(run / plugins.SNAPSHOT) for run in runs)}. "
        f"Read it first, because this command runs that code:\n"
        f"  featmix {shlex.join([*arguments, *flags])}"
    )


def _set_torch_defaults() -> None:
    """torch reads these variables when it is imported."""
    # Idle threads otherwise spin, which halves the speed beside another job.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # All jobs and nodes share compiled code, if the cache can be written.
    with suppress(OSError, RuntimeError):
        (compiled := cache_folder() / "compiled").mkdir(parents=True, exist_ok=True)
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(compiled))


@contextmanager
def _plugins_in_environment(arguments: list[str]) -> Iterator[list[str]]:
    """Move each `--plugin PATH` to where child processes see it, and yield the other arguments."""
    parser = argparse.ArgumentParser("featmix", add_help=False, allow_abbrev=False)
    parser.add_argument("--plugin", action="append", default=[], metavar="PATH")
    options, rest = parser.parse_known_args(arguments)
    earlier = os.environ.get(plugins.VARIABLE, "")
    paths = [*earlier.split(os.pathsep), *options.plugin]
    absolute = (Path(path).expanduser().absolute() for path in paths if path)
    os.environ[plugins.VARIABLE] = plugins.as_variable(absolute)
    try:
        yield rest
    finally:
        os.environ[plugins.VARIABLE] = earlier
