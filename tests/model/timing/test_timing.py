import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tilecast import InputError, attention, gemm, gpu_names, load_gpu
from tilecast.model.timing.core import time_launch

GQA = {"gpu": "h100", "impl": "fa2", "q_heads": 32, "kv_heads": 8, "head_dim": 128}

seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)
lengths = st.integers(0, 24).flatmap(lambda power: st.integers(2**power // 2 + 1, 2**power))


@st.composite
def calls(draw):
    kv_heads, kv_len = draw(st.sampled_from([1, 2, 8, 40])), draw(lengths)
    gpu = draw(st.sampled_from(gpu_names()))
    impls = ["cudnn"] if load_gpu(gpu).arch.vendor == "nvidia" else []
    return {
        "gpu": gpu,
        "impl": draw(st.sampled_from([None, "fa2", "triton", "unfused", *impls])),
        "batch": draw(st.integers(1, 300)),
        "q_heads": kv_heads * draw(st.sampled_from([1, 4, 7])),
        "kv_heads": kv_heads,
        "head_dim": draw(st.sampled_from([64, 80, 128, 256])),
        "q_len": min(kv_len, draw(st.sampled_from([1, 5, 700, kv_len]))),
        "kv_len": kv_len,
        "causal": draw(st.booleans()),
        "window": draw(st.sampled_from([0, 0, 1, 128, 4096])),
    }


@seeded
@given(calls())
def test_a_cold_call_is_finite_and_never_beats_the_ideal(call):
    estimate = attention(**call)
    assert estimate.ideal_us <= estimate.low_us <= estimate.time_us <= estimate.high_us < math.inf
    assert all(0 <= figure < math.inf for figure in (*estimate.traffic, *estimate.busy_us))
    assert (
        estimate.traffic.hbm_read_bytes >= (estimate.workload.q_bytes + estimate.workload.kv_bytes) * 0.999999
    )


@seeded
@given(calls(), st.sampled_from(["hbm_bandwidth", "l2_bandwidth", "sram_bandwidth"]), st.floats(1.01, 4))
def test_more_bandwidth_never_slows_a_launch(call, figure, factor):
    estimate = attention(**call)
    faster = load_gpu(estimate.gpu, {figure: f"{factor}x"})
    for timed in estimate.launches:
        assert time_launch(timed.launch, faster).time_us <= timed.time_us * (1 + 1e-9)


@seeded
@given(st.sampled_from(gpu_names()), lengths, lengths, lengths, st.sampled_from(["bf16", "fp8", "fp32"]))
def test_a_cold_product_never_beats_the_ideal(gpu, m, n, k, dtype):
    estimate = gemm(gpu=gpu, m=m, n=n, k=k, dtype=dtype)
    assert estimate.ideal_us <= estimate.time_us < math.inf


def test_decode_reads_each_kv_head_once():
    estimate = attention(**GQA, kv_len=4096)
    assert estimate.workload.kv_bytes == 2 * 4096 * 8 * 128 * 2 == 16_777_216
    assert estimate.main.traffic.hbm_read_bytes == 16_777_216 + 32 * 128 * 2  # and the queries
    assert (estimate.main.launch.splits, estimate.main.blocks) == (32, 8 * 32)


@pytest.mark.parametrize(
    ("q_len", "kv_len", "window"), [(7, 7, 0), (3, 20, 0), (20, 20, 4), (5, 9, 7), (1, 9, 3)]
)
def test_masked_scores_are_not_useful_flops(q_len, kv_len, window):
    seen = sum(min(kv_len - q_len + query + 1, window or kv_len) for query in range(q_len))
    estimate = attention(**GQA, q_len=q_len, kv_len=kv_len, causal=True, window=window)
    assert estimate.flops == 4 * 32 * 128 * seen


def test_a_causal_prefill_visits_the_diagonal_in_full():
    # 8 query tiles of 128 rows see 2, 4, ... 16 key tiles of 64.
    assert attention(**GQA, q_len=1024, kv_len=1024, causal=True).main.launch.step_count == 32 * 72


def test_one_block_past_a_wave_costs_a_good_part_of_another():
    # One block a sequence, and 2 x 132 slots.
    one_head = GQA | {"q_heads": 1, "kv_heads": 1, "head_dim": 64, "kv_len": 8192}
    full, past = (attention(**one_head, batch=batch) for batch in (264, 265))
    assert (full.main.waves, past.main.blocks) == (1, 265)
    assert 1.4 < past.time_us / full.time_us < 2


@pytest.mark.parametrize(
    ("shape", "bound"),
    [
        ({"batch": 8, "kv_len": 32768}, "hbm"),
        ({"batch": 4, "q_len": 4096, "kv_len": 4096}, "tensor"),
        ({"kv_len": 16}, "latency"),
    ],
)
def test_the_cause(shape, bound):
    assert attention(**GQA, **shape).bound == bound


def test_a_warm_cache_helps_only_while_the_data_fits():
    small, large = (attention(**GQA, batch=batch, kv_len=4096, cache="warm") for batch in (1, 16))
    assert small.traffic.hbm_read_bytes == 0
    assert large.traffic.hbm_read_bytes >= large.workload.kv_bytes


def test_only_long_calls_meet_the_power_limit():
    burst, sustained = (gemm(gpu="h100", m=m, n=8192, k=8192) for m in (4096, 2**20))
    assert burst.throttle_us == 0
    assert 0.05 < sustained.throttle_us / sustained.time_us < 0.25


def test_the_range_widens_as_the_evidence_weakens():
    own, what_if = (
        attention(**GQA | {"gpu": load_gpu("h100", sets)}, kv_len=4096) for sets in ({}, {"sms": 132})
    )
    assert (own.evidence, what_if.evidence) == ("measured", "extrapolated")
    assert what_if.low_us < own.low_us < own.high_us < what_if.high_us


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kv_heads": 5}, "must be a multiple of"),
        ({"batch": 0}, "`batch` must be at least 1"),
        ({"kv_len": 1.5}, "whole number"),
        ({"q_len": 200, "causal": True}, "cannot exceed"),
        ({"kv_lens": [4, 5]}, "not both"),
        ({"impl": "aiter"}, "does not run on h100-sxm; choose from .*fa3"),
    ],
)
def test_bad_shapes_are_refused(change, message):
    with pytest.raises(InputError, match=message):
        attention(**GQA | {"kv_len": 128} | change)
