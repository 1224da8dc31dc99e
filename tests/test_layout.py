"""A method or a task is one folder: the rest works without it."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.data import copies
from tests.running import TINY, folders

PROJECT = Path(__file__).parents[1]
REMOVED = (
    "featmix/tasks/translation",
    *("featmix/methods/attribute_mix", "featmix/tasks/shapes", "featmix/tasks/detection"),
    *("featmix/tasks/speech", "conf/dataset/speech_commands.yaml", "conf/table/moex/speech.yaml"),
    *("conf/dataset/audio_folder.yaml", "conf/experiment/moex/speech_small.yaml"),
    *("conf/experiment/attribute_mix", "conf/table/attribute_mix"),
    *(
        "featmix/tasks/s3n.py",
        "featmix/tasks/mge_cnn.py",
        "conf/experiment/s3n",
        "conf/experiment/mge_cnn",
    ),
)


@pytest.mark.slow
def test_without_their_folders_the_rest_works(tmp_path):
    for name in ("featmix", "conf"):
        shutil.copytree(PROJECT / name, tmp_path / name)
    for name in REMOVED:
        (Path.unlink if Path(name).suffix else shutil.rmtree)(tmp_path / name)
    recipe = tmp_path / "conf/dataset/cub.yaml"
    recipe.write_text(recipe.read_text("utf-8").partition("\nmining:")[0], "utf-8")
    cub = ["dataset=cub", f"dataset.root={copies.cub(tmp_path / 'CUB_200_2011')}", "train.epochs=1"]
    cub += ["backbone=resnet20", "backbone.pretrained=false", "dataset.image_size=16"]
    commands = [["train", *TINY, "aug=moex"], ["train", *cub], ["report", "runs"]]
    script = (
        "import featmix, pathlib; from featmix.cli.main import main;"
        "assert pathlib.Path(featmix.__file__).is_relative_to(pathlib.Path.cwd());"
        f"assert [main(each) for each in {commands}] == [0, 0, 0];"
        "assert main(['train', 'aug=attribute_mix']) == 1"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert len(folders(tmp_path / "runs")) == 2
