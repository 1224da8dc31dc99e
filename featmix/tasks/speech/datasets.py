"""Speech Commands, and the user's own audio as CLASS/clip or SPLIT/CLASS/clip."""

import math
import re
import unicodedata
from pathlib import Path
from typing import Any

import numpy as np

from featmix.data.dataset import Counts, Dataset
from featmix.data.download import DownloadSource
from featmix.data.listing import is_junk, suffix_of
from featmix.data.lists import read_names
from featmix.data.locate import ONE_COPY, absent, candidates, choose, root_of
from featmix.data.samples import Unreadable
from featmix.data.settings import TEST_FRACTION, DatasetSettings, register_dataset
from featmix.datasets.class_folders import split_of
from featmix.errors import FeatmixError
from featmix.settings import setting
from featmix.tasks.speech.audio import (
    MARGIN_SECONDS,
    MAX_SECONDS,
    NOISE_FOLDER,
    RATE,
    SILENCE,
    ClipSet,
    is_noise,
    list_clips,
    read_noise,
    require_libraries,
)

KEYWORDS = ("yes", "no", "up", "down", "left", "right", "on", "off", "stop", "go")
CLASSES = ("unknown", "silence", *KEYWORDS)
ONLY_IN_VERSION_2 = ("backward", "follow", "forward", "learn", "visual")
LISTS = ("validation_list.txt", "testing_list.txt")
# Training, validation and test files.
OFFICIAL = {1: (51_088, 6_798, 6_835), 2: (84_843, 9_981, 11_005)}
HOST = "https://storage.googleapis.com/download.tensorflow.org/data"
SOURCES = {
    version: DownloadSource(f"{HOST}/{name}.tar.gz", (md5,), name, is_flat=True)
    for version, name, md5 in (
        (1, "speech_commands_v0.01", "3cd23799cb2bbdec517f1cc028f8d43c"),
        (2, "speech_commands_v0.02", "6b74f3901214cb2c2934e98196829835"),
    )
}

LAYOUTS = "Lay the clips out as CLASS/clip.wav, or as train/CLASS/clip.wav and test/CLASS/clip.wav."
LIST_SUFFIXES = ("csv", "tsv", "txt", "json", "jsonl")


class ClipSettings(DatasetSettings):
    seconds: float | None = setting(
        None,
        "Audio clips are cut or padded at the end to this length. Default: your longest clip's, "
        "rounded up; 1 for Speech Commands.",
        minimum=0.25,
        maximum=MAX_SECONDS,
    )
    version: int = setting(
        1, "Speech Commands' version: 1 is v0.01, and 2 is v0.02.", choices=(1, 2)
    )

    @property
    def clip_seconds(self) -> float:
        return self.seconds or 1.0

    @property
    def clip_length(self) -> int:
        """The length in samples."""
        return round(self.clip_seconds * RATE)

    def measure_defaults(self) -> None:
        super().measure_defaults()
        if self.name == "audio_folder" and self.seconds is None:
            self.seconds = needed_seconds(root_of(self))

    def recipe(self) -> dict[str, Any]:
        seconds = {} if "seconds" in self.inactive() else {"seconds": self.clip_seconds}
        return super().recipe() | seconds

    def inactive(self) -> dict[str, str]:
        inactive = super().inactive()
        if self.name != "speech_commands":
            inactive["version"] = "it needs dataset=speech_commands"
        if self.name == "audio_folder":
            del inactive["test_fraction"], inactive["lists"]
        return inactive


