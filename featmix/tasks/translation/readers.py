"""IWSLT14, Multi30k and the user's own parallel text, as SPLIT.LANGUAGE files."""

from collections.abc import Sequence
from pathlib import Path

from featmix.data.dataset import Counts, Dataset
from featmix.data.locate import find_folder
from featmix.datasets.split_names import split_of, words_of
from featmix.errors import FeatmixError
from featmix.tasks.translation import TextSettings, require_extra
from featmix.tasks.translation.text import Pairs, read_lines, read_pairs


def iwslt14(settings: TextSettings) -> Dataset:
    languages = _languages(settings)
    names = ["iwslt14.tokenized." + "-".join(pair) for pair in (languages, languages[::-1])]
    remedy = "fairseq's examples/translation/prepare-iwslt14.sh makes it."
    folder = _find(settings, [*names, "iwslt14"], "test", remedy)
    official = Counts(160_239, 6750, 1) if set(languages) == {"de", "en"} else None
    stems = {"train": "train", "val": "valid", "test": "test"}
    return _read(settings, folder, stems, official, _merges(folder / "code"))


def multi30k(settings: TextSettings) -> Dataset:
    stems = {"train": "train", "val": "val", "test": "test_2016_flickr"}
    stems = {split: f"{stem}.lc.norm.tok" for split, stem in stems.items()}
    names = ("multi30k", "dataset", "data", "task1", "tok")
    folder = _find(settings, names, stems["test"], "Clone github.com/multi30k/dataset there.")
    return _read(settings, folder, stems, Counts(29_000, 1000, 1))


def text_folder(settings: TextSettings) -> Dataset:
    remedy = (
        "dataset.source_language and dataset.target_language give the files' suffixes, and "
        "dataset.parallel_files=[TRAIN,VAL,TEST] their names."
    )
    named = settings.parallel_files
    folder = _find(settings, ["text_folder"], named[-1] if named else "test", remedy)
    if named:
        splits = ("train", "val", "test") if len(named) == 3 else ("train", "test")
        return _read(settings, folder, dict(zip(splits, named, strict=True)))
    return _read(settings, folder, {"train": "train"} | _stems_by_split(settings, folder))


def _stems_by_split(settings: TextSettings, folder: Path) -> dict[str, str]:
    """Refuses parallel files that would be left over."""
    paths = [*folder.glob("[!.]*")]
    paths += [path for top in paths if _split_named(top.name) for path in top.rglob("[!.]*")]
    texts = (path for path in paths if path.suffix[1:] in _languages(settings) and path.is_file())
    stems: dict[str, str] = {}
    for stem in sorted({str(path.relative_to(folder).with_suffix("")) for path in texts}):
        split = _split_named(stem)
        files = _files(settings, folder, stem)
        # A lone file with a plain name has lost its partner, which reading it will say.
        if not (split and stem.isalpha()) and not _are_parallel(*files):
            continue
        if split is None or split in stems:
            clash = (
                f"{stems[split]} is the {split} split too" if split else "its name tells no split"
            )
            raise FeatmixError(
                f"{files[0]} and {files[1].name} are parallel text, but {clash}. Join files of one "
                "split, or name those to read: dataset.parallel_files=[TRAIN,VAL,TEST], without "
                "the language. VAL is optional."
            )
        stems[split] = stem
    return stems


def _split_named(name: str) -> str | None:
    return "val" if "dev" in words_of(name) else split_of(name)


def _are_parallel(source: Path, target: Path) -> bool:
    """Two vocabularies, or text in one language, are not."""
    return (
        source.exists() and target.exists() and len(read_lines(source)) == len(read_lines(target))
    )


def _languages(settings: TextSettings) -> tuple[str, str]:
    return settings.source_language, settings.target_language


def _files(settings: TextSettings, folder: Path, stem: str) -> list[Path]:
    return [folder / f"{stem}.{language}" for language in _languages(settings)]


def _find(settings: TextSettings, names: Sequence[str], stem: str, remedy: str) -> Path:
    require_extra()
    return find_folder(settings, names, list(map(str, _files(settings, Path(), stem))), remedy)


def _merges(path: Path) -> str:
    lines = read_lines(path)
    header = int(lines[:1] in (["#version: 0.1"], ["#version: 0.2"]))
    for number, line in enumerate(lines[header:] or [""], start=header + 1):
        if line.count(" ") != 1 or line.startswith("#version:"):
            raise FeatmixError(f"{path}, line {number}: this is no merge of subword-nmt.")
    return "\n".join(lines)


def _read(
    settings: TextSettings,
    folder: Path,
    stems: dict[str, str],
    official: Counts | None = None,
    merges: str | None = None,
) -> Dataset:
    splits, notes = {}, []
    for split, stem in stems.items():
        source, target = _files(settings, folder, stem)
        if split == "train" and not source.exists() and not target.exists():
            splits[split] = Pairs([], [])  # enough for scoring
            continue
        splits[split] = pairs = read_pairs(source, target, merges)
        for path, lines in ((source, pairs.sources), (target, pairs.targets)):
            if "" in lines:
                notes.append(
                    f"{path}, line {lines.index('') + 1} is empty ({lines.count(''):,} in all). "
                    "Check that the two sides still line up."
                )
    return Dataset(
        name=settings.name,
        classes=[],
        train=splits["train"],
        val=splits.get("val"),
        test=splits["test"],
        layout=", ".join(f"{stem}.{{{','.join(_languages(settings))}}}" for stem in stems.values()),
        folder=folder,
        official=official,
        notes=notes,
    )
