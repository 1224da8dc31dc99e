import csv
import math

import numpy as np
import pytest

from featmix.errors import FeatmixError
from featmix.methods.attribute_mix.plus import (
    AttributeMixPlus,
    PoolChoice,
    attribute_probabilities,
    entropy,
)

LOG = math.log
# Four classes, k = 2, in the head's order: class 0's two attributes, then class 1's, ...
SURE = [0, 0, 50, 50, 0, 0, 0, 0]  # 0 + 0 bits
TORN = [LOG(2), 0, 0, -50, 0, -50, -50, -50]  # (1/2, 1/4, 1/4, 0) and (1, 0, 0, 0): 1.5 + 0 bits
BLANK = [0] * 8  # 2 + 2 bits


def choose(rows, duplicate=(), files=None, **settings):
    stored = {
        "logits": np.array(rows, dtype=np.float32),
        "duplicate": np.isin(np.arange(len(rows)), duplicate),
        "files": np.array(files or [f"{row}.jpg" for row in range(len(rows))]),
    }
    return PoolChoice.make(stored, 2, AttributeMixPlus(pool="pool", **settings))


def test_each_attribute_has_a_softmax_over_the_classes():
    p = attribute_probabilities(np.array([TORN]), 2, 1)
    assert np.allclose(p[0].T, [[0.5, 0.25, 0.25, 0], [1, 0, 0, 0]])
    colder = attribute_probabilities(np.array([TORN]), 2, 0.5)
    assert colder[0, :, 0] == pytest.approx([4 / 6, 1 / 6, 1 / 6, 0])


def test_the_entropy_is_in_bits_and_summed_over_attributes():
    p = attribute_probabilities(np.array([SURE, TORN, BLANK, [1e4, *BLANK[1:]]]), 2, 1)
    assert entropy(p) == pytest.approx([0, 1.5, 4, 2])


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"tau": 1.4}, [0, 0, 1, 0]),
        ({"tau": 1.6}, [0, 1, 1, 0]),
        ({"tau": 1.4, "temperature": 0.5}, [0, 1, 1, 0]),
        ({"keep": 0.34}, [0, 0, 1, 0]),
        ({"keep": 1}, [1, 1, 1, 0]),
    ],
)
def test_the_filter_keeps_low_entropy_and_never_a_test_image(settings, kept):
    assert choose([BLANK, TORN, SURE, SURE], duplicate=[3], **settings).kept.tolist() == kept


def test_image_labels_give_all_attributes_the_top_class():
    choice = choose([TORN, SURE], labels="image")
    assert choice.targets[:, :, 0].tolist() == [[1, 0, 0, 0], [0, 1, 0, 0]]
    assert (choice.targets[:, :, 0] == choice.targets[:, :, 1]).all()
    assert choice.entropy == pytest.approx([1.5, 0], abs=1e-6)


def test_an_empty_filter_shows_the_quantiles():
    with pytest.raises(FeatmixError, match=r"tau=1 keeps none.*0%: 1.5, .*50%: 2.75, .*100%: 4"):
        choose([TORN, BLANK], tau=1).refuse_if_empty(AttributeMixPlus(pool="pool", tau=1))
    with pytest.raises(FeatmixError, match="copy of a held-out image"):
        choose([SURE], duplicate=[0]).refuse_if_empty(AttributeMixPlus(pool="pool"))


def test_file_names_stay_text_in_the_csv(tmp_path):
    files = ["=1+1.jpg", 'a, "b"\n.jpg', "vögel/é.jpg"]
    choose([SURE, TORN, BLANK], files=files, tau=2).write_csv(tmp_path / "pool.csv")
    with (tmp_path / "pool.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["file"] for row in rows] == ["./=1+1.jpg", *files[1:]]
    assert [row["kept"] for row in rows] == ["1", "1", "0"]
    assert [float(row["entropy"]) for row in rows] == pytest.approx([0, 1.5, 4], abs=1e-6)
