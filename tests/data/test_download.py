import errno
import hashlib
import io
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from featmix.data import download
from featmix.data.catalog import download_dataset
from featmix.data.download import SOURCES
from featmix.data.settings import DatasetSettings
from featmix.errors import FeatmixError
from tests.data import copies
from tests.data.copies import opened

MAKERS = {
    "cifar10": copies.cifar,
    "cifar100": lambda folder: copies.cifar(folder, "cifar100"),
    "cub": copies.cub,
    "aircraft": copies.aircraft,
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        server = self.server
        asked = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").rstrip("-"))
        server.asked.append(asked)
        start = asked if server.takes_ranges else 0
        if start and start >= server.length:
            self.send_error(416)
            return
        self.send_response(206 if start else server.status)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{server.length - 1}/{server.length}")
        if server.length is not None:
            self.send_header("Content-Length", str(server.length - start))
        self.end_headers()
        self.wfile.write(server.body[start:])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Makes a tiny archive the dataset's source, on a loopback server."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()

    def offer(name, extra_members=()):
        source, buffer = SOURCES[name], io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1) as tar:
            for member in extra_members:
                tar.addfile(member, io.BytesIO())
            tar.add(MAKERS[name](tmp_path / "original"), source.folder)
        server.body, server.length = buffer.getvalue(), buffer.tell()
        server.status, server.requests, server.asked, server.takes_ranges = 200, 0, [], True
        url = f"http://127.0.0.1:{server.server_port}/{source.archive}"
        md5 = ("0" * 32, hashlib.md5(server.body).hexdigest())
        monkeypatch.setitem(SOURCES, name, source._replace(url=url, md5=md5))
        return server

    yield offer
    server.shutdown()
    server.server_close()


@pytest.fixture
def root(tmp_path):
    return tmp_path / "data"


def fetch(name, root):
    download_dataset(DatasetSettings(name=name, root=str(root)))


def contents(root):
    return {path.name for path in root.iterdir() if path.suffix != ".lock"}


@pytest.mark.parametrize("name", MAKERS)
def test_downloads_once(serve, root, tmp_path, name):
    server = serve(name)
    fetch(name, root)
    fetch(name, root)
    assert server.requests == 1
    assert opened(name, root).fingerprint() == opened(name, tmp_path / "original").fingerprint()
    assert contents(root) == {SOURCES[name].archive, SOURCES[name].folder}


def test_parallel_jobs_share_one_download_of_cifar(serve, root):
    server = serve("cifar10")
    with ThreadPoolExecutor(4) as jobs:
        sizes = list(jobs.map(lambda _: len(opened("cifar10", root).train), range(4)))
    assert (sizes, server.requests) == ([10] * 4, 1)


@pytest.mark.parametrize("mirror", ["whole", "wrong", "absent"])
def test_a_mirror_comes_first_and_counts_only_with_the_same_md5(serve, root, monkeypatch, mirror):
    server = serve("cifar10")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as other:
        threading.Thread(target=other.serve_forever, args=(0.005,), daemon=True).start()
        other.body = server.body if mirror == "whole" else b"another file"
        other.length, other.status = len(other.body), 404 if mirror == "absent" else 200
        other.requests, other.asked, other.takes_ranges = 0, [], True
        url = f"http://127.0.0.1:{other.server_port}/mirror.tar.gz"
        monkeypatch.setitem(download.MIRRORS, SOURCES["cifar10"].url, url)
        assert len(opened("cifar10", root).train) == 10
        other.shutdown()
    assert (other.requests, server.requests) == (1, mirror != "whole")


def test_large_sets_are_not_fetched_unasked(serve, root):
    server = serve("cub")
    with pytest.raises(FeatmixError, match="featmix data download dataset=cub"):
        opened("cub", root)
    assert server.requests == 0


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ({"body": b"half", "length": None}, "md5"),
        ({"body": b"<html>Log in</html>", "length": 19}, "md5"),
        ({"status": 404, "body": b"", "length": 0}, "Not Found"),
    ],
)
def test_a_failed_download_leaves_nothing_and_can_be_repeated(serve, root, failure, message):
    server = serve("cifar10")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(FeatmixError, match=message):
        for key, value in failure.items():
            patch.setattr(server, key, value)
        opened("cifar10", root)
    assert contents(root) == set()
    assert len(opened("cifar10", root).train) == 10


