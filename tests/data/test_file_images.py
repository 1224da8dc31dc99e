import os
import pickle
import shutil

import numpy as np
import pytest

from featmix.data.images import FileImages, list_images
from featmix.errors import FeatmixError
from tests.data.copies import litter, names, shades, write_image


@pytest.fixture
def images(tmp_path):
    files = ["a/1.jpg", "b/a longer name.jpg", "é/鳥.jpg"]
    for label, name in enumerate(files):
        write_image(tmp_path / "set" / name, label)
    return FileImages.from_names(tmp_path / "set", files, [0, 1, 2])


def test_a_subset_keeps_names_labels_and_images_together(images):
    part = pickle.loads(pickle.dumps(images.subset(np.array([2, 0]))))
    assert names(part) == ["é/鳥.jpg", "a/1.jpg"]
    assert part.labels.tolist() == shades(part) == [2, 0]
    assert part.path(1) == images.root / "a" / "1.jpg"


def test_no_python_object_is_kept_for_each_image(images):
    for value in vars(images).values():
        assert value is images.decode or not isinstance(value, list | tuple | dict)
        assert not (isinstance(value, np.ndarray) and value.dtype.hasobject)


def test_the_fingerprint_ignores_place_and_times(images, tmp_path):
    shutil.copytree(images.root, tmp_path / "elsewhere", copy_function=shutil.copy)
    os.utime(tmp_path / "elsewhere" / "a" / "1.jpg", (1, 1))
    moved = FileImages.from_names(tmp_path / "elsewhere", names(images), images.labels)
    assert moved.fingerprint() == images.fingerprint()
    alone = FileImages.from_names(images.root, ["a/1.jpg"], [0])
    assert alone.fingerprint() == images.subset(np.array([0])).fingerprint()


def test_the_fingerprint_sees_labels_names_order_cut_and_content(images):
    root, files = images.root, names(images)
    shutil.copy(root / files[0], root / "a/2.jpg")
    others = [
        images,
        FileImages.from_names(root, files, [0, 1, 1]),
        FileImages.from_names(root, ["a/2.jpg", *files[1:]], [0, 1, 2]),
        FileImages.from_names(root, files, [0, 1, 2], cut_bottom=1),
        images.subset(np.array([1, 0, 2])),
    ]
    prints = [other.fingerprint() for other in others]
    images.path(1).write_bytes(images.path(1).read_bytes()[::-1])
    assert len({*prints, images.fingerprint()}) == 6


def test_an_image_no_taller_than_its_cut_is_named(images):
    with pytest.raises(FeatmixError, match=r"1\.jpg: nothing is left"):
        FileImages.from_names(images.root, ["a/1.jpg"], [0], cut_bottom=6).load(0)


def test_a_file_that_vanishes_later_is_named(images):
    images.path(0).unlink()
    for use in (images.fingerprint, lambda: images.load(0)):
        with pytest.raises(FeatmixError, match=r"1\.jpg"):
            use()


def test_list_images_is_sorted_and_leaves_junk_out(tmp_path, capsys):
    files = ["A.JPG", "a/deep/b.png", "a/z.jpeg", "m.webp"]
    for name in files:
        write_image(tmp_path / name)
    litter(tmp_path)
    found = list_images(tmp_path)
    assert names(found) == files
    assert found.labels.tolist() == [0] * 4
    assert capsys.readouterr().err == ""


def test_list_images_follows_links_without_looping(tmp_path):
    pool = write_image(tmp_path / "pool" / "a" / "1.jpg").parents[1]
    other = write_image(tmp_path / "other" / "2.jpg").parent
    (pool / "linked").symlink_to(other)
    (pool / "3.jpg").symlink_to(other / "2.jpg")
    (pool / "a" / "self").symlink_to(".")
    (pool / "a" / "above").symlink_to(tmp_path)
    (other / "back").symlink_to(pool)
    assert names(list_images(pool)) == ["3.jpg", "a/1.jpg", "linked/2.jpg"]


def test_a_name_that_is_not_utf8_loads(tmp_path):
    try:
        write_image(tmp_path / os.fsdecode(b"caf\xe9.jpg"), 3)
    except OSError:
        pytest.skip("this file system takes only UTF-8 names")
    assert shades(list_images(tmp_path)) == [3]


def test_list_images_names_what_it_cannot_use(tmp_path, capsys):
    with pytest.raises(FeatmixError, match="Cannot list"):
        list_images(tmp_path / "nowhere")
    with pytest.raises(FeatmixError, match="no images"):
        list_images(tmp_path)
    write_image(tmp_path / "a.jpg")
    write_image(tmp_path / "no_suffix")
    assert len(list_images(tmp_path)) == 1
    assert "no_suffix" in capsys.readouterr().err
    (tmp_path / "b.jpg").symlink_to("gone.jpg")
    with pytest.raises(FeatmixError, match=r"b\.jpg: it is missing"):
        list_images(tmp_path)
