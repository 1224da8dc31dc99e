"""Outside code, from examples/, through the commands."""

import json
import random
import re
import shutil
import signal
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch

from featmix import load_run, plugins
from featmix.cli.main import main
from featmix.config.compose import config_from
from featmix.runs.identity import digest
from featmix.training.prepare import prepare_run, with_seed
from tests import running
from tests.data.copies import write_image
from tests.report.made_up import read_csv
from tests.running import TINY, command, folders, result, rows, same_weights, train, weights

EXAMPLES = Path(__file__).parents[1] / "examples"
STEP = "featmix.training.trainer.Trainer.step"
DIGITS = TINY[1:]


def using(*paths):
    return [f"--plugin={EXAMPLES / path}" for path in paths]


def in_new_process(*arguments, **options):
    return subprocess.run(
        [sys.executable, "-m", "featmix", *map(str, arguments)],
        capture_output=True,
        text=True,
        **options,
    )


@pytest.fixture
def gridmask(tmp_path):
    return Path(shutil.copy(EXAMPLES / "gridmask.py", tmp_path))


@pytest.mark.slow
def test_a_method_sweeps_is_checked_and_leaves_the_baseline_alone(tmp_path, capsys, forget_plugins):
    baseline = train(tmp_path)
    sweep = ("-m", "aug=none,gridmask", "aug.gridmask.period=2,4", *using("gridmask.py"))
    assert main(command(tmp_path, *sweep)) == 0
    assert "4 jobs: 2 reused, 2 trained." in capsys.readouterr().out
    one, other = folders(tmp_path, "gridmask")
    assert not same_weights(one, other) and not same_weights(one, baseline)
    for typed, words in [
        ("aug=gridmask aug.gridmask.p=2", "aug.gridmask.p=2.0 is not allowed"),
        ("aug=gridmask aug.gridmask.period=wide", "aug.gridmask.period='wide' has the wrong type"),
        ("aug=gridmask aug.gridmask.perod=3", "Did you mean aug.gridmask.period?"),
        ("aug=gridmsk", "Did you mean gridmask?"),
        ("aug.gridmask.p=0.1", "no effect"),
        ("aug=gridmask dataset=modelnet10", "does not suit"),
    ]:
        assert main(["train", *typed.split(), *using("gridmask.py")]) == 1
        assert words in capsys.readouterr().err

    forget_plugins()
    assert main(["report", str(tmp_path)]) == 0
    assert len(read_csv(tmp_path / "report")) == 3
    assert main(["eval", str(one)]) == 1
    assert (
        "aug=gridmask is not registered. If it is a plugin's, add --plugin"
        in capsys.readouterr().err
    )
    assert main(["eval", str(one), *using("gridmask.py")]) == 0


def test_help_shows_a_plugins_settings(capsys):
    assert main(["train", "--help", *using("gridmask.py", "tiny.py")]) == 0
    shown = capsys.readouterr().out
    assert "aug.gridmask.period=8  grid period in pixels (at least 2)" in shown
    assert "+backbone.options.width: int = 32" in shown


@pytest.mark.slow
def test_an_edit_never_reuses_or_resumes_a_run(tmp_path, gridmask, forget_plugins):
    def trained(text, path=gridmask):
        forget_plugins()
        path.write_bytes(text.encode())
        return train(tmp_path / "runs", f"--plugin={path}", "aug=gridmask", "train.epochs=1")

    source = gridmask.read_text()
    first = trained(source)
    assert trained("\ufeff" + source.replace("\n", "\r\n"), tmp_path / "moved.py") == first
    assert trained(source.replace("], 0)", "], 1)")) != first
    pinned = source.replace("    phase,", "    revision = 3\n    phase,")
    assert trained(pinned) == trained(pinned + "# A harmless edit.\n") != first
    assert len(folders(tmp_path / "runs")) == 3


@pytest.mark.slow
def test_a_killed_run_resumes_exactly(tmp_path):
    recipe = ("aug=[feature_noise,gridmask]", *using("gridmask.py", "feature_noise.py"))
    killed = command(tmp_path / "killed", *recipe, "run.checkpoint_minutes=0")
    assert running.signalled(killed, STEP, 7, signal.SIGKILL) == -9
    assert same_weights(train(tmp_path / "killed", *recipe), train(tmp_path / "unbroken", *recipe))


