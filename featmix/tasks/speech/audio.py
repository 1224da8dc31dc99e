"""Audio files: found in a folder, and read as one channel at 16 kHz."""

import hashlib
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np

from featmix.data.listing import scan, suffix_of
from featmix.data.samples import UNKNOWN, FileSamples, Unreadable, content_digest, naming_file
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

SILENCE = ""  # in place of a file's name
NOISE_FOLDER = "_background_noise_"
NOISE_SECONDS = 600  # of all recordings together


def require_libraries() -> tuple[Any, Any]:
    """Return the modules soundfile and soxr."""
    try:
        import soundfile
        import soxr
    except (ImportError, OSError):  # soundfile raises OSError if it finds no libsndfile.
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


def _decode(path: Path, seconds: float) -> tuple[np.ndarray, int, float]:
    """Return the start of the wave at its own rate, that rate, and the whole file's seconds."""
    soundfile, _ = require_libraries()
    with naming_file(path):
        if not path.stat().st_size or not path.is_file():
            raise ValueError("it is empty")
        try:
            with soundfile.SoundFile(os.fsencode(path)) as file:
                rate, frames, log = file.samplerate, file.frames, file.extra_info
                wanted = min(frames, math.ceil((seconds + MARGIN_SECONDS) * rate))
                channels = file.read(wanted, dtype="float32", always_2d=True)
                # The length of an MP3 file is only an estimate.
                is_short = len(channels) < wanted and file.format != "MP3"
        except (soundfile.SoundFileError, TypeError):  # A .raw file raises TypeError.
            raise ValueError("it is damaged, or not WAV, FLAC, Ogg, MP3 or AIFF") from None
        if is_short or any(int(size) < UNKNOWN_BYTES for size in DECLARED_BYTES.findall(log)):
            raise ValueError("it is cut off")
        if not len(channels):
            raise ValueError("it holds no samples")
        if not np.abs(channels).max() <= LOUDEST:
            raise ValueError("it has samples that are not finite, or far too large")
    return channels.mean(1), rate, frames / rate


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
    except Unreadable:
        return 0


class ClipSet(FileSamples[np.ndarray]):
    """Clips of at most `seconds`, not padded, and the background noise for training."""

    noun = "clip"
    facts_kind, fact_fields = "clips-2", [("seconds", "<f8")]

    def __init__(self, root: Path, names: list[str], labels: list[int], seconds: float) -> None:
        super().__init__(root, names, labels, lambda file: read_clip(Path(file.name), seconds))
        self.seconds, self.noise = seconds, np.empty(0, np.float32)

    def name(self, index: int) -> str:
        return super().name(index) or "silence"

    def load(self, index: int) -> np.ndarray:
        return super().load(index) if self.names[index] else np.empty(0, np.float32)

    def inspect(self, file: BinaryIO) -> tuple[Any, ...]:
        """The content is not resampled, so that every machine gets the same digest."""
        try:
            wave, _, seconds = _decode(Path(file.name), MAX_SECONDS)
        except Unreadable:  # The damage may lie after the part that is used.
            return UNKNOWN, 0
        return content_digest(wave.tobytes()), seconds

    def fingerprint(self) -> str:
        for index in np.flatnonzero(self.facts()["content"] == UNKNOWN).tolist():
            self.load(index)  # This names a damaged file before training.
        digests = self.facts()["bytes"][self.names != SILENCE.encode()]
        parts = (self.labels.astype("<i8"), digests, self.noise.astype("<f4"))
        return hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()[:16]

    def prepared(self) -> Self:
        """Silence has no file, and `fingerprint` checks the clips that a run uses."""
        return self

    def contents(self) -> None:
        """The fingerprint covers every byte already."""
        return None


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
