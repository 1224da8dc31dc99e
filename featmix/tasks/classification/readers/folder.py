"""A user's own train/CLASS/, with test/CLASS/, val/CLASS/ or both."""

from pathlib import Path

from featmix.data.dataset import Dataset
from featmix.data.locate import DatasetAbsent, image_folder, root_of
from featmix.data.settings import DatasetSettings
from featmix.errors import FeatmixError, did_you_mean
from featmix.tasks.classification.readers.class_folders import (
    TEST,
    TRAIN,
    VAL,
    ClassFolders,
    numbered,
)


def read(settings: DatasetSettings) -> Dataset:
    folder = root_of(settings)
    train_root = image_folder(folder, *TRAIN)
    if train_root is None:
        raise _no_train(folder)
    train = ClassFolders(train_root)
    train.require_classes()
    if len(train.classes) < 2:
        raise FeatmixError(
            f"{train_root} has only one class, {min(train.classes)}. The class folders must lie "
            "directly in it, and there must be two or more."
        )

    roots = (image_folder(folder, *VAL), image_folder(folder, *TEST))
    scored = [ClassFolders(root) for root in roots if root]
    if not scored:
        raise FeatmixError(f"{folder} has no test/ or val/. Add one, with a folder a class.")
    notes = []
    # Competitions come with a labelled val/ and an unlabelled test/.
    if len(scored) == 2 and len(scored[1].classes) < 2 and not scored[1].classes & train.classes:
        notes.append(f"{scored.pop().root} has no class folders; {scored[0].root} is the test set.")
    for tree in scored:
        tree.require_classes()
        _require_same_names(train, tree)

    trees = [train, *scored]
    classes = sorted({name for tree in trees for name in tree.classes})
    label_of = numbered(classes)
    roles = ["training", "validation", "testing"] if len(scored) == 2 else ["training", "testing"]
    return Dataset(
        name=settings.name,
        classes=classes,
        train=train.images(label_of),
        test=scored[-1].images(label_of),
        val=scored[0].images(label_of) if len(scored) == 2 else None,
        layout=", ".join(
            f"{tree.root.relative_to(folder)}/CLASS/ for {role}"
            for tree, role in zip(trees, roles, strict=True)
        ),
        folder=folder,
        notes=notes + [note for tree in trees for note in tree.notes],
    )


def _no_train(folder: Path) -> DatasetAbsent:
    finding = f"There is no train/ in {folder}" if folder.exists() else f"{folder} does not exist"
    below = sorted(path.parent for path in folder.glob("*/train") if path.is_dir())
    example = f", such as {below[0]}" if below else ""
    return DatasetAbsent(
        f"{finding}. Set dataset.root to the folder with train/CLASS/ and test/CLASS/{example}."
    )


def _require_same_names(train: ClassFolders, other: ClassFolders) -> None:
    """One class under two spellings would be scored as two."""

    def spelling(name: str) -> str:
        if name.isdecimal():
            return str(int(name))
        return " ".join(name.casefold().replace("_", " ").replace("-", " ").split())

    unmatched = {spelling(name): name for name in train.classes - other.classes}
    for name in sorted(other.classes - train.classes):
        if twin := unmatched.get(spelling(name)):
            raise FeatmixError(
                f"{other.root / name} and {train.root / twin} seem to be one class. "
                "Give both folders the same name."
            )
    if not other.classes & train.classes:
        name = min(other.classes)
        raise FeatmixError(
            f"{other.root} shares no class with {train.root}: it has {name}, for example. "
            f"Name the class folders alike.{did_you_mean(name, train.classes)}"
        )