@pytest.mark.slow
@pytest.mark.parametrize(
    "how", ["runtime.devices=2", "-m hydra/launcher=joblib hydra.launcher.n_jobs=2"]
)
def test_other_processes_run_the_plugin_as_it_was_loaded(tmp_path, gridmask, how):
    """The plugin empties its own file once it is loaded."""
    with gridmask.open("a") as file:
        file.write("open(__file__, 'w').close()\n")
    done = in_new_process(*command(tmp_path, *how.split(), "aug=gridmask", f"--plugin={gridmask}"))
    assert done.returncode == 0, done.stderr
    assert result(*folders(tmp_path, "gridmask"))["last"]["epoch"] == 2 and not gridmask.read_text()


def test_a_package_brings_its_modules_and_configs(tmp_path, monkeypatch, forget_plugins):
    site, package = tmp_path / "site", tmp_path / "site" / "my_paper"
    (package / "conf" / "experiment").mkdir(parents=True)
    (package / "__init__.py").write_text("from . import method\n")
    (package / "method.py").write_text(
        "import my_helper\n" + (EXAMPLES / "gridmask.py").read_text()
    )
    (site / "my_helper.py").write_text("")
    recipe = "# @package _global_\ndefaults:\n  - override /aug: gridmask\n"
    (package / "conf" / "experiment" / "paper.yaml").write_text(recipe)
    monkeypatch.syspath_prepend(site)
    as_folder = train(tmp_path, "experiment=paper", f"--plugin={package}")

    (site / "my_paper-1.dist-info").mkdir()
    (site / "my_paper-1.dist-info" / "METADATA").write_text("Name: my_paper\nVersion: 1\n")
    (site / "my_paper-1.dist-info" / "entry_points.txt").write_text(
        "[featmix.plugins]\nmine = my_paper\n"
    )
    forget_plugins()
    monkeypatch.syspath_prepend(site)
    assert train(tmp_path, "experiment=paper") == as_folder and "gridmask" in as_folder.name

    forget_plugins()
    (site / "my_helper.py").write_text("EDITED = True\n")
    assert train(tmp_path, "experiment=paper") != as_folder


@pytest.mark.parametrize(
    "names",
    [
        'importlib.resources.files(__package__).joinpath("names.txt").read_text()',
        'pkgutil.get_data(__name__, "names.txt").decode()',
        '(pathlib.Path(__file__).parents[1] / "beside.txt").read_text()',
    ],
)
def test_a_package_reads_its_data_and_may_hold_broken_scripts(tmp_path, monkeypatch, names):
    (package := tmp_path / "paper").mkdir()
    for path in (package / "names.txt", tmp_path / "beside.txt"):
        path.write_text("cat")
    (package / "python2.py").write_text("print 'converting'\n")
    (package / "latin1.py").write_bytes(b"\n\nname = '\xe9'\n")
    source = f"import importlib.resources, pathlib, pkgutil\nNAMES = {names}\n"
    (package / "__init__.py").write_text(source)
    monkeypatch.setenv("FEATMIX_PLUGINS", str(package))
    plugins.load_plugins()
    assert import_module("featmix_plugin_paper").NAMES == "cat"
    with pytest.raises(SyntaxError):
        import_module("featmix_plugin_paper.python2")


def test_a_late_import_runs_the_source_that_was_hashed(tmp_path, monkeypatch):
    (tmp_path / "late_helper.py").write_text("WIDTH = 1")
    source = "import os, sys\nsys.path.insert(0, os.path.dirname(__file__))\n"
    source += "def width():\n    import late_helper\n    return late_helper.WIDTH\n"
    (tmp_path / "mine.py").write_text(source)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("FEATMIX_PLUGINS", str(tmp_path / "mine.py"))
    plugins.load_plugins()
    (tmp_path / "late_helper.py").write_text("WIDTH = 22")
    assert import_module("featmix_plugin_mine").width() == 1


def test_a_sweep_with_a_plugin_may_have_a_colon_in_its_root(tmp_path):
    assert train(tmp_path / "10:30", "-m", "aug=gridmask", "train.epochs=1", *using("gridmask.py"))


def test_a_backbone_takes_methods_options_and_its_own_weights(tmp_path, capsys):
    base = (*DIGITS, *using("tiny.py"), "backbone=tiny")
    run = train(tmp_path, "+backbone.options.width=6", "aug=moex", base=base)
    assert weights(run)["fc.weight"].shape == (10, 6) and result(run)["mixed_share"] > 0
    assert "backbone.tiny" in result(run)["provenance"]["identity"]["revisions"]
    assert train(tmp_path, "+backbone.options.width=6", f"backbone.weights={run}", base=base) != run
    for typed, words in [("widht=6", "Did you mean width?"), ("width=1.5", "must be of type int")]:
        assert main(command(tmp_path, f"+backbone.options.{typed}", base=base)) == 1
        assert words in capsys.readouterr().err


