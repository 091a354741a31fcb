"""Any command's CSV reads back through `predict` to the same answer."""

import csv
import io
import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, assume, example, given, settings
from hypothesis import strategies as st

from tilecast.explain.results import RESULTS
from tilecast.hw_profiles.engine import ENGINE_FOLDER

CONFIG = {
    "model_type": "llama",
    "hidden_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "intermediate_size": 4096,
    "vocab_size": 1000,
    "quantization_config": {"quant_method": "awq", "bits": 4},
}
OF_THE_RANKING = {"rank", "too_close", "meets_targets", "break_even_price"}


@pytest.fixture(autouse=True)
def files(tilecast):
    Path("my <gpu>.toml").write_text('base = "h100"\nname = "=mine"\nsms = 100\n')
    np.save("Mask 1.npy", [[True, False, True, False]])
    Path("Tiny 100%").mkdir()
    Path("Tiny 100%/config.json").write_text(json.dumps(CONFIG))
    Path("Engine.toml").write_text((ENGINE_FOLDER / "sglang.toml").read_text())


def one(*texts):
    return st.sampled_from(texts)


def some(**flags):
    """Each flag with one of its values, or more often left out."""
    each = [
        one("", "", *(f"--{name.replace('_', '-')} {value}" for value in shlex.split(values, posix=False)))
        for name, values in flags.items()
    ]
    return line(*each)


def line(*parts):
    return st.tuples(*parts).map(lambda words: " ".join(filter(None, words)))


GPU = some(gpu="a100 mi300x 'my <gpu>.toml'", set="sms=64 hbm_bandwidth=2x,l2_capacity=10MiB")
ENGINE = some(engine="vllm Engine.toml none")
ATTENTION = line(
    one("attention --q-heads 32 --head-dim 128", "attention --q-heads 8 --kv-heads 2 --head-dim 64 --causal"),
    one(
        "--kv-len 4k",
        "--kv-len 300 --batch 7 --window 128",
        "--q-len 512",
        "--kv-lens 31x512,1x8k",
        "--kv-lens 1x16,1x2k --phase prefill",
        "--q-lens 3x1,1x256 --kv-lens 3x1k,1x512",
        "--kv-len 1k --phase backward",
    ),
    one(
        "",
        "--regs 96",
        "--smem-bytes 40KiB",
        "--block-mask 'Mask 1.npy'",
        "--shared-prefix 128",
        "--block-m 64 --block-n 32,4k --stages 2",
        "--splits 200",
        "--split-policy best",
        "--impl fa2",
        "--simulate",
    ),
    ENGINE,
)
KERNELS = st.one_of(
    line(
        one("gemm --m 1,300 --n 4k --k 1k"),
        some(dtype="fp8", weight_dtype="int4", impl="cutlass", cache="warm"),
        ENGINE,
    ),
    line(one("gemm --m 1,300 --n 4k --k 1k --dtype fp8"), some(scales="channel block"), ENGINE),
    line(one("occupancy --threads 128,2k"), some(regs="200", smem_bytes="64KiB")),
)
MODEL = line(
    one("gpt-oss-20b", "deepseek-v2-lite", "GPT2", "'Tiny 100%'", "'Tiny 100%/config.json'"),
    some(dtype="fp16", weight_dtype="bf16 fp8", kv_dtype="fp8", memory_fraction="0.8"),
    ENGINE,
)
STEPS = line(
    one("decode", "prefill", "memory"),
    MODEL,
    some(batch="3", context="1000", tp="2", impl="fa2", weight_bytes="3GiB"),
)
SERVING = line(
    one(
        "",
        "--draft 0.1 --acceptance 0.7",
        "--acceptance 0.5 --draft-len 2",
        "--draft 'Tiny 100%' --acceptance 0.8",
    ),
    some(input_len="300", mode="static serving", chunk_size="256", price="2.5 a100=1.5,h100=3", users="20"),
)
REQUESTS = line(one("generate", "generate --batch 8"), MODEL, SERVING)
COMPARISONS = line(
    one("compare --tp 2 --users 4", "compare --batch 8 --tp 1 --max-tpot-ms 5"), MODEL, SERVING
)


def read_back(tilecast, text):
    Path("t.csv").write_text(text, encoding="utf-8")
    return tilecast("predict t.csv --format csv").out


def answers(text):
    rows = csv.DictReader(io.StringIO(text))
    ranked = (
        OF_THE_RANKING | {"reason"} if "rank" in rows.fieldnames or "ttft_ms" in rows.fieldnames else set()
    )
    return [{key: row[key] for key in row if key in RESULTS.keys() - ranked - {"error_pct"}} for row in rows]


@settings(
    derandomize=True, database=None, deadline=None, max_examples=100, suppress_health_check=list(HealthCheck)
)
@given(line(st.one_of(ATTENTION, KERNELS, STEPS, REQUESTS, COMPARISONS), GPU))
@example("decode gpt-oss-120b")
@example("generate deepseek-v2-lite --draft 0.1 --acceptance 0.7")
def test_any_commands_csv_reads_back_to_the_same_answer(tilecast, command):
    asked = tilecast.run(f"{command} --format csv")
    assume(asked.status == 0)
    once = read_back(tilecast, asked.out)
    assert answers(once) == answers(asked.out) == answers(read_back(tilecast, once)) != []


def test_a_cell_that_was_edited_is_read_as_it_stands(tilecast):
    [row] = tilecast.csv("decode gpt-oss-20b")
    with Path("t.csv").open("w", newline="") as file:
        csv.writer(file).writerows([row, (row | {"gpu": "mi300x", "kv_dtype": "fp8"}).values()])
    [edited], [asked] = (
        tilecast.json("predict t.csv"),
        tilecast.json("decode gpt-oss-20b --gpu mi300x --kv-dtype fp8"),
    )
    assert (edited["time_us"], edited["impl"]) == (asked["time_us"], asked["impl"])


def test_a_spreadsheet_may_respell_the_settled_cells(tilecast):
    [row] = tilecast.csv("attention --q-heads 8 --head-dim 64 --kv-lens 1x16,1x2k --phase prefill")
    respelt = row | {"batch": "2,0", "kv_len": "2.048", "q_len": "2048,00", "impl": row["impl"].upper()}
    with Path("t.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([row, respelt.values()])
    assert tilecast.json("predict t.csv")[0]["time_us"] == float(row["time_us"])


def test_the_column_may_be_retitled_but_not_garbled(tilecast):
    text = tilecast("decode gpt-oss-20b --format csv").out
    assert answers(read_back(tilecast, text.replace("settled_inputs", "Settled Inputs"))) == answers(text)
    Path("t.csv").write_text(text.replace("weight_dtype=", "**weight_dtype="))
    assert "column settled_inputs: '**weight_dtype' is no input" in tilecast.refusal("predict t.csv")
