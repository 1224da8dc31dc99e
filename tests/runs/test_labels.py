from unittest.mock import patch

import pytest
import yaml

from featmix.config.compose import config_from
from featmix.errors import FeatmixError
from featmix.runs.folder import RunFolder, read_labels, relabel
from tests import running
from tests.running import folders


@pytest.mark.slow
def test_repeating_a_command_changes_labels_and_trains_nothing(tmp_path):
    def repeat(*overrides):
        folder = running.train(tmp_path, "train.epochs=1", *overrides)
        assert folders(tmp_path) == [folder]
        return read_labels(RunFolder(folder))

    assert repeat("run.name=first", "run.tags=[a,2026]") == ("first", ("a", "2026"))
    folder = RunFolder(*folders(tmp_path))
    trained = folder.result.stat().st_mtime_ns
    assert repeat() == ("first", ("a", "2026"))
    assert repeat("run.name=seed${seed}", "run.tags=[b,a]") == ("seed0", ("a", "2026", "b"))
    assert repeat("run.name=", "run.tags=[]") == (None, ())
    assert repeat("run.name='naïve: 1'") == ("naïve: 1", ())
    assert folder.result.stat().st_mtime_ns == trained

    folder.result.unlink()
    assert repeat("run.tags=[resumed]") == ("naïve: 1", ("resumed",))
    assert repeat("run.fresh=true") == ("naïve: 1", ("resumed",))


@pytest.mark.parametrize("tags", ["['a,b']", "['']", f"[{'x' * 65}]", "[[a]]", "paper"])
def test_bad_tags_are_refused(tags):
    with pytest.raises(FeatmixError, match=r"run\.tags"):
        config_from([f"run.tags={tags}"])


def test_labels_are_read_without_yaml_until_the_config_is_edited(tmp_path):
    folder = RunFolder(tmp_path / "run")
    folder.begin(config_from(["aug=moex"]).stored())
    relabel(folder, "two\nlines", ["1e3", "é"])
    whole = yaml.safe_load(folder.config.read_bytes())
    with patch("yaml.load", side_effect=AssertionError):
        assert folder.read_config() == whole
        assert read_labels(folder) == ("two\nlines", ("1e3", "é"))
    whole["run"]["tags"] = "edited"
    folder.config.write_text(yaml.safe_dump(whole))
    assert read_labels(folder).tags == ("edited",)
