import csv

from tilecast.cli.app import run
from tilecast.tables.read import read_rows
from tilecast.validate.datasets.cases import RECORDED, cases_of


def test_a_refit_of_one_family_scores_only_the_timings_that_it_moves(tmp_path, monkeypatch, capsys):
    few = cases_of(read_rows(RECORDED / "h100-sxm" / "attention.csv")[::4])
    monkeypatch.setattr("tilecast.validate.datasets.cases.recorded_cases", lambda: few)
    residuals = tmp_path / "residuals.csv"
    flags = ["--dry-run", "--family", "cudnn-decode", "--gpu", "h100", "--residuals", str(residuals)]
    assert run(["refit", *flags]) == 0
    assert "constants not saved" in capsys.readouterr().err
    rows = list(csv.DictReader(residuals.read_text().splitlines()))
    assert rows and all(row["label"].startswith("cudnn") and "decode" in row["label"] for row in rows)
    assert sum(abs(float(row["error_pct"])) for row in rows) / len(rows) < 10
