import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from featmix.data import listing
from featmix.data.listing import scan
from featmix.files import cache_folder
from tests.data.copies import class_folders, settle, snapshot, write_image


@pytest.fixture
def tree(tmp_path, monkeypatch):
    monkeypatch.setenv("FEATMIX_CACHE", str(tmp_path / "cache"))
    root = class_folders(tmp_path / "train", ["a", "b", "c/deep"])
    settle(root)
    return root


@pytest.fixture
def scans(monkeypatch):
    roots = []
    monkeypatch.setattr(listing, "scan", lambda root: roots.append(root) or scan(root))
    return roots


def assert_current(root):
    cached, fresh = listing.listing_of(root)._asdict(), scan(root)._asdict()
    for field in fresh:
        np.testing.assert_array_equal(cached[field], fresh[field])


def test_a_tree_is_walked_once_and_not_written_to(tree, scans):
    before = snapshot(tree)
    listing.listing_of(tree)
    (tree.parent / "link").symlink_to(tree)
    assert_current(tree.parent / "link")
    assert scans == [tree]
    assert snapshot(tree) == before
    assert len(list(cache_folder().rglob("*.npz"))) == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda root: write_image(root / "a" / "new.jpg"),
        lambda root: write_image(root / "c" / "deep" / "new.jpg"),
        lambda root: write_image(root / "new" / "0.jpg"),
        lambda root: (root / "b" / "0.jpg").unlink(),
        lambda root: (root / "b" / "0.jpg").rename(root / "b" / "9.jpg"),
        lambda root: (root / "b").rename(root / "z"),
        lambda root: shutil.rmtree(root / "b"),
        lambda root: (root / "b" / "1.jpg").write_bytes(b""),
    ],
)
def test_a_change_is_noticed(tree, change):
    listing.listing_of(tree)
    change(tree)
    assert_current(tree)


def test_a_change_is_noticed_though_the_folders_date_was_set_back(tree):
    changed_at = listing.listing_of(tree).stamps[:, 1].max()
    write_image(tree / "a" / "new.jpg")
    settle(tree)
    while (tree / "a").stat().st_ctime_ns <= changed_at:
        settle(tree)
    assert_current(tree)


def test_a_file_repaired_in_place_is_noticed_outside_the_spot_checks(tree, monkeypatch):
    monkeypatch.setattr(listing, "SPOT_CHECKS", 1)
    (tree / "b" / "1.jpg").write_bytes(b"")
    listing.listing_of(tree)
    write_image(tree / "b" / "1.jpg")
    assert_current(tree)


def test_rebuilding_replaces_the_index(tree, scans, monkeypatch):
    monkeypatch.setattr(listing, "SPOT_CHECKS", 1)
    listing.listing_of(tree)
    (tree / "b" / "1.jpg").write_bytes(b"shorter")
    with listing.rebuilding():
        listing.listing_of(tree)
    assert_current(tree)
    assert len(scans) == 2


def test_a_tree_that_is_still_being_written_is_not_cached(tree, scans, monkeypatch):
    monkeypatch.setattr(listing, "SETTLED_AFTER_NS", 10**12)
    os.utime(tree / "a")
    listing.listing_of(tree)
    listing.listing_of(tree)
    assert len(scans) == 2


@pytest.mark.parametrize(
    "damage", [lambda old: b"", lambda old: old[:-40], lambda old: old.replace(b"a/0", b"a/1")]
)
def test_a_damaged_index_is_rebuilt(tree, scans, damage):
    listing.listing_of(tree)
    (file,) = cache_folder().rglob("*.npz")
    file.write_bytes(damage(file.read_bytes()))
    assert_current(tree)
    assert_current(tree)
    assert len(scans) == 2


def test_an_unwritable_cache_costs_only_time(tree):
    cache_folder().write_text("a file, where a folder is needed")
    assert_current(tree)


def test_where_the_cache_lies(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "/xdg")
    monkeypatch.setenv("FEATMIX_CACHE", "/chosen")
    assert cache_folder() == Path("/chosen")
    monkeypatch.delenv("FEATMIX_CACHE")
    assert cache_folder() == Path("/xdg/featmix")
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache_folder() == Path.home() / ".cache" / "featmix"
