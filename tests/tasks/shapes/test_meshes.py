import sys
from unittest.mock import patch

import numpy as np
import pytest

from featmix.errors import FeatmixError
from featmix.tasks.shapes import modelnet
from featmix.tasks.shapes.modelnet import load_mesh, parse
from tests.data.copies import RESAVED
from tests.tasks.scenes import SIDES, cuboid

REWRITTEN = RESAVED | {
    "counts on the header's line": lambda text: text.replace("OFF\n", "OFF"),
    "the same with a space": lambda text: text.replace("OFF\n", "OFF "),
    "comments": lambda text: "# OFF 3 1 0\n" + text.replace("\n", " # a note\n# 1 2 3\n"),
    "exponents": lambda text: text.replace("4 2 1\n", "4e0 2.000 +1\n"),
    "face colours": lambda text: text.replace("3 0 1 3\n", "3 0 1 3 255 0 0\n"),
}


def saved(tmp_path, text, name="mesh.off"):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return tmp_path / name


def test_a_mesh_is_centred_and_keeps_its_proportions(tmp_path):
    mesh = parse(saved(tmp_path, cuboid((4, 2, 1))))
    np.testing.assert_allclose(np.abs(mesh.vertices), [[1, 0.5, 0.25]] * 8, rtol=1e-5)
    assert np.abs(mesh.vertices).max() < 1 and mesh.faces.shape == (12, 3)


@pytest.mark.parametrize("how", REWRITTEN)
def test_a_rewritten_file_gives_the_same_mesh(tmp_path, how):
    assert (text := REWRITTEN[how](cuboid())) != cuboid()
    assert parse(saved(tmp_path, text)).digest() == parse(saved(tmp_path, cuboid())).digest()


@pytest.mark.parametrize("text", [cuboid(), cuboid(faces=SIDES)])
def test_points_fall_on_the_sides_in_proportion_to_their_areas(tmp_path, text):
    points = parse(saved(tmp_path, text)).sample(14_000, seed=0)
    on_side = np.isclose(np.abs(points), (1, 0.5, 0.25), rtol=1e-5)
    assert on_side.any(1).all()
    np.testing.assert_allclose(on_side.mean(0), np.divide((2, 4, 8), 14), atol=0.015)


def test_sampling_gives_trimeshs_points_and_computes_no_area(tmp_path):
    import trimesh

    mesh = load_mesh(saved(tmp_path, cuboid((4, 2.3, 1.7))))
    surface = trimesh.Trimesh(mesh.vertices, mesh.faces, process=False)
    theirs = trimesh.sample.sample_surface(surface, 500, seed=3)[0].astype(np.float32)
    with patch.dict(sys.modules, trimesh=None):
        np.testing.assert_array_equal(load_mesh(tmp_path / "mesh.off").sample(500, 3), theirs)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "it is empty"),
        ("ply\nformat ascii 1.0\n", "does not begin with OFF"),
        (cuboid().encode("utf-16"), "not UTF-8"),
        (cuboid()[:40], "not the 8 vertices and 12 faces"),
        (cuboid()[:-16], "not the 8 vertices and 12 faces"),
        (cuboid()[:-3], "not the 8 vertices and 12 faces"),
        (cuboid().replace("8 12 0", "7 12 0"), "not the 7 vertices and 12 faces"),
        (cuboid(faces=SIDES)[:-10], "not the 8 vertices and 6 faces"),
        (cuboid(faces=SIDES)[:-3], "not the 8 vertices and 6 faces"),
        (cuboid().replace("3 0 1 3", "3 0 1 8"), "not the 8 vertices"),
        (cuboid().replace("3 0 1 3", "3 0 1 -1"), "not the 8 vertices"),
        (cuboid().replace("8 12 0", f"{10**15} 12 0"), "not the 1,000,000,000,000,000 vertices"),
        (cuboid().replace("4 2 1", "4,0 2,0 1,0"), "not the 8 vertices"),
        (cuboid().replace("4 2 1", "nan 2 1"), "not a finite number"),
        (cuboid((1, 0, 0)), "no surface"),
        (cuboid(faces=[]), "no surface"),
    ],
)
def test_a_damaged_file_is_named_with_its_error(tmp_path, text, reason):
    with pytest.raises(FeatmixError, match=f"mesh.off: .*{reason}"):
        load_mesh(saved(tmp_path, text))


def test_a_file_past_the_limit_is_not_read(tmp_path):
    with (path := tmp_path / "mesh.off").open("wb") as file:
        file.truncate(modelnet.MAX_BYTES + 1)
    with pytest.raises(FeatmixError, match="above the limit of 1 GiB"):
        load_mesh(path)


def test_a_mesh_is_parsed_once_until_its_file_or_cache_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("FEATMIX_CACHE", str(cache := tmp_path / "cache"))
    (data := tmp_path / "data").mkdir()
    path = saved(data, cuboid())
    with patch("featmix.tasks.shapes.modelnet.parse", wraps=parse) as parsing:
        first = load_mesh(path).digest()
        assert load_mesh(path).digest() == first
        assert parsing.call_count == 1 and list(data.iterdir()) == [path]
        (stored,) = cache.glob("meshes*/*")
        stored.write_bytes(stored.read_bytes()[:200])
        assert load_mesh(path).digest() == first
        assert load_mesh(saved(data, cuboid((4, 2, 1.5)))).digest() != first
        assert parsing.call_count == 3


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path, monkeypatch):
    path = saved(tmp_path, cuboid())
    monkeypatch.setenv("FEATMIX_CACHE", str(path))
    assert load_mesh(path).digest() == parse(path).digest()


def test_without_trimesh_the_message_says_what_to_install(tmp_path):
    with patch.dict(sys.modules, trimesh=None), pytest.raises(FeatmixError, match="pip install"):
        load_mesh(saved(tmp_path, cuboid()))
