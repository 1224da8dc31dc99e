import inspect

import pytest

import featmix
from featmix.config.options import default_config
from featmix.config.schema import rules_of
from scripts import write_reference

DOCUMENTED = [entry for part in write_reference.API for entry in write_reference.documented(part)]


@pytest.mark.parametrize("name", write_reference.PAGES)
def test_the_page_is_up_to_date(name):
    stored = (write_reference.FOLDER / name).read_text(encoding="utf-8")
    assert stored == write_reference.page(name), "run scripts/write_reference.py"


def test_the_api_page_has_every_public_name():
    listed = {name.partition(".")[0] for name, _ in DOCUMENTED} - {""}
    assert listed | set(write_reference.method_classes()) == set(featmix.__all__)


def test_every_public_name_and_hook_has_a_docstring():
    for name, target in [*DOCUMENTED, *((n, getattr(featmix, n)) for n in featmix.__all__)]:
        # Without one, a dataclass or a named tuple gets its signature as a docstring.
        assert target.__doc__ and not target.__doc__.startswith(f"{name}("), name


def test_docstrings_name_the_real_arguments():
    for name, target in DOCUMENTED:
        if described := write_reference.described_names(target.__doc__, "Args"):
            real = [p for p in inspect.signature(target).parameters if p != "self"]
            # Dataset's other fields are for featmix's own readers.
            assert described == [p for p in real if p in described or name != "Dataset"], name


def test_every_key_has_a_description_without_a_link():
    for key, rule in rules_of(default_config()):
        assert rule.meaning and "](" not in rule.meaning, key