def test_a_dataset_of_files(tmp_path):
    lines = [f"{n}.png,{'ab'[n % 2]},{n % 3}" for n in range(12)]
    (tmp_path / "labels.csv").write_text("\n".join(["file,species,fold", *lines]))
    for n in range(12):
        write_image(tmp_path / f"{n}.png")
    base = (*using("plants.py"), "dataset=plants", f"dataset.root={tmp_path}", "train.epochs=1")
    runs = {
        train(tmp_path / "runs", *fold, base=base) for fold in ((), ["+dataset.options.fold=1"])
    }
    assert [result(run)["test_examples"] for run in runs] == [4, 4]
    assert main(["data", "check", *base]) == 0


def test_a_torchvision_dataset(tmp_path):
    (raw := tmp_path / "MNIST" / "raw").mkdir(parents=True)
    labels = torch.arange(40, dtype=torch.uint8) % 2
    for split, first in (("train", 0), ("t10k", 40)):
        images = 255 * labels[:, None, None].repeat(1, 28, 28)
        images[:, 0, 0] = first + torch.arange(40)  # no test image is a copy of a training image
        for kind, values in (("images-idx3", images), ("labels-idx1", labels)):
            header = b"".join(n.to_bytes(4) for n in (0x800 + values.ndim, *values.shape))
            (raw / f"{split}-{kind}-ubyte").write_bytes(header + values.numpy().tobytes())
    base = (*using("mnist.py"), "dataset=mnist", f"dataset.root={tmp_path}", "backbone.depth=8")
    run = train(tmp_path / "runs", "train.batch_size=8", "train.epochs=6", base=base)
    assert result(run)["last"]["top1_error"] == 0


def test_a_task_with_two_passes_logs_its_second_loss(tmp_path):
    recipe = (*using("two_scale.py"), "task=two_scale", "aug=moex")
    run = train(tmp_path, *recipe)
    assert "-two_scale-moex-" in run.name and all(
        0 < r["aux_loss"] < 2 * r["loss"] for r in rows(run)
    )
    assert not same_weights(train(tmp_path, *recipe, "task.two_scale.weight=0.1"), run)


@pytest.mark.slow
def test_a_task_without_images_weights_tokens_alike_however_a_batch_is_split(tmp_path, capsys):
    base = (*using("sequences.py"), "dataset=counting", "backbone=tagger", "runtime.device=cpu")
    whole = train(tmp_path / "whole", base=base)
    assert result(whole)["last"]["token_error"] == 0
    assert running.on_ranks(2, command(tmp_path / "split", "train.accumulation=2", base=base)) == [
        0,
        0,
    ]
    torch.testing.assert_close(weights(*folders(tmp_path / "split")), weights(whole))
    capsys.readouterr()
    assert main(["eval", str(whole), base[0]]) == 0
    assert json.loads(capsys.readouterr().out)["token_error"] == 0


@pytest.mark.slow
@pytest.mark.gpu
def test_outside_methods_and_tasks_are_replayed(tmp_path):
    loaded = using("gridmask.py", "feature_noise.py", "two_scale.py")
    base = (*TINY[:-1], *loaded, "aug=[gridmask,feature_noise]", "task=two_scale")
    replayed, eager = (
        train(
            tmp_path / switch,
            f"runtime.cuda_graph={switch}",
            "runtime.deterministic=true",
            base=base,
        )
        for switch in ("true", "false")
    )
    assert result(replayed)["cuda_graph"] and same_weights(replayed, eager)


DRAW = '    def draw(self, rng, shape, progress): return {"on": torch.tensor(True)}\n'
METHOD = '@register_method("mine")\nclass Mine(Augmentation):\n'
TASK = '@register_task("mine")\nclass Mine(Classification):\n'
DATASET = '@register_dataset("mine")\ndef mine(settings):\n    return '
PAIRS = 'Dataset(name="mine", classes=["a"], train=(pairs := [{}]), test=pairs)'


