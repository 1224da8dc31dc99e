"""Log-mel features and the audio augmentations, against librosa and NumPy."""

import numpy as np
import pytest
import torch

from featmix.tasks.speech.features import Changes, LogMel, augmented_power, spectrograms
from featmix.tasks.speech.task import Speech
from tests.tasks.sounds import tone

CPU = torch.device("cpu")
HISS = np.random.default_rng(0).normal(0, 0.1, 16000)
WORD = np.hanning(16000) * (tone(440, 1) + HISS)


@pytest.fixture(scope="module")
def librosa():
    """Without numba, which is slow to compile what runs only once."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NUMBA_DISABLE_JIT", "1")
        # These are compiled on import even so, and nothing here calls them.
        patch.setattr("numba.guvectorize", lambda *signatures, **options: lambda function: function)
        import librosa

        yield librosa


def with_changes(wave, gain=1, step=1, rate=1, shift=0, noise=0):
    changes = torch.tensor([gain, step, rate, shift, noise], dtype=torch.float32)
    return torch.tensor(wave[None]).float(), Changes(*changes[:, None, None])


def assert_power(expected, clips, noise=None):
    found = augmented_power(LogMel(32, CPU).stft, clips, noise)[0].T.sqrt()
    np.testing.assert_allclose(found, np.abs(expected), atol=1e-3 * np.abs(expected).max())


@pytest.mark.slow
@pytest.mark.parametrize("mels", [32, 80])
def test_log_mel_is_librosas_even_under_autocast(librosa, mels):
    waves = np.stack([WORD, 1e-3 * HISS, np.pad(tone(3000, 0.4), (0, 9600)), np.zeros(16000)])
    with torch.autocast("cpu", torch.bfloat16):
        images = spectrograms(LogMel(mels, CPU), torch.tensor(waves).float())
    assert images.shape == (4, 1, mels, 32) and images.dtype == torch.float32
    for wave, image in zip(waves, images, strict=True):
        power = librosa.feature.melspectrogram(y=wave, sr=16000, n_mels=mels)
        decibels = 20 * image[0].flip(0) - 40
        np.testing.assert_allclose(decibels, librosa.power_to_db(power, ref=np.max), atol=0.01)


@pytest.mark.parametrize("step", [0.85, 1, 1.2])
def test_gain_and_speed_are_numpys_linear_resampling(librosa, step):
    resampled = np.interp(np.arange(16000) * step, np.arange(16000), WORD, right=0)
    assert_power(librosa.stft(0.7 * resampled), with_changes(WORD, gain=0.7, step=step))


@pytest.mark.parametrize(("rate", "shift"), [(0.81, 0), (1.17, 0), (1, 5), (0.9, -8), (1.1, 3)])
def test_a_stretch_has_the_phase_vocoders_magnitude_and_is_then_shifted(librosa, rate, shift):
    stretched = librosa.phase_vocoder(librosa.stft(WORD), rate=rate)
    shifted = np.pad(stretched, ((0, 0), (8, 32)))[:, 8 - shift : 40 - shift]
    assert_power(shifted, with_changes(WORD, rate=rate, shift=shift))


def test_noise_is_mixed_into_the_complex_spectrum(librosa):
    noise = HISS[::-1].copy()
    expected = librosa.stft(0.6 * WORD + 0.4 * 0.8 * noise)
    assert_power(expected, with_changes(WORD, noise=0.4), with_changes(noise, gain=0.8))


def test_each_change_has_its_own_chance_and_its_range():
    drawn = Speech().draw_changes(np.random.default_rng(0), 20000)[..., 0]
    np.testing.assert_allclose(drawn.min(1), [0.7, 1 / 1.2, 0.8, -8, 0], atol=1e-3)
    np.testing.assert_allclose(drawn.max(1), [1.1, 1 / 0.8, 1.2, 8, 0.45], atol=1e-3)
    is_on = drawn != np.array([[1], [1], [1], [0], [0]])
    np.testing.assert_allclose(is_on.mean(1), [0.5, 0.5, 0.5, 0.5 * 16 / 17, 0.5], atol=0.015)
    np.testing.assert_allclose(np.corrcoef(is_on), np.eye(5), atol=0.03)
