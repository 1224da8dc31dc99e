"""The samples of one split, of any kind. Readers make them, and loaders batch them."""

import copy
import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, Generic, Protocol, Self, TypeVar

import numpy as np

from featmix.data.cache import MISSING, cached_facts, file_stamps
from featmix.data.listing import pack
from featmix.errors import FeatmixError

Sample = TypeVar("Sample")

# Stands for a digest that is not known, and for a sample that is in no group.
UNKNOWN = 0


class Unreadable(FeatmixError):
    """An error in one file. `summary` is its line in the output of `featmix data check`."""

    summary = ""

    @classmethod
    def at(cls, path: object, reason: str) -> Self:
        error = cls(
            f"Cannot use {path}: {reason}. Replace it; `featmix data check` lists every such file."
        )
        error.summary = f"{path}: {reason}"
        return error


@contextmanager
def naming_file(path: object) -> Iterator[None]:
    """Turn an error in reading or decoding a file into an `Unreadable` that names the file."""
    try:
        yield
    except FeatmixError:
        raise
    except FileNotFoundError as error:
        raise Unreadable.at(path, "it is missing") from error
    except Exception as error:  # Decoders raise many kinds of error on damaged files.
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise Unreadable.at(path, reason) from error


class Decoder(Protocol):
    def __call__(self, file: BinaryIO, /) -> Any:
        """Make a sample from an open file."""


def content_digest(content: bytes) -> int:
    """Return a 64-bit digest, as `SampleSet.digests` holds them."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


class SampleSet(ABC, Generic[Sample]):
    """The base class for a split of any kind of sample.

    It should pickle cheaply, because loader workers share it.

    Attributes:
        noun: What messages call one sample, such as "image".
        labels: (N,) int64. Subsets and held-out splits are balanced by these labels.
        groups: (N,) uint64, equal for samples that must stay on one side of a split; or None.
    """

    noun: str
    labels: np.ndarray
    groups: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @abstractmethod
    def name(self, index: int) -> str:
        """Return a sample's name. It must not depend on the dataset's location."""

    @abstractmethod
    def load(self, index: int) -> Sample:
        """Return a sample. If it cannot be read, raise a `FeatmixError` that names it."""

    @abstractmethod
    def subset(self, indices: np.ndarray) -> "SampleSet[Sample]":
        """Return the samples at these indices. `take` helps to implement this."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Digest the content, order and labels. No path or date may enter the digest."""

    def take(self, indices: np.ndarray, *arrays: str) -> Self:
        """Implement `subset`: copy the set, and index its labels, groups and the named arrays."""
        part = copy.copy(self)
        for name in ("labels", "groups", *arrays):
            if (array := getattr(self, name)) is not None:
                setattr(part, name, array[indices])
        return part

    def files(self) -> "list[FileSamples[Sample]]":
        """Return the sets of files that hold these samples, in order. Other sources have none."""
        return []

    def digests(self) -> np.ndarray | None:
        """Optionally digest each sample's content.

        The result is (N,) uint64, equal for samples of equal content, or None if it is not known.
        With it, featmix keeps copies of training samples out of held-out splits.
        """
        return _joined([files.digests() for files in self.files()])

    def contents(self) -> str | None:
        """Return a digest of every file's bytes, if known. A fingerprint may read only some."""
        parts = [files.facts()["bytes"] if files.is_inspected else None for files in self.files()]
        if (digests := _joined(parts)) is None or len(digests) != len(self):
            return None
        return hashlib.sha256(digests.astype("<u8").tobytes()).hexdigest()[:16]

    def present_classes(self) -> np.ndarray:
        return np.unique(self.labels)

    def prepared(self) -> "SampleSet[Sample]":
        """Return the set to train on. Bad files are refused now, and not during an epoch."""
        for files in self.files():
            files.require_files()
            files.require_readable()
        return self