@pytest.mark.parametrize(
    ("source", "typed", "words"),
    [
        ("1 / 0", "", "mine.py cannot be loaded (mine.py, line 3): ZeroDivisionError"),
        ("def f(:", "", "mine.py cannot be loaded: SyntaxError"),
        ("import my_helpers", "", "put both into a package folder"),
        ("@register_method\nclass Mine(Augmentation): pass", "", "Give the method a name"),
        ('@register_method("mine")\nclass Mine: pass', "", "subclass of featmix.Augmentation"),
        (METHOD + "    pass", "", "Mine lacks draw"),
        (METHOD.replace('"mine"', '"moex"') + DRAW, "", "aug=moex is registered twice"),
        (METHOD.replace('"mine"', '"none"') + DRAW, "", "aug=none is featmix's own"),
        (METHOD.replace('"mine"', '"label"') + DRAW, "", "a name that featmix needs"),
        (METHOD.replace('"mine"', '"My-Method"') + DRAW, "", "lower-case letters"),
        (METHOD + DRAW + "    needs = {'gird'}", "", "Mine.needs must be a set of"),
        (METHOD + DRAW + "    excludes = ('mixup')", "", "Mine.excludes must be a tuple"),
        (
            TASK + "    def fingerprint(_): return {'weights': 1}",
            "task=mine",
            "gives weights, a key",
        ),
        (METHOD + DRAW + "    p: float", "", "Mine.p needs a default"),
        (METHOD + DRAW + "    order: int = setting(2)", "", "Mine.order is one of featmix's names"),
        (METHOD + DRAW + "    f: set[int] = setting(None)", "", "aug=mine do not fit a config"),
        (METHOD + DRAW.replace("torch.tensor(True)", "True"), "aug=mine", "Mine.draw must return"),
        (METHOD + DRAW + "    def apply(self, b, c): return b.images", "aug=mine", "a hook must"),
        ('@register_task("mine")\nclass Mine(Task): pass', "", "lacks build_loader"),
        (TASK + "    def train_step(*_): return torch.ones(())", "task=mine", "a StepOutput"),
        (TASK + "    def compute_metrics(*_): return {}", "task=mine", "gives no top1_error"),
        (
            TASK + "    def train_samples(_): return []",
            "task=mine aug=attribute_mix",
            "has masks only",
        ),
        (TASK + "    pass", "task=mine dataset=voc", "needs images, and dataset=voc holds boxes"),
        ('register_backbone("mine")(lambda classes: 3)', "backbone=mine", "must give an nn.Module"),
        (
            'register_backbone("mine")(lambda n: torch.nn.Flatten())',
            "backbone=mine",
            "logits (2, 10)",
        ),
        (DATASET + "[]", "dataset=mine", "must return a featmix.Dataset"),
        (DATASET + PAIRS.format("(torch.rand(3, 8, 8), 1)"), "dataset=mine", "labels 0 to 0"),
        (DATASET + PAIRS.format("(-torch.ones(3, 8, 8), 0)"), "dataset=mine", "no transform"),
        (DATASET + PAIRS.format("torch.rand(3, 8, 8)"), "dataset=mine", "pairs of an image"),
    ],
)
def test_a_broken_plugin_is_named_with_its_error(tmp_path, capsys, source, typed, words):
    (path := tmp_path / "mine.py").write_text(f"import torch\nfrom featmix import *\n{source}\n")
    arguments = ["train", *typed.split(), "train.epochs=1", f"run.root={tmp_path}"]
    assert main([*arguments, "--plugin", str(path)]) == 1
    message = capsys.readouterr().err
    assert words in message and "Traceback" not in message


