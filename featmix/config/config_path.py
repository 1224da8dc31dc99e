"""What `--config-path` names: another primary config, or the folder of a run to repeat."""

from pathlib import Path

from featmix.config.overrides import quoted
from featmix.data.settings import DatasetSettings
from featmix.errors import FeatmixError
from featmix.plugins import missing_plugins
from featmix.runs.folder import RunFolder, is_run


def primary_config(typed_path: str | None, name: str) -> tuple[Path | None, str]:
    """Return the folder that --config-path names, if any, and the primary config's name."""
    if typed_path is None:
        return None, name
    path = Path(typed_path).expanduser().absolute()
    if path.is_file():
        return path.parent, path.name
    if not path.is_dir():
        raise FeatmixError(f"--config-path {typed_path} is not a folder.")
    file_name = f"{name.removesuffix('.yaml')}.yaml"
    if not (path / file_name).is_file():
        raise FeatmixError(f"--config-path {typed_path} has no {file_name}.")
    return path, name


def overrides_for_copied_run(folder: Path) -> list[str]:
    """A copied run must not write to its author's folders or W&B project."""
    run = RunFolder(folder)
    if not (is_run(run.path) and run.config.is_file()):
        return []
    # Without a plugin that only patches, the config would compose, and train something else.
    if missing := missing_plugins(folder):
        raise FeatmixError(f"{folder} used plugins that are not loaded: {', '.join(missing)}.")
    root = run.path.parent if run.path.is_symlink() else run.path.resolve().parent
    root = root.parent if root.name == ".replaced" else root
    stored = run.read_config()
    if Path(stored["run"]["root"]).resolve() == root.resolve():
        return []
    lines = [f"run.root={quoted(str(root))}"]
    lines += [f"wandb.{key}=null" for key in ("entity", "project", "group")]
    dataset = DatasetSettings(name=stored["dataset"]["name"], root=stored["dataset"]["root"])
    # A published dataset could be downloaded into the author's folder.
    downloads = dataset.is_published and "root" not in dataset.inactive()
    if downloads and not Path(dataset.root).exists():
        lines.append("dataset.root=${oc.env:FEATMIX_DATA,data}")
    return lines
