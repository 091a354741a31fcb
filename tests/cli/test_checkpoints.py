"""What answers say of a checkpoint, an engine's memory and a GPU file's gaps."""

import csv
import io
import json
from pathlib import Path

import pytest

CONFIG = {"model_type": "qwen3_moe", "num_hidden_layers": 2}
QUANTISED = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "exclude_modules": ["*self_attn*"]}


def words(text):
    return " ".join(text.split())


def test_an_answer_names_the_quantisation_and_the_engines_parts(tilecast):
    answer = words(tilecast("memory gpt-oss-20b --engine vllm").out)
    assert all(
        part in answer for part in ("MXFP4 experts, the rest bf16", "CUDA graphs", "engine's overhead")
    )


def test_a_refused_layout_is_answered_with_flags(tilecast):
    assert "it takes --tp 8 --ep 8" in words(tilecast("memory minimax-m2.5 --tp 8 --engine vllm").err)


@pytest.mark.parametrize("command", ["memory", "decode", "generate"])
def test_what_was_left_to_the_checkpoint_and_the_engine_reads_back(tilecast, command):
    Path("config.json").write_text(json.dumps(CONFIG))
    Path("hf_quant_config.json").write_text(json.dumps({"quantization": QUANTISED}))
    first = tilecast(f"{command} config.json --engine sglang,vllm --tp 1,4 --format csv").out
    Path("rows.csv").write_text(first)
    asked, again = (
        list(csv.DictReader(io.StringIO(text)))
        for text in (first, tilecast("predict rows.csv --format csv").out)
    )
    assert {(row["quantisation"], row["kv_dtype"]) for row in asked} == {
        ("NVFP4 experts, the rest bf16", "fp8")
    }
    assert [{key: row[key] for key in asked[0]} for row in again] == asked


def test_a_gpu_file_says_which_figures_it_borrowed(tilecast):
    figures = {"architecture": "ampere", "sms": 72, "clock": "1.7 GHz", "tensor_rate": "125 TFLOP/s"}
    figures |= {"hbm_capacity": "22 GiB", "hbm_bandwidth": "600 GB/s", "l2_capacity": "6 MiB"}
    Path("mine.toml").write_text("".join(f'{name} = "{value}"\n' for name, value in figures.items()))
    answer = words(tilecast("occupancy --threads 128 --gpu mine.toml").out)
    assert "smem_per_sm 164 KiB" in answer and "l2_capacity" not in answer
    assert "smem_per_sm 164" not in words(
        tilecast("occupancy --threads 128 --gpu mine.toml --set smem_per_sm=100KiB").out
    )