def test_a_plugin_that_is_not_there(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("FEATMIX_PLUGINS", str(tmp_path / "gone.py"))
    assert main(["train"]) == 1
    assert "gone.py cannot be loaded: It must be a .py file" in capsys.readouterr().err


@pytest.fixture
def hashed(tmp_path, monkeypatch, forget_plugins):
    """The digest of a config with the plugin `source`, beside the files `others`."""

    def digest_of(source, *overrides, others=()):
        forget_plugins()
        header = "import functools, sys, torch\nfrom featmix import *\n"
        for name, text in {"mine.py": header + source, **dict(others)}.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setenv("FEATMIX_PLUGINS", str(tmp_path / "mine.py"))
        monkeypatch.setattr(sys, "path", list(sys.path))
        plugins.load_plugins()
        config = config_from(overrides)
        return digest({"recipe": config.recipe(), "revisions": config.revisions()})

    return digest_of


@pytest.mark.slow
@pytest.mark.parametrize("module", ["my_helper", "my_models.net"])
def test_a_module_found_through_sys_path_is_in_the_hash(hashed, tmp_path, module):
    source = f"sys.path.insert(0, {str(tmp_path)!r})\nimport {module}\n{METHOD}{DRAW}"
    file = module.replace(".", "/") + ".py"
    assert len({hashed(source, "aug=mine", others={file: f"W = {w}"}) for w in (1, 2, 1)}) == 2


@pytest.mark.slow
def test_the_registering_file_and_a_null_option_are_in_the_hash(hashed):
    source = "def net(classes, width: int, drop: float | None = 0.5): pass\n"
    source += "register_backbone('mine')(functools.partial(net, width={}))"
    options = ("+backbone.options.drop=null", "+backbone.options.width=3", "seed=0")
    digests = [hashed(source.format(16), "backbone=mine", option) for option in options]
    assert len({*digests, hashed(source.format(64), "backbone=mine")}) == 4


def test_a_setting_from_a_plain_dataclass_is_in_the_hash(hashed):
    source = "import dataclasses\n@dataclasses.dataclass\nclass Common:\n    p: float = 0.5\n"
    source += METHOD.replace("(Augm", "(Common, Augm") + DRAW
    assert hashed(source, "aug=mine", "aug.mine.p=0.9") != hashed(source, "aug=mine")


def test_a_correction_to_a_built_in_method_reaches_its_subclass(hashed, monkeypatch):
    source = METHOD.replace("Augmentation", "CutMix") + "    revision = 1"
    before = hashed(source, "aug=mine")
    monkeypatch.setattr("featmix.methods.cutmix.CutMix.revision", 2)
    assert hashed(source, "aug=mine") != before


def test_any_task_may_read_the_image_settings(hashed):
    source, chosen = (
        (EXAMPLES / "sequences.py").read_text(),
        ("dataset=counting", "backbone=tagger"),
    )
    assert hashed(source, *chosen, "dataset.image_size=64") != hashed(source, *chosen)


@pytest.mark.slow
def test_an_edited_method_that_acts_only_in_training_is_scored(tmp_path, gridmask, forget_plugins):
    run = train(tmp_path, f"--plugin={gridmask}", "aug=gridmask", "train.epochs=1")
    forget_plugins()
    gridmask.write_text(gridmask.read_text() + "# edited\n")
    assert main(["eval", str(run), f"--plugin={gridmask}"]) == 0
    assert (run / "scores").is_dir()


@pytest.fixture
def load(tmp_path, monkeypatch, forget_plugins):
    """Loads each source as a plugin, in place of the earlier ones."""

    def load(*sources):
        forget_plugins()
        header = "import random, sys, numpy, timm, torch\nfrom featmix import *\n"
        paths = [tmp_path / f"plugin{number}.py" for number in range(len(sources))]
        for path, source in zip(paths, sources, strict=True):
            path.write_text(header + source)
        monkeypatch.setenv("FEATMIX_PLUGINS", ":".join(map(str, paths)))
        plugins.load_plugins()

    return load


def job_of(*overrides, seed=0):
    return with_seed(prepare_run(config_from([*DIGITS, *overrides])), seed)


TIMM_MODEL = """
from timm.models import build_model_with_cfg, register_model, resnet
@register_model
def my_resnet(pretrained=False, **options):
    options |= dict(block=resnet.BasicBlock, layers=(1,) * 4, channels=(%d,) * 4)
    return build_model_with_cfg(resnet.ResNet, "my_resnet", False, **options)
"""
WRAPPER = "register_backbone('mine')(lambda n: timm.create_model('my_resnet', num_classes=n))"
LINEAR = """
@register_backbone("linear")
def linear(classes):
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, classes))
"""
TEACHER = """
@register_method("taught")
class Taught(Augmentation):
    def draw(self, rng, shape, progress):
        return {"on": torch.tensor(True)}
    def create_weights(self, model):
        teacher = torch.nn.Linear(2, 2)
        %s
        return teacher
"""
NOISY = """
@register_method("noisy")
class Noisy(Augmentation):
    def create_weights(self, model):
        return torch.nn.PReLU(init=random.random() * numpy.random.rand())
    def draw(self, rng, shape, progress):
        return {"on": torch.tensor(True), "by": torch.tensor(random.random() + numpy.random.rand())}
    def apply(self, batch, context):
        return batch.with_images(context.weights(batch.images) + context.draw["by"])

@register_task("shuffled")
class Shuffled(Classification):
    def batch_indices(self, samples, epoch):
        return numpy.array_split(numpy.random.permutation(len(samples)), 5)
"""


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Overwriting my_resnet")
@pytest.mark.parametrize(
    "typed", ["backbone=timm backbone.name=my_resnet backbone.pretrained=false", "backbone=mine"]
)
def test_a_network_that_is_registered_with_timm_counts_where_it_is_used(load, typed):
    baseline, hashes = job_of().hash, set()
    for width in (4, 8, 4):
        load(TIMM_MODEL % width, WRAPPER)
        hashes.add(job_of(*typed.split()).hash)
        assert job_of().hash == baseline
    assert len(hashes) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "patch",
    [
        "torch.nn.Linear.edited = %d",
        "same = setattr(torch.nn.Linear, 'edited', %d)",
        f"{LINEAR}\ndef edit(): torch.nn.Linear.edited = %d\nedit()",
        f"{LINEAR}\nclass Fix:\n  def __init__(_): torch.nn.Linear.edited = %d\nFIX = Fix()",
    ],
)
def test_a_plugin_that_patches_counts_in_every_run(load, monkeypatch, patch):
    monkeypatch.setattr(torch.nn.Linear, "edited", 0, raising=False)
    hashes = {job_of().hash}
    for value in (1, 2, 1):
        load(patch % value)
        hashes.add(job_of().hash)
    assert len(hashes) == 3


