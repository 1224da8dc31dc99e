import shutil

import pytest

from featmix.errors import FeatmixError
from tests.data import copies
from tests.data.copies import WNIDS, opened
from tests.tasks import scenes

SETS = [
    ("cub", copies.cub, "CUB_200_2011", "cub"),
    ("aircraft", copies.aircraft, "fgvc-aircraft-2013b", "aircraft"),
    ("imagenet", copies.imagenet, "imagenet", "ILSVRC2012"),
    ("cifar10", copies.cifar, "cifar-10-batches-py", "cifar10"),
    ("modelnet10", scenes.modelnet, "ModelNet10", "modelnet"),
]


@pytest.mark.parametrize(("name", "make", "usual", "other"), SETS)
def test_of_two_copies_the_exact_one_wins_or_both_are_named(tmp_path, name, make, usual, other):
    make(tmp_path / usual)
    make(tmp_path / f"_{usual}")
    (tmp_path / other).symlink_to(tmp_path / usual)
    assert opened(name, tmp_path).folder.resolve().is_relative_to(tmp_path / usual)
    (tmp_path / other).unlink()
    make(tmp_path / other)
    with pytest.raises(FeatmixError, match=f"{usual}.* and .*{other}.* fit equally well"):
        opened(name, tmp_path)


def test_two_copies_of_a_voc_year_are_both_named(tmp_path):
    for folder in ("VOC2007", "VOCdevkit/VOC2007"):
        copies.write_lines(tmp_path / folder / "ImageSets/Main/trainval.txt", ["000001"])
    with pytest.raises(FeatmixError, match=r"VOC2007 and .*VOCdevkit/VOC2007 fit equally well"):
        opened("voc", tmp_path)


def test_a_shelved_split_is_not_added_to_the_meshes(tmp_path):
    before = opened("modelnet10", scenes.modelnet(tmp_path)).fingerprint()
    shutil.copytree(tmp_path / "bed/test", tmp_path / "bed/_test")
    assert opened("modelnet10", tmp_path).fingerprint() == before


def test_two_label_files_are_named_if_they_differ(tmp_path):
    solution = copies.imagenet(tmp_path, flat=True) / "LOC_val_solution.csv"
    shutil.copy(solution, tmp_path / "val")
    assert len(opened("imagenet", tmp_path).test) == 4
    copies.edit(solution, "1 2 3 4", "1 2 3 5")
    with pytest.raises(FeatmixError, match="They differ"):
        opened("imagenet", tmp_path)


@pytest.mark.parametrize(
    ("name", "make", "training"),
    [
        ("imagenet", copies.imagenet, "train"),
        ("imagenet", lambda folder: copies.imagenet(folder, flat=True), "train"),
        ("folder", copies.imagenet, "train"),
        ("cifar10", copies.cifar, "data_batch_*"),
        ("cifar10", lambda folder: copies.cifar(folder, layout="folders"), "train"),
        ("aircraft", copies.aircraft, "data/images/000001*"),
        ("modelnet10", scenes.modelnet, "*/train"),
        ("voc", scenes.voc, "*/ImageSets/Main/train*"),
    ],
)
def test_the_test_split_is_enough_for_scoring_only(tmp_path, name, make, training):
    make(root := tmp_path / name)
    whole = opened(name, root)
    for path in list(root.glob(training)):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    dataset = opened(name, root, for_scoring=True, val_fraction=0.5, train_size=2)
    assert (dataset.classes, dataset.test.fingerprint()) == (
        whole.classes,
        whole.test.fingerprint(),
    )
    with pytest.raises(FeatmixError, match=r"serves only `featmix eval`|it is missing"):
        opened(name, root)


@pytest.mark.parametrize(("name", "below"), [("imagenet", ""), ("folder", ""), ("folder", "val")])
def test_a_test_folder_that_lacks_a_class_takes_the_networks_labels(tmp_path, name, below):
    copies.class_folders(tmp_path / "val", ["", *WNIDS[1:]])
    dataset = opened(name, tmp_path / below, for_scoring=True, classes=list(WNIDS))
    assert (dataset.classes, dataset.test.labels.tolist()) == (list(WNIDS), [1, 1, 2, 2])
