import gzip
import hashlib
import shutil
import tarfile
import threading
import zlib
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import soundfile

from featmix.cli.main import main
from featmix.config.compose import config_from
from featmix.data.catalog import open_dataset
from featmix.data.splits import without_seen
from featmix.errors import FeatmixError
from featmix.tasks.speech.datasets import OFFICIAL, SOURCES
from tests.data import copies
from tests.tasks import sounds
from tests.tasks.sounds import tone, write

VERSION_2 = sounds.WORDS | {"learn": 5000}


def opened(name, root, *overrides):
    settings = config_from([f"dataset={name}", f"dataset.root='{root}'", *overrides]).dataset
    return open_dataset(settings)


def classes_of(dataset, split):
    return [dataset.classes[label] for label in dataset.splits()[split].labels]


@pytest.fixture
def copy(task_data, tmp_path):
    return shutil.copytree(task_data / "speech_commands", tmp_path / "speech_commands")


def test_other_words_are_unknown_and_silence_is_not_tested(copy):
    dataset = opened("speech_commands", copy.parent)
    assert classes_of(dataset, "train") == ["unknown"] * 4 + ["no"] * 4 + ["yes"] * 4 + ["silence"]
    assert classes_of(dataset, "test") == ["unknown"] * 2 + ["no"] * 2 + ["yes"] * 2
    assert copies.names(dataset.val) == ["bed/4.wav", "no/4.wav", "yes/4.wav"]
    assert not dataset.train.load(12).any() and len(dataset.train.noise) == 20000
    assert '"unknown" scores 33.3 %' in dataset.layout
    assert "33.3" not in opened("speech_commands", copy.parent, "dataset.test_size=3").layout


