"""A tiny copy of Speech Commands, in which each word is a tone."""

import numpy as np
import soundfile

from tests.data.copies import write_lines

WORDS = {"bed": 300, "no": 900, "yes": 2700}


def tone(hz, seconds=0.5, rate=16000):
    return 0.5 * np.sin(2 * np.pi * hz * np.arange(round(seconds * rate)) / rate)


def write(path, wave, rate=16000, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, wave, rate, **options)
    return path


def speech_commands(folder, words=WORDS):
    """Each word has four clips for training, one for validation and two for testing."""
    for word, hz in words.items():
        for number in range(7):
            write(folder / word / f"{number}.wav", tone(hz + 10 * number, 0.5 - number / 50))
    for name, numbers in (("validation_list.txt", [4]), ("testing_list.txt", [5, 6])):
        write_lines(folder / name, [f"{word}/{n}.wav" for word in words for n in numbers])
    noise = np.random.default_rng(0).uniform(-0.2, 0.2, 20000)
    write(folder / "_background_noise_" / "hiss.wav", noise)
    return folder
