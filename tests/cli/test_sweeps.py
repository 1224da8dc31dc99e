"""What `featmix train` does before and after its jobs. Few of these tests train."""

import re
from pathlib import Path

import pytest
import yaml

from featmix.cli.main import main
from featmix.config.compose import config_from
from featmix.config.overrides import search_jobs
from featmix.errors import did_you_mean
from tests.running import command, folders, result

EXAMPLES = str(Path(__file__).parents[2] / "examples" / "conf")
SEARCH = ["-m", "hydra/sweeper=optuna", "hydra.sweeper.n_trials=1"]


@pytest.fixture
def started(tmp_path, monkeypatch):
    """The config of each job that has started. None trains."""
    monkeypatch.chdir(tmp_path)
    configs = []

    def record(_work, config, notes):
        configs.append(config)
        notes.update(status="trained", detail="test top1_error 1.00", objective=1.0)
        return notes

    monkeypatch.setattr("featmix.launch.job.on_ranks", record)
    return configs


def error_line(capsys):
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("train -m seed=range(0,1e9)", "1,000,000,000 jobs, and the limit is 10,000"),
        ("train -m seed=shuffle(range(1000000000))", "limit"),
        ("train -m seed=range(1000) train.epochs=range(1,1001) optim.lr=range(1000)", "limit"),
        ("train -m optim.lr=range(0,1,1e-300)", "limit"),
        ("train -m optim.lr=range(0,1,0)", "limit"),
        ("train -m optim.lr=range(0,inf)", "limit"),
        ("train -m seed=range(3,0)", "no values"),
        ("train -m optim.lr=interval(0,1)", "needs a search"),
        ("train seed=range(0,1e9)", "Add -m"),
        ("train -m +hydra.sweeper.params=3", "hydra.sweeper.params.KEY"),
        ("train --config-path .", "has no config.yaml"),
        ("reproduce demo/digits seed=shuffle(range(1000000000))", "1,000"),
        ("train +train.swa=1 --cfg job", "train.swa is not a setting. `featmix"),
        ("train aug=moex aug.moex.p=2 --cfg all --resolve", "not allowed"),
        ("train train.lr=1", "Did you mean optim.lr"),
        ("train --train.epoch=1", "Did you mean train.epochs?"),
        ("train --config-path nowhere", "nowhere is not a folder"),
        ("train --config-dir nowhere -cd .", "nowhere is not a folder"),
        ("train aug=cutmix +aug=moex", "aug=cutmix and +aug=moex both choose the aug"),
        ("preview +dataset=cub dataset=digits", "both choose the dataset"),
        ("train -m seed=0,1 --cfg job", "Drop -m"),
        pytest.param(f"train seed={'[' * 5000}{']' * 5000}", "nested too deeply", id="deep"),
        pytest.param(f"train --seed={'[' * 5000}{']' * 5000}", "nested too deeply", id="--deep"),
    ],
)
def test_refused_in_a_line(typed, words, started, capsys):
    assert main(typed.split()) == 1
    assert words in error_line(capsys)
    assert not started


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("seeds: range(0,1e9)\nrows: {A: aug=moex}", "at most 1,000"),
        ("rows:\n  A: optim.lr=range(0,1e9)", "Give each a row"),
        (
            yaml.safe_dump({"seeds": [*range(1000)], "rows": dict.fromkeys("ABCDEFGHIJK", "")}),
            "11,000 runs",
        ),
    ],
    ids=range(3),
)
def test_a_table_past_the_limit(text, words, started, capsys):
    Path("big.yaml").write_text(text)
    assert main(["reproduce", "big.yaml"]) == 1
    assert words in error_line(capsys)


@pytest.mark.slow
def test_a_long_check_is_announced_and_reaches_the_last_job(started, capsys):
    assert main(["train", "-m", "aug=moex", "aug.moex.p=range(0.015,1.01,0.01)"]) == 1
    printed = capsys.readouterr()
    assert "Checking 100 jobs" in printed.out and "aug.moex.p=1.005" in printed.err
    assert not started


@pytest.mark.slow
@pytest.mark.parametrize(
    "typed",
    [
        "+hydra.sweeper.params={optim.lr:'0.1,0.2'}",
        "+hydra.sweeper.params.optim.lr=0.1,0.2",
        "++hydra.sweeper.params.optim.lr='choice(0.1,0.2)'",
        "optim.lr=0.1,0.2 hydra.sweeper.max_batch_size=1",
    ],
)
def test_the_sweepers_own_settings(typed, started):
    assert main(["train", "-m", *typed.split()]) == 0
    assert [each.optim.lr for each in started] == [0.1, 0.2]


@pytest.mark.slow
def test_a_sweep_of_a_stored_config_is_summed_up_below_its_root(started, tmp_path):
    Path("mine.yaml").write_text(yaml.safe_dump(config_from(["run.root=there"]).stored()))
    assert main(["train", "-m", "--config-path", "mine.yaml", "seed=0,1"]) == 0
    assert {path.name for path in tmp_path.iterdir()} == {"mine.yaml", "there"}
    assert len(list(tmp_path.glob("there/.sweeps/*/summary.txt"))) == 1


