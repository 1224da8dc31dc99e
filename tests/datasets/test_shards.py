"""Parquet and WebDataset shards give what class folders with the same images give."""

import gzip
import json
import pickle
import signal
import sys

import numpy as np
import pytest
from PIL import Image

from featmix.cli.main import main
from featmix.data.splits import without_seen
from featmix.errors import FeatmixError
from tests import running
from tests.data.copies import opened
from tests.datasets.sharded import (
    CLASSES,
    contents,
    samples,
    write_all,
    write_folder,
    write_parquet,
    write_tar,
)

FORMATS = ("parquet", "tar")
TRAIN, TEST = samples(24), samples(9, seed=1)
TINY = (
    *("dataset=folder", "backbone=resnet20", "backbone.depth=8", "backbone.pretrained=false"),
    *("dataset.image_size=12", "train.batch_size=8", "train.epochs=2", "runtime.device=cpu"),
    "runtime.workers=0",
)


@pytest.fixture
def root(tmp_path):
    return write_all(tmp_path, train=TRAIN, test=TEST)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The data's root, and the run on its class folders."""
    root = write_all(tmp_path_factory.mktemp("formats"), train=TRAIN, test=TEST)
    return root, running.train(root / "runs", f"dataset.root={root}/folder", base=TINY)


def assert_holds(images, rows):
    assert contents(images) == [content for _, content, _ in rows]
    assert images.labels.tolist() == [label for *_, label in rows]


@pytest.mark.slow
@pytest.mark.parametrize("kind", FORMATS)
def test_a_killed_run_with_workers_ends_as_the_folders_run_does(trained, tmp_path, kind):
    root, expected = trained
    overrides = f"dataset.root={root / kind}", "runtime.workers=1"
    command = running.command(tmp_path, *overrides, base=TINY)
    step = "featmix.training.trainer.Trainer.step"
    assert running.signalled(command, step, 5, signal.SIGKILL) == -signal.SIGKILL
    assert list(tmp_path.glob("*/checkpoint.pt"))
    run = running.train(tmp_path, *overrides, base=TINY)
    assert running.same_weights(run, expected)
    assert running.result(run)["last"] == running.result(expected)["last"]


def test_a_test_set_is_scored_by_class_names_without_seen_images(trained, tmp_path, capsys):
    rows = [row for row in samples(9, seed=2) + TRAIN[-1:] if row[2]]
    write_folder(tmp_path / "a", rows)
    reversed_labels = {"label": [2 - label for *_, label in rows]}
    write_parquet(
        tmp_path / "b/data/test-00000-of-00001.parquet", rows, reversed_labels, CLASSES[::-1]
    )
    write_tar(tmp_path / "c/000.tar", rows, lambda label: {"cls": CLASSES[label]})
    sets = [part for name in "abc" for part in ("--test-set", str(tmp_path / name))]
    capsys.readouterr()
    assert main(["eval", str(trained[1]), *sets]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert scores["a"] == scores["b"] == scores["c"]
    assert scores["a"]["test_examples"] == 6


@pytest.mark.slow
@pytest.mark.parametrize("kind", FORMATS)
def test_attribute_mix_finds_masks_by_the_images_own_names(root, kind):
    (root / "masks").mkdir()
    for name, _, label in TRAIN:
        Image.new("L", (12, 12), label + 1).save(root / "masks" / name)
    overrides = ["aug=attribute_mix", "mining.method=own", f"mining.masks={root}/masks"]
    overrides += [f"dataset.root={root / kind}", "train.epochs=1"]
    running.train(root / "runs", *overrides, base=TINY)
    (stored,) = (root / "runs").glob("*/masks.npz")
    assert np.load(stored)["masks"][:, 0, 0].tolist() == [label + 1 for *_, label in TRAIN]


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "none", "use_dictionary": False, "row_group_size": 7},
        {"compression": "snappy"},
        {"compression": "snappy", "write_batch_size": 3, "dictionary_pagesize_limit": 100_000},
        {"compression": "snappy", "data_page_version": "2.0", "use_dictionary": False},
        {"use_dictionary": False, "column_encoding": {"image.bytes": "DELTA_LENGTH_BYTE_ARRAY"}},
        *({"compression": name, "write_page_checksum": True} for name in ("zstd", "gzip", "lz4")),
    ],
    ids=str,
)
def test_each_image_is_found_however_the_parquet_is_encoded(tmp_path, options):
    rows = samples(9, side=170, kind="BMP") + samples(12, 1, 40, "JPEG") + samples(6, 2)
    rows += rows[::5]
    write_parquet(tmp_path / "train.parquet", rows, **options)
    write_parquet(tmp_path / "test.parquet", TEST, **options)
    dataset = opened("folder", tmp_path)
    assert_holds(pickle.loads(pickle.dumps(dataset.train)), rows)
    is_read_by_page = options.get("compression") in ("zstd", "gzip", "lz4")
    assert any("slow" in note for note in dataset.notes) == is_read_by_page
    assert is_read_by_page or (dataset.train.places["stored"] < 200_000).all()


