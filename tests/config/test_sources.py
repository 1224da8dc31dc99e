"""YAML files that cannot be read, and names that stand for two files."""

import shutil

import pytest
import yaml

from featmix.cli.main import main
from featmix.config.compose import config_from, stored_config
from featmix.errors import FeatmixError
from featmix.files import CONF_DIR
from featmix.report.table_file import read_table_file

HEADER = b"# @package _global_\n"


def levels(first, later, count=9):
    """Lines in which each key holds the one before it ten times."""
    return "\n".join([first, *(later(n) for n in range(1, count))]).encode() + b"\n"


UNREADABLE = {
    "Latin-1": (b"# caf\xe9\nseed: 1\n", "UTF-8"),
    "control character": (b"seed: \x01\n", "U+0001"),
    "nested lists": (b"a: " + b"[" * 5000 + b"]" * 5000, "nested too deeply"),
    "nested keys": (b"".join(b" " * n + b"a:\n" for n in range(500)), "nested too deeply"),
    "nested aliases": (
        levels("a0: &a0 [x]", lambda n: f"a{n}: &a{n} [*a{n - 1}]", 99),
        "nested too deeply",
    ),
    "alias bomb": (
        levels("a0: &a0 [x]", lambda n: f"a{n}: &a{n} [{f'*a{n - 1},' * 10}]"),
        "too many values",
    ),
    "merge bomb": (
        levels("a0: &a0 {x: 1}", lambda n: f"a{n}: &a{n} {{<<: [{f'*a{n - 1},' * 10}]}}"),
        "too many values",
    ),
    "repeated text": (b"a: &a " + b"x" * 10_000 + b"\nb: [" + b"*a," * 200 + b"]", "too many"),
    "alias in itself": (b"a: &a [*a]\n", "contains itself"),
    "large": (b"#" * 2**21, "too large"),
}
MULTIPLYING = {
    "text": levels("a0: x", lambda n: f"a{n}: {f'${{.a{n - 1}}}' * 10}"),
    "lists": levels("a0: x", lambda n: f"a{n}: " + str([f"${{..a{n - 1}}}"] * 10)),
    "resolver": levels("a0: x", lambda n: f"a{n}: {f'${{oc.select:.a{n - 1}}}' * 10}"),
}


def write(folder, name, content):
    (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def refusal(function, *arguments):
    with pytest.raises(FeatmixError) as caught:
        function(*arguments)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("kind", UNREADABLE)
def test_every_reader_names_the_file_and_the_cause(tmp_path, kind):
    content, cause = UNREADABLE[kind]
    path = write(tmp_path, "experiment/mine.yaml", HEADER + content)
    for message in (
        refusal(config_from, ["experiment=mine"], [tmp_path]),
        refusal(stored_config, path),
        refusal(read_table_file, path, "mine"),
    ):
        assert str(path) in message and cause in message


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("seed: 1\n".encode("utf-16"), "UTF-8"),
        (b"- 1\n", "KEY: VALUE"),
        (b"3\n", "KEY: VALUE"),
        (b"seed: !!python/object:os.PathLike {}\n", "constructor"),
        (b"optim:\n  lr: 1\nseed: 1\noptim:\n  gamma: 1\n", "lines 1 and 4: duplicate key optim"),
        (b"seed: '" + b"${a:" * 400 + b"}" * 400 + b"'\n", "nested too deeply"),
    ],
    ids=range(6),
)
def test_what_is_no_config(tmp_path, content, cause):
    path = write(tmp_path, "experiment/mine.yaml", content)
    for message in (
        refusal(config_from, ["experiment=mine"], [tmp_path]),
        refusal(stored_config, path),
    ):
        assert str(path) in message and cause in message


@pytest.mark.parametrize("kind", MULTIPLYING)
def test_interpolations_that_multiply(tmp_path, kind):
    header = b"# @package _global_.backbone.options\n"
    path = write(tmp_path, "experiment/mine.yaml", header + MULTIPLYING[kind])
    message = refusal(config_from, ["experiment=mine"], [tmp_path])
    assert str(path) in message and "multiply" in message
    stored = config_from([]).stored()
    stored["backbone"]["options"] = yaml.safe_load(MULTIPLYING[kind])
    path = write(tmp_path, "config.yaml", yaml.safe_dump(stored).encode())
    assert f"{path}: the ${{...}} values multiply" in refusal(stored_config, path)


