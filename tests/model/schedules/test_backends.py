"""Blackwell's generated kernels, AITER's MLA, and which backend each engine picks."""

import pytest

import tilecast
from tilecast import InputError

LLAMA = {"q_heads": 32, "kv_heads": 8, "head_dim": 128}


def kernels(estimate):
    return [timed.launch.kernel for timed in estimate.launches]


def attention_of(step):
    return next(op.estimate for op in step.operations if op.name == "attention")


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm"])
def test_every_engine_runs_the_generated_kernels_on_blackwell(engine):
    assert tilecast.attention(gpu="b200", engine=engine, kv_len=4096, **LLAMA).impl == "trtllm-gen"
    assert tilecast.mla(gpu="b200", engine=engine, q_heads=16, kv_len=4096).impl == "trtllm-gen"


def test_blackwells_defaults_with_no_engine():
    assert tilecast.attention(gpu="b200", kv_len=4096, **LLAMA).impl == "fa4"
    assert tilecast.mla(gpu="b200", q_heads=16, kv_len=4096).impl == "trtllm-gen"


@pytest.mark.parametrize(
    ("batch", "kv_len", "splits", "lookups"),
    [
        (1, 4096, 8, 0),  # 512 keys each, merged within a cluster
        (1, 65536, 18, 18),  # 148 SMs over 8 tiles, which is more than a cluster holds
        (10, 65536, 1, 0),  # 80 tiles cannot be doubled in one wave
    ],
)
def test_a_generated_decode_fills_one_wave_and_merges_its_own_splits(batch, kv_len, splits, lookups):
    (timed,) = tilecast.attention(gpu="b200", impl="trtllm-gen", batch=batch, kv_len=kv_len, **LLAMA).launches
    assert (timed.launch.splits, timed.launch.lookups) == (splits, lookups)
    assert timed.launch.step.exps == 8 * 256  # 4 heads take the narrowest tile


def test_engines_multiply_an_fp8_cache_in_fp8():
    call = {"gpu": "b200", "batch": 64, "kv_len": 8192, "kv_dtype": "fp8", **LLAMA}
    vllm, sglang = (tilecast.attention(engine=engine, **call) for engine in ("vllm", "sglang"))
    assert vllm.main.launch.dtype == sglang.main.launch.dtype == "fp8"
    assert kernels(vllm) == ["KV write", "flash forward"]
    assert kernels(sglang)[1:4] == ["scale reset", "query maximum", "query cast"]
    assert vllm.time_us == pytest.approx(160, rel=0.1)  # as published


def test_a_mixed_batch_runs_both_generated_kernels():
    lengths = {"q_lens": [1] * 31 + [2048], "kv_lens": [4096] * 31 + [2048]}
    mixed = tilecast.attention(gpu="b200", impl="trtllm-gen", causal=True, **lengths, **LLAMA)
    # The prompt has 8 tiles of 256 rows in each of 32 heads, and a decode one tile for each KV head.
    assert [timed.grid.blocks for timed in mixed.launches] == [8 * 32, 31 * 8]


def test_the_generated_kernels_have_no_backward_pass():
    with pytest.raises(InputError, match="no backward"):
        tilecast.attention(gpu="b200", impl="trtllm-gen", phase="backward", q_len=512, **LLAMA)


@pytest.mark.parametrize(
    ("q_heads", "batch", "kv_len", "blocks", "tile_values"),
    [
        (32, 256, 4096, 256 * 2, 576 + 512),  # 16 heads a block
        (128, 256, 4096, 256 * 2, (576 + 512) / 2),  # a pair of blocks, which each load half
        (128, 1, 256, 8 * 4, 576 + 128),  # idle SMs: the narrow kernel, and V's columns in quarters
    ],
)
def test_generated_mla_tiles(q_heads, batch, kv_len, blocks, tile_values):
    main = tilecast.mla(gpu="b200", q_heads=q_heads, batch=batch, kv_len=kv_len).main
    assert (main.grid.blocks, main.launch.tile_bytes) == (blocks, 128 * tile_values * 2)


def test_fa4_pads_heads_that_blackwell_has_no_kernel_for():
    def step_flops(head_dim, v_head_dim):
        call = {"q_heads": 16, "head_dim": head_dim, "v_head_dim": v_head_dim, "q_len": 2048}
        return tilecast.attention(gpu="b200", **call).main.launch.step.tensor_flops

    assert step_flops(192, 192) == step_flops(256, 256) == 2 * 128 * 128 * 512
    assert step_flops(192, 128) == 2 * 256 * 128 * 320


def test_aiter_deals_one_long_sequence_to_every_cu():
    estimate = tilecast.mla(gpu="mi300x", q_heads=16, q_len=4, kv_len=150_000, kv_dtype="fp8")
    # 4,688 steps of 32 keys, 16 to a CU.
    assert estimate.main.grid.blocks == 293
    assert estimate.time_us == pytest.approx(135, rel=0.3)  # published, for its best count of splits


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_sinks_go_to_triton_on_ampere(engine):
    with_sinks, without = (
        attention_of(tilecast.decode(model, gpu="a100", engine=engine)).impl
        for model in ("gpt-oss-20b", "llama-3.1-8b")
    )
    assert (with_sinks, without) == ("triton", {"vllm": "fa2", "sglang": "flashinfer"}[engine])


def test_vllms_own_decode_on_rocm_has_limits():
    def impl(**more):
        return tilecast.attention(gpu="mi300x", engine="vllm", **LLAMA, **{"kv_len": 8192} | more).impl

    assert (impl(), impl(page_size=32), impl(kv_len=131072)) == ("aiter",) * 3
    assert (impl(page_size=64), impl(kv_len=131073)) == ("triton",) * 2
    assert attention_of(tilecast.decode("gpt-oss-20b", gpu="mi300x", engine="vllm")).impl == "triton"


def test_other_backends_follow_the_call():
    assert (
        tilecast.attention(gpu="a100", engine="sglang", q_heads=32, head_dim=96, q_len=512).impl == "triton"
    )
    mla = {"gpu": "h100", "engine": "vllm", "q_heads": 16, "kv_len": 4096}
    assert (tilecast.mla(**mla).impl, tilecast.mla(kv_dtype="fp8", **mla).impl) == ("fa3", "flashmla")


@pytest.mark.parametrize("gpu", ["b200", "mi300x"])
def test_the_best_split_policy_also_tries_more_than_128_splits(gpu):
    call = {"gpu": gpu, "q_heads": 16, "kv_len": 150_000}
    usual, best = tilecast.mla(**call), tilecast.mla(split_policy="best", **call)
    assert usual.main.launch.splits > 128 and best.time_us <= usual.time_us