class FileSamples(SampleSet[Sample]):
    """Samples that stay on disk, one in each file, until a loader asks for them.

    Args:
        names: POSIX paths below `root`.
        decode: makes a sample from an open file. Any error that it raises is given the file's name.
        sizes: the files' sizes in bytes, if the caller knows them already.
    """

    # The name of the facts in the cache. Change it when `inspect` would return other values.
    facts_kind: ClassVar[str]
    # The names and dtypes of the values that `inspect` returns after the digest.
    fact_fields: ClassVar[list[Any]] = []

    def __init__(
        self,
        root: str | Path,
        names: Iterable[str] | np.ndarray,
        labels: Sequence[int] | np.ndarray,
        decode: Decoder,
        sizes: np.ndarray | None = None,
    ) -> None:
        self.root, self.names, self.decode = Path(root).absolute(), pack(names), decode
        if len(self.names) != len(labels):
            raise ValueError(f"{len(self.names)} names but {len(labels)} labels")
        self.labels = np.asarray(labels, dtype=np.int64)
        self.sizes = file_stamps(self.root, self.names)[:, 0].copy() if sizes is None else sizes
        self._facts: np.ndarray | None = None

    def open(self, index: int) -> BinaryIO:
        """Open a sample's bytes. Every read goes through this method."""
        # A Path would intern each name, and so grow a worker's memory.
        return open(f"{self.root}/{self.name(index)}", "rb")  # noqa: PTH123

    def stamps(self) -> np.ndarray:
        """Return numbers that change with a sample's bytes. The first are those of `file_stamp`."""
        return file_stamps(self.root, self.names)

    @abstractmethod
    def inspect(self, file: BinaryIO) -> tuple[Any, ...]:
        """Decode a file, and return a digest of its content, followed by the `fact_fields`.

        The digest should be the same for the same content in another format.
        """

    def read(self, index: int, reader: Callable[[BinaryIO], Any]) -> Any:
        """Return `reader(file)` for one sample. Any error names the file."""
        with naming_file(f"{self.root}/{self.name(index)}"), self.open(index) as file:
            return reader(file)

    def name(self, index: int) -> str:
        return os.fsdecode(self.names[index])

    def path(self, index: int) -> Path:
        return self.root / self.name(index)

    def load(self, index: int) -> Sample:
        return self.read(index, self.decode)

    def subset(self, indices: np.ndarray) -> Self:
        return self.take(indices, "names", "sizes", "_facts")

    def files(self) -> "list[FileSamples[Sample]]":
        return [self]

    @property
    def is_inspected(self) -> bool:
        """Whether every file is decoded before training, to find damaged files and copies."""
        return True

    def facts(self) -> np.ndarray:
        """Return a record for each file: the digests "bytes" and "content", and `fact_fields`.

        An unreadable file has only zeros. A file is decoded once, and again when it has changed.
        """
        if self._facts is None:
            dtype = np.dtype([("bytes", "<u8"), ("content", "<u8"), *self.fact_fields])

            def read_facts(index: int) -> Any:
                try:
                    facts = self.read(index, self.inspect)
                    return int.from_bytes(self.file_digest(index)[:8]), *facts
                except Unreadable:
                    return np.zeros((), dtype)

            self._facts = cached_facts(
                self.facts_kind, self.root, self.names, self.stamps, dtype, read_facts
            )
        return self._facts

    def file_digest(self, index: int) -> bytes:
        return self.read(index, lambda file: hashlib.sha256(file.read()).digest())

    def digests(self) -> np.ndarray | None:
        return self.facts()["content"] if self.is_inspected else None

    def require_files(self) -> None:
        """Refuse missing and empty files, without opening any."""
        if len(invalid := np.flatnonzero(self.sizes <= 0)):
            reason = "it is missing" if self.sizes[invalid[0]] == MISSING else "it is empty"
            if len(invalid) > 1:
                reason += f" ({len(invalid):,} of {len(self):,} files are missing or empty)"
            raise Unreadable.at(self.path(invalid[0]), reason)

    def require_readable(self) -> None:
        if self.is_inspected:
            for index in np.flatnonzero(self.facts()["bytes"] == UNKNOWN).tolist():
                self.load(index)  # This raises the error, with its reason.


class Concat(SampleSet[Sample]):
    """Several sets, one after another."""

    def __init__(self, parts: Sequence[SampleSet[Sample]]) -> None:
        self.parts, self.noun = list(parts), parts[0].noun
        self.labels = np.concatenate([part.labels for part in parts])
        self._starts = np.cumsum([0, *map(len, parts)])

    def _locate(self, index: int) -> tuple[SampleSet[Sample], int]:
        part = int(np.searchsorted(self._starts, index, side="right")) - 1
        return self.parts[part], int(index - self._starts[part])

    def name(self, index: int) -> str:
        part, local = self._locate(index)
        return part.name(local)

    def load(self, index: int) -> Sample:
        part, local = self._locate(index)
        return part.load(local)

    def subset(self, indices: np.ndarray) -> "Concat[Sample]":
        """The `indices` must ascend."""
        pieces = np.split(indices, np.searchsorted(indices, self._starts[1:-1]))
        parts = zip(self.parts, pieces, self._starts, strict=False)
        return Concat([part.subset(piece - start) for part, piece, start in parts])

    def fingerprint(self) -> str:
        return "+".join(part.fingerprint() for part in self.parts)

    def digests(self) -> np.ndarray | None:
        return _joined([part.digests() for part in self.parts])

    def files(self) -> list[FileSamples[Sample]]:
        return [files for part in self.parts for files in part.files()]


def _joined(parts: list[np.ndarray | None]) -> np.ndarray | None:
    """Concatenate the parts, or return None unless every part is known."""
    known = [part for part in parts if part is not None]
    return np.concatenate(known) if known and len(known) == len(parts) else None
