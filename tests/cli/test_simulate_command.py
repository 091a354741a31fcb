import csv
from pathlib import Path
from statistics import fmean

import pytest

from tilecast.cli.render import terminal

CHAT = "simulate llama-3.1-8b --input-len lognormal:600:1:4k --output-len uniform:1:100 --requests 200"
KEYS = "requests duration_s tokens_per_s latency_s preemptions prefix_hit_rate ttft_ms tpot_ms itl_ms"


def test_the_answer_gives_the_tails_and_where_ttft_goes(tilecast):
    words = tilecast(f"{CHAT} --rate 10 --prefix-len 256 --prefill-replicas 1 --explain").words
    for phrase in (
        "serves 10.0 requests/s with a p99 TTFT",
        "in the queue",
        "moving the cache",
        "prefix hits",
        "LM head",
    ):
        assert phrase in words
    assert "No run of a real server checks several GPUs or separate prefill" in words


def test_an_overload_is_said_first_and_warned_of_in_every_format(tilecast):
    assert "cannot sustain 200 requests/s" in tilecast(f"{CHAT} --rate 200").out.splitlines()[0]
    assert "cannot be sustained" in tilecast(f"{CHAT} --rate 200 --format csv").err
    assert "1 of 2 cannot be sustained" in tilecast(f"{CHAT} --rate 5,200").words


def test_json_has_the_promised_keys_and_top_picks_the_shortest_tail(tilecast):
    [row] = tilecast.json(f"{CHAT} --rate 30,2,10 --top 1")
    tails = [f"{name}_p{at}_ms" for name in ("ttft", "tpot", "itl") for at in (50, 99)]
    assert all(type(row[key]) in (int, float) for key in [*KEYS.split(), *tails])
    assert (row["rate"], row["engine"], row["chunk_size"]) == (2, "vllm", 8192)


def test_requests_out_is_a_trace_that_replays_the_run(tilecast):
    [first] = tilecast.json(f"{CHAT} --rate 10 --prefix-len 256 --prefixes 2 --requests-out Sent.csv")
    rows = list(csv.DictReader(Path("Sent.csv").read_text().splitlines()))
    assert fmean(float(row["ttft_ms"]) for row in rows) == pytest.approx(first["ttft_ms"])
    [again] = tilecast.json("simulate llama-3.1-8b --trace Sent.csv")
    assert [again[key] for key in KEYS.split()] == pytest.approx(
        [first[key] for key in KEYS.split()], rel=1e-3
    )
    assert "would overwrite" in tilecast.refusal(
        "simulate llama-3.1-8b --trace Sent.csv --requests-out ./Sent.csv"
    )
    assert "holds one run" in tilecast.refusal(f"{CHAT} --rate 1,2 --requests-out Sent.csv")
    assert "does not fit" in tilecast.refusal("simulate llama-3.1-405b --rate 1 --requests-out Sent.csv")
    assert len(Path("Sent.csv").read_text().splitlines()) == 201


def test_its_csv_reads_back_to_the_same_answer(tilecast):
    Path("My Trace.csv").write_text("arrival_s,input_len,output_len\n0,500,20\n0.01,900,5\n")
    for line in f"{CHAT} --concurrency 8 --replicas 2", "simulate qwen3-8b --trace 'My Trace.csv'":
        Path("runs.csv").write_text(tilecast(f"{line} --format csv").out)
        [row] = tilecast.json("predict runs.csv")
        assert row["ttft_ms"] == pytest.approx(row["measured_ttft_ms"])


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        ("--rate 10", "Inter-token latency"),
        ("--rate 10 --plot run", "KV cache (%)"),
        ("--rate 5,10", "p99 TTFT against rate"),
        ("--rate 10 --gpu a100,h100 --plot latencies", "A100"),
    ],
)
def test_its_pictures(tilecast, flags, text):
    tilecast(f"{CHAT} {flags} -o run.svg")
    assert text in Path("run.svg").read_text()


@pytest.mark.parametrize("flags", ["-o run.png", "-o run.png --plot run", "--explain"])
def test_one_request_of_one_token_has_an_answer(tilecast, flags):
    assert "TPOT" not in tilecast(f"simulate llama-3.1-8b --rate 1 --requests 1 --output-len 1 {flags}").out


def test_a_long_run_shows_its_progress_on_a_terminal(tilecast, monkeypatch):
    totals = []
    monkeypatch.setattr(terminal, "QUIET_SECONDS", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setattr(
        terminal, "_with_bar", lambda items, total, label: totals.append((label, total)) or items
    )
    tilecast(f"{CHAT} --rate 10")
    assert ("requests", 198) in totals
