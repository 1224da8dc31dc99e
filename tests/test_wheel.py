import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.running import TINY, folders

PROJECT = Path(__file__).parents[1]


@pytest.mark.slow
def test_a_wheel_trains_a_plugin_from_any_folder(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, PROJECT]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    plugin = shutil.copy(PROJECT / "examples" / "gridmask.py", tmp_path)
    script = (
        "from featmix.cli.main import main; from featmix.files import CONF_DIR;"
        "print(CONF_DIR); raise SystemExit(main())"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, "train", *TINY, "aug=gridmask", "--plugin", plugin],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(str(tmp_path / "site" / "featmix" / "conf"))
    assert len(folders(tmp_path / "runs", "gridmask")) == 1