@register_dataset("speech_commands", task="speech")
def speech_commands(settings: ClipSettings) -> Dataset:
    """Speech Commands (Warden, 2018), split by its two lists, in twelve classes."""
    require_libraries()
    folder = _find(settings)
    names, notes = list_clips(folder)
    val_names, test_names = (_read_list(folder / name) for name in LISTS)
    if shared := set(val_names) & set(test_names):
        raise FeatmixError(
            f"{min(shared)} is in both {folder / LISTS[0]} and {LISTS[1]}. Restore them from the "
            "dataset's archive."
        )
    listed = {*val_names, *test_names}
    train_names = [name for name in names if _is_word(name) and name not in listed]

    def clips(files: list[str], silent: int) -> ClipSet:
        words = [name.partition("/")[0] for name in files]
        classes = [word if word in KEYWORDS else "unknown" for word in words] + ["silence"] * silent
        labels = [CLASSES.index(name) for name in classes]
        return ClipSet(folder, files + [SILENCE] * silent, labels, settings.clip_seconds)

    train, val = (clips(files, _silent(len(files))) for files in (train_names, val_names))
    test = clips(test_names, 0)
    faults: list[Unreadable] = []
    train.noise = read_noise(folder, names, faults)
    official_train, official_val, official_test = OFFICIAL[settings.version]
    shortfalls = []
    if len(val_names) != official_val:
        shortfalls.append(f"{LISTS[0]} has {len(val_names):,} clips, not {official_val:,}.")
    if not len(train.noise):
        shortfalls.append(f"The copy has no recordings in {NOISE_FOLDER}/, so no noise is added.")
    protocol = f"a class-balanced subset of {LISTS[1]}"
    if settings.test_size is None:
        protocol = (
            f'every clip of {LISTS[1]}, where always answering "unknown" scores '
            f"{100 * (test.labels == 0).mean():.1f} %"
        )
    return Dataset(
        name=settings.name,
        classes=list(CLASSES),
        train=train,
        val=val,
        test=test,
        layout=f"v0.0{settings.version}, tested on {protocol}",
        announces_layout=True,
        folder=folder,
        official=Counts(official_train + _silent(official_train), official_test, len(CLASSES)),
        shortfalls=shortfalls,
        notes=notes,
        faults=faults,
    )


def _silent(files: int) -> int:
    """How many all-zero clips join a training or validation split."""
    return files // 10


def _is_word(name: str) -> bool:
    return name.count("/") == 1 and name[0].isalpha()


def _read_list(path: Path) -> list[str]:
    """Sort the names, so that the order of the lines does not change a run."""
    names = sorted(name.replace("\\", "/").removeprefix("./") for name in read_names(path))
    if wrong := [name for name in names if not _is_word(name)]:
        raise FeatmixError(f"{path} has the line {wrong[0][:80]!r}. Each must be WORD/FILE.wav.")
    return names


def _find(settings: ClipSettings) -> Path:
    """A copy's words tell its version. torchaudio keeps both versions in SpeechCommands/."""
    version, names = settings.version, [*(s.folder for s in SOURCES.values()), "speech_commands"]
    versions = {
        folder: 1 + any((folder / word).is_dir() for word in ONLY_IN_VERSION_2)
        for folder in candidates(root_of(settings), names)
        if any((folder / name).exists() for name in LISTS)
    }
    if chosen := choose((f for f in versions if versions[f] == version), names, ONE_COPY):
        return chosen
    remedy = f"Or: featmix data download dataset={settings.name} dataset.version={version}."
    if versions:
        folder, other = next(iter(versions.items()))
        remedy += f" {folder} has the words of v0.0{other}: for it, set dataset.version={other}."
    error = absent(settings, f"{LISTS[1]} of v0.0{version}", remedy)
    error.source = SOURCES[version]
    raise error


@register_dataset("audio_folder", task="speech")
def audio_folder(settings: ClipSettings) -> Dataset:
    require_libraries()
    root = root_of(settings)
    found, notes = list_clips(root) if root.exists() else ([], [])
    if not (names := [name for name in found if not is_noise(name)]):
        raise absent(settings, "audio files", LAYOUTS)
    folders = _split_folders(root, names)
    class_of = {
        split: {name: _class_of(root, name, prefix) for name in names if name.startswith(prefix)}
        for split, prefix in folders.items()
    }
    classes = _classes(root, class_of)
    layout = " and ".join(f"{prefix}CLASS/" for prefix in folders.values())
    if settings.lists:
        raise FeatmixError("dataset=audio_folder takes only dataset.lists=[], which ignores lists.")
    if folders.keys() == {"train"} and settings.lists is None and settings.splits_by_content:
        for split, (source, listed) in _held_out_lists(root, names).items():
            unlisted = class_of["train"]
            class_of[split] = {name: unlisted.pop(name) for name in listed if name in unlisted}
            folders[split], layout = source.name, f"{layout}, {source.name}"
    label_of = {name: label for label, name in enumerate(classes)}
    settings.measure_defaults()

    def clips(split: str) -> ClipSet:
        own = class_of.get(split, {})
        labels = [label_of[name] for name in own.values()]
        return ClipSet(root, list(own), labels, settings.clip_seconds)

    train, val, test = map(clips, ("train", "val", "test"))
    is_test_drawn = not len(val) and not len(test)
    if not is_test_drawn and settings.test_fraction != TEST_FRACTION:
        notes.append(f"{root} has test clips of its own, so dataset.test_fraction has no effect.")
    if len(val) and not len(test):
        val, test = test, val
        layout += f", tested on {folders['val']}"
    faults: list[Unreadable] = []
    train.noise = read_noise(root, found, faults)
    return Dataset(
        name=settings.name,
        classes=classes,
        train=train,
        val=val if len(val) else None,
        test=test,
        layout=f"{layout}, {settings.clip_seconds:g} s of each clip",
        announces_layout=True,
        is_test_drawn=is_test_drawn,
        folder=root,
        notes=notes,
        faults=faults,
    )


