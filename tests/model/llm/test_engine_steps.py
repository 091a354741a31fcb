"""A step takes its scales from the checkpoint, and its kernels from the engine."""

import pytest

from tilecast import decode, load_gpu, prefill
from tilecast.model.workloads import Gemm

FP8, INT8 = {"num_bits": 8, "type": "float"}, {"num_bits": 8, "type": "int"}


def compressed(weights, inputs):
    group = {"weights": weights, "input_activations": inputs, "targets": ["Linear"]}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


CHANNEL = compressed(FP8 | {"strategy": "channel"}, FP8)
BLOCK = {"quant_method": "fp8", "weight_block_size": [128, 128]}


@pytest.mark.parametrize(
    ("settings", "engine", "impl", "scales", "quantisations"),
    [  # of a layer's four GEMMs, only the one after attention has nothing to fuse its quantisation with
        (CHANNEL, "vllm", "cutlass", "channel", 1),
        (CHANNEL, "sglang", "cutlass", "channel", 4),
        (CHANNEL, None, "cublas", None, 1),
        ({"quant_method": "fp8"}, "trtllm", "cublas", "tensor", 1),
        (BLOCK, "vllm", "deepgemm", "block", 4),
        (compressed(INT8, INT8), "vllm", "cutlass", "channel", 4),
        ({"quant_method": "awq", "bits": 4}, "vllm", "machete", None, 0),
    ],
)
def test_each_input_is_quantised_once(model_with, settings, engine, impl, scales, quantisations):
    step = decode(model_with(quantization_config=settings), gpu="h100", engine=engine)
    products = [op.estimate for op in step.operations if isinstance(op.estimate.workload, Gemm)]
    assert [(one.impl, one.workload.scales) for one in products] == 4 * [(impl, scales)] + [("cublas", None)]
    kernels = [
        op.count for op in step.operations for t in op.estimate.launches if "quantise" in t.launch.kernel
    ]
    assert sum(kernels) == 4 * quantisations


@pytest.mark.parametrize(
    ("model", "gpu", "engine", "impl"),
    [
        ("gpt-oss-20b", "h100", "sglang", "triton-kernels"),  # and not the widened weights of a lone layer
        ("gpt-oss-20b", "a100", "vllm", "marlin"),
        ("qwen3-30b-a3b", "b200", "vllm", "trtllm-gen"),
    ],
)
def test_a_models_experts_run_on_the_engines_kernel(model, gpu, engine, impl):
    step = decode(model, gpu=gpu, engine=engine)
    assert [op.estimate.impl for op in step.operations if op.group == "experts"] == [impl]


@pytest.mark.parametrize("engine", [None, "vllm", "sglang"])
def test_capacity_does_not_choose_a_kernel(engine):
    small, large = (
        prefill("mixtral-8x7b", gpu=load_gpu("h100", {"hbm_capacity": size}), pp=2, engine=engine).time_us
        for size in ("80GiB", "85GiB")
    )
    assert small == large
    assert engine == "sglang" or 190e3 < small < 260e3  # SGLang has no tuned tiles for this layer


def test_an_engine_that_does_not_run_on_the_gpu_draws_a_warning():
    assert "does not run on mi300x" in " ".join(
        decode("llama-3.1-8b", gpu="mi300x", engine="trtllm").warnings
    )
