"""A run's recipe by dotted keys, and what a report must know about the keys that it leaves out.

A recipe is the part of a config that the run's hash holds. Reports cannot ask the config's schema,
because that imports every method, and with them torch. tests/report/test_recipes.py checks the
tables below against the schema.
"""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any

from featmix.runs.identity import stack_label
from featmix.runs.stored import PARSE_ERRORS, StoredRun
from featmix.settings import as_typed, flatten

# Dotted keys, such as "optim.lr", with values that can be compared and hashed.
Flat = dict[str, Any]

ROOT, WEIGHTS = "dataset.root", "backbone.weights"
ACCUMULATION, PRECISION = "train.accumulation", "runtime.precision"
# Where a config has its pre-training's config.
PRETRAINING = "pretraining.resolved."
# The keys of these sections and these single keys are in config.yaml, but in no recipe.
UNHASHED_SECTIONS = ("run.", "runtime.", "wandb.")
UNHASHED_KEYS = {
    *(ROOT, "dataset.split_by", "dataset.ignore", "dataset.group_column", "dataset.pixel_range"),
    *("dataset.parallel_files", WEIGHTS, "backbone.ignore", ACCUMULATION),
    *("aug.attribute_mix_plus.pool", "mining.masks"),
}
# The keys that a recipe leaves out although they have an effect, each with the value it then has.
OPTIONAL_KEYS: Flat = {
    **dict.fromkeys(
        f"dataset.{name}"
        for name in (
            *("first_classes", "train_size", "test_size", "lists", "file_column", "label_column"),
            *("auto_augment", "mean", "std", "train_split", "test_split", "seconds"),
            *("repo", "revision", "subset"),
        )
    ),
    **dict.fromkeys(
        f"aug.{method}.sites"
        for method in ("dropblock", "dsu", "efdmix", "manifold_mixup", "mixstyle", "padain")
    ),
    **dict.fromkeys(["aug.attribute_mix_plus.keep", "aug.cutout.size"]),
    **dict.fromkeys(["aug.automix.layer", "aug.automix.lr", "aug.samix.layer", "aug.samix.lr"]),
    **dict.fromkeys(["backbone.freeze", "train.ema_decay", "mining.new_lr"]),
    **dict.fromkeys(["optim.new_lr", "optim.clip_norm", "optim.warmup_lr"]),
    "dataset.imbalance": 1.0,
    "dataset.test_fraction": 0.2,
    "dataset.padding_mode": "constant",
    "dataset.crop_scale": (0.08, 1.0),
    "dataset.interpolation": "bilinear",
    "dataset.random_erasing": 0.0,
    "backbone.shortcut": "projection",
    "aug.crossnorm.place": "block",
    "aug.selfnorm.place": "block",
    "train.drop_last": False,
    "train.balanced": False,
    "train.average_last": 1,
    "optim.betas": (0.9, 0.999),
    "optim.decay_norms_and_biases": True,
    "optim.layer_decay": 1.0,
    "optim.min_lr": 0.0,
    "optim.warmup_steps": 0,
    "mining.method": "erase",
    "mining.accumulation": 1,
}
# The conditions of a run that an override sets directly, each with the override's key.
SET_BY_OVERRIDE = {"precision": PRECISION, "batch_split.accumulation": ACCUMULATION}
# A method that extends another brings that one along.
EXTENDS = {"attribute_mix_plus": "attribute_mix"}


def has_effect(key: str, settings: Flat) -> bool:
    """Return False if an optional or unhashed key has no effect beside these settings."""
    if not uses_method_of(key, settings):
        return False
    match key:
        case "aug.moex.norm":
            return settings.get("aug.moex.exchange") != "none"
        case "backbone.shortcut":
            return settings.get("backbone.name") == "cifar_resnet"
        case "dataset.repo" | "dataset.revision":
            return settings.get("dataset.name") == "hub"
        case "dataset.subset":
            return settings.get("dataset.name") in ("folder", "hub")
        case "dataset.padding_mode":
            return settings.get("dataset.crop") == "pad" and bool(settings.get("dataset.padding"))
        case "dataset.crop_scale":
            return settings.get("dataset.crop") == "resized"
        case "dataset.interpolation":
            view = tuple(settings.get(f"dataset.{name}") for name in ("name", "image_size", "crop"))
            as_stored = [("digits", 8, "pad"), ("cifar10", 32, "pad"), ("cifar100", 32, "pad")]
            return view not in as_stored or "dataset.auto_augment" in settings
        case "optim.betas":
            return settings.get("optim.name") != "sgd"
        case "optim.decay_norms_and_biases":
            return bool(settings.get("optim.weight_decay"))
        case "optim.min_lr":
            return settings.get("optim.schedule") == "cosine"
        case "optim.warmup_lr":
            return bool(settings.get("optim.warmup_epochs") or settings.get("optim.warmup_steps"))
        case "mining.accumulation" | "mining.new_lr":
            return settings.get("mining.method", "erase") == "erase"
        case "mining.masks":
            return settings.get("mining.method") == "own"
    return True


