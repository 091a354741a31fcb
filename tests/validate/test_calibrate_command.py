import json
import tomllib
from pathlib import Path

import pytest

import tilecast
from tilecast.cli.app import run
from tilecast.hw_profiles import load_gpu

SLOW_MI300X = load_gpu("mi300x", {"hbm_efficiency": "0.7x"})


def write_gemm_timings(gpu_column="mi300x"):
    """Memory-bound products on an MI300X whose memory reaches 0.7 of what the built-in one does."""
    lines = ["gpu,m,n,k,time_us"]
    for n in range(4096, 40960, 4096):
        lines.append(f"{gpu_column},4,{n},8192,{tilecast.gemm(gpu=SLOW_MI300X, m=4, n=n, k=8192).time_us}")
    Path("timings.csv").write_text("\n".join(lines) + "\n")


def overall(capsys):
    return json.loads(capsys.readouterr().out)[-1]


def test_an_h100_profile_becomes_the_h200_that_was_measured(card, capsys):
    assert run(["calibrate", "--gpu", "h100", "-o", "mine.toml", "--format", "json"]) == 0
    errors = overall(capsys)
    assert errors["error_before_pct"] > 5 and errors["error_after_pct"] < 2.5
    mine = load_gpu("mine.toml")
    assert mine.hbm_bandwidth == pytest.approx(2 * 3201e6 * 6016 / 8)  # 4,814 GB/s
    assert (mine.l2_capacity, mine.measured.hbm_latency_us, mine.borrowed_from) == (60 * 2**20, 0.35, "")
    assert "sms" not in tomllib.loads(Path("mine.toml").read_text())  # as the base has it

    assert run(["validate", "--gpu", "mine.toml", "-o", "fresh"]) == 0
    assert "\nh200,cublas," in Path("fresh/gemm.csv").read_text()  # the card, whatever predicted it
    card.name, card.profiled = "NVIDIA H200 NVL", False
    assert run(["validate", "--gpu", "mine.toml", "-o", "unlisted"]) == 0
    assert str(Path("mine.toml").resolve()) in Path("unlisted/gemm.csv").read_text()


def test_an_interrupted_calibration_keeps_rows_that_it_can_fit_later(card):
    card.interrupt_after = 12
    assert run(["calibrate"]) == 130
    [table] = Path().glob("tilecast-calibrate-*/attention.csv")
    assert run(["calibrate", "--from", str(table), "--gpu", "h200"]) == 0
    assert Path("h200-calibrated.toml").exists()


def test_kernel_timings_give_back_the_constant_that_made_them(no_gpu, capsys):
    write_gemm_timings()
    assert run(["calibrate", "--from", "timings.csv", "--format", "json"]) == 0
    errors = overall(capsys)
    assert errors["error_before_pct"] > 15 and errors["error_after_pct"] < 2
    fitted = load_gpu("mi300x-calibrated.toml").measured.hbm_efficiency
    assert fitted == pytest.approx(SLOW_MI300X.measured.hbm_efficiency, rel=0.03)
    assert run(["calibrate", "--from", "timings.csv"]) == 2  # it would replace that file unasked


def test_request_timings_of_one_model(no_gpu, capsys):
    lines = ["model,batch,input_len,output_len,tpot_ms"]
    for batch in (1, 2, 4, 8, 16):
        timed = tilecast.generate("llama-3.1-8b", gpu=SLOW_MI300X, batch=batch, input_len=64, output_len=4)
        lines.append(f"llama-3.1-8b,{batch},64,4,{timed.tpot_ms}")
    Path("requests.csv").write_text("\n".join(lines))
    assert run(["calibrate", "--from", "requests.csv", "--gpu", "mi300x", "--format", "json"]) == 0
    errors = overall(capsys)
    assert errors["error_before_pct"] > 10 and errors["error_after_pct"] < 2


