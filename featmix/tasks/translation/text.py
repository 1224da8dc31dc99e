"""IWSLT14, Multi30k and other parallel text: SPLIT.LANGUAGE files of one sentence a line."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from featmix.data.dataset import Counts, Dataset
from featmix.data.locate import find_folder
from featmix.data.samples import SampleSet
from featmix.data.settings import DatasetSettings, register_dataset
from featmix.datasets.class_folders import split_of, words_of
from featmix.errors import FeatmixError
from featmix.settings import setting

MAX_CHARACTERS = 2000
MAX_BYTES = 1 << 30
# This mark ends a subword that is not the last of its word.
JOINER = "@@"
# SentencePiece, GPT-2 and CLIP write these marks in place of the space between two words.
SPACE_MARKS = ("\u2581", "\u0120", "</w>")
# WordPiece and OpenNMT mark the spaces within a word.
INNER_SPACE = re.compile(r" ##(?=\w)| ?\uffed ?")


def read_lines(path: Path) -> list[str]:
    """Return the lines, with single spaces between words. Only a line feed ends a line: a stray
    carriage return or U+2028 would otherwise shift one side against the other."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise FeatmixError(f"{path} is above the limit of {MAX_BYTES >> 30} GiB.")
        text = path.read_bytes().decode()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise FeatmixError(f"{path}, line {line}: this is not UTF-8. Save it as UTF-8.") from None
    except OSError as error:
        raise FeatmixError(f"Cannot read {path}: {error.strerror}.") from error
    if "\0" in text:  # as in UTF-16 without a byte-order mark, which may decode
        line = text.count("\n", 0, text.index("\0")) + 1
        raise FeatmixError(f"{path}, line {line}: this is not UTF-8 text. Save it as UTF-8.")
    # Joined files have byte-order marks within, and macOS may store an accent apart.
    text = unicodedata.normalize("NFC", text.replace("\ufeff", "")).rstrip()
    if "\r" in text and "\n" not in text:
        raise FeatmixError(f"{path} ends its lines with CR alone. Save it with LF or CRLF.")
    return [" ".join(line.split()) for line in text.split("\n")] if text else []


def joined(subwords: str) -> str:
    return f"{subwords} ".replace(f"{JOINER} ", "").strip()


def piece_joiner(lines: Sequence[str]) -> Callable[[str], str] | None:
    """If another tool has cut these lines into pieces, a function that gives a line's words."""
    for mark in SPACE_MARKS:
        if sum(mark in line for line in lines) > len(lines) / 2:
            return lambda line: " ".join(line.replace(" ", "").replace(mark, " ").split())
    # A line whose words are all common has no such mark.
    if sum(bool(INNER_SPACE.search(line)) for line in lines) > len(lines) / 10:
        return lambda line: INNER_SPACE.sub("", line)
    return None


def sentence_error(sentence: str, path: Path, line: int) -> FeatmixError | None:
    if len(sentence) > MAX_CHARACTERS:
        return FeatmixError(
            f"{path}, line {line}: {len(sentence):,} characters are above the limit of "
            f"{MAX_CHARACTERS:,}. Put one sentence on each line."
        )
    if joined(sentence) != sentence:
        return FeatmixError(
            f"{path}, line {line}: a word ends in {JOINER}, as a subword does. Give whole words."
        )
    return None


class Pairs(SampleSet):
    noun = "sentence"

    def __init__(self, sources: list[str], targets: list[str], merges: str | None = None) -> None:
        """`merges` are the dataset's own, in subword-nmt's format."""
        self.sources, self.targets, self.merges = sources, targets, merges
        self.labels = np.zeros(len(sources), dtype=np.int64)
        self._fingerprint = ""

    def name(self, index: int) -> str:
        return self.sources[index]

    def load(self, index: int) -> tuple[str, str]:
        return self.sources[index], self.targets[index]

    def subset(self, indices: np.ndarray) -> "Pairs":
        sources, targets = ([side[i] for i in indices] for side in (self.sources, self.targets))
        return Pairs(sources, targets, self.merges)

    def digests(self) -> np.ndarray:
        pairs = map("\n".join, zip(self.sources, self.targets, strict=True))
        return np.frombuffer(b"".join(hashlib.sha256(p.encode()).digest()[:8] for p in pairs), "u8")

    def fingerprint(self) -> str:
        if not self._fingerprint:
            content = json.dumps([self.sources, self.targets, self.merges]).encode()
            self._fingerprint = hashlib.sha256(content).hexdigest()[:16]
        return self._fingerprint


