import pytest

import tilecast


def unfused(gpu="h100", **shape):
    return tilecast.attention(gpu=gpu, impl="unfused", **({"q_heads": 32, "head_dim": 128} | shape))


def kernels(estimate):
    return [timed.launch.kernel for timed in estimate.launches]


def test_the_scores_cross_hbm_three_times_each_way():
    estimate = unfused(q_len=2048)
    scores, tensor = 32 * 2048 * 2048 * 2, 32 * 2048 * 128 * 2
    assert kernels(estimate) == ["S = Q Kt", "scale", "softmax", "O = P V"]
    assert estimate.traffic.hbm_read_bytes == pytest.approx(3 * scores + 3 * tensor, rel=0.02)
    assert estimate.traffic.hbm_write_bytes == pytest.approx(3 * scores + tensor, rel=0.02)


@pytest.mark.parametrize(
    ("length", "blocks", "threads"),
    [
        (128, 32 * 128 // 8, 128),
        (2048, 32 * 2048 // 4, 128),
        (2112, 32 * 2112, 1024),
    ],  # as torch launches them
)
def test_the_softmax_gives_a_row_to_a_warp_or_to_a_block(length, blocks, threads):
    softmax = unfused(q_len=length).main
    assert (softmax.launch.kernel, softmax.blocks, softmax.launch.threads) == ("softmax", blocks, threads)


def test_a_mask_adds_a_pass_and_saves_nothing():
    masked = unfused(q_len=2048, causal=True)
    assert "mask" in kernels(masked)
    assert masked.time_us > unfused(q_len=2048).time_us


def test_shared_heads_are_copied_first():
    copy = unfused(kv_heads=8, kv_len=4096).launches[0].launch
    cache_bytes = 2 * 8 * 4096 * 128 * 2
    assert [operand.bytes for operand in copy.operands] == [cache_bytes, 4 * cache_bytes]


def test_the_backward_pass_makes_four_products():
    assert sum(" = " in kernel for kernel in kernels(unfused(kv_len=1024, phase="backward"))) == 4


@pytest.mark.parametrize("gpu", tilecast.gpu_names())
@pytest.mark.parametrize("phase", ["decode", "prefill", "backward"])
def test_no_call_beats_the_ideal(gpu, phase):
    for length in (1, 100, 5000, 16_000_000):
        estimate = unfused(gpu, kv_len=length, phase=phase, kv_heads=8)
        assert estimate.ideal_us <= estimate.time_us < float("inf")
