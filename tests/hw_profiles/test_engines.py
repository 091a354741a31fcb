import re
from pathlib import Path
from typing import get_args

import pytest

import tilecast
from tilecast import InputError, decode, load_gpu
from tilecast.hw_profiles.architectures import ARCHITECTURES, Capability
from tilecast.hw_profiles.engine import ENGINE_FOLDER, ENGINES, load_engine

STEP = {"model": "llama-3.1-8b", "gpu": "h100", "batch": 8}
CALL = {"gpu": "h100", "q_heads": 32, "kv_heads": 8, "head_dim": 128, "kv_len": 4096}


@pytest.fixture
def edited(tmp_path):
    def write(pattern="", replacement="", name="vllm"):
        text = (ENGINE_FOLDER / f"{name}.toml").read_text()
        assert re.search(pattern, text)
        (path := tmp_path / "My Engine.toml").write_text(re.sub(pattern, replacement, text))
        return str(path)

    return write


@pytest.fixture
def gpu_file(tmp_path):
    def write(tables):
        (path := tmp_path / "mine.toml").write_text(f'base = "h100"\n{tables}')
        return load_gpu(path)

    return write


@pytest.mark.parametrize("name", ENGINES)
def test_a_copy_of_an_engines_file_answers_as_the_engine_does(edited, name):
    copied, built_in = decode(**STEP, engine=edited(name=name)), decode(**STEP, engine=name)
    assert (copied.time_us, copied.high_us) == (built_in.time_us, built_in.high_us)


def test_host_costs_are_paid_per_layer_and_per_sequence(edited):
    def step_us(layer_us, sequence_us):
        costs = f"layer_us = {layer_us}\nsequence_us = {sequence_us}\n"
        return decode(**STEP, engine=edited(r"layer_us.*\nsequence_us.*\n", costs)).time_us

    assert step_us(10, 100) - step_us(0, 0) == pytest.approx(32 * 10 + 8 * 100)


def test_host_time_launches_no_kernel_and_changed_costs_claim_no_evidence(edited):
    for engine, evidence in (("vllm", "published"), (edited("layer_us.*", "layer_us = 5"), "extrapolated")):
        host = decode(**STEP, engine=engine).operations[-1].estimate
        assert (host.launches, host.host_us, host.evidence) == ((), host.time_us, evidence)
        assert host.main.blocks == 1  # released programs read this of every operation


def test_a_files_backends_pages_and_budgets_apply(edited):
    assert (
        tilecast.attention(**CALL, engine=edited(r"backends = \[", 'backends = [{impl = "fa2"},')).impl
        == "fa2"
    )
    prompt = CALL | {"q_len": 4096, "causal": True}
    paged = tilecast.attention(**prompt, engine=edited(r"page_size = \d+", "page_size = 128")).time_us
    assert paged == tilecast.attention(**prompt, engine="vllm", page_size=128).time_us
    assert paged != tilecast.attention(**prompt, engine="vllm").time_us
    few = tilecast.compare(
        "llama-3.1-8b", gpu="h100", tp=1, engine=edited("max_seqs = 1024", "max_seqs = 12")
    )
    assert few.choices[0].best.batch == 12


@pytest.mark.parametrize(
    ("gpu", "vllm", "sglang"),
    [
        ("a100", (2048, 256), 8192),
        ("l40s", (2048, 256), 4096),
        ("h200", (8192, 1024), 8192),
        ("mi300x", (8192, 1024), 16384),
    ],
)
def test_budgets_are_the_engines_defaults(gpu, vllm, sglang):
    budget = load_engine("vLLM-0.24").budget(load_gpu(gpu))
    assert (budget.chunk_size, budget.max_seqs) == vllm
    assert load_engine("sglang").budget(load_gpu(gpu)).chunk_size == sglang


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        ("page_size", "pagesize", "did you mean page_size"),
        (r"page_size = \d+", "page_size = 0", "attention.page_size: must be positive"),
        ("hopper = ", "hoper = ", "did you mean hopper"),
        ("layer_us.*", "layer_us = -1", "host.layer_us"),
        ("\nlayer_us.*", "", "host.layer_us: Field required"),
        (r"\{ chunk_size.*", "", "the last one must have no condition"),
        ('"fa3-vllm"', '"gemm"', "unknown build"),
        ("format_version = 1", "format_version = 3", "upgrade it"),
        (r"backends = \[", 'backends = [{impl = "fa9"},', "unknown `impl` 'fa9'"),
    ],
)
def test_a_faulty_engine_file_is_refused(edited, pattern, replacement, message):
    with pytest.raises(InputError, match=message):
        tilecast.attention(**CALL, engine=edited(pattern, replacement))


@pytest.mark.parametrize(("family", "times"), [("step-layer", 32), ("step-sequence", 8)])
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_the_first_releases_host_families_still_add_to_a_step(gpu_file, family, times, engine):
    def step_us(constants):
        return decode(**STEP | {"gpu": gpu_file(f"[kernels.{family}]\n{constants}")}, engine=engine).time_us

    assert step_us("setup_us = 40") - step_us("setup_us = 0") == pytest.approx(40 * times)
    assert step_us("block_latency_us = 3") - step_us("") == pytest.approx(3 * times)
    assert step_us("") == decode(**STEP, engine=engine).time_us


def test_a_replay_family_becomes_its_engines_graph_launch(gpu_file):
    assert gpu_file("[kernels.vllm-replay]\nsetup_us = 9") == gpu_file("[host.vllm]\ngraph_launch_us = 9")


def test_architectures_have_known_capabilities_and_no_python_names_one():
    assert {name for one in ARCHITECTURES.values() for name in one.capabilities} == set(get_args(Capability))
    quoted = re.compile("|".join(f'"{name}"' for name in ARCHITECTURES))
    assert [
        path for path in Path(tilecast.__file__).parent.rglob("*.py") if quoted.search(path.read_text())
    ] == []


@pytest.mark.parametrize("model", ["deepseek-v3", "deepseek-v3.2", "deepseek-v4-flash"])
def test_an_unknown_impl_is_refused_for_mla_models_too(model):
    with pytest.raises(InputError, match="unknown `impl`"):
        decode(model, gpu="h200", tp=8, impl="nonsense")


def test_inputs_that_a_step_cannot_use_are_named(gpu_file, edited):
    assert "runs on fa3" in decode("deepseek-v3", gpu="h200", tp=8, impl="fa2").notes[-1]
    assert "runs on" not in " ".join(decode("deepseek-v3", gpu="h200", tp=8, impl="flashmla").notes)
    step = STEP | {"gpu": gpu_file("[host.vllm]\nlayer_us = 1")}
    assert "My Engine.toml apply" in decode(**step, engine=edited()).notes[-1]
    assert decode(**step, engine="vllm").notes == ()


def test_tensorrt_llms_fraction_is_a_share_of_what_the_model_leaves():
    whole, usual = (
        tilecast.memory("llama-3.1-8b", gpu="h100", engine="trtllm", memory_fraction=share)
        for share in (1, None)
    )
    assert usual.kv_space_bytes == pytest.approx(0.9 * whole.kv_space_bytes)
