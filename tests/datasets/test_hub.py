"""`dataset=hub`, against a stand-in for the Hub on loopback."""

import hashlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
import yaml
from huggingface_hub import constants

from featmix.cli.main import main
from featmix.errors import FeatmixError
from tests import running
from tests.data.copies import opened
from tests.datasets.sharded import contents, samples, write_parquet
from tests.datasets.test_shards import TEST, TINY, TRAIN

REPO, FIRST, SECOND = "someone/insects", "a" * 40, "b" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append((self.command, path))
        if hub.is_down:
            return self.answer(503)
        if REPO not in path:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        _, action, revision, *name = path.partition(REPO)[2].split("/")
        commit = hub.main if revision == "main" else revision
        if (files := hub.commits.get(commit)) is None:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        oids = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if action == "revision":
            info = {"id": REPO, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self.answer(200, body=json.dumps(info).encode())
        if action == "tree":
            tree = [
                {"type": "file", "path": n, "size": len(files[n]), "oid": oids[n]} for n in files
            ]
            return self.answer(200, body=json.dumps(tree).encode())
        if (name := "/".join(name)) in hub.forbidden:
            return self.answer(403)
        return self.answer(200, {"X-Repo-Commit": commit, "ETag": oids[name]}, files[name])

    do_HEAD = do_GET

    def answer(self, status, headers=(), body=b""):
        self.send_response(status)
        for name, value in {**dict(headers), "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    def commit(train):
        splits = {"train": train, "test": TEST, "extra": TEST}
        return {"README.md": b"# Insects"} | {
            f"data/{split}-00000-of-00001.parquet": write_parquet(tmp_path / "x", rows).read_bytes()
            for split, rows in splits.items()
        }

    def on_loopback(host, *arguments, resolve=socket.getaddrinfo, **options):
        assert host == "127.0.0.1"
        return resolve(host, *arguments, **options)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.commits = {FIRST: commit(TRAIN), SECOND: commit(samples(24, seed=5))}
        hub.main, hub.is_down, hub.forbidden, hub.requests = FIRST, False, [], []
        url = f"http://127.0.0.1:{hub.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        settings = {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": template}
        settings |= {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": False}
        settings |= {"HF_HUB_DISABLE_IMPLICIT_TOKEN": True, "HF_HUB_DISABLE_TELEMETRY": True}
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(socket, "getaddrinfo", on_loopback)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.shutdown()


@pytest.mark.slow
def test_a_run_records_its_commit_and_a_moved_branch_is_another_run(hub, tmp_path, capsys):
    def train(*overrides):
        overrides = "dataset=hub", f"dataset.repo={REPO}", "train.epochs=1", *overrides
        running.train(tmp_path / "runs", *overrides, base=TINY)
        return running.folders(tmp_path / "runs")

    (first,) = train()
    assert yaml.safe_load((first / "config.yaml").read_text())["dataset"]["revision"] == FIRST
    assert running.result(first)["provenance"]["identity"]["recipe"]["dataset"]["revision"] == FIRST
    assert not any("extra" in path for _, path in hub.requests)
    hub.is_down = True
    assert train() == [first]

    hub.is_down, hub.main = False, SECOND
    assert len(train()) == 2
    assert f"dataset.revision={FIRST}" in capsys.readouterr().err
    hub.requests.clear()
    assert len(train(f"dataset.revision={FIRST}")) == 2
    assert main(["eval", str(first)]) == 0
    assert "not what this run saw" not in capsys.readouterr().err
    assert main(["export", str(first), "--out", str(tmp_path / "export")]) == 0
    assert main(["report", str(tmp_path / "runs")]) == 0
    assert not hub.requests


def test_an_unfinished_download_is_never_read_as_a_smaller_dataset(hub, monkeypatch):
    hub.forbidden = ["data/test-00000-of-00001.parquet"]
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        with pytest.raises(FeatmixError, match=f"Cannot download {REPO}"):
            opened("hub", ".", repo=REPO)
    hub.forbidden = []
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        assert contents(opened("hub", ".", repo=REPO).test) == [row[1] for row in TEST]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "dataset.repo=OWNER/NAME"),
        ({"repo": "someone/else"}, "(?s)someone/else.*hf auth login"),
        ({"repo": REPO, "revision": "v9"}, "no revision v9"),
        ({"repo": REPO, "revision": "c" * 40}, "no Parquet or WebDataset shards"),
    ],
)
def test_a_wrong_name_is_explained(hub, settings, message):
    hub.commits["c" * 40] = {"README.md": b""}
    with pytest.raises(FeatmixError, match=message):
        opened("hub", ".", **settings)