def test_a_good_fit_narrows_the_range_and_says_what_it_cannot_explain(no_gpu, capsys):
    shape = {"engine": "vllm", "mode": "serving", "input_len": 64, "output_len": 16}
    lines = ["batch,ttft_ms,tpot_ms"]
    for batch in (2, 4, 8, 16, 24, 32):
        timed = tilecast.generate("llama-3.1-8b", gpu=SLOW_MI300X, batch=batch, **shape)
        lines.append(f"{batch},{batch * timed.ttft_ms},{timed.tpot_ms}")  # as if they had queued
    Path("requests.csv").write_text("\n".join(lines))
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in shape.items()]
    arguments = ["--from=requests.csv", "--gpu=mi300x", "--model=llama-3.1-8b", "--format=json", *flags]
    assert run(["calibrate", *arguments]) == 0
    printed = capsys.readouterr()
    assert next(line for line in json.loads(printed.out) if line["label"] == "tpot_ms")["error_after_pct"] < 4
    assert "cannot explain ttft_ms" in printed.err and "queue" in printed.err
    old, new = (
        tilecast.generate("llama-3.1-8b", gpu=gpu, **shape) for gpu in ("mi300x", "mi300x-calibrated.toml")
    )
    assert new.high - new.low < 0.5 * (old.high - old.low)
    assert new.evidence == "measured"
    assert tilecast.generate("qwen3-8b", gpu="mi300x-calibrated.toml", **shape).evidence == "extrapolated"


def test_a_users_own_file_keeps_its_keys_and_comments(no_gpu):
    Path("lab.toml").write_text(
        'base = "mi300x"\n# the second rack\npower_limit = "800 W"\nhbm_efficiency = 0.9\n'
    )
    write_gemm_timings("lab.toml")
    assert run(["calibrate", "--from", "timings.csv", "-o", "new.toml"]) == 0
    assert "# the second rack" in Path("new.toml").read_text()
    new = load_gpu("new.toml")
    assert new.power_limit == 800 and new.measured.hbm_efficiency < 0.7


@pytest.mark.parametrize(
    ("table", "arguments", "complaint"),
    [
        ("m,n,k,time_us\n1,64,64,3\n", [], "name no GPU"),
        ("m,n,k,time_us\n1,64,64,3\n", ["--gpu", "h100"], "at least 5 timings, not 1"),
        ("gpu,m,n,k,time_us\nh100,1,64,64,3\na100,1,64,64,3\n", [], "several GPUs"),
        ("gpu,set,m,n,k,time_us\nh100,sms=64,1,64,64,3\n", [], "sets a figure"),
        ("gpu,m,n,k,time_us\nh100,1,64,64,-3\n", [], "line 2"),
        ("gpu,m,n,k,time_us\nh100,1,64,64,3\n", ["-o", "timings.csv"], "ends in .toml"),
        ("gpu,m,n,k,time_us\nh100,1,64,64,3\n", ["-o", "nowhere/x.toml"], "no folder"),
    ],
)
def test_bad_input_writes_nothing(no_gpu, capsys, table, arguments, complaint):
    Path("timings.csv").write_text(table)
    assert run(["calibrate", "--from", "timings.csv", *arguments]) == 2
    assert complaint in capsys.readouterr().err
    assert [path.name for path in Path().iterdir()] == ["timings.csv"]


def test_with_no_gpu_it_names_both_ways_out(no_gpu, capsys):
    assert run(["calibrate"]) == 2
    errors = capsys.readouterr().err
    assert "tilecast[gpu]" in errors and "--from" in errors


def test_a_table_that_tilecast_wrote_for_a_gpu_file_starts_from_that_file(no_gpu, capsys):
    Path("mine.toml").write_text('base = "h100"\nsms = 100\n')
    assert (
        run(
            ["gemm", "--gpu", "mine.toml", "--m", "1..64:x2", "--n", "4096", "--k", "4096", "--format", "csv"]
        )
        == 0
    )
    Path("timings.csv").write_text(capsys.readouterr().out)
    assert run(["calibrate", "--from", "timings.csv"]) == 0
    assert load_gpu("mine-calibrated.toml").sms == 100
