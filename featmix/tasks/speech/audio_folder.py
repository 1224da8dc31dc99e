"""The user's own audio, as CLASS/clip or SPLIT/CLASS/clip."""

import unicodedata
from pathlib import Path

import numpy as np

from featmix.data import subsets
from featmix.data.dataset import Dataset
from featmix.data.locate import absent, root_of
from featmix.data.samples import Unreadable
from featmix.data.settings import TEST_FRACTION
from featmix.errors import FeatmixError
from featmix.tasks.classification.readers.split_names import split_of
from featmix.tasks.speech import ClipSettings
from featmix.tasks.speech.audio_files import cut_notes, list_clips, require_libraries
from featmix.tasks.speech.samples import NOISE_FOLDER, ClipSet, is_noise, read_noise

LAYOUTS = "Lay the clips out as CLASS/clip.wav, or as train/CLASS/clip.wav and test/CLASS/clip.wav."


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
    tested = {each for split in class_of.keys() - {"train"} for each in class_of[split].values()}
    if NOISE_FOLDER in set(classes) - tested:
        notes.append(
            f"{root / folders['train'] / NOISE_FOLDER} is read as a class. If it holds the noise "
            f"to add in training, move it to {root}."
        )
    label_of = {name: label for label, name in enumerate(classes)}

    def clips(split: str) -> ClipSet:
        own = class_of.get(split, {})
        labels = np.array([label_of[each] for each in own.values()], dtype=np.int64)
        return ClipSet(root, list(own), labels, settings.seconds)

    train, val, test = map(clips, ("train", "val", "test"))
    layout = " and ".join(f"{prefix}CLASS/" for prefix in folders.values())
    is_test_drawn = not len(val) and not len(test)
    if not is_test_drawn and settings.test_fraction != TEST_FRACTION:
        notes.append(f"{root} has test clips of its own, so dataset.test_fraction has no effect.")
    if is_test_drawn:
        drawn = subsets.train_and_test(train.labels, settings.test_fraction, root, "clip")
        train, test = map(train.subset, drawn)
        layout += f", with {100 * settings.test_fraction:g} % of each class drawn for testing"
    elif not len(test):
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
        layout=layout,
        announces_layout=True,
        is_test_drawn=is_test_drawn,
        folder=root,
        notes=notes + cut_notes([root / name for name in names], settings.seconds),
        faults=faults,
        per_class_metric=True,
    )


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
    if "train" in class_of and len(classes) < 2:
        raise FeatmixError(
            f"{root} has only the class {min(classes)}. Set dataset.root to the folder that holds "
            "the class folders."
        )
    return sorted(classes)
