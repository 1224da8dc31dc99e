import re
from pathlib import Path

import pytest

from featmix import CutMix, Cutout, FeatmixError, LabelSmoothing, Mixup, MoEx, registry
from featmix.augment.method import in_order
from featmix.config.compose import config_from
from featmix.config.options import default_config
from tests.augment.nets import METHODS, defaults

PAGES = Path(__file__).parents[2] / "docs/methods"


def section_at(link):
    """Return the text from a link's heading to the next heading. A page opens with its title."""
    page, _, anchor = link.partition("#")
    text = (PAGES / page).read_text(encoding="utf-8")
    for section in re.split(r"^#+ ", text, flags=re.MULTILINE)[1:]:
        heading = section.splitlines()[0].lower()
        if anchor in ("", re.sub(r"[^\w -]", "", heading).replace(" ", "-")):
            return section
    pytest.fail(f"{page} has no heading for #{anchor}.")


@pytest.mark.parametrize("name", METHODS)
def test_a_method_has_a_schema_and_an_option(name):
    ((chosen, settings),) = config_from([f"aug={name}"]).aug.chosen.items()
    assert chosen == name and registry.METHODS[name].create(settings) == METHODS[name]()


@pytest.mark.parametrize("name", [*METHODS, "attribute_mix_plus"])
def test_a_method_has_a_section_and_cites_its_paper(name):
    overview = (PAGES / "README.md").read_text(encoding="utf-8")
    link = re.search(rf"\[`{name}`\]\((.+?)\)", overview)
    assert link, f"The overview lacks {name}."
    assert re.search(rf"aug={name}\b", section_at(link[1]))
    docstring = " ".join(registry.METHODS[name].target.__doc__.split())
    assert re.search(r'".+", (arXiv:\d|[A-Z]+ \d{4})', docstring)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        (MoEx, {"p": 1.5}, "aug.moex.p=1.5"),
        (MoEx, {"p": None}, "aug.moex.p=None"),
        (MoEx, {"lam": float("nan")}, "aug.moex.lam"),
        (MoEx, {"norm": "batch"}, "pono, instance, layer, group"),
        (MoEx, {"groups": 2.5}, "type int"),
        (MoEx, {"positive_only": "no"}, "type bool"),
        (MoEx, {"norm": "instance", "groups": 2}, "groups has no effect"),
        (MoEx, {"exchange": "none", "layer": "stage1"}, "layer has no effect"),
        (Mixup, {"alpha": 0}, "above 0"),
        (CutMix, {"p": -0.1}, "at least 0"),
        (Cutout, {"size": 0}, "at least 1"),
        (LabelSmoothing, {"epsilon": 1}, "below 1"),
    ],
)
def test_bad_options_are_refused_on_construction(method, options, message):
    with pytest.raises(FeatmixError, match=message):
        method(**options)


def test_a_sweep_may_set_an_option_that_one_job_does_not_use():
    settings = default_config().aug.moex
    settings.norm, settings.groups = "instance", 4
    assert registry.METHODS["moex"].create(settings) == MoEx(norm="instance")
    assert settings.recipe() == MoEx(norm="instance").recipe()


def test_a_stack_is_ordered_and_checked(monkeypatch):
    assert list(in_order(defaults(["moex", "cutmix", "cutout"]))) == ["cutout", "cutmix", "moex"]
    with pytest.raises(FeatmixError, match="Did you mean cutmix"):
        registry.METHODS.require("cutmx")
    with pytest.raises(FeatmixError, match="twice"):
        in_order(defaults(["moex", "moex"]))
    monkeypatch.setattr(MoEx, "excludes", ("mixup",))
    for pair in (["mixup", "moex"], ["moex", "mixup"]):
        with pytest.raises(FeatmixError, match="do not stack"):
            in_order(defaults(pair))


def test_the_built_in_methods_keep_their_released_order():
    released = "attribute_mix snapmix cutout mixup cutmix manifold_mixup moments dropblock"
    released += " stochastic_depth shakedrop crossnorm selfnorm moex label_smoothing"
    assert [name for name in METHODS if name in released.split()] == released.split()
