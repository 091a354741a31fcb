import pytest

import tilecast as api

DECODE = "attention --q-heads 32 --kv-heads 8 --head-dim 128"


def test_a_command_gives_what_its_python_call_gives(tilecast):
    [row] = tilecast.json(f"{DECODE} --kv-len 4k --batch 8 --gpu a100")
    estimate = api.attention(gpu="a100", batch=8, q_heads=32, kv_heads=8, head_dim=128, kv_len=4096)
    assert (row["time_us"], row["bound"], row["blocks"]) == (
        estimate.time_us,
        estimate.bound,
        estimate.main.blocks,
    )
    assert row["flops"] == 4 * 8 * 32 * 4096 * 128
    assert row["low_us"] <= row["time_us"] <= row["high_us"]


def test_a_record_has_the_defaults_as_they_were_settled(tilecast):
    [row] = tilecast.json(
        "attention --q-heads 16 --head-dim 64 --kv-len 1k --phase prefill --impl fa2 --gpu mi300x"
    )
    settled = {"gpu": "mi300x", "batch": 1, "kv_heads": 16, "q_len": 1024, "kv_dtype": "bf16", "impl": "ck"}
    assert {key: row[key] for key in settled} == settled


def test_the_product_follows_the_order_of_flags_and_values(tilecast):
    rows = tilecast.json(f"{DECODE} --kv-len 2k,1k --gpu h100,a100 --batch 1..2")
    expected = [
        (n, gpu, batch) for n in (2048, 1024) for gpu in ("h100-sxm", "a100-sxm-80gb") for batch in (1, 2)
    ]
    assert [(row["kv_len"], row["gpu"], row["batch"]) for row in rows] == expected


@pytest.mark.parametrize(
    "line",
    [
        f"{DECODE} --kv-len 1k",
        "gemm --m 8 --n 4k --k 4k",
        "occupancy --threads 128",
        "decode llama-3.2-1b",
        "prefill llama-3.2-1b",
        "memory llama-3.2-1b",
        "generate llama-3.2-1b",
        "compare llama-3.2-1b --gpu h100 --tp 1 --batch 8",
        "gpus h100",
        "models gpt2",
    ],
)
def test_json_is_the_csv_plus_nested_detail(tilecast, line):
    [row], [cells] = tilecast.json(line), tilecast.csv(line)
    assert [key for key, value in row.items() if not isinstance(value, dict | list)] == list(cells)


def test_sort_and_top(tilecast):
    def lengths(ranking):
        return [row["kv_len"] for row in tilecast.json(f"{DECODE} --batch 32 --kv-len 4k,16k,1k {ranking}")]

    assert lengths("--sort time_us") == [1024, 4096, 16384]
    assert lengths("--sort -time --top 2") == [16384, 4096]
    assert lengths("--top 1") == [1024]


def test_top_alone_keeps_the_highest_throughput(tilecast):
    assert [row["batch"] for row in tilecast.json("generate llama-3.2-1b --batch 1,16,4 --top 1")] == [16]


def test_what_does_not_fit_or_misses_a_target_sorts_last(tilecast):
    rows = tilecast.json("generate llama-3.1-8b --batch 4096,1,64 --price 2 --sort cost_per_mtok")
    assert [(row["batch"], row["fits"]) for row in rows] == [(64, True), (1, True), (4096, False)]
    assert rows[2]["cost_per_mtok"] < rows[0]["cost_per_mtok"]
    line = "compare llama-3.1-8b --gpu a100,h100 --tp 1 --batch 1 --max-tpot-ms 9 --price a100=0.1,h100=9"
    assert tilecast.json(f"{line} --sort cost_per_mtok --top 1")[0]["gpu"] == "h100-sxm"


def test_set_takes_values_factors_and_ranges(tilecast):
    rows = tilecast.json("gemm --m 1 --n 16k --k 16k --set hbm_bandwidth=1x..2x,sms=64")
    assert [(row["hbm_bandwidth"], row["sms"]) for row in rows] == [(3.35e12, 64), (6.7e12, 64)]
    assert rows[0]["ideal_us"] == pytest.approx(2 * rows[1]["ideal_us"])
    assert {row["evidence"] for row in rows} == {"extrapolated"}


