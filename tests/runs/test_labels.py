import pytest
import yaml

from featmix.config.compose import config_from
from featmix.errors import FeatmixError
from featmix.runs.folder import RunFolder
from featmix.runs.labels import read_labels
from featmix.runs.stored_sections import read_sections
from tests import running
from tests.running import folders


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


def test_sections_read_as_the_whole_file_does(tmp_path):
    config, path = config_from(["aug=moex"]).stored(), tmp_path / "config.yaml"
    config["run"] |= {"name": "two\nrun: lines\n\n  fresh: " + "long " * 40, "tags": ["#", "é"]}
    aliased = config | {"optim": config["optim"] | {"milestones": config["run"]["tags"]}}
    for tree in (config, aliased):
        plain = yaml.safe_dump(tree, sort_keys=False)
        for text in (
            *(plain, "\ufeff" + plain.replace("\n", "\r\n"), "# mine\n" + plain),
            *(yaml.safe_dump(tree, indent=4), yaml.safe_dump(tree, default_flow_style=True)),
        ):
            path.write_bytes(text.encode())
            assert read_sections(path) == tree
            assert read_sections(path, "run", "absent") == {"run": tree["run"]}