def test_the_hubs_layout_with_subsets_hashed_names_and_secret_labels(tmp_path):
    (tmp_path / "README.md").write_text("# Insects")
    Image.new("RGB", (4, 4)).save(tmp_path / "banner.png")
    secret = [(name, content, -1) for name, content, _ in samples(3, seed=2)]
    for subset in ("full", "cropped"):
        for split, rows in {
            "train": TRAIN,
            "validation": TEST,
            "test": secret,
            "extra": TEST,
        }.items():
            columns = {"fine_label": [row[2] for row in rows], "coarse_label": [0] * len(rows)}
            path = tmp_path / subset / f"{split}-00000-of-00001-1359597a978bc4fa.parquet"
            write_parquet(path, rows, columns, image="img")
    with pytest.raises(FeatmixError, match=r"cropped, full.*dataset\.subset"):
        opened("folder", tmp_path)
    with pytest.raises(FeatmixError, match=r"fine_label and coarse_label.*dataset\.label_column"):
        opened("folder", tmp_path, subset="full")
    with pytest.raises(FeatmixError, match=r"no label column fine\..*fine_label"):
        opened("folder", tmp_path, subset="full", label_column="fine")
    dataset = opened("folder", tmp_path, subset="full", label_column="fine_label")
    assert (dataset.classes, dataset.val) == (CLASSES, None)
    assert_holds(dataset.train, TRAIN)
    assert_holds(dataset.test, TEST)
    assert "3 unlabelled" in dataset.layout
    assert "extra" in dataset.notes[0]


@pytest.mark.parametrize(
    ("beside", "classes"),
    [
        (lambda label: {"cls": f"{5 * label}\n"}, ["0", "5", "10"]),
        (lambda label: {"json": json.dumps({"label": CLASSES[label], "width": 3})}, CLASSES),
        (lambda label: {"cls": str(label), "json": json.dumps({"label": label})}, ["0", "1", "2"]),
    ],
)
def test_a_tars_labels_and_image_formats(tmp_path, beside, classes):
    rows = [
        row
        for n, kind in enumerate(["JPEG", "PNG", "WEBP"])
        for row in samples(3, n + 2, kind=kind)
    ]
    write_tar(tmp_path / "train/0.tar", rows, beside)
    write_tar(tmp_path / "val/0.tar", TEST, beside)
    write_tar(tmp_path / "test/0.tar", TRAIN, lambda label: {})
    dataset = opened("folder", tmp_path)
    assert dataset.classes == classes
    assert_holds(dataset.train, rows)
    assert_holds(dataset.test, TEST)


def test_classes_keep_their_stated_order_and_equal_names_stay_apart(tmp_path):
    write_parquet(tmp_path / "train.parquet", TRAIN, classes=["crane", "bee", "crane", "unused"])
    assert opened("folder", tmp_path).classes == ["crane", "bee", "crane", "unused"]
    write_parquet(tmp_path / "test.parquet", TEST)
    with pytest.raises(FeatmixError, match="number their classes differently"):
        opened("folder", tmp_path)


@pytest.mark.parametrize("kind", FORMATS)
def test_drawn_splits_and_leaks_are_those_of_folders(tmp_path, kind):
    write_all(tmp_path / "drawn", train=TRAIN)
    write_all(tmp_path / "leaky", train=TRAIN, test=TRAIN[:2] + TEST)
    one, other = (
        opened("folder", tmp_path / "drawn" / n, val_fraction=0.2) for n in ("folder", kind)
    )
    for split, images in one.splits().items():
        assert contents(other.splits()[split]) == contents(images)
    assert_holds(without_seen(opened("folder", tmp_path / "leaky" / kind)).test, TEST)


