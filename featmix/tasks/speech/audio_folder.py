"""The user's own audio, as CLASS/clip or SPLIT/CLASS/clip."""

import math
import re
import unicodedata
from pathlib import Path

import numpy as np

from featmix.data.dataset import Dataset
from featmix.data.listing import is_junk, suffix_of
from featmix.data.locate import absent, root_of
from featmix.data.samples import Unreadable
from featmix.data.settings import TEST_FRACTION
from featmix.datasets.split_names import split_of
from featmix.errors import FeatmixError
from featmix.tasks.speech import MAX_SECONDS, ClipSettings
from featmix.tasks.speech.audio_files import (
    MARGIN_SECONDS,
    list_clips,
    require_libraries,
)
from featmix.tasks.speech.samples import NOISE_FOLDER, ClipSet, facts_of, is_noise, read_noise

LAYOUTS = "Lay the clips out as CLASS/clip.wav, or as train/CLASS/clip.wav and test/CLASS/clip.wav."
LIST_SUFFIXES = ("csv", "tsv", "txt", "json", "jsonl")


def read(settings: ClipSettings) -> Dataset:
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
        labels = np.array([label_of[name] for name in own.values()], dtype=np.int64)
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
    durations = facts_of(root, names)["seconds"]
    # Sets of 30 s clips, such as GTZAN, have some that are a little longer.
    if (longest := durations.max()) > 1.1 * MAX_SECONDS:
        raise FeatmixError(
            f"{root / names[durations.argmax()]} lasts {longest:.0f} s, and a clip may have "
            f"{MAX_SECONDS}. Cut it up, or set dataset.seconds to use only each clip's start."
        )
    return float(np.clip(math.ceil(longest - MARGIN_SECONDS), 1, MAX_SECONDS))


def _held_out_lists(root: Path, names: list[str]) -> dict[str, tuple[Path, list[str]]]:
    """By split, its list and the clips in it. Refuses any other file that names the clips."""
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
    """By split, how its clips' paths begin. A train/ without folders is the sound of trains."""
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
    return unicodedata.normalize("NFC", folder)  # macOS stores accents in another way


def _classes(root: Path, class_of: dict[str, dict[str, str]]) -> list[str]:
    """Without training clips, as for `featmix eval`, those of the other splits."""
    owners = {name: each for split in class_of.values() for name, each in split.items()}
    classes = set(class_of.get("train", owners).values())
    for name in (name for name, each in owners.items() if each not in classes):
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
