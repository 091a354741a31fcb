"""What answers say of a checkpoint, an engine's memory and a GPU file's gaps."""

import json
from pathlib import Path

import pytest

CONFIG = {"model_type": "qwen3_moe", "num_hidden_layers": 2}
QUANTISED = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "exclude_modules": ["*self_attn*"]}


def test_an_answer_names_the_quantisation_and_the_engines_parts(tilecast):
    answer = tilecast("memory gpt-oss-20b --engine vllm").words
    assert all(
        part in answer for part in ("MXFP4 experts, the rest bf16", "CUDA graphs", "engine's overhead")
    )


def test_a_refused_layout_is_answered_with_flags(tilecast):
    assert "it takes --tp 8 --ep 8" in tilecast("memory minimax-m2.5 --tp 8 --engine vllm").err


@pytest.mark.parametrize(
    ("command", "result"), [("memory", "kv_space_bytes"), ("decode", "time_us"), ("generate", "tpot_ms")]
)
def test_what_was_left_to_the_checkpoint_and_the_engine_reads_back(tilecast, command, result):
    Path("config.json").write_text(json.dumps(CONFIG))
    Path("hf_quant_config.json").write_text(json.dumps({"quantization": QUANTISED}))
    line = f"{command} config.json --engine sglang,vllm --tp 1,4"
    Path("rows.csv").write_text(tilecast(f"{line} --format csv").out)
    keys = (result, "quantisation", "kv_dtype", "memory_fraction")
    asked, again = (
        [[row[key] for key in keys] for row in tilecast.csv(one)] for one in (line, "predict rows.csv")
    )
    assert again == asked
    assert asked[0][1:] == ["NVFP4 experts, the rest bf16", "fp8", "0.83"]


def test_a_gpu_file_says_which_figures_it_borrowed(tilecast):
    figures = {"architecture": "ampere", "sms": 72, "clock": "1.7 GHz", "tensor_rate": "125 TFLOP/s"}
    figures |= {"hbm_capacity": "22 GiB", "hbm_bandwidth": "600 GB/s", "l2_capacity": "6 MiB"}
    Path("mine.toml").write_text("".join(f'{name} = "{value}"\n' for name, value in figures.items()))
    answer = tilecast("occupancy --threads 128 --gpu mine.toml").words
    assert "smem_per_sm 164 KiB" in answer and "l2_capacity" not in answer
    assert (
        "smem_per_sm 164"
        not in tilecast("occupancy --threads 128 --gpu mine.toml --set smem_per_sm=100KiB").words
    )