def test_aliases_and_interpolations_work(tmp_path):
    text = b"dataset:\n  mean: &m [0.5, 0.5, 0.5]\n  std: *m\nseed: ${train.epochs}\n"
    write(tmp_path, "experiment/mine.yaml", HEADER + text)
    config = config_from(["experiment=mine", "train.epochs=7"], [tmp_path])
    assert (config.dataset.std, config.seed) == ([0.5] * 3, 7)


def test_a_file_that_includes_itself(tmp_path):
    write(tmp_path, "experiment/mine.yaml", HEADER + b"defaults: [mine, _self_]\n")
    assert "experiment/mine.yaml" in refusal(config_from, ["experiment=mine"], [tmp_path])


def test_includes_that_multiply(tmp_path):
    for level in range(9):
        entries = ", ".join(f"level{level + 1}@copy{n}" for n in range(10))
        write(tmp_path, f"experiment/level{level}.yaml", f"defaults: [{entries}]".encode())
    assert "level0.yaml" in refusal(config_from, ["experiment=level0"], [tmp_path])


def test_an_edited_file_or_variable_takes_effect_at_once(tmp_path, monkeypatch):
    for seed in (1, 2):
        write(tmp_path, "experiment/mine.yaml", HEADER + f"seed: {seed}\n".encode())
        monkeypatch.setenv("WANDB_PROJECT", f"project{seed}")
        assert config_from(["experiment=mine"], [tmp_path]).seed == seed
        assert config_from([]).wandb.project == f"project{seed}"


@pytest.mark.parametrize("name", ["dataset/cifar10.yaml", "dataset/cifar10.yml", "config.yaml"])
def test_a_namesake_of_our_file_is_named(tmp_path, name):
    path = write(tmp_path, name, HEADER + b"seed: 5\n")
    message = refusal(config_from, ["dataset=cifar10"], [tmp_path])
    assert str(path) in message and str((CONF_DIR / name).with_suffix(".yaml")) in message


def test_an_unused_namesake_or_a_plain_copy_does_no_harm(tmp_path):
    shutil.copytree(CONF_DIR, tmp_path, dirs_exist_ok=True)
    write(tmp_path, "dataset/cub.yaml", HEADER + b"seed: 5\n")
    assert config_from(["dataset=cifar10"], [tmp_path]) == config_from(["dataset=cifar10"])


def test_two_folders_or_suffixes_with_one_name(tmp_path):
    one, two = tmp_path / "one", tmp_path / "two"
    short = write(one, "experiment/mine.yml", HEADER + b"seed: 1\n")
    for typed in ("experiment=mine", "experiment=mine.yml"):
        assert f"Rename {short}" in refusal(config_from, [typed], [one])
    exact = write(one, "experiment/mine.yaml", HEADER + b"seed: 2\n")
    assert f"{exact} and {short}" in refusal(config_from, ["experiment=mine"], [one])
    assert config_from(["experiment=mine.yaml"], [one]).seed == 2
    other = write(two, "experiment/mine.yaml", HEADER + b"seed: 3\n")
    assert f"{exact} and {other}" in refusal(config_from, ["experiment=mine.yaml"], [one, two])


def test_a_group_chosen_twice_in_a_file(tmp_path):
    text = b"defaults:\n  - override /aug: cutmix\n  - override /aug: moex\n"
    write(tmp_path, "experiment/mine.yaml", HEADER + text)
    assert "twice: cutmix and moex" in refusal(config_from, ["experiment=mine"], [tmp_path])


@pytest.mark.parametrize(
    ("typed", "code"),
    [
        ("backbone=resnext50_32x4d", 0),
        ("backbone=timm backbone.name=resnext50_32x4d", 1),
    ],
)
def test_a_plugin_does_not_stand_in_for_timms_network(tmp_path, capsys, typed, code):
    source = b"import featmix\nfeatmix.register_backbone('resnext50_32x4d')(lambda classes: None)\n"
    plugin = write(tmp_path, "shadow.py", source)
    assert main(["train", "--plugin", str(plugin), *typed.split(), "--cfg", "job"]) == code
    assert ("asks for timm's resnext50_32x4d" in capsys.readouterr().err) == bool(code)
