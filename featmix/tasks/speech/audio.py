"""Audio files: found in a folder, and read as one channel at 16 kHz."""

import hashlib
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from featmix.data.cache import cached_facts
from featmix.data.listing import pack, scan, suffix_of
from featmix.data.samples import UNKNOWN, SampleSet, Unreadable, content_digest
from featmix.errors import FeatmixError

RATE = 16_000  # samples a second
MAX_SECONDS = 30
# libsndfile cannot read the second line's formats. Such files get an error, and are not skipped.
SUFFIXES = frozenset(
    {"wav", "wave", "flac", "ogg", "oga", "opus", "mp3", "aif", "aiff", "aifc", "au", "caf", "w64"}
    | {"m4a", "mp4", "aac", "wma", "webm", "amr", "3gp"}
)
# libsndfile reads what is left of a cut-off WAV or AIFF file, and says so only in its log.
DECLARED_BYTES = re.compile(r"^ *(?:data|SSND) : (\d+) \(should be \d+\)", re.MULTILINE)
# A program that writes to a pipe declares at least this many bytes, as it knows no size.
UNKNOWN_BYTES = 0x7F00_0000
# Read past the cut, so that the resampler's edge falls outside the clip.
MARGIN_SECONDS = 0.1
# Full scale is 1, or 2³¹ where integers were stored as floats. Far above, the power overflows.
LOUDEST = 2.0**32
# A WAV file and its FLAC copy have other bytes, and the same content.
FACTS = np.dtype([("bytes", "<u8"), ("content", "<u8"), ("seconds", "<f8")])

SILENCE = ""  # in place of a file's name
NOISE_FOLDER = "_background_noise_"
NOISE_SECONDS = 600  # of all recordings together


class UnreadableClip(Unreadable):
    noun = "clip"


def require_libraries() -> tuple[Any, Any]:
    """The modules soundfile and soxr."""
    try:
        import soundfile
        import soxr
    except (ImportError, OSError):  # OSError: soundfile finds no libsndfile
        raise FeatmixError(
            "Reading audio needs featmix's extra `speech`: pip install soundfile soxr."
        ) from None
    return soundfile, soxr


def list_clips(folder: Path) -> tuple[list[str], list[str]]:
    """Return the sorted paths of the audio files, and a note if other files are left out."""
    others = sorted(map(os.fsdecode, scan(folder).skipped))  # all that is not an image
    clips = [name for name in others if suffix_of(name) in SUFFIXES]
    unknown = [name for name in others if suffix_of(name) not in SUFFIXES and "." in name]
    if not unknown:
        return clips, []
    return clips, [f"Files left out as not audio: {len(unknown):,}, such as {folder / unknown[0]}."]


def read_clip(path: Path, seconds: float) -> np.ndarray:
    """Return at most the first `seconds` of the channels' mean, as float32."""
    _, soxr = require_libraries()
    wave, rate, _ = _decode(path, seconds)
    return (wave if rate == RATE else soxr.resample(wave, rate, RATE))[: round(seconds * RATE)]


def read_facts(path: str) -> tuple[int, int, float]:
    """A row of FACTS. The content is not resampled, so that every machine gets the same digest."""
    try:
        wave, _, seconds = _decode(Path(path), MAX_SECONDS)
    except UnreadableClip:  # `read_clip` reports it
        return UNKNOWN, UNKNOWN, 0
    return content_digest(Path(path).read_bytes()), content_digest(wave.tobytes()), seconds