def read_pairs(source: Path, target: Path, merges: str | None = None) -> Pairs:
    """With `merges`, the files hold subwords, which are joined to words again."""
    sides = {path: read_lines(path) for path in (source, target)}
    shorter, longer = sorted(sides, key=lambda path: len(sides[path]))
    if (count := len(sides[shorter])) < len(sides[longer]):
        raise FeatmixError(
            f"{longer}, line {count + 1}: it has no partner. That file has {len(sides[longer]):,} "
            f"lines and {shorter} has {count:,}; line N of one must translate line N of the other."
        )
    for path, lines in sides.items():
        if merges is not None:
            lines[:] = map(joined, lines)
        for number, line in enumerate(lines, start=1):
            if error := sentence_error(line, path, number):
                raise error
    return Pairs(sides[source], sides[target], merges)


class TextSettings(DatasetSettings):
    source_language: str = setting("de", "The suffix of the files to translate from.")
    target_language: str = setting("en", "The suffix of the files to translate into.")
    parallel_files: list[str] | None = setting(
        None,
        "Your files' names without the language, as `[TRAIN,TEST]` or `[TRAIN,VAL,TEST]`. Default: "
        "all parallel files, if each name tells its own split.",
        in_recipe=False,
    )
    merges: int = setting(
        10_000, "Subword merges to learn, on both languages together.", minimum=1, maximum=100_000
    )

    def inactive(self) -> dict[str, str]:
        given = {"merges": "its merges are in the file `code`"} if self.name == "iwslt14" else {}
        if self.name != "text_folder":
            given["parallel_files"] = "it needs dataset=text_folder"
        return super().inactive() | given

    def check(self) -> None:
        super().check()
        languages = {self.source_language, self.target_language}
        if len(languages) < 2 or not all(re.fullmatch(r"[\w-]+", name) for name in languages):
            raise FeatmixError(
                "dataset.source_language and dataset.target_language must be two different "
                "suffixes of files, such as de and en."
            )
        if self.parallel_files is not None and len(self.parallel_files) not in (2, 3):
            raise FeatmixError("dataset.parallel_files must be [TRAIN,TEST] or [TRAIN,VAL,TEST].")


def require_extra() -> None:
    if not (find_spec("sacrebleu") and find_spec("subword_nmt")):
        raise FeatmixError(
            "Translation needs featmix's extra `translation`: pip install sacrebleu subword-nmt."
        )


@register_dataset("iwslt14", task="translation")
def iwslt14(settings: TextSettings) -> Dataset:
    languages = _languages(settings)
    names = ["iwslt14.tokenized." + "-".join(pair) for pair in (languages, languages[::-1])]
    remedy = "fairseq's examples/translation/prepare-iwslt14.sh makes it."
    folder = _find(settings, [*names, "iwslt14"], "test", remedy)
    official = Counts(160_239, 6750, 1) if set(languages) == {"de", "en"} else None
    stems = {"train": "train", "val": "valid", "test": "test"}
    return _read(settings, folder, stems, official, _merges(folder / "code"))


@register_dataset("multi30k", task="translation")
def multi30k(settings: TextSettings) -> Dataset:
    stems = {"train": "train", "val": "val", "test": "test_2016_flickr"}
    stems = {split: f"{stem}.lc.norm.tok" for split, stem in stems.items()}
    names = ("multi30k", "dataset", "data", "task1", "tok")
    folder = _find(settings, names, stems["test"], "Clone github.com/multi30k/dataset there.")
    return _read(settings, folder, stems, Counts(29_000, 1000, 1))


@register_dataset("text_folder", task="translation")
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
    """Return each split's file name. Refuse parallel files that no split would use."""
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
    """Return False for two vocabularies, or for text in only one language."""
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
            splits[split] = Pairs([], [])  # Scoring needs no training text.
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