def test_groups_stay_on_one_side(tmp_path):
    columns = {"label": [CLASSES[row[2]] for row in TRAIN], "patient_id": np.arange(24) // 2}
    write_parquet(tmp_path / "all.parquet", TRAIN, columns, classes=None)
    with pytest.raises(FeatmixError, match=r"dataset\.group_column=patient_id"):
        opened("folder", tmp_path)
    dataset = opened("folder", tmp_path, group_column="patient_id", test_fraction=0.5)
    patient_of = {content: number // 2 for number, (_, content, _) in enumerate(TRAIN)}
    train, test = ({patient_of[c] for c in contents(part)} for part in dataset.splits().values())
    assert test and train.isdisjoint(test)
    assert dataset.classes == CLASSES


def test_the_hash_follows_images_and_class_names_but_not_the_place(root, monkeypatch):
    monkeypatch.setattr("featmix.datasets.shard_index.SETTLED_AFTER_NS", 0)
    monkeypatch.setattr("featmix.data.cache.SETTLED_AFTER_NS", 0)
    first = opened("folder", root / "tar")
    fingerprint, moved = first.fingerprint(), (root / "tar").rename(root / "moved")
    earlier = opened("folder", moved)
    assert earlier.fingerprint() == opened("folder", moved).fingerprint() == fingerprint
    (moved / "classes.txt").write_text("\ufeffbee\r\nant\r\ncat\r\n\r\n")
    assert opened("folder", moved).classes == ["bee", "ant", "cat"]
    assert opened("folder", moved).fingerprint() != fingerprint
    write_tar(moved / "train-000000.tar", other := samples(12, seed=3))
    assert_holds(opened("folder", moved).train, other + TRAIN[12:])
    with pytest.raises(FeatmixError, match="has changed"):
        earlier.train.load(0)


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


def compress(path, suffix):
    content = gzip.compress(path.read_bytes())
    path.unlink()
    path.with_name(path.name + suffix).write_bytes(content)


PARQUET, TAR = "parquet/data/train-00001-of-00002.parquet", "tar/train-000001.tar"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (PARQUET, lambda path: cut(path, -100), "train-00001.*cut off.*again"),
        (PARQUET, lambda path: path.unlink(), "train-00001-of-00002.parquet is missing"),
        (PARQUET, lambda path: path.write_text(POINTER), "train-00001.*git lfs pull"),
        (PARQUET, lambda path: write_parquet(path, [TEST[0], ("a.png", None, 0)]), "embed"),
        (
            PARQUET,
            lambda path: write_parquet(path, [("a.png", b"?", 0)]),
            "parquet/0/a.png: .*damaged",
        ),
        (
            PARQUET,
            lambda path: path.with_name("train-00000-of-00001.parquet").touch(),
            "two exports",
        ),
        (TAR, lambda path: cut(path, 700), "train-000001.tar.*cut off"),
        (TAR, lambda path: cut(path, 4096), "train-000001.tar.*cut off"),
        (TAR, lambda path: cut(path, 0), "train-000001.tar.*cut off"),
        (TAR, lambda path: path.rename(path.with_stem("train-000002")), "000001.tar is missing"),
        (TAR, lambda path: compress(path, ".gz"), "tar.gz.*compressed.*gunzip"),
        (TAR, lambda path: compress(path, ""), "train-000001.tar.*compressed"),
        (TAR, lambda path: path.with_name("classes.txt").write_text("a\nb"), "2.*classes.txt"),
        (
            TAR,
            lambda path: write_tar(path, TEST, lambda n: {"cls": "0", "seg.png": "?"}),
            "png and seg.png.*dataset.file_column",
        ),
    ],
)
def test_a_fault_is_named_by_train_and_by_check(root, capsys, name, damage, message):
    damage(root / name)
    folder = root / name.partition("/")[0]
    with pytest.raises(FeatmixError, match=message):
        opened("folder", folder)
    assert main(["data", "check", "dataset=folder", f"dataset.root={folder}"]) == 1


def test_a_missing_shard_can_be_accepted(root):
    (root / PARQUET).unlink()
    assert_holds(opened("folder", root / "parquet", ignore=["*train-00001*"]).train, TRAIN[:12])


def test_only_parquet_needs_the_extra(root, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert main(["data", "check", "dataset=folder", f"dataset.root={root}/tar"]) == 0
    with pytest.raises(FeatmixError, match="pip install pyarrow"):
        opened("folder", root / "parquet")


def test_class_folders_beside_shards_are_read_as_before(root):
    write_tar(root / "folder/train-000000.tar", TEST)
    assert_holds(opened("folder", root / "folder").train, TRAIN)
