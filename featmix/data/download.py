"""Fetching and unpacking the official archives. Only whole results ever get their final names."""

import hashlib
import http.client
import shutil
import tarfile
import urllib.request
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from filelock import FileLock, Timeout

from featmix import console
from featmix.tasks.classification.readers import cars
from featmix.tasks.classification.readers import imagenet
from featmix.tasks.shapes import modelnet
from featmix.tasks.detection import voc
from featmix.data.locate import DatasetAbsent, root_of
from featmix.data.reading import read_dataset
from featmix.data.settings import DatasetSettings
from featmix.errors import FeatmixError

TIMEOUT_SECONDS = 30
CHUNK_BYTES = 1 << 20


class Source(NamedTuple):
    url: str
    md5: tuple[str, ...]  # any of these
    folder: str  # the archive's top folder

    @property
    def archive(self) -> str:
        return self.url.rpartition("/")[2]


SOURCES = {
    "cifar10": Source(
        "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz",
        ("c58f30108f718f92721af3b95e74349a",),
        "cifar-10-batches-py",
    ),
    "cifar100": Source(
        "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz",
        ("eb9058c3a382ffc7106e4002c42a8d85",),
        "cifar-100-python",
    ),
    "cub": Source(
        "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz",
        ("97eceeb196236b17998738112f37df78",),
        "CUB_200_2011",
    ),
    "aircraft": Source(
        "https://www.robots.ox.ac.uk/~vgg/data/fgvc-aircraft/archives/fgvc-aircraft-2013b.tar.gz",
        ("d4acdd33327262359767eeaa97a4f732", "32eca553f897e747706144f3bb444df0"),
        "fgvc-aircraft-2013b",
    ),
}
BY_HAND = {
    "imagenet": imagenet.HOW_TO_GET,
    "cars": cars.HOW_TO_GET,
    "modelnet10": modelnet.HOW_TO_GET,
    "modelnet40": modelnet.HOW_TO_GET,
    "voc": voc.HOW_TO_GET,
    "folder": "It reads your own train/CLASS/ and test/CLASS/ folders.",
}


def download_dataset(settings: DatasetSettings) -> None:
    """Does nothing where a copy exists. A faulty copy is an error, and is left as it is."""
    if settings.name == "digits":
        console.say("The digits come with scikit-learn; there is nothing to download.")
        return
    root = root_of(settings)
    if settings.name in BY_HAND:
        raise FeatmixError(
            f"dataset={settings.name} cannot be downloaded. {BY_HAND[settings.name]} "
            f"dataset.root is now {root}."
        )
    if _is_present(settings):
        return
    source = SOURCES[settings.name]
    try:
        root.mkdir(parents=True, exist_ok=True)
        lock = FileLock(root / f".{source.archive}.lock")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            console.say(f"Waiting for another job that is fetching {settings.name}.")
            lock.acquire()
        try:
            if not _is_present(settings):
                _install(source, root)
        finally:
            lock.release()
    except OSError as error:
        raise FeatmixError(
            f"Cannot put {settings.name} into {root}: {error.strerror or error}. Set dataset.root "
            "to a folder that holds the unpacked set, or to a writable one with room for it."
        ) from error


def _is_present(settings: DatasetSettings) -> bool:
    try:
        dataset = read_dataset(settings)
    except DatasetAbsent:
        return False
    for images in dataset.splits().values():
        images.require_files()
    console.say(" ".join([f"{settings.name} is already in {dataset.folder}.", *dataset.shortfalls]))
    return True


def _install(source: Source, root: Path) -> None:
    archive, target = root / source.archive, root / source.folder
    if target.exists() and any(target.iterdir()):
        raise FeatmixError(
            f"{target} exists but does not hold the dataset. Move it away, and try again."
        )
    # The lock makes this folder ours, so whatever is in it was left by a killed job.
    work = root / f".{source.archive}.partial"
    shutil.rmtree(work, ignore_errors=True)
    work.mkdir()
    try:
        if not archive.exists():
            _fetch(source, work / source.archive, root)
            (work / source.archive).rename(archive)
        elif _md5(archive) not in source.md5:
            raise FeatmixError(
                f"{archive} is incomplete or not the official archive: its md5 is not "
                f"{source.md5[0]}. Move it away to download it again, or unpack it yourself."
            )
        _unpack(archive, source.folder, work)
        (work / source.folder).rename(target)
    finally:
        shutil.rmtree(work, ignore_errors=True)
    console.say(f"Unpacked into {target}.")


def _fetch(source: Source, path: Path, root: Path) -> None:
    console.say(f"Downloading {source.url}")
    remedy = f"Try again, or fetch {source.archive} on another machine and put it in {root}."
    # Some of these hosts turn away urllib's default agent.
    request = urllib.request.Request(source.url, headers={"User-Agent": "featmix"})
    try:
        with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as response:
            total = response.length
            with path.open("wb") as file, console.progress(source.archive, total) as advance:
                while chunk := response.read(CHUNK_BYTES):
                    file.write(chunk)
                    advance(len(chunk))
    except (OSError, http.client.HTTPException) as error:
        reason = getattr(error, "reason", error)
        raise FeatmixError(f"Cannot download {source.url}: {reason}. {remedy}") from error
    if total is not None and path.stat().st_size < total:
        raise FeatmixError(f"The download of {source.url} broke off. {remedy}")
    if (md5 := _md5(path)) not in source.md5:
        raise FeatmixError(f"{source.url} came with md5 {md5}, not {source.md5[0]}. {remedy}")


def _md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def _unpack(archive: Path, folder: str, into: Path) -> None:
    """Takes only the plain files below `folder`: no links, devices, owners or modes."""
    with (
        archive.open("rb") as packed,
        tarfile.open(fileobj=packed, mode="r|*") as tar,
        console.progress(f"Unpacking {archive.name}", archive.stat().st_size) as advance,
    ):
        done = 0
        for member in tar:
            parts = PurePosixPath(member.name).parts
            if member.isfile() and parts[0] == folder and ".." not in parts:
                tar.extract(member, into, set_attrs=False, filter="data")
            advance(packed.tell() - done)
            done = packed.tell()
