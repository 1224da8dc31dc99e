"""Checks the manual's links, and runs its examples.

A page's blocks run from top to bottom in one folder, which holds examples/, photos/, new_photos/
and tiny datasets in data/. RUN stands for the run that finished last. The languages are:

- sh: featmix commands, which run shrunk and must succeed.
- console: commands that need a download, an account, a cluster or a GPU. They must compose.
- python: runs in one namespace for the page.
- yaml: must parse.
- text: is not checked.

A python or yaml block that begins with a comment such as `# conf/mine.yaml` is written to that
file instead. tests/test_tutorial.py runs the tutorial.
"""

import re
import shlex
import shutil
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest.mock import patch

import pytest
import timm
import torch
import yaml

from featmix.cli.main import main
from featmix.config.compose import compose_job, compose_whole, composing
from tests.data import copies
from tests.tasks import corpora

PROJECT = Path(__file__).parents[1]
DOCS = PROJECT / "docs"
README, TUTORIAL = PROJECT / "README.md", DOCS / "tutorial.md"
PAGES = [
    README,
    *(PROJECT / name for name in ("CONTRIBUTING.md", "CHANGELOG.md", "results/README.md")),
    *sorted(DOCS.rglob("*.md")),
]
FENCE = re.compile(r"^( *)```(.*?)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r"(?:# @package _global_\n)?# ([\w/]+\.(?:py|yaml))\n")


def read(page):
    return page.read_text(encoding="utf-8")


def name_of(page):
    return str(page.relative_to(PROJECT))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Yield the file and the anchor of each link and picture within the project."""
    prose = re.sub(r"`.*?`", "", FENCE.sub("", read(page)))
    for path, anchor in re.findall(r'(?:\]\(|src="|href=")(?!http)([^)"#]*)#?([^)"]*)', prose):
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    broken = [
        f"{target}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken


def test_every_page_and_picture_is_linked():
    linked = {target for page in PAGES for target, _ in links(page) if target != page}
    files = {*PAGES, *(path for path in DOCS.rglob("*.*") if not path.name.startswith("."))}
    assert sorted(map(name_of, files - linked - {README})) == []


def test_the_quoted_plugin_is_the_example():
    example = read(PROJECT / "examples" / "gridmask.py")
    assert f"```python\n{example}```" in read(DOCS / "guides" / "plugins.md")


class Composed(BaseException):
    """Stops a command that is about to start its work. featmix does not catch it."""


# Where each command has checked its arguments and its config, and starts its work.
WORK = (
    "featmix.cli.train.run_alone",
    "featmix.cli.train.Sweep._running",
    "featmix.cli.reproduce.Reproduction.find_reusable_runs",
    "featmix.cli.reproduce.Reproduction.find_runs_of_own_files",
    "featmix.cli.reproduce.plan_cells",
    "featmix.cli.report.read_runs",
    "featmix.cli.runs.list_runs",
    "featmix.cli.predict.load_model",
    "featmix.cli.export.export",
    "featmix.cli.preview.writing_outputs",
    "featmix.cli.data.download_dataset",
    "featmix.cli.data.check_dataset",
)


def check_composes(arguments):
    def compose_for_scoring(source, options):
        with composing():
            compose_job(options.overrides)
        raise Composed

    with ExitStack() as patches, suppress(Composed):
        for target in WORK:
            patches.enter_context(patch(target, side_effect=Composed))
        patches.enter_context(patch("featmix.cli.evaluate.read_for_scoring", compose_for_scoring))
        assert main(arguments) == 0


def compose_shrunk(overrides, config_name):
    config = compose_whole(overrides, config_name)
    config.train.epochs = 1
    if config.optim.warmup_steps:
        config.optim.warmup_steps = None  # The warm-up then fits the run.
    config.dataset.image_size = min(config.dataset.image_size, 32)
    if config.dataset.name == "digits":
        config.dataset.train_size, config.dataset.test_size = 100, 30
    return config


def run_shrunk(arguments):
    if arguments[0] == "reproduce" and arguments[1:]:
        arguments = [*(word for word in arguments if not word.startswith("seed=")), "seed=0"]
    with patch("featmix.config.compose.compose_whole", compose_shrunk):
        assert main(arguments) == 0


def run_command(line, language, forget_plugins):
    match shlex.split(line, comments=True):
        case [] | ["pip", "install", *_] | ["source", _]:
            pass
        case ["make", target]:
            assert f"\n{target}:" in read(PROJECT / "Makefile")
        case ["wandb", "sweep", file] if language == "console":
            assert yaml.safe_load(read(Path(file)))
        case ["wandb", "agent", _] if language == "console":
            pass
        case ["torchrun", *words] if language == "console":
            run_command(shlex.join(words[words.index("-m") + 1 :]), language, forget_plugins)
        case ["featmix", *arguments]:
            # A user's command is a new process, which knows no plugin of an earlier block.
            forget_plugins()
            check_composes(arguments)
            if language == "sh":
                run_shrunk(arguments)
        case _:
            raise ValueError("The test does not know this command.")


def with_last_run(code):
    results = sorted(Path().rglob("result.json"), key=lambda path: path.stat().st_mtime_ns)
    return re.sub(r"\bRUN\b", str(results[-1].parent), code) if results else code


@pytest.fixture
def _users_folder(tmp_path, task_data, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(PROJECT / "examples", "examples")
    copies.class_folders(Path("photos"), ["cat", "dog", "fox"], each=12)
    copies.class_folders(Path(), ["new_photos"])
    data = shutil.copytree(task_data, tmp_path / "data")
    copies.cifar(data / "cifar-10-batches-py")
    stems = {"train": "train", "valid": "val", "test": "test_2016_flickr"}
    for file in list(corpora.parallel(data / "multi30k").iterdir()):
        file.rename(file.with_stem(f"{stems[file.stem]}.lc.norm.tok"))


@pytest.fixture
def _made_up_pretrained_weights(monkeypatch):
    create_model = timm.create_model

    def without_download(name, pretrained=False, **options):
        if not pretrained or name.startswith("local-dir:"):
            return create_model(name, pretrained, **options)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)  # The weights enter a run's hash.
            return create_model(name, **options)

    monkeypatch.setattr(timm, "create_model", without_download)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.mark.slow
@pytest.mark.usefixtures("_users_folder", "_made_up_pretrained_weights")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```" in read(page) and page != TUTORIAL], ids=name_of
)
def test_examples_run(page, forget_plugins):
    assert not re.search("```|~~~", FENCE.sub("", read(page))), "A fence is malformed."
    namespace = {"__name__": "__main__"}
    for indent, language, code in FENCE.findall(read(page)):
        code = re.sub(f"(?m)^{indent}", "", code)
        if language in ("python", "yaml") and (named := FILE_NAME.match(code)):
            copies.write_lines(Path(named[1]), code.splitlines())
        elif language == "python":
            exec(compile(with_last_run(code), f"a block of {page.name}", "exec"), namespace)
        elif language == "yaml":
            yaml.safe_load(code)
        elif language in ("sh", "console"):
            for line in code.replace("\\\n", "").splitlines():
                print(f"$ {line}")  # A failure's report then shows the command.
                run_command(with_last_run(line), language, forget_plugins)
        else:
            assert language == "text", f"The test does not know the language {language!r}."


@pytest.mark.slow
@pytest.mark.usefixtures("_users_folder")
@pytest.mark.parametrize(
    "text",
    [
        "```bash\nfeatmix train\n```",
        "```sh\nfeatmix train",
        "```sh\nls\n```",
        "```sh\nmake nothing\n```",
        "```sh\nfeatmix eval RUN\n```",
        "```console\nfeatmix train aug=moex aug.moex.lambda=1\n```",
        "```console\nfeatmix train -m aug=none,moxe\n```",
        "```console\nfeatmix reproduce demo/digits train.epoch=1\n```",
        "```console\nfeatmix eval weights.pt dataset=birds\n```",
        "```console\ntorchrun --nproc-per-node=2 -m featmix train dataset=birds\n```",
    ],
)
def test_a_wrong_example_fails(text, forget_plugins):
    Path("page.md").write_text(text)
    with pytest.raises((AssertionError, ValueError)):
        test_examples_run(Path("page.md"), forget_plugins)