def _decode(path: Path, seconds: float) -> tuple[np.ndarray, int, float]:
    """The start of the wave at its own rate, that rate, and the whole file's seconds."""
    soundfile, _ = require_libraries()
    try:
        if not path.stat().st_size or not path.is_file():
            raise UnreadableClip.at(path, "it is empty")
        with soundfile.SoundFile(os.fsencode(path)) as file:
            rate, log, duration = file.samplerate, file.extra_info, file.frames / file.samplerate
            wanted = min(file.frames, math.ceil((seconds + MARGIN_SECONDS) * rate))
            channels = file.read(wanted, dtype="float32", always_2d=True)
            # The length of an MP3 file is only an estimate.
            is_short = len(channels) < wanted and file.format != "MP3"
    except OSError as error:
        raise UnreadableClip.at(path, str(error.strerror).lower()) from error
    except (soundfile.SoundFileError, TypeError) as error:  # TypeError: a .raw file has no rate
        reason = "it is damaged, or not WAV, FLAC, Ogg, MP3 or AIFF"
        raise UnreadableClip.at(path, reason) from error
    if is_short or any(int(size) < UNKNOWN_BYTES for size in DECLARED_BYTES.findall(log)):
        raise UnreadableClip.at(path, "it is cut off")
    if not len(channels):
        raise UnreadableClip.at(path, "it holds no samples")
    if not np.abs(channels).max() <= LOUDEST:
        raise UnreadableClip.at(path, "it has samples that are not finite, or far too large")
    return channels.mean(1), rate, duration


def padded(wave: np.ndarray, length: int) -> np.ndarray:
    return np.pad(wave, (0, length - len(wave)))


def cut_notes(paths: Sequence[Path], durations: np.ndarray, seconds: float) -> list[str]:
    """Return a note if any clip is longer than `seconds`."""
    if not (count := int((durations > seconds + MARGIN_SECONDS).sum())):
        return []
    longest = paths[int(durations.argmax())]
    return [
        f"Only the first {seconds:g} s of a clip are used (dataset.seconds). Longer clips: "
        f"{count:,} of {len(paths):,}, up to {durations.max():.1f} s ({longest})."
    ]


def duration_of(path: Path) -> float:
    """Return 0 for an unreadable file, which `read_clip` reports."""
    try:
        return _decode(path, 0)[2]
    except UnreadableClip:
        return 0


@dataclass(eq=False)
class ClipSet(SampleSet):
    noun = "clip"

    root: Path
    names: list[str]
    labels: np.ndarray
    seconds: float
    noise: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))
    _facts: np.ndarray | None = None

    def name(self, index: int) -> str:
        return self.names[index] or "silence"

    def load(self, index: int) -> np.ndarray:
        """Not padded."""
        if self.names[index] == SILENCE:
            return np.empty(0, np.float32)
        return read_clip(self.root / self.names[index], self.seconds)

    def subset(self, indices: np.ndarray) -> "ClipSet":
        names = [self.names[index] for index in indices]
        facts = None if self._facts is None else self._facts[indices]
        return replace(self, names=names, labels=self.labels[indices], _facts=facts)

    def fingerprint(self) -> str:
        for index in np.flatnonzero(self.digests() == UNKNOWN).tolist():
            self.load(index)  # so that a damaged file is named before training
        digests = self.facts()["bytes"][self._is_file()]
        parts = (self.labels.astype("<i8"), digests, self.noise.astype("<f4"))
        return hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()[:16]

    def digests(self) -> np.ndarray:
        return self.facts()["content"]

    def facts(self) -> np.ndarray:
        if self._facts is None:
            facts = np.zeros(len(self), FACTS)
            facts[self._is_file()] = facts_of(self.root, [n for n in self.names if n != SILENCE])
            self._facts = facts
        return self._facts

    def _is_file(self) -> np.ndarray:
        return np.array([name != SILENCE for name in self.names], dtype=bool)


def facts_of(root: Path, names: Sequence[str]) -> np.ndarray:
    paths = [f"{root}/{name}" for name in names]
    return cached_facts("clips", root, pack(names), FACTS, lambda i: read_facts(paths[i]))


def is_noise(name: str) -> bool:
    return name.startswith(f"{NOISE_FOLDER}/")


def read_noise(root: Path, names: Sequence[str], faults: list[Unreadable]) -> np.ndarray:
    """Join the background recordings among `names`. Unreadable ones are added to `faults`."""
    recordings, waves = list(filter(is_noise, names)), [np.empty(0, np.float32)]
    for name in recordings:
        try:
            waves.append(read_clip(root / name, NOISE_SECONDS / len(recordings)))
        except Unreadable as error:
            faults.append(error)
    return np.concatenate(waves)
