import os
import pickle
import shutil
from functools import partial

import numpy as np
import pytest

from featmix.data.images import ArrayImages
from featmix.datasets.cifar import CLASSES, FORMATS, read_class_names
from featmix.errors import FeatmixError
from tests.data import copies
from tests.data.copies import opened


def assert_is_cifar(dataset, in_order=True):
    assert dataset.classes == CLASSES[dataset.name].split()
    for split, images in dataset.splits().items():
        pixels, labels = copies.cifar_arrays(dataset.name, split)
        order = np.arange(len(labels)) if in_order else np.argsort(labels)
        assert isinstance(images, ArrayImages)
        np.testing.assert_array_equal(images.labels, labels[order])
        np.testing.assert_array_equal(images.pixels, pixels[order])


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
@pytest.mark.parametrize("layout", ["python", "binary", "folders"])
def test_every_layout_gives_the_same_pixels_and_labels(tmp_path, name, layout):
    dataset = opened(name, copies.cifar(tmp_path, name, layout))
    assert_is_cifar(dataset, in_order=layout != "folders")
    assert layout in dataset.layout


@pytest.mark.parametrize(
    "below", ["cifar-10-batches-py", "CIFAR10", "cifar_10/cifar-10-batches-py", "cifar-10-python"]
)
def test_found_below_the_root_beside_the_other_cifar(tmp_path, below):
    copies.cifar(tmp_path / below)
    copies.cifar(tmp_path / "cifar-100-python", "cifar100")
    assert opened("cifar10", tmp_path).folder == tmp_path / below


@pytest.mark.parametrize("layout", ["python", "binary", "folders"])
def test_the_other_cifar_is_refused(tmp_path, layout):
    with pytest.raises(FeatmixError, match=r"holds cifar100|no class of cifar10"):
        opened("cifar10", copies.cifar(tmp_path, "cifar100", layout))


def python2(content):
    """Python 2 wrote text and an array's bytes alike, as 8-bit strings."""

    def string(value):
        return b"T" + len(value).to_bytes(4, "little") + value

    def item(value):
        if isinstance(value, str):
            return string(value.encode())
        if isinstance(value, int):
            return b"I%d\n" % value
        if isinstance(value, list):
            return b"(" + b"".join(map(item, value)) + b"l"
        empty = b"cnumpy.core.multiarray\n_reconstruct\n(cnumpy\nndarray\n(I0\ntS'b'\ntR"
        dtype = b"cnumpy\ndtype\n(S'u1'\nI0\nI1\ntR(I3\nS'|'\nNNNI-1\nI-1\nI0\ntb"
        shape = b"(I%d\nI%d\nt" % value.shape
        return empty + b"(I1\n" + shape + dtype + b"I00\n" + string(value.tobytes()) + b"tb"

    return b"(" + b"".join(item(key) + item(value) for key, value in content.items()) + b"d."


def resaved(change):
    return lambda content: pickle.dumps(dict(change(*entry) for entry in content.items()))


def as_bytes(key, value):
    return key.encode(), [name.encode() for name in value] if "names" in key else value


def channels_last(key, value):
    return key, value.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1) if key == "data" else value


@pytest.mark.parametrize(
    "dump",
    [
        python2,
        *(partial(pickle.dumps, protocol=protocol) for protocol in (0, 2, 5)),
        resaved(as_bytes),
        resaved(channels_last),
        resaved(lambda key, value: (key, np.array(value))),
        resaved(lambda key, value: (key, list(np.array(value)))),
    ],
)
def test_pickles_as_each_python_saves_them(tmp_path, dump):
    assert_is_cifar(opened("cifar10", copies.cifar(tmp_path, dump=dump)))


def test_a_pickle_runs_no_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (copies.cifar(tmp_path) / "test_batch").write_bytes(pickle.dumps({"data": MakesAFolder()}))
    with pytest.raises(FeatmixError, match=r"test_batch.*only arrays"):
        opened("cifar10", tmp_path)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"labels": [1, 10]}, "outside 0 to 9"),
        ({"labels": [1, -1]}, "outside 0 to 9"),
        ({"labels": [1]}, "2 images but labels"),
        ({"labels": [1, 2], "data": np.zeros((2, 3072))}, "float64"),
        ({}, "no entry 'labels'"),
    ],
)
def test_a_batch_with_the_wrong_content_is_named(tmp_path, entries, message):
    batch = {"data": np.zeros((2, 3072), dtype=np.uint8), **entries}
    (copies.cifar(tmp_path) / "data_batch_3").write_bytes(pickle.dumps(batch))
    with pytest.raises(FeatmixError, match=f"data_batch_3.*{message}"):
        opened("cifar10", tmp_path)


@pytest.mark.parametrize("layout", ["python", "binary"])
@pytest.mark.parametrize("kept", [None, 0, 4000])
def test_a_missing_or_truncated_batch_is_named(tmp_path, layout, kept):
    (batch,) = copies.cifar(tmp_path, layout=layout).glob("data_batch_4*")
    batch.unlink() if kept is None else os.truncate(batch, kept)
    with pytest.raises(FeatmixError, match="data_batch_4"):
        opened("cifar10", tmp_path)


@pytest.mark.parametrize("how", [*copies.RESAVED, "removed"])
def test_the_names_file_as_people_have_it(tmp_path, how):
    file = copies.cifar(tmp_path, layout="binary") / "batches.meta.txt"
    file.unlink() if how == "removed" else copies.resave([file], how)
    assert_is_cifar(opened("cifar10", tmp_path))


def test_a_copy_that_numbers_its_classes_otherwise_gets_the_official_labels(tmp_path):
    copies.cifar(tmp_path, layout="binary")
    copies.write_lines(tmp_path / "batches.meta.txt", CLASSES["cifar10"].split()[::-1])
    labels = copies.cifar_arrays("cifar10", "train")[1]
    assert opened("cifar10", tmp_path).train.labels.tolist() == (9 - labels).tolist()


@pytest.mark.parametrize(
    "rename",
    [
        lambda name, label: str(label),
        lambda name, label: name.replace("_", " ").title(),
        lambda name, label: f"superclass_{label % 3}/{name}",
    ],
)
def test_class_folders_under_other_names(tmp_path, rename):
    copies.cifar(tmp_path, "cifar100", "folders")
    for folder in list(tmp_path.glob("*/*")):
        label = CLASSES["cifar100"].split().index(folder.name)
        os.renames(folder, folder.parent / rename(folder.name, label))
    copies.litter(tmp_path)
    dataset = opened("cifar100", tmp_path)
    pixels, labels = copies.cifar_arrays("cifar100", "train")
    found = dict(zip(dataset.train.labels.tolist(), dataset.train.pixels, strict=True))
    np.testing.assert_array_equal([found[label] for label in labels], pixels)


def test_invalid_class_folders_are_named(tmp_path):
    copies.write_image(copies.cifar(tmp_path, layout="folders") / "test" / "cat" / "large.png")
    with pytest.raises(FeatmixError, match=r"large\.png: it has 8 × 6"):
        opened("cifar10", tmp_path)
    shutil.rmtree(tmp_path / "test")
    with pytest.raises(FeatmixError, match="no test/"):
        opened("cifar10", tmp_path)


def test_the_class_names_are_the_real_ones(real_data):
    for name, archive, folder in (
        ("cifar10", FORMATS["cifar10"][1], "cifar-10-batches-bin"),
        ("cifar100", FORMATS["cifar100"][0], "cifar-100-python"),
    ):
        real = read_class_names(archive, real_data / folder / archive.names)
        assert real == CLASSES[name].split()
