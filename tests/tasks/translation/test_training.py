"""MoEx on sentences, the weight of each token, and whole runs."""

import csv
import json
import shutil
from itertools import product

import numpy as np
import pytest
import torch

from featmix.augment.moments import Moments
from featmix.cli.main import main
from featmix.config.compose import config_from
from featmix.errors import FeatmixError
from featmix.report.plan import measure
from featmix.tasks.translation.subwords import PADDING
from featmix.tasks.translation.task import bleu
from featmix.tasks.translation.text import read_lines
from featmix.training.prepare import build_trainer, prepare_run
from featmix.training.run import run_stage
from tests import running
from tests.running import command, folders, result, rows, weights
from tests.tasks import corpora
from tests.tasks.tiny_tasks import TRANSLATION

NO_DROPOUT = ("+backbone.options.dropout=0", "+backbone.options.weight_dropout=0")


@pytest.fixture(scope="module")
def base(task_data):
    return (*TRANSLATION, *NO_DROPOUT, f"dataset.root='{task_data}'")


@pytest.fixture(scope="module")
def run_with(base, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")

    def prepared(*overrides):
        run = prepare_run(config_from(command(root, *overrides, base=base)[1:]))
        run_stage(run.needs["subwords"], "test")
        return build_trainer(run.context, run.needs)

    return prepared


def first_batch(trainer, size=5):
    loader = trainer.task.build_loader(trainer.task.train_samples(), "train")
    return next(loader.batches([np.arange(size)], 0))


def encoded(trainer, source, perm, on=True):
    plan = trainer.net.draw((), source.shape, coin=on, perm=perm)
    with trainer.net.augment(source, None, plan, padding=source == PADDING):
        return trainer.net.model(source), plan


@pytest.mark.parametrize(
    ("norm", "groups"), [("pono", 1), ("pono", 2), ("instance", 1), ("layer", 1), ("group", 2)]
)
def test_moments_leave_out_the_padding(norm, groups):
    torch.manual_seed(0)
    x, sizes, perm = torch.randn(3, 6, 7), [7, 3, 5], torch.tensor([1, 2, 0])
    padding, on = torch.arange(7) >= torch.tensor(sizes)[:, None], torch.tensor(True)
    for which, positive_only in product(("both", "mean", "std"), (False, True)):
        moments, expected = Moments(norm, groups, positive_only=positive_only), x.clone()
        for own, donor in enumerate(perm):
            shared = [min(sizes[own], sizes[donor])] * 2
            n, m = shared if norm == "pono" else (sizes[own], sizes[donor])
            mean, std, new_mean, new_std = (
                moment.repeat_interleave(6 // moment.shape[1], 1)
                for real in (x[None, own, :, :n], x[None, donor, :, :m])
                for moment in moments.of(real)
            )
            scaled = (x[own, :, :n] - mean) * (1 if which == "mean" else new_std / std)
            expected[own, :, :n] = scaled + (mean if which == "std" else new_mean)
        torch.testing.assert_close(moments.exchange_padded(x, perm, which, on, padding), expected)
        assert moments.exchange_padded(x, perm, which, ~on, padding).equal(x)


@pytest.mark.parametrize("norm", ["pono", "instance", "layer"])
def test_the_exchange_changes_the_encoding_whatever_the_padding(run_with, norm):
    trainer = run_with("aug=moex", f"aug.moex.norm={norm}")
    source, perm = first_batch(trainer).source, torch.arange(5).roll(1)
    plain, mixed = (encoded(trainer, source, perm, on)[0] for on in (False, True))
    real = source != PADDING
    assert not real.all() and (mixed - plain)[real].abs().mean() > 0.01
    for width in (source.shape[1] + 1, 16 * 3):
        wider = torch.nn.functional.pad(source, (0, width - source.shape[1]), value=PADDING)
        found = encoded(trainer, wider, perm)[0]
        torch.testing.assert_close(found[wider != PADDING], mixed[real], atol=1e-4, rtol=0)


def test_after_a_layer_norm_nothing_is_exchanged_so_it_is_refused(run_with):
    with pytest.raises(FeatmixError, match=r"aug\.moex\.layer=stage1"):
        run_with("aug=moex", "aug.moex.layer=stage1")


def test_moex_mixes_the_losses_of_both_targets(run_with):
    trainer = run_with("aug=moex", "aug.moex.lam=0.7")
    batch, perm, model = first_batch(trainer), torch.tensor([1, 2, 0, 3, 4]), trainer.net.model
    features, plan = encoded(trainer, batch.source, perm)
    own, donors = (
        model.losses(batch.source, features, target, 0.1).sum()
        for target in (batch.target, batch.target[perm])
    )
    out = trainer.task.train_step(trainer.net, batch, plan)
    torch.testing.assert_close(out.loss, (0.7 * own + 0.3 * donors) / batch.target.count_nonzero())
    assert out.num_mixed == 3 and not own.isclose(donors)


@pytest.mark.slow
@pytest.mark.parametrize("split", ["accumulation", "ranks"])
def test_a_split_step_weights_every_token_alike(base, tmp_path, split):
    # SGD, as Adam would hide a gradient's scale.
    base = (*(each for each in base if "warmup" not in each), "optim=sgd_step")
    whole = running.train(tmp_path / "whole", base=base)
    if split == "ranks":
        assert running.on_ranks(2, command(tmp_path, base=base)) == [0, 0]
    else:
        running.train(tmp_path, "train.accumulation=3", base=base)
    (parted,) = folders(tmp_path)
    losses = [[row["loss"] for row in rows(each)] for each in (whole, parted)]
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)
    torch.testing.assert_close(weights(parted), weights(whole), atol=1e-6, rtol=0)


def test_runs_share_their_subwords_and_refuse_changed_ones(base, tmp_path, capsys):
    running.train(tmp_path, base=base)
    running.train(tmp_path, "seed=1", "aug=moex", "dataset.test_size=2", base=base)
    (stage,) = tmp_path.glob("*/subwords.json")
    stage.write_bytes(stage.read_bytes().replace(b"e", b"a"))
    assert main(command(tmp_path, "seed=2", base=base)) == 1
    assert "subwords.json is missing or has changed" in capsys.readouterr().err


@pytest.mark.slow
def test_runs_on_own_texts_go_by_their_folders_names(base, tmp_path, capsys):
    for name, size in (("news", 8), ("recipes", 9)):
        root = f"dataset.root='{corpora.parallel(tmp_path / name, size)}'"
        running.train(tmp_path / "runs", root, "train.epochs=3", base=base[:-1])
    capsys.readouterr()
    assert main(["report", str(tmp_path / "runs")]) == 0
    out = capsys.readouterr().out
    assert "news" in out and "recipes" in out


def test_a_plan_times_the_batches_that_a_run_takes(run_with):
    trainer = run_with("translator.max_tokens=40", "train.batch_size=1000")
    cost = measure(trainer.task.context)
    assert 1 < cost.mean_batch < 24 and cost.metrics == ("bleu",) and cost.train_seconds > 0


@pytest.mark.slow
def test_a_run_learns_and_translates_from_its_folder_alone(tmp_path, capsys):
    data = corpora.parallel(tmp_path / "data", train=96)
    longer = ("train.epochs=20", "train.eval_every=20", "train.batch_size=16", "dataset.merges=99")
    base = (*TRANSLATION, *NO_DROPOUT, f"dataset.root='{data}'", "aug=moex")
    run = running.train(tmp_path, *longer, "optim.warmup_steps=30", base=base)
    score = result(run)["last"]["bleu"]
    assert score > 60
    shutil.rmtree(next(tmp_path.glob("*-subwords-*")))
    capsys.readouterr()
    assert main(["eval", str(run)]) == 0 and json.loads(capsys.readouterr().out)["bleu"] == score

    sources, references = read_lines(data / "test.de"), read_lines(data / "test.en")
    shutil.rmtree(data)
    new, out = tmp_path / "new.txt", tmp_path / "out.csv"
    new.write_bytes("\r\n".join([*sources, "", "x" * 2001, "ß"]).encode("utf-8-sig"))
    assert main(["predict", str(run), str(new), str(tmp_path / "absent"), "--out", str(out)]) == 1
    errors = " ".join(capsys.readouterr().err.split())
    assert "new.txt, line 9: 2,001 characters" in errors and "absent" in errors
    found = list(csv.DictReader(out.read_text(encoding="utf-8").splitlines()))
    assert [int(row["line"]) for row in found] == [*range(1, 9), 10]
    assert bleu([row["translation"] for row in found[:7]], references) == score
    assert not found[7]["translation"] and found[8]["translation"]

    for text, is_unlike in (("\n".join(sources), False), ("\n".join(sources).upper(), True)):
        new.write_text(text, encoding="utf-8")
        assert main(["predict", str(run), str(new), "--out", str(out)]) == 0
        assert ("are not in the training text" in capsys.readouterr().err) == is_unlike


def test_weights_that_are_not_finite_get_no_score(run_with):
    trainer = run_with()
    with torch.no_grad():
        trainer.net.model.output.weight.fill_(torch.nan)
        outputs = trainer.task.eval_step(trainer.net.eval(), first_batch(trainer))
    assert np.isnan(trainer.task.compute_metrics([outputs])["bleu"])


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_it_trains_and_translates_on_a_gpu(base, tmp_path, precision):
    on_gpu = ("runtime.device=cuda", f"runtime.precision={precision}", "train.batch_size=24")
    on_gpu += ("optim.warmup_steps=1",)
    run = running.train(
        tmp_path, *on_gpu, "aug=moex", "aug.moex.p=1", "train.eval_every=2", base=base
    )
    assert np.isfinite([row["loss"] for row in rows(run)]).all() and result(run)["mixed_share"] > 0
    assert result(run)["provenance"]["identity"]["precision"] == precision
