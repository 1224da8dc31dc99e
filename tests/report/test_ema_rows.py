import pytest

from tests.report.made_up import make_runs, read_csv, record, reproduce

TABLE = """\
base: dataset=digits
seeds: [0]
metric: top1_accuracy
rows:
  Plain: train.ema_decay=0.9
  Averaged: {overrides: train.ema_decay=0.9, weights: ema}
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("statistic", "plain", "averaged"), [("last", 70, 88), ("median_of_last_10", 60, 80)]
)
def test_a_row_shows_its_averaged_weights(tmp_path, statistic, plain, averaged):
    (folder,) = make_runs(tmp_path / "runs", "dataset=digits train.ema_decay=0.9", [30])
    record(folder, test__top1_error=[50, 40, 30], test__ema_top1_error=[60, 20, 12])
    assert reproduce(tmp_path, TABLE, "--no-train", "--statistic", statistic) == 0
    rows = read_csv(tmp_path / "out")
    assert [float(row[f"{statistic}_mean"]) for row in rows] == [plain, averaged]
    assert float(rows[1]["difference"]) == averaged - plain
    assert [row["metric"] for row in rows] == ["top1_accuracy", "ema_top1_accuracy"]
    assert ["EMA" in row["notes"] for row in rows] == [False, True]


def test_a_row_without_an_average_is_refused_before_training(tmp_path, capsys):
    assert reproduce(tmp_path, TABLE.replace("overrides: train.ema_decay=0.9, ", "")) != 0
    assert "Averaged: `weights: ema` needs train.ema_decay" in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()
