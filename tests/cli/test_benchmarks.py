"""Benchmarks' result files, in `predict` and `calibrate`. The samples are made up, in each tool's layout."""

import json
import math
from pathlib import Path

import pytest

from tilecast import load_gpu, simulate
from tilecast.cli.app import run
from tilecast.hw_profiles import load_engine
from tilecast.hw_profiles.constants import HostCosts

VLLM = {
    "backend": "vllm",
    "model_id": "Qwen/Qwen3-0.6B",
    "request_rate": "inf",
    "max_concurrency": 4,
    "completed": 16,
    "total_input_tokens": 16 * 200,
    "total_output_tokens": 16 * 50,
    "mean_ttft_ms": 30.0,
    "mean_tpot_ms": 2.0,
    "mean_e2el_ms": 128.0,
}
SGLANG = {
    "backend": "sglang",
    "request_rate": math.inf,
    "max_concurrency": None,
    "server_info": {
        "model_path": "/models/qwen3-0.6b/",
        "tp_size": 2,
        "dp_size": 2,
        "chunked_prefill_size": -1,
    },
    "completed": 2,
    "total_input_tokens": 400,
    "total_output_tokens": 100,
    "input_lens": [100, 300, 700],
    "output_lens": [10, 90, 0],
    "mean_e2e_latency_ms": 128.0,
}
RANDOM = {"random_input_len": 300, "random_output_len": 50, "random_range_ratio": 0.33}
AIPERF = {
    "request_count": {"avg": 16.0},
    "request_latency": {"unit": "ms", "avg": 128.0},
    "inter_token_latency": {"unit": "ms", "avg": 2.0},
    "input_sequence_length": {"avg": 200.0, "std": 0.0},
    "output_sequence_length": {"avg": 49.9, "std": 0.1},
    "input_config": {"endpoint": {"model_names": ["Qwen/Qwen3-0.6B"]}, "loadgen": {"concurrency": 4}},
}


