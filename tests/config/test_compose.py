import subprocess
import sys

import pytest
from hydra import compose, initialize_config_dir

from featmix import load_run
from featmix.backbones.settings import FAMILIES
from featmix.cli.main import main
from featmix.config.compose import compose_job, composing, config_from
from featmix.files import CONF_DIR
from featmix.registry import REGISTRIES
from featmix.report.recipes import frozen, settings_of
from featmix.runs.identity import digest
from tests.running import train

PYRAMIDNET = "experiment=moex/cifar100_pyramidnet200"
NEEDS = {
    "dataset=hub": "dataset.repo=owner/name",
    "backbone=dynamic_conv": "dataset=multi30k",
    "backbone=pointnet2": "dataset=modelnet10",
    "backbone=timm": "backbone.name=vgg11",
    "aug=attribute_mix_plus": "aug.attribute_mix_plus.pool=birds",
}


def recipe(*overrides):
    return config_from(overrides).recipe()


@pytest.mark.slow
@pytest.mark.parametrize("group", ["dataset", "backbone", "aug", "optim", "experiment"])
def test_every_option_composes_to_a_recipe_of_its_own(group):
    names = [
        path.relative_to(CONF_DIR / group).with_suffix("")
        for path in (CONF_DIR / group).rglob("*.yaml")
    ]
    registered = (name for each in REGISTRIES if each.group == group for name in each)
    options = {*(name.as_posix() for name in names), *registered} - FAMILIES.keys()
    choices = [f"{group}={name}" for name in options]
    with composing():
        configs = [compose_job([choice, NEEDS.get(choice, "seed=0")]) for choice in choices]
    assert len({frozen(settings_of(config.recipe())) for config in configs}) == len(choices) > 1


def test_the_authors_command():
    config = config_from([PYRAMIDNET])
    assert (config.backbone.depth, config.backbone.alpha) == (200, 240)
    assert (config.train.batch_size, config.train.epochs, config.optim.lr) == (64, 300, 0.25)
    assert list(config.aug.chosen) == ["moex"]
    assert (config.aug.moex.lam, config.aug.moex.p) == (0.5, 0.25)


def test_an_experiment_without_its_method_is_the_baseline():
    baseline = recipe("dataset=cifar100", "backbone=pyramidnet200", "optim.lr=0.25")
    assert recipe(PYRAMIDNET, "aug=none") == recipe("aug=none", PYRAMIDNET) == baseline
    assert baseline["aug"] == {}


def test_a_dataset_brings_its_recipe_and_gives_way():
    cub = config_from(["dataset=cub"])
    assert (cub.backbone.name, cub.backbone.pretrained) == ("resnet50.tv_in1k", True)
    assert (cub.dataset.image_size, cub.optim.lr, cub.optim.new_lr) == (448, 0.001, 0.01)
    chosen = config_from(["dataset=cub", "backbone=resnet18", "optim=adamw"])
    assert (chosen.backbone.label, chosen.optim.name, chosen.optim.new_lr) == (
        "resnet18",
        "adamw",
        None,
    )
    assert config_from(["dataset=imagenet"]).optim.lr == 0.7
    assert config_from(["dataset=imagenet", "train.batch_size=256"]).optim.lr == 0.1


def test_only_what_decides_a_result_is_in_the_recipe():
    plain = recipe("dataset=cifar10", "aug=[cutmix,moex]")
    extras = ("dataset.root=/elsewhere", "run.root=x", "runtime.workers=3", "wandb.project=p")
    assert recipe("dataset=cifar10", "aug=[moex,cutmix]", *extras) == plain
    for change in ("seed=1", "aug.moex.lam=0.8", "optim.gamma=0.2", "dataset.flip=false"):
        assert recipe("dataset=cifar10", "aug=[cutmix,moex]", change) != plain


