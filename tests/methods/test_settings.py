import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from omegaconf import OmegaConf

from featmix import CutMix, Cutout, FeatmixError, LabelSmoothing, Mixup, MoEx
from featmix.augment.method import from_settings
from featmix.augment.settings import METHODS, MoExSettings, check_stack

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("name", METHODS)
def test_a_method_has_a_schema_a_yaml_file_and_a_card(name):
    settings = OmegaConf.to_object(OmegaConf.structured(METHODS[name]))
    assert from_settings(name, settings).key == f"aug.{name}"
    assert yaml.safe_load((ROOT / f"conf/aug/{name}.yaml").read_text()) == {"active": {name: True}}
    card = (ROOT / f"docs/methods/{name}.md").read_text(encoding="utf-8")
    headings = [line[3:] for line in card.splitlines() if line.startswith("## ")]
    assert headings == ["Formula", "Settings", "Our choices", "When it hurts"]
    for field, default, _ in settings.entries():
        shown = "null" if default is None else str(default).lower()
        assert f"| `{field}` | `{shown}` |" in card


def test_settings_import_no_torch():
    code = "import sys, featmix.augment.settings; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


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
    settings = MoExSettings(norm="instance", groups=4)
    assert from_settings("moex", settings) == MoEx(norm="instance")
    assert settings.recipe() == MoExSettings(norm="instance").recipe()


def test_a_stack_is_ordered_and_checked(monkeypatch):
    assert check_stack(["moex", "cutmix", "cutout"]) == ["cutout", "cutmix", "moex"]
    with pytest.raises(FeatmixError, match="Did you mean cutmix"):
        check_stack(["cutmx"])
    with pytest.raises(FeatmixError, match="twice"):
        check_stack(["moex", "moex"])
    monkeypatch.setattr(MoExSettings, "excludes", ("mixup",))
    for pair in (["mixup", "moex"], ["moex", "mixup"]):
        with pytest.raises(FeatmixError, match="do not stack"):
            check_stack(pair)
