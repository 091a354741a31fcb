import csv
import json
import math
from pathlib import Path

import pytest

from tilecast.cli.app import run
from tilecast.validate.claims.findings import claim_trials
from tilecast.validate.datasets.cases import RECORDED
from tilecast.validate.measure.stopwatch import Timing


def rows_of(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def reports(capsys, name):
    return [record for record in json.loads(capsys.readouterr().out) if record["report"] == name]


def test_a_run_is_saved_in_the_recorded_columns_with_its_versions(card, capsys):
    assert run(["validate", "-o", "run"]) == 0
    for table in ("attention", "gemm"):
        saved, recorded = rows_of(f"run/{table}.csv"), rows_of(RECORDED / "h100-sxm" / f"{table}.csv")
        assert [name for name in saved[0] if name != "kv_lens"] == [*recorded[0], "versions"]
        assert {(row["gpu"], row["versions"]) for row in saved} == {("h200", card.versions)}
    output = capsys.readouterr().out
    assert "batch 4, 32 heads of 128, 4,096 tokens" in output
    assert "batch 32, 32/8 heads of 128, 8,192 keys" in output
    assert run(["predict", "run/attention.csv"]) == 0


def test_a_card_a_quarter_slower_than_the_model_scores_20_per_cent(card, capsys):
    card.slowdown = 1.25  # 1 / 1.25 - 1 = -20%
    assert run(["validate", "--format", "json"]) == 0
    lines = reports(capsys, "timings")
    assert len(lines) > 15
    assert all(line["bias_pct"] == pytest.approx(-20, abs=0.3) for line in lines)


@pytest.mark.parametrize("error", [math.nan, math.inf, 0.0041])  # the library's is 0.002
def test_a_wrong_kernel_fails_the_run_and_is_not_timed(card, capsys, error):
    card.wrong = {"mma": error}
    assert run(["validate", "-o", "run"]) == 1
    wrong = [line for line in capsys.readouterr().out.splitlines() if "WRONG" in line]
    assert [line.split()[0] for line in wrong] == ["mma"]
    assert "mma" not in {trial.impl for trial in card.timed}
    assert run(["validate", "--from", "run", "--format", "json"]) == 1


def test_an_interrupted_run_keeps_its_rows(card, capsys):
    card.interrupt_after = 7
    assert run(["validate", "-o", "run"]) == 130
    assert "so far is in run" in capsys.readouterr().err
    assert len(rows_of("run/attention.csv")) == 7
    assert run(["validate", "--from", "run"]) == 0


def test_a_trial_that_cannot_run_is_named_and_the_rest_go_on(card, capsys):
    timed = card.time

    def time(trial):
        if trial.impl == "unfused":
            raise RuntimeError("CUDA out of memory.\nA long explanation")
        return timed(trial)

    card.time = time
    assert run(["validate", "-o", "run"]) == 0
    assert "skipped impl=unfused" in capsys.readouterr().err
    assert rows_of("run/gemm.csv")


def test_with_torch_alone_only_the_libraries_run(card, capsys):
    card.has_kernels = False
    assert run(["validate"]) == 0
    assert {trial.impl for trial in card.timed} == {"fa2", "cudnn", "unfused", "cublas"}
    assert "tilecast[gpu]" in capsys.readouterr().err
    assert run(["validate", "--sweep", "-o", "sweep"]) == 2


def test_every_part_in_one_run(card, capsys):
    assert run(["validate", "--all", "--format", "json"]) == 0
    records = json.loads(capsys.readouterr().out)
    part = {name: [r for r in records if r["report"] == name] for name in ("sweep", "counters", "claims")}
    # The card is the model, so the first choice is the fastest, and the claims measure as predicted.
    assert [line["impl"] for line in part["sweep"]] == ["mma", "split-kv", "wgmma"]
    assert all(line["worst_loss_pct"] == 0 < line["blind_loss_pct"] for line in part["sweep"])
    measured = [claim for claim in part["claims"] if claim["measured"]]
    assert len(measured) == len(part["claims"])
    assert all(claim["measured"] == pytest.approx(claim["predicted"], rel=0.01) for claim in measured)
    # Its counters read 1.25 times the model's bytes, with the right blocks and a wrong occupancy.
    fa2 = next(line for line in part["counters"] if line["impl"] == "fa2")
    assert (fa2["l2_error_pct"], fa2["blocks_right_pct"], fa2["occupancy_right_pct"]) == (
        pytest.approx(20, abs=0.01),
        100,
        0,
    )


def test_the_recorded_claims_have_a_reading_for_every_trial_and_make_a_page(no_gpu, capsys):
    readings = json.loads((RECORDED / "h100-sxm" / "claims.json").read_text())
    for quantity in ("time_us", "hbm_bytes"):
        assert [str(trial) for trial in claim_trials(quantity)] == list(readings[quantity])
    assert run(["validate", "--claims", "--format", "markdown"]) == 0
    assert "| 97.0 (194 MiB / 2.00 MiB) |" in capsys.readouterr().out  # 203,423,744 over 2,097,152 bytes


def test_speed_is_the_librarys_time_over_ours_in_one_run(no_gpu, capsys):
    Path("run").mkdir()
    rows = ["cublas,1,8,a", "gemv,1,2,a", "cublas,2,5,a", "gemv,2,5,a", "cublas,3,9,b", "gemv,3,1,a"]
    table = ["gpu,n,k,impl,m,time_us,versions", *(f"h100,4096,4096,{row}" for row in rows)]
    Path("run/gemm.csv").write_text("\n".join(table))
    assert run(["validate", "--from", "run", "--format", "json"]) == 0
    [line] = reports(capsys, "speeds")
    assert (line["shapes"], line["speed"]) == ("2 shapes", pytest.approx(2))  # the square root of 4 x 1


def test_with_no_gpu_it_says_so_and_scores_the_recorded_runs(no_gpu, capsys):
    assert run(["validate", "--gpu", "h200"]) == 0
    output, errors = capsys.readouterr()
    assert "No GPU" in errors and "tilecast[gpu]" in errors
    assert "fa2 decode" in output and "were fitted to these runs" in " ".join(output.split())
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--format", "markdown"], "--format"),
        (["--from", "nowhere"], "not a folder"),
        (["--from", "."], "nothing to score"),
        (["--from", ".", "--recorded"], "only one"),
        (["--recorded", "--gpu", "mi300x"], "no run on mi300x"),
        (["-o", "."], "not empty"),
        (["--from", "broken"], "not a report"),
    ],
)
def test_bad_input(card, capsys, arguments, complaint):
    Path("broken").mkdir()
    Path("broken/checks.json").write_text("[]")
    assert run(["validate", *arguments]) == 2
    assert complaint in capsys.readouterr().err