@pytest.mark.parametrize(("part", "sections"), [("hydra", {"hydra"}), ("all", {"hydra", "optim"})])
def test_cfg_shows_the_launcher(part, sections, capsys):
    pytest.importorskip("submitit")
    assert main(["train", "hydra/launcher=slurm", "--cfg", part, "--resolve"]) == 0
    shown = yaml.safe_load(capsys.readouterr().out)
    assert shown.keys() & {"hydra", "optim"} == sections
    assert shown["hydra"]["launcher"]["mem_gb"] == 32


def test_a_hint_needs_more_than_a_shared_section():
    known = ["train.epochs", "train.batch_size", "moex/cifar"]
    assert not did_you_mean("train.ema", known) and not did_you_mean("moex/voc", known)
    for typed, meant in [("trian.epochs", 0), ("train.epohcs", 0), ("train.batch", 1)]:
        assert known[meant] in did_you_mean(typed, known)


@pytest.mark.parametrize(
    "flag", ["--config-path run", "-cp ./run/config.yaml", "--config-path=~/run"]
)
def test_a_relative_config_path(flag, started, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("run").mkdir()
    Path("run/config.yaml").write_text(yaml.safe_dump(config_from(["train.epochs=7"]).stored()))
    assert main(["train", "seed=4", *flag.split(), "optim.lr=1"]) == 0
    assert [(each.train.epochs, each.seed) for each in started] == [(7, 4)]
    assert main(["train", "-m", *flag.split(), "seed=range(0,1e9)"]) == 1


@pytest.mark.slow
def test_a_config_of_release_0_1_keeps_its_meaning_and_takes_later_keys(started):
    stored = config_from(["dataset=folder", "dataset.root=images"]).stored()
    for key in ("split_by", "ignore", "group_column", "pixel_range"):
        del stored["dataset"][key]
    Path("config.yaml").write_text(yaml.safe_dump(stored))
    assert main(["train", "--config-path", "."]) == 0
    assert main(["train", "--config-path", ".", "-m", "dataset.split_by=content"]) == 0
    assert [each.dataset.split_by for each in started] == ["position", "content"]
    for dataset in (each.dataset for each in started):
        assert (dataset.group_column, dataset.pixel_range) == ("none", [])


@pytest.mark.slow
def test_each_config_dir_counts(started, capsys):
    for folder, name, seed in [("a é", "one", 1), ("b", "two", 2), ("c", "one", 3)]:
        Path(folder, "experiment").mkdir(parents=True)
        Path(folder, f"experiment/{name}.yaml").write_text(f"# @package _global_\nseed: {seed}")
    assert main(["train", "-m", "-cd", "a é", "--config-dir=b", "experiment=one,two"]) == 0
    assert [each.seed for each in started] == [1, 2]
    assert main(["train", "-cd", "a é", "-cd", "c", "experiment=one"]) == 1
    assert "are both experiment/one" in error_line(capsys)


def test_the_arguments_of_wandb_agent(started):
    dashed = ["--experiment=resnet/cifar10", "--aug=['cutmix', 'moex']", "--optim.lr=1e-05"]
    dashed += ["--dataset.flip=False", "--dataset.mean=None", "--dataset.root=/données/a=b"]
    assert main(["train", *dashed, "--train={'epochs': 3}"]) == 0
    plain = ["experiment=resnet/cifar10", "aug=[cutmix,moex]", "optim.lr=1e-5", "train.epochs=3"]
    plain += ["dataset.flip=false", "dataset.mean=null", "dataset.root='/données/a=b'"]
    assert started == [config_from(plain)]


def test_a_wandb_trial_may_have_an_unused_key(started, monkeypatch, capsys):
    trial = ["train", "--aug=none", "--aug.moex.p=0.25"]
    assert main(trial) == 1
    monkeypatch.setenv("WANDB_SWEEP_ID", "abc")
    assert main(trial) == 0
    assert "In this trial, aug.moex.p=0.25 would have no effect" in capsys.readouterr().out
    assert main([*trial, "--aug.moex.q=1"]) == 1


@pytest.mark.slow
def test_the_group_of_a_sweep(started, monkeypatch):
    monkeypatch.delenv("WANDB_RUN_GROUP", raising=False)
    main(["train", "-m"])
    monkeypatch.setenv("WANDB_RUN_GROUP", "mine")
    main(["train", "-m"])
    main(["train", "-m", "wandb.group=typed"])
    default, *others = (each.wandb.group for each in started)
    assert default.startswith("sweep-") and others == ["mine", "typed"]


@pytest.mark.slow
@pytest.mark.parametrize("typed", ["train -m seed=0,1", "reproduce demo/digits"])
def test_a_refusal_by_sbatch(typed, started, tmp_path, monkeypatch, capsys):
    pytest.importorskip("submitit")
    (tools := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(tools))
    arguments = [*typed.split(), "hydra/launcher=slurm"]
    assert main(arguments) == 1
    assert "no Slurm" in error_line(capsys)
    for name in ("srun", "sbatch"):
        (tools / name).write_text(
            "#!/bin/sh\necho 'sbatch: error: invalid partition' >&2\nexit 1\n"
        )
        (tools / name).chmod(0o755)
    assert main(arguments) == 1
    assert "error: Slurm: sbatch: error: invalid partition" in capsys.readouterr().err


def test_a_search_is_checked_by_a_few_jobs():
    jobs, complete = search_jobs(["aug=none,moex", "seed=range(1000000000)", "p=interval(0,1)"])
    assert complete and len(jobs) == 4
    assert jobs[-1] == ["aug=moex", "seed=999999999", "p=0.9999999999999999"]
    jobs, complete = search_jobs([f"key{n}=1,2,3,4" for n in range(15)])
    assert not complete and len(jobs) == 32


@pytest.mark.slow
def test_a_search_starts_at_once(started):
    pytest.importorskip("optuna")
    assert main(["train", *SEARCH, "seed=range(0,1000000000)", "optim.lr=interval(0,1)"]) == 0
    assert len(started) == 1


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("aug=moex aug.moex.p=interval(0,2)", "not allowed"),
        ("aug.moex.p=interval(0,1)", "no effect"),
        ("train.epochs=interval(1,9)", "wrong type"),
        ("seed=0,1 hydra.sweeper.direction=maximize", "worst"),
        ("aug=glob(cut*)", "List the options"),
        ("optim.lr=tag(log,interval(0,1))", "above 0"),
        ("optim.lr=interval(1,0.1)", "lower end first"),
        ("seed=shuffle(range(1000000000))", "limit"),
        ("seed=range(1000000000) hydra/sweeper/sampler=grid", "limit"),
    ],
)
def test_a_search_that_cannot_work(typed, words, started, capsys):
    pytest.importorskip("optuna")
    assert main(["train", *SEARCH, *typed.split()]) == 1
    assert words in error_line(capsys)


