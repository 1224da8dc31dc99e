import pytest
import torch

from featmix import Augmented, CutMix, FeatmixError, Mixup, MoEx, ShakeDrop
from featmix.config.compose import config_from
from featmix.report.recipes import settings_of
from featmix.training.prepare import build_trainer, prepare_run
from tests.augment.nets import CLASSES, residual_net

SHAPE = (4, 3, 8, 8)


def net(**options):
    return Augmented(residual_net(), [Mixup(), CutMix(p=1), MoEx()], num_classes=CLASSES, **options)


@pytest.mark.parametrize("coin", [None, True])
def test_each_batch_gets_one_with_equal_chance_and_no_other_draw_moves(coin):
    either, both, mixups = net(one_of=["cutmix", "mixup"]), net(), 0
    for step in range(200):
        ours, stacked = (each.draw((step,), SHAPE, coin=coin).draws for each in (either, both))
        assert ours["mixup"]["on"] != ours["cutmix"]["on"]
        mixups += int(ours["mixup"]["on"])
        stacked["cutmix" if ours["mixup"]["on"] else "mixup"]["on"] = torch.tensor(False)
        torch.testing.assert_close(ours, stacked, atol=0, rtol=0)
    assert 80 < mixups < 120


@pytest.mark.parametrize("one_of", [["mixup"], ["mixup", "mixup"], ["mixup", "cutout"], "mixup"])
def test_a_choice_needs_two_of_the_stacks_methods(one_of):
    with pytest.raises(FeatmixError, match="two or more of these, each once: mixup, cutmix, moex"):
        net(one_of=one_of)


def test_a_part_of_the_network_cannot_be_left_out():
    with pytest.raises(FeatmixError, match="shakedrop is part of the network"):
        methods = [Mixup(), ShakeDrop()]
        Augmented(residual_net(), methods, num_classes=CLASSES, one_of=["mixup", "shakedrop"])


def test_the_option_reaches_the_network_the_recipe_and_the_labels():
    config = config_from(["aug=[mixup_or_cutmix,moex]", "backbone.depth=8"])
    built = build_trainer(prepare_run(config).context).net
    assert built.one_of == ["mixup", "cutmix"]
    assert list(built.methods.values()) == [Mixup(alpha=0.8), CutMix(p=1), MoEx()]
    assert config.aug.label == settings_of(config.recipe())["aug"] == "mixup_or_cutmix+moex"
    config.aug.one_of = ["cutmix", "fmix", "mixup"]
    assert config.recipe()["aug"]["one_of"] == ["mixup", "cutmix"]
    config.aug.one_of = []
    assert list(config.recipe()["aug"]) == ["cutmix", "mixup", "moex"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("mixup,moex", "no effect: aug= includes fewer than two"),
        ("mixup,cutmx", "Did you mean cutmix"),
        ("mixup,attribute_mix_plus", "acts through attribute_mix"),
    ],
)
def test_a_choice_that_would_do_nothing_is_refused(names, message):
    with pytest.raises(FeatmixError, match=message):
        config_from(["aug=[mixup,cutmix]", f"aug.one_of=[{names}]"])
