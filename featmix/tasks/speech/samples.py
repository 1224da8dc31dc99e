"""Labelled audio clips on disk, with the background noise that training adds to them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from featmix.data.file_cache import UNKNOWN, FileCache, file_digest
from featmix.data.listing import file_sizes, pack
from featmix.data.samples import SampleSet, Unreadable
from featmix.tasks.speech.audio_files import read_clip

SILENCE = ""  # in place of a file's name
NOISE_FOLDER = "_background_noise_"
NOISE_SECONDS = 600  # of all recordings together


@dataclass(eq=False)
class ClipSet(SampleSet):
    noun = "clip"
    on_disk = True

    root: Path
    names: list[str]
    labels: np.ndarray
    seconds: float
    noise: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))

    def name(self, index: int) -> str:
        return self.names[index] or "silence"

    def load(self, index: int) -> np.ndarray:
        """Not padded."""
        if self.names[index] == SILENCE:
            return np.empty(0, np.float32)
        return read_clip(self.root / self.names[index], self.seconds)

    def subset(self, indices: np.ndarray) -> "ClipSet":
        return replace(self, names=[self.names[i] for i in indices], labels=self.labels[indices])

    def fingerprint(self) -> str:
        parts = (self.labels.astype("<i8"), self._digests.astype("<u8"), self.noise.astype("<f4"))
        return hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()[:16]

    def digests(self) -> np.ndarray:
        digests = np.full(len(self), UNKNOWN, np.uint64)
        digests[[name != SILENCE for name in self.names]] = self._digests
        return digests

    @cached_property
    def _digests(self) -> np.ndarray:
        """Decodes each file that is new to the cache, so a damaged one is found before training."""

        def checked_digest(path: str) -> int:
            read_clip(Path(path), self.seconds)
            return file_digest(path)

        names = pack(name for name in self.names if name != SILENCE)
        cache = FileCache(f"clips-{self.seconds:g}", self.root, names, file_sizes(self.root, names))
        return cache.completed(cache.known(check_dates=True), checked_digest)


def is_noise(name: str) -> bool:
    return name.startswith(f"{NOISE_FOLDER}/")


def read_noise(root: Path, names: Sequence[str], faults: list[Unreadable]) -> np.ndarray:
    """The background recordings among `names`, joined. The unreadable ones go to `faults`."""
    recordings, waves = list(filter(is_noise, names)), [np.empty(0, np.float32)]
    for name in recordings:
        try:
            waves.append(read_clip(root / name, NOISE_SECONDS / len(recordings)))
        except Unreadable as error:
            faults.append(error)
    return np.concatenate(waves)
