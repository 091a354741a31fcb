import csv
import io
import json

import pytest

from tilecast import InputError, load_gpu
from tilecast.cli.app import run
from tilecast.validate.datasets.cases import power_cases
from tilecast.validate.datasets.saved import SavedRuns, timing_scores
from tilecast.validate.measure import power


class Counter:
    """A card that draws `watts`, and whose counter moves ten times a second."""

    def __init__(self, watts):
        self.watts, self.seconds = watts, 0.037

    def sleep(self, seconds):
        self.seconds += seconds

    def read(self):
        self.seconds += 0.003
        return power.Reading(self.seconds, self.watts * int(10 * self.seconds) / 10, 1980, 700)


def test_the_counters_period_does_not_bias_the_watts():
    counter = Counter(693)
    moves = power.count(counter.read, counter.sleep)
    assert power.watts_of(moves) == pytest.approx(693, rel=0.01)
    assert moves[0].seconds > power.SETTLE_S and 1.4 < counter.seconds < 1.7


def test_a_counter_that_never_moves_is_an_error():
    counter = Counter(0)
    with pytest.raises(InputError, match="does not move"):
        power.count(counter.read, counter.sleep)


def test_the_sample_runs_from_nearly_idle_to_the_limit():
    gpu = load_gpu("h100")
    watts = sorted(trial.predict(gpu).watts for trial in power.power_trials(gpu, 0, 4))
    assert watts[0] < 160 and watts[-1] == 700 and sum(250 < one < 600 for one in watts) >= 6


@pytest.mark.parametrize("limit", ["700W", "500W"])
def test_validate_saves_and_scores_power_under_the_cards_own_limit(card, capsys, tmp_path, limit):
    card.truth = load_gpu("h200", {"power_limit": limit})
    assert run(["validate", "--power", "-o", "run", "--format", "json"]) == 0
    lines = {line["label"]: line["bias_pct"] for line in json.loads(capsys.readouterr().out)}
    assert lines["watts of sustained GEMM"] == pytest.approx(100 / 1.1 - 100, abs=0.4)
    assert lines["time of sustained attention"] == pytest.approx(0, abs=0.1)
    assert ("power_limit=500W" in (tmp_path / "run" / "power-gemm.csv").read_text()) == (limit == "500W")


def test_a_card_without_a_counter_says_so(card, capsys):
    def refuse(trial):
        raise InputError("NVML cannot read this GPU's energy counter")

    card.sustain = refuse
    assert run(["validate", "--power"]) != 0
    assert "Power is not measured: NVML cannot" in capsys.readouterr().err


def test_predict_scores_a_watts_column(capsys, tmp_path):
    (table := tmp_path / "power.csv").write_text("gpu,m,n,k,watts\nh100,8192,8192,8192,625.00 W\n")
    assert run(["predict", str(table), "--format", "csv"]) == 0
    out, err = capsys.readouterr()
    (row,) = csv.DictReader(io.StringIO(out))
    assert [float(row[key]) for key in ("watts", "measured_watts", "error_pct")] == pytest.approx(
        [700, 625, 12]
    )
    assert "watts on 1 measured row" in err
    table.write_text("gpu,m,n,k,watts\nh100,8192,8192,8192,0\n")
    assert run(["predict", str(table)]) != 0
    assert "column watts: a measured power must be positive" in capsys.readouterr().err


def test_the_shipped_constants_follow_the_recorded_watts():
    lines = timing_scores(SavedRuns.recorded(None).rows("power"), power_cases)
    errors_pct = [line.error_pct for line in lines if line.label.startswith("watts")]
    assert len(errors_pct) == 4 and max(errors_pct) < 9
