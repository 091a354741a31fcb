"""Memory as each engine accounts for it, and the layouts that it refuses."""

import runpy
from pathlib import Path

import pytest

from tilecast import compare, generate, memory
from tilecast.hw_profiles.engine import builtin_engine

MIB, GIB = 2**20, 2**30
BLOCK_FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
MOE = {"model_type": "qwen3_moe", "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 128}


@pytest.mark.parametrize(
    ("model", "logged_gib"),
    [
        ("llama-3.1-8b", 56.51),
        ("qwen3-30b-a3b", 12.41),
        ("llama-2-7b-awq", 68.13),
        ("qwen3-32b-fp8", 39.0),
        ("deepseek-v2-lite", 42.2),
    ],
)
def test_the_space_that_vllm_logged_on_an_h100(model, logged_gib):
    assert memory(model, gpu="h100", engine="vllm").kv_space_bytes / GIB == pytest.approx(logged_gib, abs=0.2)


def test_the_constants_are_those_that_the_logs_give(shared):
    script = runpy.run_path(str(Path(__file__).parents[3] / "scripts/refit_memory.py"))
    logs = (shared / "measurements" / name / "startup.csv" for name in ("vllm", "public/serving"))
    startups, vllm = script["read_startups"](*logs), builtin_engine("vllm")
    for name, size in script["fit"](startups).items():
        assert getattr(vllm.memory, name) == pytest.approx(size, abs=MIB)
    errors = [abs(startup.error_gib(vllm)) for startup in startups]
    assert len(errors) == 29 and sum(errors) / len(errors) < 1 and max(errors) < 2


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("model", ["gemma-3-27b", "gpt-oss-20b", "qwen3.5-27b", "deepseek-v4-flash"])
def test_the_parts_add_up_and_the_largest_batch_and_context_just_fit(model, engine):
    def held(batch, context):
        return memory(model, gpu="b200", tp=2, engine=engine, batch=batch, context=context)

    answer = held(10, 20_000)
    parts = ("reserve", "weight", "vision", "overhead", "graph", "activation", "state", "kv_space")
    assert sum(getattr(answer, f"{part}_bytes") for part in parts) == answer.capacity_bytes
    assert held(answer.max_batch, 20_000).fits and not held(answer.max_batch + 1, 20_000).fits
    assert held(10, answer.max_context).fits and not held(10, answer.max_context + 1).fits


def test_vllms_activations_are_its_samplers_and_its_experts_workspace():
    logits = 1024 * 151_936 * (2 + 3 * 4) + 2 * 8192 * 2048 * 2
    workspace = 8192 * 8 * (2048 + 2048) * 2
    assert memory("qwen3-30b-a3b", gpu="h100", engine="vllm").activation_bytes == logits + workspace


def test_vllm_counts_graphs_only_with_its_first_runner_on_cuda():
    cases = ("qwen2.5-7b", "h100"), ("qwen2.5-7b", "mi300x"), ("llama-3.1-8b", "h100")
    assert [memory(model, gpu=gpu, engine="vllm").graph_bytes > 0 for model, gpu in cases] == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize(
    ("gpu", "options", "fraction"),
    [
        ("h100", {"engine": "vllm"}, 0.92),
        ("h100", {"engine": "sglang"}, 0.83),  # less 512 + 1.5 x 8,192 + 128 + 2 x 256 + 8 x 58 MiB
        ("h100", {"engine": "sglang", "tp": 8}, 0.812),
        ("mi300x", {"engine": "sglang"}, 0.734),  # 0.864, times 0.85 for AITER
        ("mi300x", {"engine": "sglang", "memory_fraction": 0.8}, 0.8),
        ("h100", {}, 0.9),
    ],
)
def test_the_default_fraction(gpu, options, fraction):
    assert memory("llama-3.1-70b", gpu=gpu, **options).deployment.memory_fraction == fraction


@pytest.mark.parametrize(
    ("model", "options", "token_bytes"),
    [
        ("deepseek-v3.2", {"engine": "vllm", "kv_dtype": "fp8"}, 48_068),  # 61 x (656 + 132)
        ("deepseek-v3.2", {"engine": "vllm"}, 78_324),  # 61 x (1,152 + 132)
        ("deepseek-v3.2", {"kv_dtype": "fp8"}, 42_944),
        ("deepseek-v3", {"engine": "vllm", "kv_dtype": "fp8"}, 35_136),
        ("glm-5.2-fp8", {}, 95_232),
        ("gemma-3-27b", {"engine": "sglang"}, 507_904),  # all 62 layers, whole
        ("gemma-3-27b", {"engine": "vllm"}, 8192 * (10 + 60 / 32)),  # 52 window layers are 6 groups of 10
        ("gpt-oss-120b", {"engine": "sglang"}, 18 * 2048 * 1.8),
        ("mistral-7b", {"engine": "sglang"}, 131_072),
    ],
)
def test_an_engines_records_and_pools(model, options, token_bytes):
    answer = memory(model, gpu="h100", context=32768, **options)
    assert answer.kv_bytes_per_token == pytest.approx(token_bytes, abs=0.01)


def test_vllms_window_layers_also_hold_one_step_of_a_prompt():
    answer = memory("mistral-7b", gpu="h100", engine="vllm", batch=3, context=32768)
    assert answer.kv_bytes == 131_072 * (3 * 4096 + 8192)


def test_recurrent_state_has_the_engines_type_and_pool():
    values, taps = 32 * 128 * 128, 3 * 8192 * 2
    assert memory("qwen3-next-80b-a3b", gpu="b200", engine="vllm").state_bytes == 36 * (2 * values + taps)
    assert memory("qwen3.5-35b-a3b", gpu="b200", engine="vllm").state_bytes == 30 * (4 * values + taps)
    pooled = memory("qwen3.5-35b-a3b", gpu="b200", engine="sglang", context=16)
    assert pooled.state_bytes == pytest.approx(0.9 * pooled.kv_space_bytes)
    assert pooled.max_batch == pooled.state_bytes // (5 * 30 * (4 * values + taps))


def test_gpt_oss_120b_on_one_h100_needs_a_shorter_limit():
    assert not memory("gpt-oss-120b", gpu="h100", engine="vllm", context=131_072).fits
    short = memory("gpt-oss-120b", gpu="h100", engine="vllm")
    assert short.fits and "lower that limit from the model's 131,072" in short.notes[-1]


def test_sglang_needs_room_outside_its_fraction():
    assert (
        "outside `memory_fraction`"
        in memory("qwen3-32b", gpu="h100", engine="sglang", memory_fraction=0.99).warnings[0]
    )


def test_a_measured_size_holds_what_the_engine_loads_but_not_the_draft():
    assert memory("gemma-3-27b", gpu="h100", engine="vllm", weight_bytes=51 * GIB).vision_bytes == 0
    run = generate(
        "llama-3.1-70b", gpu="h100", tp=2, draft="llama-3.1-8b", acceptance=0.7, weight_bytes=65 * GIB
    )
    assert run.memory.weight_bytes == 65 * GIB + memory("llama-3.1-8b", gpu="h100", tp=2).weight_bytes
    assert not run.fits


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        (
            MOE | BLOCK_FP8,
            {"tp": 2},
            "routed experts (128 / 2) is no multiple of the 128 values that share a scale; "
            "it takes `tp` 2 `ep` 2",
        ),
        (
            {"intermediate_size": 384, "quantization_config": {"quant_method": "awq"}},
            {"tp": 2},
            "down projection (384 / 2) is no multiple of the 128 values that share a scale; it takes `pp` 2",
        ),
        (MOE, {"tp": 4, "ep": 2}, "never by both; it takes `tp` 4 `ep` 4"),
        (MOE, {"tp": 4, "ep": 4, "engine": "sglang"}, "EP 4 does not divide the 6 experts; it takes `tp` 4"),
    ],
)
def test_a_refused_layout_names_one_that_is_taken(model_with, changes, options, message):
    model = model_with(max_position_embeddings=4096, **changes)
    [warning] = memory(model, gpu="h100", **{"engine": "vllm"} | options).warnings
    assert warning.endswith(message)
    assert memory(model, gpu="h100", **options | {"engine": None}).warnings == ()


def test_compare_picks_no_refused_layout_unless_it_is_given(model_with):
    model = model_with(**MOE, **BLOCK_FP8)
    [choice] = compare(model, gpu="h100", tp=2, batch=8).choices
    assert {run.deployment.ep for run in choice.candidates} == {2}
    assert "refuses this layout" in compare(model, gpu="h100", tp=2, ep=1, batch=8).warnings[0]