@pytest.mark.parametrize(
    ("overrides", "pinned"),
    [
        ((), "bd950c9189"),
        ((PYRAMIDNET,), "929d8d2848"),
        (("dataset=imagenet", "aug=[cutmix,moex]", "aug.moex.p=1"), "07f6ad99c9"),
        (("experiment=attribute_mix/cub",), "1c4853eb84"),
    ],
)
def test_released_recipes_keep_their_digests(overrides, pinned):
    """If this fails, users' runs are no longer found. Give a new key a `neutral` value."""
    assert digest(recipe(*overrides)) == pinned


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("aug=moex aug.moex.lamb=1", "Did you mean aug.moex.lam?"),
        ("aug=moex +aug.moex.lamb=1", "aug.moex.lamb is not a setting"),
        ("epochs=3", "train.epochs"),
        ("datset=cub", "Did you mean dataset?"),
        ("+seed=1", "without the +"),
        ("optim.milestones.9=1", "optim.milestones.9"),
        ("optim.milestones.x=1", "optim.milestones.x"),
        ("-m hydra/launcher=basic,joblib", "hydra/launcher"),
        ("+foo=1", "foo is not a setting"),
        ("aug=moeks", "Did you mean moex?"),
        ("aug=[cutmix,moeks]", "aug=moeks does not exist"),
        ("backbone=convnext_tiny", "backbone=timm backbone.name=convnext_tiny"),
        ("experiment=moex/cifar100_pyramid", "experiment=moex/cifar100_pyramid does not exist"),
        ("experiment=nothing", "experiment=nothing does not exist"),
        ("backbone=timm", "backbone.name"),
        ("aug=moex aug.moex.p=1.5", "aug.moex.p=1.5 is not allowed: it must be at least 0"),
        ("aug=moex aug.moex.p=nan", "aug.moex.p=nan is not allowed"),
        ("aug=moex aug.moex.norm=batch", "one of pono, instance"),
        ("optim.lr=fast", "optim.lr='fast' has the wrong type"),
        ("train.epochs=2.5", "train.epochs=2.5 has the wrong type"),
        ("train.epochs=0", "train.epochs=0 is not allowed"),
        ("train.epochs=null", "train.epochs"),
        ("optim.milestones=[150,225]", "optim.milestones"),
        ("runtime.device=gpu", "use auto, cpu, cuda"),
        ("runtime.workers=-1", "runtime.workers"),
        ("train.accumulation=64", "Use at most 32"),
        ("aug.moex.p=0.3", "no effect: aug= does not include moex"),
        ("-m aug=none,cutmix aug.moex.p=0.3,0.4", "no effect"),
        ("-m aug=moex aug.moex.p=0.5,2", "aug.moex.p=2.0 is not allowed"),
        ("-m seed=0,1 aug=moex,moeks", "aug=moeks does not exist"),
        ("optim=adam optim.momentum=0.5", "no effect"),
        ("optim.new_lr=0.5", "no effect"),
        ("mining.epochs=2", "no effect"),
        ("dataset.root=/data", "no effect"),
        ("dataset=cub backbone=resnet20 backbone.pretrained=true", "backbone.pretrained=false"),
        ("aug=attribute_mix_plus", "aug.attribute_mix_plus.pool=FOLDER"),
        ("seed=0,1", "Add -m"),
        ("hydra/launcher=joblib", "Add -m"),
        ("run.root=a=b", "quotes"),
        ("moex", "KEY=VALUE"),
        ("aug=null", "aug=none"),
        ("-m aug=null,moex", "aug=none"),
        ("run.root=", "run.root is empty"),
        ("experiment/moex=cifar100_pyramidnet200", "experiment=moex/NAME"),
        ("dataset.name=cifar100", "Choose it as dataset=cifar100"),
        ("-m dataset=cifar10 dataset.name=cifar10,cifar100", "Choose it as dataset=cifar100"),
        ("hydra.job.chdir=true", "hydra.job.chdir"),
        ("-m hydra.job.chdir=true seed=0,1", "hydra.job.chdir"),
        ("backbone=resnet18 backbone.options.drop_rate=0.1", "+backbone.options.drop_rate"),
    ],
)
def test_a_config_error_is_a_line_or_two(typed, words, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["train", *typed.split()]) == 1
    message = capsys.readouterr().err
    assert words in message
    assert message.count("\n") <= 2
    assert not list(tmp_path.iterdir())


def test_jobs_with_the_same_options_share_no_values():
    with composing():
        before = compose_job(["aug=moex"]).stored()
        compose_job(["aug=moex", "aug.moex.p=0.1", "optim.milestones.0=0.1"])
        compose_job(["aug=moex"]).optim.milestones.append(0.9)
        assert compose_job(["aug=moex"]).stored() == before


@pytest.mark.slow
def test_the_users_own_hydra_is_left_alone(tmp_path):
    """featmix refuses a .yml namesake, which Hydra itself passes over."""
    (tmp_path / "db").mkdir()
    (tmp_path / "config.yaml").write_text("defaults: [{db: a}]")
    (tmp_path / "db" / "a.yaml").write_text("x: 1")
    (tmp_path / "db" / "a.yml").write_text("x: 2")
    run = train(tmp_path / "runs", "train.epochs=1")
    with initialize_config_dir(str(tmp_path), version_base="1.3"):
        load_run(run)
        assert compose("config") == {"db": {"x": 1}}


def test_the_list_of_commands_and_reports_do_not_wait_for_torch(tmp_path):
    script = """
import sys
from featmix.cli.main import main
for typed in (["--help"], ["report", "."], ["runs", "."]):
    try:
        main(typed)
    except SystemExit:
        pass
sys.exit(any(name in sys.modules for name in ("torch", "timm", "wandb", "hydra")))
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "reproduce" in done.stdout


@pytest.mark.parametrize("resave", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_a_users_own_experiment(tmp_path, resave):
    (tmp_path / "experiment").mkdir()
    text = "# @package _global_\ndefaults:\n  - override /aug: moex\noptim:\n  lr: 1e-3\n"
    (tmp_path / "experiment" / "mine.yaml").write_bytes(resave(text).encode())
    config = config_from(["experiment=mine"], [tmp_path])
    assert (config.aug.label, config.optim.lr) == ("moex", 0.001)


def test_a_dataset_may_be_included_twice(tmp_path):
    (tmp_path / "experiment").mkdir()
    text = "# @package _global_\ndefaults:\n  - /dataset/cub\n"
    (tmp_path / "experiment" / "mine.yaml").write_text(text)
    twice = config_from(["dataset=cub", "experiment=mine", "aug=attribute_mix"], [tmp_path])
    assert twice.recipe() == recipe("dataset=cub", "aug=attribute_mix")
    assert recipe("dataset=[cub,cars]") == recipe("dataset=cars")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("optim:\n  lr: 1\n", "@package _global_"),
        ("defaults:\n  - override /aug: moex\n", "@package _global_"),
        ("# @package _global_\noptim:\n  rate: 1\n", "optim.rate is not a setting"),
        ("# @package _global_\noptim:\n\tlr: 1\n", "line 3"),
        ("# @package _global_\naug: moex\n", "- override /aug: moex"),
        ("# @package _global_\ndataset:\n  name: cub\n", "- override /dataset: cub"),
        ("# @package _global_\nseed: 1\nseed: 2\n", "duplicate key seed"),
    ],
)
def test_an_invalid_experiment_names_its_error(tmp_path, capsys, text, words):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "mine.yaml").write_text(text)
    assert main(["train", "--config-dir", str(tmp_path), "experiment=mine"]) == 1
    assert words in capsys.readouterr().err
