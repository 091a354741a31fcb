"""GEMMs and expert layers as the engines run them."""

import random

import pytest

import tilecast
from tilecast import InputError
from tilecast.hw_profiles.engine import ENGINE_FOLDER
from tilecast.validate.measure.product_trials import EXPERT_LAYERS, WEIGHTS

FP8, BLOCK, INT4 = {"dtype": "fp8"}, {"dtype": "fp8", "scales": "block"}, {"weight_dtype": "int4"}
CHANNEL, NVFP4 = FP8 | {"scales": "channel"}, {"dtype": "fp4", "scales": "nvfp4"}
QWEN = {"hidden": 2048, "inter": 768, "experts": 128, "topk": 8}


def gemm(m=16, n=8192, k=4096, gpu="h100", **options):
    return tilecast.gemm(gpu=gpu, m=m, n=n, k=k, **options)


def launches(estimate):
    return [timed.launch for timed in estimate.launches]


@pytest.mark.parametrize(
    ("gpu", "engine", "types", "dense", "experts"),
    [
        ("h100", "vllm", {}, "cublas", "triton"),
        ("h100", "vllm", INT4, "machete", "marlin"),
        ("h100", "sglang", INT4, "marlin", "marlin"),
        ("h100", "vllm", CHANNEL, "cutlass", "triton"),
        ("h100", "vllm", BLOCK, "deepgemm", "triton"),
        ("h100", "vllm", NVFP4, "marlin", "marlin"),  # weight-only, for want of 4-bit tensor cores
        ("h100", "vllm", {"weight_dtype": "fp4"}, "marlin", "triton-kernels"),
        ("h100", "trtllm", FP8, "cublas", "triton"),
        ("a100", "vllm", FP8, "marlin", "marlin"),
        ("a100", "trtllm", INT4, "trtllm", "triton"),
        ("b200", "sglang", NVFP4, "cutlass", "trtllm-gen"),
        ("b200", "vllm", {"dtype": "fp16", "weight_dtype": "fp4"}, "marlin", "marlin"),
        ("mi300x", "vllm", {}, "skinny", "aiter"),
        ("h100", None, INT4, "cublas", "triton"),
    ],
)
def test_an_engine_picks_its_kernel_by_types_and_capability(gpu, engine, types, dense, experts):
    assert gemm(4, gpu=gpu, engine=engine, **types).impl == dense
    assert tilecast.experts(gpu=gpu, tokens=4, engine=engine, **QWEN, **types).impl == experts


def test_an_engines_file_decides_the_kernel(tmp_path):
    (path := tmp_path / "mine.toml").write_text(
        (ENGINE_FOLDER / "vllm.toml").read_text().replace('"machete"', '"marlin"')
    )
    assert gemm(engine=path, **INT4).time_us == gemm(impl="marlin", **INT4).time_us


def test_an_engine_quantises_the_input_first_and_a_bare_gemm_does_not():
    quantise, product = launches(gemm(100, engine="sglang", **CHANNEL))
    assert [operand.bytes for operand in quantise.operands] == [100 * 4096 * 2, 100 * 4096]
    assert (quantise.block_count, quantise.auxiliary, product.family) == (100, True, "cutlass")
    assert len(gemm(100, **CHANNEL).launches) == 1
    # One scale for the whole input takes a pass of its own.
    assert launches(gemm(engine="trtllm", **FP8))[0].kernel == "largest magnitude"


def test_an_engine_adds_nothing_to_a_16_bit_gemm_on_nvidia():
    assert gemm(engine="vllm").time_us == gemm().time_us


def test_an_engines_experts_quantise_before_each_gemm():
    layer = tilecast.experts(gpu="h100", tokens=64, engine="vllm", **QWEN, **BLOCK)
    reads = [one.operands[0].bytes for one in launches(layer) if one.kernel == "quantise to fp8"]
    assert reads == [64 * 2048 * 2, 64 * 8 * 768 * 2]


def test_nvfp4_holds_a_scale_for_16_values_and_mxfp4_for_32():
    sizes = [gemm(gpu="b200", dtype="fp4", scales=name).workload.weight_bytes for name in ("nvfp4", "mxfp4")]
    assert sizes == [8192 * 4096 * (0.5 + 1 / 16), 8192 * 4096 * (0.5 + 1 / 32)]


@pytest.mark.parametrize(("dtype", "scales"), [("fp8", "tensor"), ("fp4", "mxfp4")])
def test_the_usual_scales_change_nothing(dtype, scales):
    assert gemm(gpu="b200", dtype=dtype, scales=scales).time_us == gemm(gpu="b200", dtype=dtype).time_us