def needed_seconds(root: Path) -> float | None:
    """The whole seconds that hold the longest clip. None if there is no clip to measure."""
    found, _ = list_clips(root) if root.exists() else ([], [])
    if not (names := [name for name in found if not is_noise(name)]):
        return None
    durations = ClipSet(root, names, [0] * len(names), MAX_SECONDS).facts()["seconds"]
    # Sets of 30 s clips, such as GTZAN, have some that are a little longer.
    if (longest := durations.max()) > 1.1 * MAX_SECONDS:
        raise FeatmixError(
            f"{root / names[durations.argmax()]} lasts {longest:.0f} s, and a clip may have "
            f"{MAX_SECONDS}. Cut it up, or set dataset.seconds to use only each clip's start."
        )
    return float(np.clip(math.ceil(longest - MARGIN_SECONDS), 1, MAX_SECONDS))


def _held_out_lists(root: Path, names: list[str]) -> dict[str, tuple[Path, list[str]]]:
    """Return each held-out split's list file and clips. Refuse other files that name the clips."""
    file_names, lists = {name.rpartition("/")[2] for name in names}, {}
    for source in sorted([*root.glob("*"), *root.glob("*/*")]):
        if suffix_of(source.name) not in LIST_SUFFIXES or is_junk(source.name) or source.is_dir():
            continue
        text = source.read_text("utf-8-sig", "replace").replace("\\", "/")
        split, lines = split_of(source.stem), {line.strip() for line in text.strip().splitlines()}
        mentions = sum(word in file_names for word in re.split(r'[/,;"\s]', text))
        if mentions <= (0 if split else max(1, len(names) / 10)):  # A README may give examples.
            continue
        if split is None or split in lists or not lines.issubset(names):
            raise FeatmixError(
                f"{source} names the clips, and may give their labels, speakers or splits. "
                f"{LAYOUTS} Or set dataset.lists=[] to ignore that file and draw a split."
            )
        lists[split] = source, sorted(lines)
    return {split: found for split, found in lists.items() if split != "train"}


def _split_folders(root: Path, names: list[str]) -> dict[str, str]:
    """Return each split's path prefix. A train/ without subfolders is a class: train sounds."""
    tops = {name.partition("/")[0] for name in names}
    if not any(split_of(name.partition("/")[0]) for name in names if name.count("/") > 1):
        return {"train": ""}
    folders: dict[str, str] = {}
    for top in sorted(tops):
        if (split := split_of(top)) is None:
            raise FeatmixError(f"{root / top} is in none of train/, val/ and test/. {LAYOUTS}")
        if split in folders:
            raise FeatmixError(
                f"{root / folders[split]} and {root / top} both name the {split} split. Merge "
                "them, or move one away."
            )
        folders[split] = f"{top}/"
    return folders


def _class_of(root: Path, name: str, prefix: str) -> str:
    folder, _, rest = name.removeprefix(prefix).partition("/")
    if not rest:
        raise FeatmixError(f"{root / name} is in no class folder. {LAYOUTS}")
    return unicodedata.normalize("NFC", folder)  # macOS stores accents separately.


def _classes(root: Path, class_of: dict[str, dict[str, str]]) -> list[str]:
    """Return the training classes, or without training clips those of the other splits."""
    owners = {name: owner for split in class_of.values() for name, owner in split.items()}
    classes = set(class_of.get("train", owners).values())
    if name := next((name for name in owners if owners[name] not in classes), None):
        raise FeatmixError(
            f"{root / name} is of the class {owners[name]}, which has no training clips. Spell "
            "its folder as in the training split, or remove it."
        )
    tested = {name for split in class_of.keys() - {"train"} for name in class_of[split].values()}
    if NOISE_FOLDER in classes - tested:
        raise FeatmixError(
            f"{NOISE_FOLDER}/ is among the training classes. Move it to {root} if it holds the "
            "noise to add in training, or rename it if it is a class."
        )
    if "train" in class_of and len(classes) < 2:
        raise FeatmixError(
            f"{root} has only the class {min(classes)}. Set dataset.root to the folder that holds "
            "the class folders."
        )
    return sorted(classes)
