"""Parallel text as people save it, its subwords, and BLEU."""

import unicodedata
from unittest.mock import patch

import pytest

from featmix.cli.main import main
from featmix.config.compose import config_from
from featmix.data.catalog import open_dataset
from featmix.data.splits import without_seen
from featmix.errors import FeatmixError
from featmix.tasks.translation.subwords import UNKNOWN, Vocabulary, learn_subwords, vocabularies
from featmix.tasks.translation.task import bleu
from featmix.tasks.translation.text import Pairs, piece_joiner, read_lines
from featmix.training.prepare import create_task, prepare_run
from tests.tasks import corpora
from tests.tasks.tiny_tasks import TRANSLATION


def opened(root, name="text_folder", *overrides):
    config = config_from([f"dataset={name}", f"dataset.root='{root}'", *overrides])
    return open_dataset(config.dataset)


@pytest.fixture
def folder(tmp_path):
    return corpora.parallel(tmp_path / "mine")


def replace_line(path, number, content):
    lines = path.read_bytes().split(b"\n")
    lines[number - 1] = content
    path.write_bytes(b"\n".join(lines))


@pytest.mark.parametrize(
    "save",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\n\ufeff"),
        lambda text: unicodedata.normalize("NFD", text),
        lambda text: text.rstrip(),
        lambda text: text + "\n \n",
        lambda text: text.replace(" ", " \t"),
        *(lambda text, c=c: text.replace(" ", c) for c in "\u2028\u2029\x85\x0b\x0c\x1c\r"),
    ],
)
def test_text_as_people_save_it_is_the_same_data(tmp_path, save):
    folder = corpora.iwslt14(tmp_path / "iwslt14")
    clean = read_lines(folder / "train.de")
    (folder / "train.de").write_bytes(save((folder / "train.de").read_bytes().decode()).encode())
    assert read_lines(folder / "train.de") == clean and len(clean) == 24


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a\nb", r"train.en, line 25: it has no partner.*train.de has 24"),
        (b"a" * 2001, "train.en, line 3: 2,001 characters are above the limit of 2,000"),
        ("café".encode("latin-1"), "train.en, line 3: this is not UTF-8"),
        ("cafe".encode("utf-16-le"), "train.en, line 3: this is not UTF-8"),
        (b"sub@@ word", "train.en, line 3: a word ends in @@"),
    ],
)
def test_a_fault_is_named_with_its_file_and_line(folder, content, message):
    replace_line(folder / "train.en", 3, content)
    with pytest.raises(FeatmixError, match=message):
        opened(folder)


def test_an_empty_line_keeps_its_place_and_is_named(folder):
    replace_line(folder / "test.de", 2, b"")
    dataset = opened(folder)
    assert len(dataset.test) == 7 and "test.de, line 2 is empty" in dataset.notes[0]


