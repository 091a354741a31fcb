from pathlib import Path

import pytest

TABLE = """\
gpu,note,batch,q_heads,kv_heads,head_dim,kv_len,splits,regs,time_us
h100,first,4,32,8,128,4096,,246,50
a100,=1+1,1,32,,128,1024,2,,
"""


def saved(text):
    Path("t.csv").write_text(text, encoding="utf-8")
    return "predict t.csv"


def test_rows_keep_their_order_columns_and_measurements(tilecast):
    first, second = tilecast.json(saved(TABLE))
    assert list(first)[:10] == [*TABLE.split(",")[:8], "measured_regs", "measured_time_us"]
    assert (first["note"], first["measured_regs"], first["measured_time_us"]) == ("first", 246, 50)
    assert first["error_pct"] == pytest.approx(100 * (first["time_us"] / 50 - 1))
    assert (second["gpu"], second["splits"], second["error_pct"]) == ("a100-sxm-80gb", 2, None)


def test_a_row_gives_what_its_command_gives(tilecast):
    [asked] = tilecast.json("attention --batch 4 --q-heads 32 --kv-heads 8 --head-dim 128 --kv-len 4096")
    row = tilecast.json(saved(TABLE))[0]
    assert (row["time_us"], row["splits"], row["impl"]) == (asked["time_us"], asked["splits"], asked["impl"])


def test_the_summary_goes_to_standard_error(tilecast):
    error_pct = tilecast.json(saved(TABLE))[0]["error_pct"]
    summary = f"time_us on 1 measured row: mean absolute error {abs(error_pct):.1f}%"
    assert tilecast("predict t.csv --format csv").err.startswith(summary)


def test_text_cannot_become_a_formula(tilecast):
    assert tilecast.csv(saved(TABLE))[1]["note"] == "'=1+1"
    assert tilecast.json("predict t.csv")[1]["note"] == "=1+1"


@pytest.mark.parametrize(
    ("table", "key"),
    [
        ("q_heads,latent_dim,rope_dim,kv_len\n16,512,64,4096", "l2_bytes"),
        ("tokens,hidden,inter,experts,topk,tp,routing\n64,2048,768,128,8,1,balanced", "time_us"),
        ("op,gpus,bytes\nallreduce,8,1MiB", "time_us"),
        ("model,input_len,output_len,mode,engine\nLlama-2-7B,128,16,serving,vllm-0.9.1", "tpot_ms"),
        ("model,phase,context,m\ngpt2,prefill,512,ignored", "tokens_per_s"),
        ("m,n,k,threads\n1,4096,4096,384", "measured_threads"),
        ("threads,regs,smem_bytes\n128,64,0", "blocks_per_sm"),
    ],
)
def test_each_kind_of_table(tilecast, table, key):
    [row] = tilecast.json(f"{saved(table)} --gpu h100")
    assert row[key] > 0
    assert "h100-sxm" in tilecast("predict t.csv --gpu h100").out


def test_gpu_fills_in_only_where_a_row_has_none(tilecast):
    rows = tilecast.json(saved("gpu,m,n,k\nmi300x,1,8,8\n,2,8,8\n") + " --gpu a100,h100")
    assert [(row["gpu"], row["m"]) for row in rows] == [("mi300x", 1), ("a100-sxm-80gb", 2), ("h100-sxm", 2)]
    assert "line 3, column gpu" in tilecast.refusal("predict t.csv")
    assert "give --gpu" in tilecast.refusal(saved("m,n,k\n1,8,8\n"))


def test_overrides_come_from_a_column_and_from_the_flag(tilecast):
    [row] = tilecast.json(saved("m,n,k,set\n1,8,8,sms=64\n") + " --gpu h100 --set clock=2x")
    assert set(row["set"].split()) == {"sms=64", "clock=2x"}


def test_its_own_output_keeps_the_measurement(tilecast):
    again = saved(tilecast(f"{saved(TABLE)} --format csv").out)
    assert tilecast.json(again)[0]["measured_time_us"] == 50


def test_a_bad_row_is_named_or_marked(tilecast):
    line = saved(
        "A title\ngpu,q_heads,KV Heads,head_dim,kv_len\nh100,8,8,64,9\n\nh100,8,x,64,9\nh100,8,3,64,9\n"
    )
    assert "t.csv, line 5, column KV Heads: 'x' is not a whole number" in tilecast.refusal(
        f"{line} --format json"
    )
    good, unreadable, impossible = tilecast.json(f"{line} --keep-going")
    assert good["time_us"] > 0 and good["error"] is None
    assert (unreadable["time_us"], unreadable["kv_heads"]) == (None, "x")
    assert impossible["error"] == "line 6, column q_heads: q_heads (8) must be a multiple of kv_heads (3)"
    assert "line 6, column q_heads" in tilecast(f"{line} --keep-going").out


@pytest.mark.parametrize("format", ["table", "csv", "json"])
def test_the_columns_that_were_not_used_are_named(tilecast, format):
    line = saved("gpu,q_heads,kv_groups,head_dim,kv_len,batch,batch_size\nh100,8,2,64,9,1,2\n")
    assert (
        "not used in a table of attention: kv_groups, batch_size\n"
        in tilecast(f"{line} --format {format}").err
    )


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            "batch_size,q_heads,num_kv_heads,head_dim,kv_len,is_causal,sliding_window,time_ms\n"
            "64,32,8,128,8192,True,512,0.5",
            "batch,q_heads,kv_heads,head_dim,kv_len,causal,window,time_us\n64,32,8,128,8192,1,512,500",
        ),
        (
            "model,input_len,Tensor Parallel Size,max_concurrency,ttft_s\ngpt2,128,2,16,0.25",
            "model,input_len,tp,batch,ttft_ms\ngpt2,128,2,16,250",
        ),
    ],
)
def test_other_tools_names_for_columns(tilecast, theirs, ours):
    assert tilecast(f"{saved(theirs)} --gpu h100 --format csv") == tilecast(
        f"{saved(ours)} --gpu h100 --format csv"
    )


def test_given_regs_is_the_input_and_regs_the_result(tilecast):
    [row] = tilecast.json(saved("q_heads,head_dim,q_len,given_regs,regs\n8,64,512,96,200") + " --gpu h100")
    assert (row["given_regs"], row["regs"], row["measured_regs"]) == (96, 96, 200)


def test_a_table_with_no_rows(tilecast):
    assert tilecast.json(saved("gpu,m,n,k\n")) == []
    assert tilecast("predict t.csv --format csv").out.startswith("gpu,m,n,k,impl,time_us")


def test_every_occupancy_case(tilecast, shared):
    rows = tilecast.json(f"predict {shared / 'facts' / 'occupancy_cases.csv'}")
    assert len(rows) > 300
    for row in rows:
        assert (row["blocks_per_sm"], row["limiter"]) == (
            row["measured_blocks_per_sm"],
            row["measured_limiter"],
        )