def test_the_official_lists_give_the_official_counts_and_protocol(copy, real_data):
    for path in (real_data / "annotations" / "speech_commands_v0.01").glob("*.gz"):
        (copy / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
    dataset = opened("speech_commands", copy)
    assert (len(dataset.val), len(dataset.test)) == (OFFICIAL[1][1] + 679, OFFICIAL[1][2])
    assert '"unknown" scores 62.4 %' in dataset.layout


def test_the_fingerprint_follows_clips_and_noise_but_not_how_a_list_is_saved(copy, task_data):
    before = opened("speech_commands", task_data).fingerprint()
    lines = (copy / "testing_list.txt").read_text().replace("/", "\\").split()
    (copy / "testing_list.txt").write_bytes("\r\n".join(lines[::-1]).encode("utf-8-sig"))
    assert opened("speech_commands", copy).fingerprint() == before
    write(copy / "_background_noise_" / "hiss.wav", tone(50))
    write(copy / "no" / "5.wav", tone(50))
    after = opened("speech_commands", copy).fingerprint()
    assert [split for split in before if before[split] != after[split]] == ["train", "test"]


def test_a_training_clip_in_another_format_is_not_scored(copy):
    wave, _ = soundfile.read(copy / "yes/0.wav", dtype="int16")
    write(copy / "yes/5.wav", np.column_stack([wave, wave]), format="FLAC")
    scored = without_seen(opened("speech_commands", copy))
    assert scored.left_out == {"test": 1} and "yes/5.wav" not in copies.names(scored.test)


def test_a_clip_in_both_lists_is_refused(copy):
    (copy / "validation_list.txt").write_text("no/5.wav\n")
    with pytest.raises(FeatmixError, match=r"no/5\.wav is in both"):
        opened("speech_commands", copy)


def test_a_copy_of_the_other_version_is_not_taken(tmp_path):
    sounds.speech_commands(tmp_path / "SpeechCommands" / "speech_commands_v0.02", VERSION_2)
    with pytest.raises(FeatmixError, match=r"for it, set dataset\.version=2"):
        opened("speech_commands", tmp_path)
    sounds.speech_commands(tmp_path / "SpeechCommands" / "speech_commands_v0.01")
    sizes = [len(opened("speech_commands", tmp_path, f"dataset.version={v}").test) for v in (1, 2)]
    assert sizes == [6, 8]


def test_check_lists_every_bad_file_and_no_run_starts(copy, capsys):
    arguments = ["dataset=speech_commands", f"dataset.root='{copy}'"]
    assert main(["data", "check", *arguments]) == 0
    assert "Validation clips: 3" in capsys.readouterr().out
    (copy / "yes" / "0.wav").write_bytes(b"")
    assert main(["train", *arguments, f"run.root='{copy.parent / 'runs'}'"]) == 1
    assert "yes/0.wav: it is empty" in capsys.readouterr().err
    assert not list(copy.parent.glob("runs/*/config.yaml"))
    (copy / "no" / "5.wav").unlink()
    (copy / "_background_noise_" / "hiss.wav").write_text("text")
    assert main(["data", "check", *arguments]) == 1
    out = capsys.readouterr().out
    assert all(name in out for name in ("yes/0.wav", "no/5.wav", "hiss.wav", "Problems: 3"))


@pytest.mark.parametrize(("version", "words"), [(1, sounds.WORDS), (2, VERSION_2)])
def test_an_archive_without_a_top_folder_is_downloaded_into_one(
    tmp_path, monkeypatch, version, words
):
    source, original = SOURCES[version], sounds.speech_commands(tmp_path / "original", words)
    with tarfile.open(archive := tmp_path / source.archive, "w:gz", compresslevel=1) as tar:
        tar.add(original, ".")
    arguments = [f"dataset.root='{tmp_path / 'data'}'", f"dataset.version={version}"]
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        url = f"http://127.0.0.1:{server.server_port}/{source.archive}"
        md5 = (hashlib.md5(archive.read_bytes()).hexdigest(),)
        monkeypatch.setitem(SOURCES, version, source._replace(url=url, md5=md5))
        threading.Thread(target=server.handle_request, daemon=True).start()
        assert main(["data", "download", "dataset=speech_commands", *arguments]) == 0
    dataset = opened("speech_commands", tmp_path / "data", arguments[1])
    assert dataset.folder == tmp_path / "data" / source.folder
    assert dataset.fingerprint() == opened("speech_commands", original, arguments[1]).fingerprint()


def clips(root, names):
    for name in names.split():
        write(root / name, tone(100 + zlib.crc32(name.encode()) % 7000, 0.05), format="WAV")
    return root


def test_class_folders_get_a_drawn_test_split(tmp_path):
    names = " ".join(f"{each}/{n}.wav" for each in ("dog", "test", "train") for n in range(4))
    clips(tmp_path, f"{names} _background_noise_/a.wav dog/._0.wav __MACOSX/dog/0.wav dog/a.xyz")
    write(tmp_path / "dog" / "0.wav", tone(440, 3))
    dataset = opened("audio_folder", tmp_path, "dataset.test_fraction=0.25")
    assert dataset.classes == ["dog", "test", "train"] and dataset.is_test_drawn
    assert len({*copies.names(dataset.train), *copies.names(dataset.test)}) == 12
    assert len(dataset.train.noise)
    assert "a.xyz" in dataset.notes[0] and dataset.test.seconds == 3


@pytest.mark.parametrize(("longest", "seconds"), [(0.3, 1), (1.05, 1), (2.5, 3), (30.6, 30)])
def test_the_default_length_holds_the_longest_clip(tmp_path, longest, seconds):
    clips(tmp_path, "train/cat/a.wav train/dog/a.wav test/dog/a.wav")
    write(tmp_path / "train/cat/long.flac", tone(440, longest, 8000), 8000)
    write(tmp_path / "_background_noise_/hum.wav", tone(50, 40, 1000), 1000)
    arguments = ["dataset=audio_folder", f"dataset.root='{tmp_path}'"]
    config = config_from(arguments)
    assert open_dataset(config.dataset).train.seconds == seconds
    assert config.recipe() == config_from([*arguments, f"dataset.seconds={seconds}"]).recipe()


def test_a_long_recording_needs_a_length(tmp_path):
    clips(tmp_path, "train/cat/a.wav train/dog/a.wav test/dog/a.wav")
    write(tmp_path / "train/cat/long.wav", tone(50, 60, 1000), 1000)
    with pytest.raises(FeatmixError, match=r"long\.wav.*dataset\.seconds"):
        opened("audio_folder", tmp_path)
    assert len(opened("audio_folder", tmp_path, "dataset.seconds=2").train.load(1)) == 32000


def test_lists_of_held_out_clips_give_the_splits(copy):
    dataset, official = opened("audio_folder", copy), opened("speech_commands", copy)
    assert copies.names(dataset.val) == copies.names(official.val)
    assert copies.names(dataset.test) == copies.names(official.test)
    assert len(dataset.train) == 12 and not dataset.notes
    for number in range(4):  # A part of a set may have a word only among the listed clips.
        (copy / "bed" / f"{number}.wav").unlink()
    assert opened("audio_folder", copy).classes == dataset.classes


def test_no_split_is_drawn_beside_a_table_of_the_clips(tmp_path):
    clips(tmp_path, "fold1/a.wav fold1/b.wav fold2/c.wav fold2/d.wav")
    (tmp_path / "README.txt").write_text("Each clip, such as a.wav, is one sound.")
    assert opened("audio_folder", tmp_path).is_test_drawn
    (tmp_path / "sounds.csv").write_text("file,fold,class\na.wav,1,dog\nc.wav,2,cat\n")
    with pytest.raises(FeatmixError, match=r"sounds\.csv.*dataset\.lists=\[\]"):
        opened("audio_folder", tmp_path)
    assert opened("audio_folder", tmp_path, "dataset.lists=[]").is_test_drawn


def test_noise_in_the_training_folder_is_refused_unless_it_is_a_tested_class(tmp_path):
    clips(tmp_path, "train/cat/a.wav train/_background_noise_/a.wav test/cat/a.wav")
    with pytest.raises(FeatmixError, match="_background_noise_"):
        opened("audio_folder", tmp_path)
    assert len(opened("audio_folder", clips(tmp_path, "test/_background_noise_/a.wav")).test) == 2


def test_a_test_fraction_of_one_scores_every_clip(tmp_path):
    clips(tmp_path, "cat/a.wav cat/b.wav dog/a.wav")
    overrides = ["dataset=audio_folder", f"dataset.root='{tmp_path}'", "dataset.test_fraction=1"]
    settings = config_from(overrides).dataset
    assert len(open_dataset(settings, for_scoring=True).test) == 3
    with pytest.raises(FeatmixError, match="no train clips"):
        open_dataset(settings)


def test_a_test_fraction_that_draws_no_clip_is_named(tmp_path):
    clips(tmp_path, "cat/a.wav dog/a.wav")
    with pytest.raises(FeatmixError, match=r"test_fraction=0\.2 holds out none of the 2 clips"):
        opened("audio_folder", tmp_path)


def test_a_test_fraction_beside_test_clips_is_named(tmp_path):
    clips(tmp_path, "train/cat/a.wav train/dog/a.wav test/dog/a.wav")
    assert not opened("audio_folder", tmp_path).notes
    (note,) = opened("audio_folder", tmp_path, "dataset.test_fraction=0.5").notes
    assert "test_fraction has no effect" in note


def test_split_folders_share_one_class_map(tmp_path):
    clips(tmp_path, "Train/cat/a.wav Train/dog/anna/a.wav valid/dog/a.wav")
    dataset = opened("audio_folder", tmp_path)
    assert dataset.val is None and copies.names(dataset.test) == ["valid/dog/a.wav"]
    dataset = opened("audio_folder", clips(tmp_path, "test/dog/a.wav"))
    assert np.concatenate([s.labels for s in dataset.splits().values()]).tolist() == [0, 1, 1, 1]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("", "no audio files"),
        ("cat/a.wav b.wav", r"b\.wav is in no class folder"),
        ("all/cat/a.wav all/dog/a.wav", "has only the class all"),
        ("train/cat/a.wav train/dog/a.wav test/Dog/a.wav", "Dog, which has no training clips"),
        ("train/cat/a.wav extra/cat/a.wav", "extra is in none of"),
        ("train/cat/a.wav val/cat/a.wav valid/cat/a.wav", "both name the val split"),
    ],
)
def test_an_unclear_layout_is_refused(tmp_path, names, message):
    with pytest.raises(FeatmixError, match=message):
        opened("audio_folder", clips(tmp_path, names))