def test_a_training_pair_is_not_scored(tmp_path):
    files = {"train.de": "a\nb\nc", "train.en": "x\ny\nz", "test.de": "a\nb", "test.en": "w\ny"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert without_seen(opened(tmp_path)).test.sources == ["a"]


@pytest.mark.parametrize("name", ["validation", "Dev", "valid.de-en", "dev/newstest2013"])
def test_validation_files_go_by_any_of_their_names(folder, name):
    (folder / "dev").mkdir()
    for language in corpora.WORDS:
        (folder / f"valid.{language}").rename(folder / f"{name}.{language}")
    (folder / "vocab.de").write_text("eins\n")
    (folder / "vocab.en").write_text("one\ntwo\n")
    (folder / "train_extra.en").write_text("text in one language\n")
    assert len(opened(folder).val) == 5


@pytest.mark.parametrize("name", ["newstest2013", "train.part2", "test2", "dev"])
def test_no_parallel_files_are_passed_over(folder, name):
    for language, words in corpora.WORDS.items():
        (folder / f"{name}.{language}").write_text("\n".join(words))
    with pytest.raises(FeatmixError, match=rf"{name}.*dataset\.parallel_files"):
        opened(folder)
    dataset = opened(folder, "text_folder", f"dataset.parallel_files=[train,{name},test]")
    assert [len(pairs) for pairs in dataset.splits().values()] == [24, 6, 7]
    assert opened(folder, "text_folder", "dataset.parallel_files=[train,test]").val is None


@pytest.mark.parametrize(
    "cut",
    [
        "\u2581the \u2581do g s \u2581bark ed",
        "the \u0120do g s \u0120bark ed",
        "the</w> do g s</w> bark ed</w>",
        "the do ##g ##s bark ##ed",
        "the do\uffed g\uffed s bark \uffeded",
    ],
)
def test_bleu_counts_words_and_not_pieces(folder, cut):
    def task():
        arguments = [*TRANSLATION, f"dataset.root='{folder}'"]
        return create_task(prepare_run(config_from(arguments)).context)

    assert "joins_pieces" not in task().fingerprint()
    (folder / "test.en").write_text(f"{cut}\n" * 7, encoding="utf-8")
    assert (pieces := task()).fingerprint()["joins_pieces"]
    assert pieces.compute_metrics([[(cut, cut)]]) == {"bleu": 0}  # three words have no 4-gram
    assert piece_joiner([cut])(cut) == "the dogs barked"


def test_text_that_happens_to_hold_a_mark_is_left_as_it_is():
    assert piece_joiner(["f ' \u0120unju", "## dead in ##.# quake", "plain"]) is None


def test_the_validation_files_are_optional_and_whole(folder):
    for language in corpora.WORDS:
        (folder / f"valid.{language}").rename(folder / f"dev.{language}")
    assert len(opened(folder).val) == 5
    (folder / "dev.de").unlink()
    with pytest.raises(FeatmixError, match=r"Cannot read .*dev\.de"):
        opened(folder)
    (folder / "dev.en").unlink()
    assert opened(folder).val is None


def test_iwslt14_is_read_in_both_directions_and_needs_its_merges(tmp_path):
    folder = corpora.iwslt14(tmp_path / "iwslt14.tokenized.de-en")
    back = opened(tmp_path, "iwslt14", "dataset.source_language=en", "dataset.target_language=de")
    assert back.test.targets == opened(tmp_path, "iwslt14").test.sources
    assert set(" ".join(back.train.targets).split()) == set(corpora.WORDS["de"])
    assert "the official set has 160,239" in back.shortfalls[0]
    (folder / "code").write_text("#version: 0.2\na b\nc d 7\n")
    with pytest.raises(FeatmixError, match="code, line 3: this is no merge"):
        opened(tmp_path, "iwslt14")


def test_subwords_give_the_text_back():
    lines = ["low lower <unk> a@@b", "lowest </s> 低い @ low"]
    source, target = vocabularies(learn_subwords(Pairs(lines, lines[::-1]), 3))
    assert [target.decode(target.encode(line)[:-1]) for line in lines] == lines
    assert len(source.encode("lowest")) > 2 and source.encode("ß")[0] == UNKNOWN
    with pytest.raises(FeatmixError, match="too short"):
        learn_subwords(Pairs(["ab"], ["cd"]), 3)


def test_data_check_counts_sentences(folder, capsys):
    assert main(["data", "check", "dataset=text_folder", f"dataset.root='{folder}'"]) == 0
    out = capsys.readouterr().out
    assert "Training sentences: 24" in out and "Classes" not in out


def test_without_the_extra_there_is_one_line(folder, capsys):
    with patch.dict("sys.modules", {"subword_nmt": None}):
        assert main(["train", "dataset=text_folder", f"dataset.root='{folder}'"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: Translation needs featmix's extra `translation`")


def test_a_real_systems_output_has_its_known_bleu(real_data):
    test = opened(real_data, "iwslt14").test
    output = read_lines(real_data / "annotations" / "iwslt14_test_system_output.en")
    assert bleu(output, test.targets) == pytest.approx(34.2566, abs=1e-4)
    # The network sees the subwords that fairseq's script left.
    splitter, stored = Vocabulary(test.merges, []), real_data / "iwslt14.tokenized.de-en/test.de"
    assert [" ".join(splitter.split(line.split())) for line in test.sources] == read_lines(stored)


def test_multi30k_is_whole(real_data):
    dataset = opened(real_data, "multi30k")
    assert [len(each) for each in dataset.splits().values()] == [29_000, 1014, 1000]
    assert not dataset.shortfalls and not dataset.notes
