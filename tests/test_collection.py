import re
from pathlib import Path

import pytest

TESTS = Path(__file__).parent


def test_every_file_with_tests_is_collected(request, collected_files):
    config = request.config
    if [Path(each).resolve() for each in config.args] != [TESTS] or config.getoption("lf", False):
        pytest.skip("only some files were asked for")
    with_tests = {
        path
        for path in TESTS.rglob("*.py")
        if path.name.startswith("test_")
        or re.search(r"^(def test_|class Test)", path.read_text(encoding="utf-8"), re.MULTILINE)
    }
    assert with_tests - collected_files == set()
