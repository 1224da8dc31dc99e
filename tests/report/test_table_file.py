import pytest

from featmix.errors import FeatmixError
from featmix.report.table_file import find_table_file, read_table_file, table_paths

CLEAN = """\
title: Mine
base: dataset=digits train.epochs=2
seeds: [0, 1, 2]
rows:
  Baseline: aug=none
  λ: aug=[cutmix,moex]
published:
  - source: a paper
    standing: authors
    statistic: best epoch, mean of 3
    figures: {λ: 21.40}
"""


def spec(tmp_path, content):
    path = tmp_path / "mine.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table_file(path, "mine")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "  \r\n\r\n"),
        "# @package _global_\n---\n" + CLEAN,
        CLEAN.replace("[0, 1, 2]", "0,1,2"),
        CLEAN.replace("seeds: [0, 1, 2]\n", ""),
        CLEAN.replace("[cutmix,moex]", "[cutmix, moex]"),
        CLEAN.replace("aug=none", "{overrides: [aug=none], shared: no}"),
        CLEAN.replace("dataset=digits train.epochs=2", "\n  - dataset=digits\n  - train.epochs=2"),
        CLEAN.replace("train.epochs=2", "'train.epochs=2'"),
        CLEAN.replace("dataset=digits ", "dataset=digits, "),
        CLEAN.replace("dataset=digits ", "dataset=digits \\\n  "),
        CLEAN.replace("21.40", "21.40 %").replace("authors", "Authors"),
    ],
)
def test_a_file_as_people_save_or_type_it(tmp_path, content):
    typed, clean = spec(tmp_path, content), spec(tmp_path, CLEAN)
    assert typed.model_dump(exclude={"published"}) == clean.model_dump(exclude={"published"})
    assert typed.published_results == clean.published_results


def test_labels_and_published_results_stay_as_they_were_typed(tmp_path):
    labels = ["no", "0.10", "0.1", "null", "1e3", "010", "2026-01-01", "=1+1", "<b>", "${x}"]
    rows = "".join(f"  {label}:\n" for label in labels)
    assert list(spec(tmp_path, f"rows:\n{rows}").rows) == labels
    assert spec(tmp_path, f"rows:\n{rows}baselines: null").baselines == ["null"]
    (result,) = spec(tmp_path, CLEAN).published_results["λ", ""]
    assert (result.printed, result.epoch, result.mean_of, result.best_of) == ("21.40", "best", 3, 1)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("rows:", "row:", "row is not a key. Did you mean rows?"),
        ("  λ: aug", "  Baseline: aug", "lines 5 and 6: duplicate key Baseline"),
        ("  λ: aug", "\tλ: aug", "line 6: this is not YAML"),
        ("title: Mine", "title: Mine: all", "line 1: this is not YAML"),
        ("  Baseline: aug=none\n  λ", "  - Baseline: aug=none\n  - λ", "without dashes"),
        ("aug=none", "{aug: none}", "Write settings as aug=moex"),
        ("aug=none", "aug = none", "rows.Baseline.overrides: aug is not KEY=VALUE"),
        ("aug=none", "aug=none seed=3", "seeds: [0, 1, 2]"),
        ("aug=none", "aug='none", "No closing quotation"),
        ("aug=none", "backbone.weights=C:\\nets\\a.pt", "Write a path with /"),
        ("dataset=digits train.epochs=2", "{dataset: digits}", "as on the command line"),
        ("[0, 1, 2]", "3", "a seed or a count"),
        ("[0, 1, 2]", "[0, 0]", "each once"),
        ("[0, 1, 2]", "0-2", "whole numbers"),
        ("{λ: 21.40}", "{λ: '21,40'}", "not a number such as 16.45"),
        ("{λ: 21.40}", "{λ: 21,40}", "40 is not a row"),
        ("{λ: 21.40}", "{Baselin: 21.40}", "Did you mean Baseline?"),
        ("    standing: authors\n", "", "published.0.standing: this key is missing"),
        ("mean of 3", "median", "statistic is `best epoch`"),
        ("title: Mine", "baselines: Basline", "Basline is not a row"),
        ("title: Mine", "factors: [p, λ]", "factors names"),
        ("title: Mine", "columns: {" + ", ".join(f"c{n}: " for n in range(501)) + "}", "1,000"),
        ("  λ: aug", "  [λ]: aug", "Put it in quotes"),
        ("title: Mine", "title: [Mine]", "title: this must be text"),
        (CLEAN, "", "is empty"),
        (CLEAN, "rows:", "from 1 to"),
    ],
)
def test_a_mistake_is_named_with_its_key_or_line(tmp_path, old, new, words):
    with pytest.raises(FeatmixError, match=r"mine\.yaml") as error:
        spec(tmp_path, CLEAN.replace(old, new))
    assert words in str(error.value)


def test_a_repeated_key_is_refused(tmp_path):
    with pytest.raises(FeatmixError, match=r"Both\.overrides: aug=mixup undoes aug=cutmix"):
        spec(tmp_path, "rows:\n  Both: aug=cutmix aug=mixup")


@pytest.mark.parametrize("word", ["none", "null", "~", "False", "no"])
def test_no_guess_is_no_guess(tmp_path, word):
    table = spec(tmp_path, f"guess: {word}\nrows:\n  A:\n    guess: {word}")
    assert table.guess == table.rows["A"].guess == ""


def test_another_encoding_is_named(tmp_path):
    with pytest.raises(FeatmixError, match="Save it as UTF-8"):
        spec(tmp_path, "rows: {é: aug=none}".encode("cp1252"))


def test_each_row_has_the_nearest_baseline_above_it(tmp_path):
    table = spec(tmp_path, "rows: {a: , b: , c: , d: , e: }\nbaselines: [b, d]")
    assert "".join(map(table.baseline_of, "abcde")) == "bbbdd"


def test_tables_are_found_by_name_or_path(tmp_path):
    for name in (
        "one/table/a/b.yml",
        "one/table/._c.yaml",
        "one/table/d.txt",
        "two/table/a/b.yaml",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(CLEAN, encoding="utf-8")
    assert list(table_paths([tmp_path / "one", tmp_path / "one"])) == ["a/b"]
    assert find_table_file("a/b.yml", [tmp_path / "one"]).name == "a/b"
    assert find_table_file(str(tmp_path / "two/table/a/b.yaml"), []).name == "b"
    with pytest.raises(FeatmixError, match="Did you mean a/b"):
        find_table_file("a/bb", [tmp_path / "one"])
    with pytest.raises(FeatmixError, match="Rename yours"):
        table_paths([tmp_path / "one", tmp_path / "two"])
