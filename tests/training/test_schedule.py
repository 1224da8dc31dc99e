from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from featmix.config.training import OptimSettings, TrainSettings
from featmix.training.optim import Schedule, shuffled_batches


def schedule(epochs, examples=100, batch=10, accumulation=1, seed=0, cycles=1, **optim):
    train = TrainSettings(epochs=epochs, batch_size=batch, accumulation=accumulation)
    batches = partial(shuffled_batches, examples, batch, seed)
    return Schedule(train, OptimSettings(**optim), batches, np.ones(examples), cycles)


@pytest.mark.parametrize(
    ("epochs", "milestones", "drops"),
    [
        (300, [0.5, 0.75], [150, 225]),
        (6, [0.5, 0.75], [3, 5]),
        (200, [0.4, 0.75, 0.9], [80, 150, 180]),
        (100, [0.55], [55]),
        (1, [0.5, 0.75], []),
    ],
)
def test_the_lr_drops_at_the_recipes_epochs(epochs, milestones, drops):
    plan = schedule(epochs, milestones=milestones)
    expected = [0.1 ** sum(step // 10 >= at for at in drops) for step in range(plan.steps)]
    assert [plan.lr_factor(step) for step in range(plan.steps)] == pytest.approx(expected)


def test_warm_up_then_cosine():
    plan = schedule(12, schedule="cosine", warmup_epochs=2)
    factors = [plan.lr_factor(step) for step in (0, 9, 19, 20, 70)]
    assert factors == pytest.approx([0.05, 0.5, 1, 1, 0.5])
    assert 0 < plan.lr_factor(119) < 1e-3


def test_the_inverse_square_root_is_fairseqs():
    plan = schedule(1000, schedule="inverse_sqrt", lr=5e-4, warmup_steps=400, warmup_lr=1e-7)
    rates = [5e-4 * plan.lr_factor(step) for step in (0, 100, 400, 1600, 6400)]
    assert rates == pytest.approx([1e-7, 1e-7 + (5e-4 - 1e-7) / 4, 5e-4, 2.5e-4, 1.25e-4])


def test_each_cycle_repeats_the_course():
    plan = schedule(6, cycles=3, schedule="cosine")
    assert [plan.lr_factor(step) for step in (0, 10, 20, 50)] == pytest.approx([1, 0.5, 1, 0.5])


@pytest.mark.parametrize("seed", range(20))
def test_an_epoch_shows_each_image_once(seed):
    examples, batch = np.random.default_rng(seed).integers(1, 60, 2).tolist()
    accumulation = max(1, batch // 5)
    steps = [
        shard.micro_batches for shard in schedule(2, examples, batch, accumulation, seed).shards(0)
    ]
    assert sorted(np.concatenate([indices for step in steps for indices in step])) == [
        *range(examples)
    ]
    assert all(sum(map(len, step)) == batch for step in steps[:-1])
    assert all(0 < len(indices) <= -(-batch // accumulation) for step in steps for indices in step)


@pytest.mark.parametrize("seed", range(20))
def test_the_ranks_shard_the_batches_of_one_device(seed):
    examples, batch, size = np.random.default_rng(seed).integers([1, 16, 2], [60, 20, 5]).tolist()
    plan = schedule(2, examples, batch, 2, seed)
    by_rank = [plan.shards(0, SimpleNamespace(rank=rank, size=size)) for rank in range(size)]
    for whole, *shards in zip(plan.shards(0), *by_rank, strict=True):
        counted = [
            indices
            for shard in shards
            if any(shard.loss_weights)
            for indices in shard.micro_batches
        ]
        assert np.concatenate(counted).tolist() == np.concatenate(whole.micro_batches).tolist()
        assert {shard.batch_weight for shard in shards} == {sum(map(len, counted))}
        assert all(shards[0].loss_weights) and all(
            len(indices) for shard in shards for indices in shard.micro_batches
        )


def test_the_order_depends_on_the_seed_and_the_epoch_alone():
    def order(epoch, **settings):
        steps = [shard.micro_batches for shard in schedule(5, **settings).shards(epoch)]
        return np.concatenate([indices for step in steps for indices in step]).tolist()

    assert order(1) == order(1, batch=32, accumulation=4)
    assert order(1) != order(2)
    assert order(1) != order(1, seed=1)
