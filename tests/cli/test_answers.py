"""What a person at a terminal reads."""

import re
from pathlib import Path

import pytest

DECODE = "attention --q-heads 32 --kv-heads 8 --head-dim 128"


def test_an_answer_opens_with_its_cause_and_its_remedy(tilecast):
    # Packed by KV head and not split, the grid is 8 blocks.
    words = tilecast(f"{DECODE} --kv-len 16k --impl fa2 --splits 1").words
    assert re.match(
        r"This fa2 decode .*: 8 of 132 SMs have work; \d+ splits would be [\d.]+ times faster\.", words
    )


def test_occupancy_says_what_would_hold_another_block(tilecast):
    # 3 blocks of 4 warps put 3 warps on each quarter of 16,384 registers: 170 a thread, in granules of 8.
    words = tilecast("occupancy --threads 128 --regs 200").words
    assert (
        "holds 2 blocks, 12.5% of its warps, limited by registers; with 168 registers it would hold 3."
        in words
    )


def test_a_sweep_shows_only_what_varies_and_marks_the_changes(tilecast):
    out = tilecast(f"{DECODE} --kv-len 4k --impl fa2 --batch 1,64").out
    header, _, last, constants = out.split("\n\n")[1].splitlines()
    assert header.split()[:2] == ["batch", "time"]
    assert not {"q_heads", "impl", "gpu"} & set(header.split())
    assert re.search(r"< .*splits$", last)
    assert constants.startswith("In every row:") and "impl fa2" in constants


def test_a_sweep_names_where_the_bound_moves(tilecast):
    words = tilecast("gemm --m 1,16,4k --n 16k --k 8k").words
    assert "at m 4,096 the bound moves from HBM to tensor cores" in words


def test_several_gpus_stand_side_by_side_by_operation(tilecast):
    out = tilecast("decode llama-3.1-8b --gpu a100,h100,mi300x --context 512").out
    assert re.search(r"where the time goes +A100 SXM 80 GB +H100 SXM +MI300X", out)
    assert re.search(r"\nattention( +[\d.]+ [µm]s +\d+%){3}\n", out)


def test_json_gives_the_bytes_of_one_call_of_each_operation(tilecast):
    # Gate and up are read and their product is written: 3 x 4,096 tokens x 14,336 x 2 bytes.
    (step,) = tilecast.json("prefill llama-3.1-8b --context 4096")
    operations = {operation["name"]: operation for operation in step["operations"]}
    assert operations["activation times up"]["each"]["min_bytes"] == 352_321_536


def test_answers_use_the_fields_words_and_json_keeps_its_names(tilecast):
    words = tilecast("generate llama-3.1-8b --engine vllm --price 2 --explain").words
    assert "cost per layer" in tilecast("decode qwen3-0.6b --engine vllm --explain").words
    for phrase in (
        "on H100 SXM",
        "(TTFT)",
        "(TPOT)",
        "ITL",
        "per million",
        "SwiGLU",
        "LM head",
    ):
        assert phrase in words
    assert "activation times up" not in words
    names = {operation["name"] for operation in tilecast.json("decode llama-3.1-8b")[0]["operations"]}
    assert {"head", "activation times up"} <= names


def test_a_table_too_wide_for_the_terminal_cuts_no_figure(tilecast, monkeypatch):
    line = "memory llama-3.1-8b --context 4k,128k --batch 1000,100000"
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    assert re.search(r"131,072 +100,000 ", tilecast(line).out.replace("\n", " \n"))


def test_memory_says_how_to_fit_in_flags(tilecast):
    words = tilecast("memory llama-3.1-70b").words
    assert words.startswith("llama-3.1-70b does not fit on H100 SXM")
    assert "--tp 2" in words


def test_explain_shows_each_part_of_the_working(tilecast):
    out = tilecast(f"{DECODE} --kv-len 4k --explain").out
    for heading in ("Launches", "that an SM can hold", "each resource", "From the ideal", "Doubling"):
        assert heading in out


def test_a_short_gpu_file_says_whose_efficiencies_it_borrows(tilecast):
    Path("mine.toml").write_text('base = "h100"\nsms = 100\n')
    assert "borrowed from h100-sxm" in tilecast("gemm --m 1 --n 4k --k 4k --gpu mine.toml").words


@pytest.mark.parametrize(
    "line",
    [
        f"{DECODE} --batch 1..256:x4 --kv-len 1k,128k --gpu a100,mi300x",
        f"{DECODE} --q-len 1k --causal --impl unfused --explain",
        f"{DECODE} --q-len 1k --block-m 64,4k --block-n 64",
        "decode deepseek-v3 --tp 8 --gpu h200 --engine vllm --explain",
        "prefill llama-3.1-70b --gpu a100,h100 --tp 4,8",
        "generate llama-3.1-8b --draft llama-3.2-1b --acceptance 0.7 --price 2 --users 50 --explain",
        "generate llama-3.1-8b --gpu a100,h100 --batch 1,512 --price 2 --users 50",
        "memory qwen3-32b --gpu a100,mi300x --context 4k,128k --explain",
        "compare llama-3.1-8b --tp 1 --max-tpot-ms 7 --users 100 --price 2 --explain",
        "gpus",
        "gpus mi300x",
        "models",
    ],
)
def test_piped_answers_fit_100_columns_with_no_colour(tilecast, line):
    out = tilecast(line).out
    assert max(map(len, out.splitlines())) <= 100
    assert "\x1b" not in out


@pytest.mark.parametrize(("no_color", "coloured"), [("", True), ("1", False)])
def test_no_color_is_respected(tilecast, monkeypatch, no_color, coloured):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", no_color)
    assert bool(re.search(r"\x1b\[3\dm", tilecast("decode gpt2").out)) == coloured


def test_names_stay_text(tilecast):
    Path("mine.toml").write_text('base = "h100"\nname = "[bold]x[/bold] :smile: \\u001b[2J"\n')
    for line in (
        "gemm --m 1 --n 8 --k 8 --gpu mine.toml",
        "decode gpt2 --gpu mine.toml,h100",
        "gpus mine.toml",
    ):
        out = tilecast(line).out
        assert "[bold]x[/bold] :smile:" in out
        assert "\x1b" not in out


@pytest.mark.parametrize("terminal", [True, False])
def test_a_long_sweep_shows_progress_only_on_a_terminals_standard_error(tilecast, monkeypatch, terminal):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("tilecast.cli.render.terminal.QUIET_SECONDS", -1)
    monkeypatch.setattr("sys.stderr.isatty", lambda: terminal)
    ran = tilecast("gemm --m 1..5 --n 64 --k 64 --format csv")
    assert ("predicting" in ran.err) == terminal
    assert len(ran.out.splitlines()) == 6


def test_mla_is_a_command(tilecast):
    rows = tilecast.csv("mla --q-heads 128 --kv-len 4k --q-len 1,2 --page-size 64 --impl flashinfer,flashmla")
    assert [(row["q_len"], row["impl"]) for row in rows] == [
        (q_len, impl) for q_len in "12" for impl in ("flashinfer", "flashmla")
    ]