@pytest.mark.slow
def test_the_examples_count_only_as_parts_of_a_run(monkeypatch):
    baseline = job_of().hash
    monkeypatch.setenv("FEATMIX_PLUGINS", ":".join(map(str, EXAMPLES.glob("*.py"))))
    plugins.load_plugins()
    assert job_of().hash == baseline
    identity = job_of("backbone=tiny", "aug=[gridmask,feature_noise]", "task=two_scale").identity
    assert "plugins" not in identity["revisions"] and "loaded_weights" not in identity


@pytest.mark.slow
def test_an_edit_to_a_file_that_a_plugin_runs_by_path_is_other_code(load, tmp_path, capsys):
    helper, typed = tmp_path / "helper.py", ("backbone=linear", "train.epochs=1")
    for value, status in ((1, 0), (1, 0), (2, 1)):
        helper.write_text(f"SCALE = {value}")
        load(f"import runpy\nSCALE = runpy.run_path({str(helper)!r})['SCALE']{LINEAR}")
        assert main(command(tmp_path / "runs", *typed, base=DIGITS)) == status
    assert "helper.py" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("learns", [False, True])
def test_weights_that_a_method_loads_are_in_the_hash(load, tmp_path, learns):
    file, hashes = tmp_path / "teacher.pt", set()
    load(TEACHER % f"teacher.requires_grad_({learns}).weight.data = torch.load({str(file)!r})")
    for scale in (1, 2, 1):
        torch.save(scale * torch.eye(2), file)
        hashes.add(job_of("aug=taught").hash)
    assert len(hashes) == 2
    # A table hashes all seeds from one prepared run, though the teacher's bias is drawn.
    assert job_of("aug=taught", seed=1).hash == job_of("aug=taught", "seed=1", seed=1).hash


@pytest.mark.slow
def test_the_global_generators_follow_the_seed(load, tmp_path):
    load(NOISY)
    typed = ("aug=noisy", "task=shuffled")
    unbroken = train(tmp_path / "unbroken", *typed)
    interrupted = running.at_call(STEP, 7, lambda: signal.raise_signal(signal.SIGINT))
    with interrupted, pytest.raises(SystemExit):
        main(command(tmp_path / "resumed", *typed))
    assert same_weights(train(tmp_path / "resumed", *typed), unbroken)

    python_state, numpy_state = random.getstate(), np.random.get_state()[1]
    load_run(unbroken)
    assert random.getstate() == python_state and (np.random.get_state()[1] == numpy_state).all()


@pytest.mark.parametrize("code", ["network", "patch"])
def test_an_edited_network_predicts_only_once_its_author_vouches(load, tmp_path, capsys, code):
    sources = {"network": LINEAR, "patch": "torch.get_num_threads()\n"}
    load(*sources.values())
    run = train(tmp_path / "runs", "backbone=linear", "train.epochs=1", base=DIGITS)
    sources[code] += "EDITED = True\n"
    load(*sources.values())
    assert main(["eval", str(run)]) == 1
    advice = re.search(r'\w*revision\w* = "\w+"', capsys.readouterr().err)[0]
    sources[code] += f"linear.{advice}" if code == "network" else advice
    load(*sources.values())
    assert load_run(run).classes