def break_off(server, root, body, length=None):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(FeatmixError, match="broke off"):
        patch.setattr(server, "body", body)
        patch.setattr(server, "length", length or server.length)
        fetch("cifar10", root)
    assert not (root / SOURCES["cifar10"].archive).exists()


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_an_interrupted_download_goes_on(serve, root, takes_ranges):
    server, source = serve("cifar10"), SOURCES["cifar10"]
    server.takes_ranges = takes_ranges
    break_off(server, root, server.body[:100])
    break_off(server, root, server.body[:250])
    with pytest.MonkeyPatch.context() as patch, pytest.raises(FeatmixError, match="Unavailable"):
        patch.setattr(server, "takes_ranges", False)
        patch.setattr(server, "status", 503)
        fetch("cifar10", root)
    fetch("cifar10", root)
    assert server.asked == [0, 100, 250, 250]
    assert (root / source.archive).read_bytes() == server.body
    assert contents(root) == {source.archive, source.folder}


@pytest.mark.parametrize("earlier", [100, 100_000])
def test_a_part_of_another_file_is_dropped(serve, root, earlier):
    server = serve("cifar10")
    break_off(server, root, bytes(earlier), length=200_000)
    fetch("cifar10", root)
    assert server.asked == [0, earlier, 0]
    assert (root / SOURCES["cifar10"].archive).read_bytes() == server.body


def test_a_whole_part_is_not_fetched_again(serve, root):
    server = serve("cifar10")
    break_off(server, root, server.body, length=server.length + 1)
    assert len(opened("cifar10", root).train) == 10
    assert server.asked == [0, server.length]


def test_an_interrupted_unpacking_is_repeated_from_the_archive(serve, root, monkeypatch):
    server, source, unpack = serve("cub"), SOURCES["cub"], download._unpack

    def interrupted(archive, folder, into):
        unpack(archive, folder, into)
        assert not (root / folder).exists()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(download, "_unpack", interrupted)
        fetch("cub", root)
    assert contents(root) == {source.archive}
    fetch("cub", root)
    assert (len(opened("cub", root).train), server.requests) == (9, 1)


def test_what_a_killed_job_left_is_not_taken_for_the_dataset(serve, root):
    serve("cifar10")
    source = SOURCES["cifar10"]
    left = copies.cifar(root / f".{source.archive}.partial" / source.folder)
    (left / "stray").touch()
    assert not (opened("cifar10", root).folder / "stray").exists()
    assert contents(root) == {source.archive, source.folder}


@pytest.mark.parametrize("whole", [True, False])
def test_an_archive_in_the_root_is_used_and_never_replaced(serve, root, whole):
    server = serve("cifar100")
    root.mkdir()
    archive, body = root / "cifar-100-python.tar.gz", server.body if whole else server.body[:99]
    archive.write_bytes(body)
    if whole:
        assert len(opened("cifar100", root).train) == 10
    else:
        with pytest.raises(FeatmixError, match=r"tar\.gz is incomplete"):
            opened("cifar100", root)
    assert (archive.read_bytes(), server.requests) == (body, 0)


@pytest.mark.parametrize("left", ["data_batch_1", "batches.meta", "notes.txt"])
def test_a_partial_copy_is_an_error_and_is_kept(serve, root, left):
    server, folder = serve("cifar10"), root / "cifar-10-batches-py"
    folder.mkdir(parents=True)
    (folder / left).write_bytes(b"mine")
    with pytest.raises(FeatmixError, match="cifar-10-batches-py"):
        opened("cifar10", root)
    assert (copies.snapshot(folder), server.requests) == ({folder / left: b"mine"}, 0)


def test_only_plain_files_inside_the_datasets_folder_are_unpacked(serve, root, tmp_path):
    link = tarfile.TarInfo("CUB_200_2011/link")
    link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
    strays = ("attributes.txt", "CUB_200_2011/../../stray", str(tmp_path / "stray"))
    serve("cub", [link, *map(tarfile.TarInfo, strays)])
    fetch("cub", root)
    assert contents(root) == {"CUB_200_2011", "CUB_200_2011.tgz"}
    assert contents(root / "CUB_200_2011") == contents(tmp_path / "original")
    assert contents(tmp_path) == {"data", "original"}


def test_without_a_network_the_message_says_what_to_put_where(root):
    with pytest.raises(FeatmixError, match=r"Cannot download.*cifar-10-python\.tar\.gz.*put it in"):
        opened("cifar10", root)


def test_a_read_only_root(root, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(errno.EROFS, "Read-only file system")

    # Modes would not stop a test that runs as the superuser.
    monkeypatch.setattr(Path, "mkdir", refuse)
    with pytest.raises(FeatmixError, match=r"Read-only file system\. Set dataset\.root"):
        opened("cifar10", root)


@pytest.mark.parametrize(("name", "wanted"), [("cars", "withlabels"), ("imagenet", "account")])
def test_sets_without_a_source_say_what_to_get(root, name, wanted):
    with pytest.raises(FeatmixError, match=f"{wanted}.*under dataset.root"):
        fetch(name, root)