def guidellm(**strategy):
    means = {
        "request_latency": 0.128,
        "inter_token_latency_ms": 2.0,
        "time_per_output_token_ms": 2.56,
        "prompt_token_count": 200,
        "output_token_count": 50,
    }
    metrics = {name: {"successful": {"mean": mean, "count": 16}} for name, mean in means.items()}
    return {
        "benchmarks": [
            {"config": {"strategy": strategy, "backend": {"model": "qwen3-0.6b"}}, "metrics": metrics}
        ]
    }


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def predicted(capsys):
    def records(*documents, flags=(), encoding="utf-8"):
        Path("result.json").write_text("\n".join(map(json.dumps, documents)), encoding)
        assert run(["predict", "result.json", "--gpu", "h100", "--format", "json", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    return records


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("document", [VLLM, AIPERF, guidellm(type_="concurrent", streams=4)])
def test_each_tools_file_of_one_load_gives_that_loads_simulation(predicted, document, encoding):
    (record,) = predicted(document, encoding=encoding)
    same = simulate("qwen3-0.6b", gpu="h100", concurrency=4, requests=16, input_len=200, output_len=50)
    assert (record["latency_s"], record["ttft_p99_ms"]) == (same.latency_s, same.ttft_p99_ms)
    assert (record["measured_latency_s"], record["measured_tpot_ms"]) == (0.128, 2.0)
    assert record["error_pct"] == pytest.approx(100 * (same.latency_s / 0.128 - 1))


def test_sglangs_file_gives_its_layout_and_the_requests_that_were_served(predicted):
    (record,) = predicted(SGLANG)
    assert [record[key] for key in ("engine", "tp", "replicas", "requests")] == ["sglang", 2, 2, 2]
    assert record["tokens_per_s"] * record["duration_s"] == pytest.approx(100)


@pytest.mark.parametrize(
    ("backend", "engine"), [(" SGLang-oai", "sglang"), ("tensorrt-llm", "trtllm"), ("openai-chat", "vllm")]
)
def test_the_backend_names_the_engine(predicted, backend, engine):
    assert predicted(VLLM | {"backend": backend})[0]["engine"] == engine


def test_a_flag_stands_in_for_an_unknown_backend(predicted):
    assert predicted(VLLM | {"backend": "lmdeploy"}, flags=["--engine=sglang"])[0]["engine"] == "sglang"


@pytest.mark.parametrize("dataset", ["random", "Random ", "random-ids"])
def test_sglangs_random_lengths_are_drawn_around_their_mean(predicted, dataset):
    (record,) = predicted(VLLM | RANDOM | {"dataset_name": dataset})
    assert (record["input_len"], record["output_len"]) == ("uniform:100:300", 50)


@pytest.mark.parametrize(
    ("changes", "note"),
    [
        (RANDOM | {"dataset_name": "randon"}, "the lengths in its data set, 'randon', vary"),
        ({"backend": "openai"}, "does not name its server"),
        ({"ramp_up_strategy": "linear"}, "ramped up"),
    ],
)
def test_what_the_replay_has_to_assume_is_said(capsys, changes, note):
    Path("result.json").write_text(json.dumps(VLLM | changes))
    assert run(["predict", "result.json", "--gpu", "h100"]) == 0
    assert note in capsys.readouterr().err


def test_a_flag_keeps_the_lengths_that_it_does_not_replace(predicted):
    (record,) = predicted(
        SGLANG | {"output_lens": ["10", "90", "0"]}, flags=["--requests=3", "--input-len=8"]
    )
    assert record["tokens_per_s"] * record["duration_s"] == pytest.approx(10 + 90 + 10)


def test_a_limit_on_concurrency_counts_only_if_it_was_reached(predicted):
    slow, fast = predicted(VLLM | {"request_rate": 10}, VLLM | {"request_rate": 100})
    assert (slow["rate"], slow["concurrency"], fast["rate"], fast["concurrency"]) == (10, None, None, 4)


def test_constant_arrivals_are_evenly_spaced(predicted):
    (record,) = predicted(guidellm(type_="constant", rate=2, max_concurrency=512))
    assert record["duration_s"] == pytest.approx(15 / 2 + record["latency_s"], rel=0.01)


def test_a_flag_wins_over_the_file(predicted):
    (record,) = predicted(VLLM, flags=["--model", "llama-3.1-8b", "--tp", "2", "--rate", "3"])
    assert [record[key] for key in ("model", "tp", "rate", "concurrency")] == ["llama-3.1-8b", 2, 3, None]


def test_it_says_which_figures_point_to_which_cause(capsys):
    Path("result.json").write_text(json.dumps(VLLM | {"median_itl_ms": 20, "mean_ttft_ms": 1}))
    assert run(["predict", "result.json", "--gpu", "h100"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "The usual cause is the host" in printed and "in the prefix cache" in printed


@pytest.mark.parametrize(
    ("text", "flags", "complaint"),
    [
        (json.dumps(VLLM), [], "which GPU"),
        (json.dumps(VLLM)[:-9], ["--gpu=h100"], "line 1: it is not JSON"),
        ("", ["--gpu=h100"], "holds no runs"),
        ('{"hidden_size": 8}', ["--gpu=h100"], "not the summary that vllm bench serve"),
        (json.dumps(VLLM | {"completed": 0}), ["--gpu=h100"], "completed is missing or 0"),
        (json.dumps(VLLM | {"mean_tpot_ms": "fast"}), ["--gpu=h100"], "mean_tpot_ms must be a number"),
        (json.dumps(VLLM | {"backend": "sglnag"}), ["--gpu=h100"], "its backend, 'sglnag', is not an engine"),
        (json.dumps(VLLM | {"request_rate": None}), ["--gpu=h100"], "request_rate must be a number or inf"),
        (json.dumps(VLLM | {"model_id": None}), ["--gpu=h100"], "give it with --model"),
        (json.dumps(VLLM), ["--gpu=h100", "--q-heads=8"], "--q-heads does not apply"),
        (json.dumps(VLLM), ["--gpu=h100", "--tp=1,2"], "give it one value"),
    ],
)
@pytest.mark.parametrize("command", [["predict"], ["calibrate", "--from"]])
def test_bad_input_is_refused(capsys, command, text, flags, complaint):
    Path("result.json").write_text(text)
    assert run([*command, "result.json", *flags]) == 2
    assert complaint in capsys.readouterr().err
    assert not list(Path().glob("*.toml"))


def test_calibrating_finds_a_slow_host_and_writes_an_engine_file(capsys):
    slow = load_gpu("h100").model_copy(update={"host": {"vllm": HostCosts(step_us=9000)}})
    documents = []
    for clients in (1, 4):
        timed = simulate(
            "qwen3-0.6b", gpu=slow, concurrency=clients, requests=16, input_len=200, output_len=50
        )
        times = {
            "mean_ttft_ms": timed.ttft_ms,
            "mean_tpot_ms": timed.tpot_ms,
            "mean_e2el_ms": 1e3 * timed.latency_s,
        }
        documents.append(json.dumps(VLLM | times | {"max_concurrency": clients}))
    Path("runs.jsonl").write_text("\n".join(documents))
    assert run(["calibrate", "--from", "runs.jsonl", "--gpu", "h100", "--format", "json"]) == 0
    errors = json.loads(capsys.readouterr().out)[-1]
    assert errors["error_before_pct"] > 40 and errors["error_after_pct"] < 8
    mine = load_engine("vllm-calibrated.toml")
    assert mine.host_us(load_gpu("h100"), "step_us") == pytest.approx(9000, rel=0.1)
    assert mine.attention == load_engine("vllm").attention


def test_flags_fill_a_tables_missing_and_empty_cells(capsys):
    Path("runs.csv").write_text("batch,tp,tpot_ms\n8,,7\n8,4,7\n")
    flags = ["--gpu=h100", "--model=llama-3.1-8b", "--tp=2", "--input-len=1k", "--format=json"]
    assert run(["predict", "runs.csv", *flags]) == 0
    filled, own = json.loads(capsys.readouterr().out)
    assert (filled["model"], filled["input_len"], filled["tp"], own["tp"]) == ("llama-3.1-8b", 1024, 2, 4)
    assert filled["tpot_ms"] > own["tpot_ms"] and filled["measured_tpot_ms"] == 7

    Path("gemms.csv").write_text("m,n,k\n8,64,64\n")
    assert run(["predict", "gemms.csv", "--gpu=h100", "--model=llama-3.1-8b"]) == 2
    assert "no input of a table of GEMM" in capsys.readouterr().err
