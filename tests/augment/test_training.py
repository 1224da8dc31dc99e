"""Every method through the commands, on tiny runs."""

import json
import math
import signal

import pytest

from featmix.cli.main import main
from tests.augment.nets import METHODS, ON_RESNETS
from tests.running import at_call, command, folders, result, rows, same_weights, train, untimed

# Three steps an epoch, the last of one image.
BASE = ("dataset.train_size=33", "dataset.test_size=20", "train.batch_size=16")
BASE += ("train.epochs=2", "runtime.device=cpu")
RESNET = ("backbone.depth=8",)
PYRAMIDNET = ("backbone=pyramidnet110", "backbone.depth=11", "backbone.alpha=6")
TIMM_RESNET = ("backbone=timm", "backbone.name=test_resnet", "backbone.pretrained=false")
MIXING = {"snapmix", "mixup", "cutmix", "manifold_mixup", "crossnorm", "moex"}
MIXING |= {"resizemix", "fmix", "mixstyle", "efdmix", "padain"}
MIXING |= {"saliencymix", "puzzlemix", "automix", "samix"}


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    return train(tmp_path_factory.mktemp("runs"), *PYRAMIDNET, base=BASE)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in ON_RESNETS if name != "attribute_mix"])
def test_a_method_takes_steps_that_differ_from_the_baselines(tmp_path, baseline, name):
    always = [f"aug.{name}.p=1"] if hasattr(METHODS[name], "p") else []
    run = train(tmp_path, f"aug={name}", *always, *PYRAMIDNET, base=BASE)
    assert math.isfinite(result(run)["last"]["loss"]) and not same_weights(run, baseline)
    assert (result(run)["mixed_share"] > 0) == (name in MIXING)


@pytest.mark.slow
@pytest.mark.gpu
def test_transmix_trains_a_vit_also_from_a_cuda_graph(tmp_path):
    vit = ["backbone=timm", "backbone.name=vit_tiny_patch16_224", "backbone.pretrained=false"]
    vit += ["+backbone.options.depth=1", "dataset.image_size=32", "runtime.device=cuda"]
    runs = [train(tmp_path, f"aug={name}", *vit, base=BASE) for name in ("transmix", "none")]
    assert result(runs[0])["cuda_graph"] and result(runs[0])["mixed_share"] > 0.5
    assert not same_weights(*runs)


def test_keeping_both_parts_trains_the_baseline(tmp_path, baseline):
    run = train(tmp_path, "aug=moments", "aug.moments.keep=both", *PYRAMIDNET, base=BASE)
    assert same_weights(run, baseline)


def test_snapmix_trains_on_a_frozen_trunk(tmp_path):
    frozen = ("aug=snapmix", "backbone.freeze=stage4", "dataset.image_size=64", "train.epochs=1")
    assert result(train(tmp_path, *frozen, *TIMM_RESNET, base=BASE))["mixed_share"] > 0.5


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        ("aug=cnsn", "aug.crossnorm.p=0.7", *RESNET),
        ("aug=[cutmix,shakedrop,moex]", *PYRAMIDNET),
        ("aug=[mixup_or_cutmix,resizemix,fmix,padain,mixstyle,efdmix,dsu]", *RESNET),
        ("aug=moments", *RESNET),
        ("aug=moments", "aug.moments.keep=random", *RESNET),
        ("aug=[snapmix,manifold_mixup,dropblock,stochastic_depth]", *RESNET),
    ],
    ids=lambda overrides: overrides[0],
)
def test_resume_is_exact_and_eval_gives_the_runs_score(tmp_path, capsys, overrides):
    whole = train(tmp_path / "whole", *overrides, base=BASE)
    stop = at_call(
        "featmix.training.trainer.Trainer.step", 4, lambda: signal.raise_signal(signal.SIGTERM)
    )
    with stop, pytest.raises(SystemExit):
        main(command(tmp_path / "broken", *overrides, base=BASE))
    resumed = train(tmp_path / "broken", *overrides, base=BASE)
    assert same_weights(resumed, whole) and untimed(rows(resumed)) == untimed(rows(whole))

    capsys.readouterr()
    assert main(["eval", str(resumed)]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert scores | {"epoch": 2} == result(whole)["last"] | {"test_examples": 20}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (("aug=shakedrop", "backbone=densenet100", "backbone.depth=10"), "on residual blocks"),
        (("aug=snapmix", "dataset.image_size=32", *TIMM_RESNET), "ends in a 1 × 1 map"),
        (("aug=cnsn", "dataset.image_size=32", *TIMM_RESNET), "Use larger images"),
        (("aug=dropblock", "aug.dropblock.sites=[stage4]"), "stage4 is not a layer"),
        (("aug=[moments,moex]",), "do not stack"),
    ],
)
def test_what_does_not_fit_is_refused_before_training(tmp_path, capsys, overrides, message):
    assert main(command(tmp_path, *overrides, base=BASE)) == 1
    assert message in capsys.readouterr().err and not folders(tmp_path)