def test_a_table_of_shapes_is_timed_as_it_stands(card, capsys):
    Path("shapes.csv").write_text(
        "impl,q_heads,head_dim,kv_len,time_us\nfa2,8,64,512,99\nsplit-kv,8,64,512,\n"
    )
    assert run(["validate", "--shapes", "shapes.csv", "-o", "run"]) == 0
    saved = [
        (row["impl"], row["phase"], row["batch"], row["kv_heads"]) for row in rows_of("run/attention.csv")
    ]
    assert saved == [("fa2", "decode", "1", "8"), ("split-kv", "decode", "1", "8")]


@pytest.mark.parametrize(
    ("table", "complaint"),
    [
        ("impl,q_heads,head_dim,kv_len\nfa4,8,64,512", "fa4"),
        ("engine,q_heads,head_dim,kv_len\nsglang,8,64,512", "fa3 in vllm"),
        ("engine,q_heads,head_dim,kv_len,splits\nvllm,8,64,512,2", "splits"),
        ("impl,q_heads,head_dim,kv_len,kv_dtype\nfa3,8,64,512,fp8", "kv_dtype"),
        ("impl,q_heads,head_dim,kv_len,split_policy\nflashinfer,8,64,512,best", "split_policy"),
        ("impl,q_heads,head_dim,kv_len,cache\nfa2,8,64,512,warm", "cache"),
        ("impl,q_heads,head_dim,kv_len,splits\nfa2,8,64,512,2", "splits"),
        ("impl,q_heads,head_dim,kv_len,window\ncudnn,8,64,512,128", "window"),
        ("impl,q_heads,head_dim,kv_len,q_len,causal\ncudnn,8,64,512,4,1", "causal"),
        ("impl,q_heads,kv_heads,head_dim,kv_len\nunfused,8,2,64,512", "kv_heads"),
        ("model,context\nllama-3.1-8b,512", "attention or GEMM"),
    ],
)
def test_a_shape_that_would_be_timed_as_something_else_is_refused(card, capsys, table, complaint):
    Path("shapes.csv").write_text(table)
    assert run(["validate", "--shapes", "shapes.csv"]) == 2
    errors = capsys.readouterr().err
    assert "line 2" in errors and complaint in errors
    assert [path.name for path in Path().iterdir()] == ["shapes.csv"]


def test_the_serving_libraries_are_timed_where_installed_and_named_where_not(card, capsys):
    card.libraries = ("FlashAttention-3", "FlashInfer")
    assert run(["validate", "-o", "run"]) == 0
    output, errors = capsys.readouterr()
    assert "Not installed, and so not timed: vLLM." in errors
    assert all(line in output for line in ("fa3 mixed batch", "flashinfer uneven decode", "flashinfer MLA"))
    assert "vLLM" not in {trial.library for trial in card.timed}
    assert run(["predict", "run/attention.csv"]) == run(["predict", "run/mla.csv"]) == 0


def test_an_engines_call_is_scored_without_the_launch_of_a_graph_of_its_own(card, capsys):
    def time(trial):
        estimate = trial.predict(card.truth)
        return Timing(estimate.time_us - estimate.host_us, 0.1)

    card.libraries, card.time = ("vLLM",), time
    Path("shapes.csv").write_text(
        'engine,q_heads,head_dim,causal,q_lens,kv_lens\nvllm,8,64,1,"2x1,30","2x90,30"'
    )
    assert run(["validate", "--shapes", "shapes.csv", "-o", "run", "--format", "json"]) == 0
    [row], [line] = rows_of("run/attention.csv"), reports(capsys, "timings")
    assert (row["impl"], row["q_lens"], row["kv_lens"]) == ("fa3", "1,1,30", "90,90,30")
    assert line["label"] == "fa3 mixed batch, in vLLM" and line["error_pct"] < 0.1


def test_a_card_with_no_profile_is_sent_to_calibrate(card, capsys):
    card.name = "NVIDIA L4"
    assert run(["validate"]) == 2
    assert "tilecast calibrate" in capsys.readouterr().err