def test_a_sweeper_needs_m(started, capsys):
    pytest.importorskip("optuna")
    assert main(["train", "hydra/sweeper=optuna"]) == 1
    assert "Add -m" in error_line(capsys)


@pytest.mark.slow
def test_a_study_in_a_database_goes_on(started):
    optuna = pytest.importorskip("optuna")
    stored = ["hydra.sweeper.storage=sqlite:///study.db", "hydra.sweeper.study_name=mine"]
    for _ in range(2):
        assert main(["train", *SEARCH, *stored, "optim.lr=interval(0,1)"]) == 0
    trials = optuna.load_study("mine", "sqlite:///study.db").trials
    assert [each.params["optim.lr"] for each in trials] == [each.optim.lr for each in started]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["moex", "attribute_mix"])
def test_the_example_searches_minimise_the_val_error(method, tmp_path, capsys):
    pytest.importorskip("optuna")
    typed = ["--config-dir", EXAMPLES, f"experiment=search/{method}", "hydra.sweeper.n_trials=2"]
    typed += ["train.epochs=1", "dataset.train_size=200"]
    typed += ["mining.epochs=1", "dataset.image_size=16"] * (method == "attribute_mix")
    assert main(command(tmp_path, *typed)) == 0
    printed = capsys.readouterr()
    lasts = [result(folder)["last"] for folder in folders(tmp_path, method)]
    errors = [(last["val"]["top1_error"], last["top1_error"]) for last in lasts]
    assert len(errors) == 2 and "test set" not in printed.err
    for val, _ in errors:
        assert f"Val top1_error: {val:.2f}" in printed.out
    until_chosen, _, chosen = printed.out.partition("Best on the val split")
    assert not re.search("test top1_error", until_chosen, re.IGNORECASE)
    assert any(
        f"top1_error {val:.2f}, test top1_error {test:.2f}" in chosen for val, test in errors
    )
    (found,) = tmp_path.glob(".sweeps/*/optimization_results.yaml")
    best = yaml.safe_load(found.read_text())["best_value"]
    assert best == min(errors)[0]
    assert re.search(f"Best on the val split: .* val top1_error {best:.2f}", printed.out)


def test_a_sweep_in_an_experiments_file_has_the_same_limit(started, capsys):
    Path("experiment").mkdir()
    sweep = {"hydra": {"mode": "MULTIRUN", "sweeper": {"params": {"seed": "range(0,1e9)"}}}}
    Path("experiment/big.yaml").write_text("# @package _global_\n" + yaml.safe_dump(sweep))
    assert main(["train", "--config-dir", ".", "experiment=big"]) == 1
    assert "the limit is 10,000" in error_line(capsys)
