import random
from copy import deepcopy
from dataclasses import asdict

from hydra import compose
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from featmix.config import caching
from featmix.config.assembly import config_class
from featmix.config.compose import compose_job, composing, config_from
from featmix.config.nodes import copied

CHOICES = [
    ["dataset=cifar100", "dataset=imagenet", "dataset=cub", "experiment=resnet/cifar10"],
    ["backbone=resnet18", "backbone=resnet50", "backbone=resnext50"],
    ["aug=none", "aug=moex", "aug=[cutmix,moex]", "aug=cnsn", "aug=attribute_mix"],
    ["optim=sgd_cosine", "optim=adamw", "optim.lr=1", "optim.milestones=[0.3,0.6]"],
    ["train.batch_size=32", "train.batch_size='128'", "train.epochs=${train.batch_size}"],
    ["aug.moex.p=1", "aug.cutmix.alpha=1", "+backbone.options.drop_rate=0.1", "~dataset.flip"],
    ["seed=0", "runtime.devices=2", "runtime.compile=true", "hydra/launcher=slurm"],
]


def whole(overrides):
    return compose("config", overrides, return_hydra_config=True)


def test_a_job_is_what_hydra_composes_without_caches(monkeypatch):
    draw = random.Random(0).choice
    jobs = [[draw(each) for each in CHOICES] for _ in range(12)]
    with composing():
        configs = [compose_job(job) for job in jobs]
        trees = [whole(job) for job in jobs]
        monkeypatch.setattr(ConfigRepository, "load_config", caching._load)
        monkeypatch.setattr(OverridesParser, "parse_rule", caching._parse)
        monkeypatch.setattr(ConfigLoaderImpl, "_compose_config_from_defaults_list", caching._merge)
        for job, config, tree in zip(jobs, configs, trees, strict=True):
            plain = OmegaConf.to_container(hydras := whole(job))
            assert repr(OmegaConf.to_container(tree)) == repr(plain)
            assert OmegaConf.get_type(tree.hydra.launcher) == OmegaConf.get_type(
                hydras.hydra.launcher
            )
            del plain["hydra"]
            typed = OmegaConf.merge(OmegaConf.structured(config_class()()), plain)
            expected = OmegaConf.to_object(typed)
            expected.task.name = expected.dataset.task
            expected.make_paths_absolute()
            assert repr(asdict(config)) == repr(asdict(expected))


def test_jobs_share_nothing():
    with composing():
        before = deepcopy(whole(["aug=moex"]))
        whole(["aug=moex", "aug.moex.p=0.1", "optim.milestones.0=0.1", "+hydra.job.env_set.A=b"])
        compose_job(["aug=moex"]).optim.milestones.append(0.9)
        assert OmegaConf.to_container(whole(["aug=moex"])) == OmegaConf.to_container(before)
        assert 0.9 not in compose_job(["aug=moex"]).optim.milestones


def test_a_copy_resolves_against_itself():
    original = OmegaConf.create({"a": {"b": [1]}, "c": "${a.b[0]}"})
    twin = copied(original)
    twin.a.b[0] = 2
    assert (original.c, twin.c) == (1, 2)


def test_an_edited_file_or_variable_takes_effect_at_once(tmp_path, monkeypatch):
    (tmp_path / "experiment").mkdir()
    for seed in (1, 2):
        (tmp_path / "experiment" / "mine.yaml").write_text(f"# @package _global_\nseed: {seed}\n")
        monkeypatch.setenv("WANDB_PROJECT", f"project{seed}")
        config = config_from(["experiment=mine"], [tmp_path])
        assert (config.seed, config.wandb.project) == (seed, f"project{seed}")
