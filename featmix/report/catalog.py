"""Which table files there are."""

from collections.abc import Sequence
from pathlib import Path

from featmix.errors import FeatmixError, did_you_mean
from featmix.report.spec import Spec, read_spec

SUFFIXES = (".yaml", ".yml")


def table_files(config_dirs: Sequence[Path]) -> dict[str, Path]:
    """By name: the path below a config folder's table/, without the suffix."""
    files: dict[str, Path] = {}
    for folder in config_dirs:
        if not folder.is_dir():
            raise FeatmixError(f"--config-dir {folder} is not a folder.")
        for path in sorted((folder / "table").rglob("*")):
            name = path.relative_to(folder / "table").with_suffix("").as_posix()
            if path.suffix.lower() not in SUFFIXES or "/." in f"/{name}":
                continue
            if not files.setdefault(name, path).samefile(path):
                raise FeatmixError(f"{files[name]} and {path} are both {name}. Rename yours.")
    return files


def find_spec(name: str, config_dirs: Sequence[Path]) -> Spec:
    """`name` may also be the path of a file."""
    files, path = table_files(config_dirs), Path(name).expanduser()
    if path.suffix.lower() in SUFFIXES:
        if path.is_file():
            return read_spec(path, path.stem)
        name = name.removesuffix(path.suffix)
    if name not in files:
        raise FeatmixError(
            f"There is no table {name}.{did_you_mean(name, files)} `featmix reproduce` lists "
            "them. Your own goes in FOLDER/table/NAME.yaml, with --config-dir FOLDER."
        )
    return read_spec(files[name], name)
