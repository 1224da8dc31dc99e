"""However one labelled set is laid out and listed, it gets its labels and splits, or a refusal."""

import random

import pytest

from featmix.errors import FeatmixError
from tests.data.copies import names, opened, write_image, write_lines

CLASSES = (["ant", "cat", "great dane"], ["0", "1", "2"], ["1", "20", "1000"])
PLACES = (
    *("{split}/{label}", "{split}/{label}/images", "{split}", "images", "images/{label}"),
    *("{split}/shard_{bucket}", "{split}/{bucket}", "part_{bucket}"),
)


def write_set(root, rng):
    """By file name, each image's split and label."""
    classes, place = rng.choice(CLASSES), rng.choice(PLACES)
    rows = []
    for n in range(24):
        row = {"split": "test" if n % 4 == 3 else "train", "label": classes[n % 3]}
        row |= {"bucket": n // 12, "name": f"{n // 12}abc{n:06}.png", "age": rng.randrange(3)}
        row["path"] = f"{place.format(**row)}/{row['name']}"
        write_image(root / row["path"], n % 3)
        if "{label}" in place and n % 5 == 0:
            write_image(root / row["path"].replace(".png", "_mask.png"))
        rows.append(row)
    if not place.startswith("{split}/{label}") or rng.random() < 0.5:
        write_lists(root, rows, rng)
    return {row["name"]: (row["split"], row["label"]) for row in rows}


def write_lists(root, rows, rng):
    headers = {
        rng.choice(["name", "path"]): rng.choice(["file_name", "Image", "id", "Bild"]),
        "label": rng.choice(["label", "CLASS", "species", "Tier"]),
    }
    if rng.random() < 0.4:
        headers["age"] = "age"
    if is_one := rng.random() < 0.5:
        headers["split"] = rng.choice(["split", "Set"])
    keys, separator = rng.sample(list(headers), len(headers)), rng.choice(",;\t|")
    file = rng.choice(["labels", "metadata", "zoo"] if is_one else ["{}", "{}_labels", "meta/{}"])
    thousand = rng.choice(["1000", '"1,000"', "1.000"])
    for split in [None] if is_one else ["train", "test"]:
        lines = [
            separator.join(thousand if row[key] == "1000" else str(row[key]) for key in keys)
            for row in rng.sample(rows, len(rows))
            if split in (None, row["split"])
        ]
        title = ["Our labels", ""] if rng.random() < 0.2 else []
        header = separator.join(headers[key] for key in keys)
        write_lines(root / f"{file.format(split)}.csv", [*title, header, *lines])


@pytest.mark.slow
def test_no_layout_gives_other_labels_or_splits(tmp_path):
    refusals = 0
    for seed in range(120):
        truth = write_set(root := tmp_path / str(seed), random.Random(seed))
        try:
            dataset = opened("folder", root)
        except FeatmixError as error:
            assert "dataset." in str(error), f"seed {seed}"
            refusals += 1
            continue
        read = {
            name.rpartition("/")[2]: (split, dataset.classes[label])
            for split, images in dataset.splits().items()
            for name, label in zip(names(images), images.labels, strict=True)
        }
        assert read == truth, f"seed {seed}"
    assert refusals < 40
