"""Reports cannot import the config's schema, so they keep tables that must agree with it."""

import pytest

from featmix.config.compose import config_from
from featmix.config.schema import rules_of
from featmix.registry import METHODS
from featmix.report import recipes
from featmix.settings import flatten

# These are chosen through a group, or belong to no recipe.
NOT_LISTED = ("aug.active", "aug.one_of", "task.name", "pretraining.", *recipes.UNHASHED_SECTIONS)
# A recipe has these wherever they have an effect.
ALWAYS_SET = {
    "aug.moex.norm",
    *(f"backbone.{key}" for key in ("depth", "alpha", "width", "growth")),
}


def test_the_keys_that_recipes_leave_out_are_listed():
    config = config_from([])
    rules = {key: rule for key, rule in rules_of(config) if not key.startswith(NOT_LISTED)}
    assert {key for key in rules if not rules[key].in_recipe} == recipes.UNHASHED_KEYS
    values = flatten(config.stored())
    optional = {
        key: flatten({key: rule.neutral}).get(key)
        for key, rule in rules.items()
        if rule.in_recipe and rule.neutral != {} and key not in ALWAYS_SET
        if rule.neutral is not None or key not in values
    }
    assert optional == recipes.OPTIONAL_KEYS


def test_what_methods_bring_along_is_listed():
    methods = {name: entry.target for name, entry in METHODS.items() if entry.is_builtin}
    assert {name: m.extends for name, m in methods.items() if m.extends} == recipes.EXTENDS
    assert all(recipes.is_method_setting(name) for m in methods.values() for name in m.sections)


@pytest.mark.parametrize(
    "overrides",
    [
        "aug=[attribute_mix,moex] optim.weight_decay=0",
        "dataset=imagenet optim=adamw aug=moex aug.moex.exchange=none",
        "dataset=cifar10 backbone=pyramidnet110 optim=sgd_cosine optim.warmup_epochs=1",
        "dataset.image_size=16 dataset.padding=0 aug=attribute_mix mining.method=cluster",
    ],
)
def test_which_keys_have_an_effect(overrides):
    config = config_from(overrides.split())
    settings, inactive = recipes.settings_of(config.recipe()), config.inactive_keys()
    # The rows of one table share their dataset, and starting weights are looked at apart.
    skipped = ("test_fraction", "lists", "_column", "_split", "seconds", "new_lr")
    for key in recipes.OPTIONAL_KEYS:
        is_inactive = any(f"{key}.".startswith(f"{name}.") for name in inactive)
        assert key.endswith(skipped) or recipes.has_effect(key, settings) != is_inactive, key