def test_auto_stands_for_the_default(tilecast):
    [default] = tilecast.json(f"{DECODE} --kv-len 8k")
    assert tilecast.json(f"{DECODE} --kv-len 8k --splits auto,1")[0] == default
    assert "< default splits" in tilecast(f"{DECODE} --kv-len 8k --splits auto,1").out


def test_kv_lens_is_one_batch(tilecast):
    [row] = tilecast.json(f"{DECODE} --kv-lens 31x512,1x64k")
    assert (row["batch"], row["kv_lens"]) == (32, "31x512,1x65536")
    assert row["flops"] == 4 * 32 * 128 * (31 * 512 + 65536)


def test_a_tile_that_cannot_launch_is_an_answer_and_ranks_last(tilecast):
    rows = tilecast.json(f"{DECODE} --q-len 1k --block-m 64 --block-n 1024,64 --stages 2 --sort time_us")
    assert [row["block_n"] for row in rows] == [64, 1024]
    assert rows[1]["time_us"] is None
    assert "shared memory" in rows[1]["reason"]
    assert rows[0].keys() >= rows[1].keys()


def test_a_model_that_does_not_fit_still_has_times(tilecast):
    [row] = tilecast.json("generate llama-3.1-70b --gpu a100")
    assert row["fits"] is False
    assert row["tpot_ms"] > 0


def test_keep_going_marks_the_points_that_have_no_answer(tilecast):
    rows = tilecast.json(f"{DECODE} --kv-len 1k --impl fa3 --gpu h100,mi300x --keep-going")
    assert [row["time_us"] is None for row in rows] == [False, True]
    assert "does not run on mi300x" in rows[1]["error"]


def test_a_warning_goes_to_standard_error_once(tilecast):
    ran = tilecast("decode llama-2-7b --context 8k --batch 1,2 --format csv")
    assert ran.err.count("past llama-2-7b's limit") == 1
    assert "limit" not in ran.out


def test_a_number_with_a_thousands_comma_draws_a_warning(tilecast):
    assert "write 32768" in tilecast(f"{DECODE} --kv-len 32,768").err
    assert not tilecast(f"{DECODE} --kv-len 32,128").err


def test_each_gpu_gets_its_own_price(tilecast):
    rows = tilecast.json("generate llama-3.2-1b --gpu a100,h100,h200 --price h100=3,a100=1.5")
    assert [row["price"] for row in rows] == [1.5, 3, None]
    assert rows[1]["cost_per_mtok"] == pytest.approx(3 / 3600 / rows[1]["tokens_per_s"] * 1e6)


def test_compare_ranks_by_cost_once_there_are_prices(tilecast):
    def ranking(prices):
        line = f"compare llama-3.2-1b --gpu a100,h100 --tp 1 --batch 8 --price {prices}"
        return [(row["rank"], row["gpu"]) for row in tilecast.json(line)]

    assert ranking("2") == [(1, "h100-sxm"), (2, "a100-sxm-80gb")]
    assert ranking("a100=1,h100=20") == [(1, "a100-sxm-80gb"), (2, "h100-sxm")]


def test_explain_adds_the_working_to_json(tilecast):
    [row] = tilecast.json("decode llama-3.2-1b --explain")
    assert sum(row["working"]["gap_us"].values()) == pytest.approx(row["time_us"])
    assert 1 < row["working"]["speedup_if_doubled"]["hbm_bandwidth"] < 2


def test_simulate_agrees_with_the_closed_form_on_an_even_launch(tilecast):
    line = f"{DECODE} --batch 64 --kv-len 2k --impl fa2 --simulate"
    [row] = tilecast.json(line)
    assert row["simulated_us"] == pytest.approx(row["time_us"], rel=0.1)
    assert row["simulated_hbm_read_bytes"] == pytest.approx(64 * 2048 * 8 * 2 * 128 * 2, rel=0.02)
    assert "Block by block" in tilecast(line).out


def test_gpus_shows_every_figure_that_set_takes(tilecast):
    [row] = tilecast.json("gpus h100 --set l2_capacity=100MiB")
    assert (row["sms"], row["l2_capacity"]) == (132, 100 * 2**20)
    assert [row["gpu"] for row in tilecast.json("gpus")] == list(api.gpu_names())
    assert "datasheet" in tilecast("gpus h100").out
