# plants.py:  featmix train --plugin plants.py dataset=plants dataset.root=/data/plants
import csv
from pathlib import Path

from featmix import Dataset, FileImages, register_dataset


@register_dataset("plants")
def plants(settings, fold: int = 0) -> Dataset:  # +dataset.options.fold=1
    root = Path(settings.root)
    rows = list(csv.DictReader((root / "labels.csv").read_text().splitlines()))
    classes = sorted({row["species"] for row in rows})

    def split(test: bool) -> FileImages:  # fingerprints itself
        own = [row for row in rows if (int(row["fold"]) == fold) == test]
        labels = [classes.index(row["species"]) for row in own]
        return FileImages.from_names(root, [row["file"] for row in own], labels)

    return Dataset(
        name="plants", classes=classes, layout="labels.csv", train=split(False), test=split(True)
    )
