"""IWSLT14, Multi30k and the user's own parallel text, as SPLIT.LANGUAGE files."""

from collections.abc import Sequence
from pathlib import Path

from featmix.data.dataset import Counts, Dataset
from featmix.data.locate import find_folder
from featmix.errors import FeatmixError
from featmix.tasks.translation import TextSettings, require_extra
from featmix.tasks.translation.text import Pairs, read_lines, read_pairs

VALIDATION_NAMES = ("valid", "val", "dev")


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
    remedy = "dataset.source_language and dataset.target_language give the files' suffixes."
    folder = _find(settings, ["text_folder"], "test", remedy)
    stems = {"train": "train", "test": "test"}
    present = [
        folder / f"{stem}.{settings.source_language}"
        for stem in VALIDATION_NAMES
        if any(path.exists() for path in _files(settings, folder, stem))
    ]
    if len(present) > 1:
        raise FeatmixError(f"{' and '.join(map(str, present))} are both for validation. Keep one.")
    return _read(settings, folder, stems | ({"val": present[0].stem} if present else {}))


def _languages(settings: TextSettings) -> tuple[str, str]:
    return settings.source_language, settings.target_language


def _files(settings: TextSettings, folder: Path, stem: str) -> list[Path]:
    return [folder / f"{stem}.{language}" for language in _languages(settings)]


def _find(settings: TextSettings, names: Sequence[str], stem: str, remedy: str) -> Path:
    require_extra()
    return find_folder(settings, names, [p.name for p in _files(settings, Path(), stem)], remedy)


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
