import sys

import numpy as np
import pytest

from featmix.cli.main import main
from featmix.data.samples import Unreadable
from featmix.tasks.speech.audio import read_clip
from tests.tasks.sounds import tone, write


@pytest.mark.parametrize(
    ("name", "rate", "channels", "subtype", "tolerance"),
    [
        ("a.wav", 16000, 1, "PCM_16", 1e-4),
        ("a.WAV", 44100, 2, "PCM_24", 1e-3),
        ("é.wav", 8000, 6, "FLOAT", 1e-3),
        ("a.flac", 48000, 2, "PCM_16", 1e-3),
        ("a.aiff", 22050, 1, "PCM_16", 1e-3),
        ("a.ogg", 44100, 2, "VORBIS", 0.05),
        ("a.mp3", 44100, 2, "MPEG_LAYER_III", 0.05),
    ],
)
def test_any_format_rate_and_channels_give_one_wave(
    tmp_path, name, rate, channels, subtype, tolerance
):
    weights = np.linspace(0.5, 1.5, channels) if channels > 1 else [1]
    path = write(tmp_path / name, np.outer(tone(440, 0.8, rate), weights), rate, subtype=subtype)
    wave = read_clip(path, 0.5)
    assert wave.shape == (8000,) and wave.dtype == np.float32
    np.testing.assert_allclose(wave[400:], tone(440)[400:], atol=tolerance)


def test_a_tone_above_8_khz_does_not_fold_back(tmp_path):
    wave = read_clip(write(tmp_path / "a.wav", tone(12000, 1, 48000), 48000), 0.5)
    assert np.abs(wave[400:]).max() < 1e-3


def test_a_wav_from_a_pipe_is_whole_although_it_declares_more(tmp_path):
    data = (path := write(tmp_path / "a.wav", tone(440))).read_bytes()
    path.write_bytes(data[:4] + b"\xff" * 4 + data[8:40] + b"\xff" * 4 + data[44:])
    assert len(read_clip(path, 1)) == 8000


@pytest.mark.parametrize(
    ("name", "damage", "reason"),
    [
        ("a.wav", lambda path: path.write_bytes(b""), "it is empty"),
        ("a.wav", lambda path: path.unlink(), "it is missing"),
        ("a.wav", lambda path: path.write_text("<html>" * 9), "it is damaged"),
        ("a.wav", lambda path: write(path, np.zeros(0)), "it holds no samples"),
        ("a.wav", lambda path: write(path, [0, np.nan], subtype="FLOAT"), "not finite"),
        *(
            (name, lambda path: path.write_bytes(path.read_bytes()[:-900]), "cut off|damaged")
            for name in ("a.wav", "a.aiff", "a.flac")
        ),
    ],
)
def test_a_bad_clip_is_named_with_the_reason(tmp_path, name, damage, reason):
    damage(path := write(tmp_path / name, tone(440)))
    with pytest.raises(Unreadable, match=reason) as error:
        read_clip(path, 1)
    assert str(path) in str(error.value)


def test_without_the_extra_one_line_says_what_to_install(monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(sys.modules, "soundfile", None)
    assert main(["preview", "dataset=speech_commands", "--out", str(tmp_path / "a.png")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "extra `speech`" in line