def is_method_setting(key: str) -> bool:
    return key.partition(".")[0] in ("aug", "mining") or key.startswith("pretraining.aug.")


def uses_method_of(key: str, settings: Flat) -> bool:
    """Return False if the key is a setting of a method that this recipe does not use."""
    match key.split("."):
        case ["aug", method, *_]:
            return method in methods_in(settings["aug"])
        case ["pretraining", "aug", method, *_]:
            return method in methods_in(settings.get("pretraining.methods", ""))
        case ["mining", *_]:
            return "attribute_mix" in methods_in(settings["aug"])
    return True


def settings_of(recipe: dict[str, Any]) -> Flat:
    """Return the recipe without its seed. The key `aug` is added, and names the methods."""
    methods = sorted(recipe["aug"].keys() - {"one_of"})
    label = stack_label(methods, recipe["aug"].get("one_of", ()))
    return {"aug": label} | flatten({key: recipe[key] for key in recipe if key != "seed"})


def methods_in(label: str) -> list[str]:
    """Return the names in a label such as "a_or_b+c"."""
    return label.replace("_or_", "+").split("+")


def stored_recipes(
    runs: Iterable[StoredRun], known: Iterable[Flat] = ()
) -> dict[StoredRun, tuple[Flat, int]]:
    """Return the settings and seed of each training, finished or not, whose folder tells them.

    `known` are further recipes that a folder without provenance.json may have.
    """
    recipes, without_identity = {}, []
    for run in runs:
        if run.kind == "train" and not run.identity:
            without_identity.append(run)
        elif run.kind == "train":
            with suppress(*PARSE_ERRORS):
                recipe = run.identity["recipe"]
                recipes[run] = settings_of(recipe), int(recipe["seed"])
    if without_identity:
        every = [*known, *(settings for settings, _ in recipes.values())]
        distinct = list({frozen(settings): settings for settings in every}.values())
        for run in without_identity:
            with suppress(*PARSE_ERRORS):
                recipes[run] = _settings_from_config(run.config, distinct), int(run.config["seed"])
    return recipes


def _settings_from_config(config: dict[str, Any], known: Collection[Flat]) -> Flat:
    """A config also holds keys that have no effect, so the known recipes tell which keys count."""
    methods = sorted(name for name, is_active in config["aug"]["active"].items() if is_active)
    # A recipe names MoEx's usual norm, which a config leaves unset.
    flat = {"aug": stack_label(methods), "aug.moex.norm": "pono"} | flatten(config)
    flat = {
        key: value
        for key, value in flat.items()
        if key.partition(".")[0] in ("dataset", "backbone", "aug", "train", "optim", "mining")
        if key not in UNHASHED_KEYS and value != OPTIONAL_KEYS.get(key) and has_effect(key, flat)
    }
    optional = flat.keys() & OPTIONAL_KEYS.keys()
    for recipe in known:
        if recipe.items() <= flat.items() and optional <= recipe.keys():
            return recipe
    hashed = optional.union(*known) if known else flat.keys()
    return {key: flat[key] for key in flat if key in hashed or is_method_setting(key)}


def frozen(flat: Flat) -> frozenset[tuple[str, Any]]:
    return frozenset(flat.items())


def differing(flats: Iterable[Flat]) -> list[str]:
    """Return the keys whose values are not all the same. A missing key counts as a value."""
    listed = list(flats)
    keys = dict.fromkeys(key for flat in listed for key in flat)
    return [key for key in keys if len({flat.get(key) for flat in listed}) > 1]


def values_of(flat: Flat, keys: Sequence[str]) -> tuple[Any, ...]:
    return tuple(map(flat.get, keys))


def value_order(value: Any) -> tuple[int, float, str]:
    """A sort key that puts a missing value first, then numbers by size, then text."""
    if value in (None, "none"):
        return 0, 0, ""
    return (1, value, "") if isinstance(value, int | float) else (2, 0, as_typed(value))