@pytest.mark.parametrize(
    ("shape", "options", "blocks"),
    [  # the grids that a profiler showed on an H100
        ((4, 2560, 9728), CHANNEL, 20),  # one tile of 128 x 128, and no split
        ((4, 2560, 9728), BLOCK, 60),
        ((100, 2560, 9728), BLOCK, 20),  # three splits would overflow the workspace
        ((8, 6144, 4096), CHANNEL | {"engine": "vllm"}, 96),
        ((32, 1280, 8192), CHANNEL | {"engine": "vllm"}, 40),
        ((129, 5120, 8192), CHANNEL | {"engine": "vllm"}, 80),
        ((4, 4096, 4096), INT4 | {"engine": "vllm"}, 132),  # stream-K spreads 32 tiles over all SMs
    ],
)
def test_grids_are_those_that_ran(shape, options, blocks):
    assert gemm(*shape, **options).main.blocks == blocks


def test_marlin_reads_the_weights_again_for_rows_beyond_a_multiple_of_64():
    def reads(m):
        return gemm(m, impl="marlin", **INT4).traffic.hbm_read_bytes

    assert reads(65) / reads(64) == pytest.approx(2, rel=0.06)


@pytest.mark.parametrize(
    ("shape", "options", "recorded_us"),
    [
        ((1, 6144, 4096), INT4, 16.2),  # the bytes alone would take 3.9
        ((4096, 7168, 8192), INT4, 630),
        ((512, 7168, 8192), INT4 | {"impl": "marlin"}, 166),
        ((4096, 7168, 5120), CHANNEL | {"impl": "cutlass"}, 261),
        ((5703, 1280, 8192), BLOCK, 198),  # over half of it is the quantisation
    ],
)
def test_vllms_kernels_take_their_recorded_times(shape, options, recorded_us):
    assert gemm(*shape, engine="vllm", **options).time_us == pytest.approx(recorded_us, rel=0.1)


@pytest.mark.parametrize("engine", [None, "vllm", "sglang"])
def test_one_row_streams_a_large_weight_at_the_published_rate_on_mi300x(engine):
    estimate = gemm(1, 38016, 13312, "mi300x", engine=engine)
    assert 3.8 < estimate.workload.weight_bytes / estimate.time_us / 1e6 < 4.9  # TB/s


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scales": "block"}, "`scales` block needs fp8 weights, and these are bf16"),
        (INT4 | {"scales": "channel"}, "needs fp8 or int8 weights"),
        (FP8 | {"scales": "nvfp4"}, "needs fp4 weights"),
        (FP8 | {"scales": "chanel"}, "did you mean channel"),
        ({"impl": "machete"}, "needs a `weight_dtype` of int4 or int8"),
        (FP8 | {"impl": "marlin"}, "needs a `dtype` of bf16 or fp16"),
        (FP8 | {"impl": "deepgemm"}, "needs `scales` of block"),
        (INT4 | {"impl": "machete", "gpu": "a100"}, "does not run on a100"),
        ({"impl": "skinny", "gpu": "mi300x"}, "at most 5"),
        ({"engine": "trtllm", "gpu": "mi300x"}, "`engine` trtllm does not run on mi300x"),
    ],
)
def test_a_combination_that_makes_no_sense_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        gemm(**options)


@pytest.mark.parametrize("gpu", ["a100", "l40s", "h100", "b200", "mi300x"])
@pytest.mark.parametrize("engine", [None, "vllm", "sglang"])
def test_a_narrower_type_is_never_much_slower(gpu, engine):
    """In an engine this holds only in decode: real Marlin, and real quantisation, can lose in prefill."""
    draw = random.Random(0)
    for _ in range(20):
        rows, (n, k) = round(2 ** draw.uniform(0, 4 if engine else 13)), draw.choice(WEIGHTS)
        layer = dict(zip(QWEN, draw.choice(list(EXPERT_LAYERS.values())), strict=True), tokens=rows)
        for call, shape in ((tilecast.gemm, {"m": rows, "n": n, "k": k}), (tilecast.experts, layer)):
            wide_us = call(gpu=gpu, engine=engine, **shape).time_us
            for types in (FP8, CHANNEL, BLOCK, INT4, NVFP4, {"dtype": "int8"}, {"weight_dtype": "fp8"}):
                narrow = call(gpu=gpu, engine=engine, **shape, **types)
                # A small product pays up to 15 us for its quantisation, or for stream-K's fix-up.
                assert narrow.ideal_us <= narrow.time_us < 1.25 * wide_us + 15, (shape, types)
