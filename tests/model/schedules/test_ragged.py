import pytest

from tilecast import InputError, attention, mla

HEADS = {"gpu": "h100", "q_heads": 32, "kv_heads": 8, "head_dim": 128, "causal": True}


@pytest.mark.parametrize("impl", ["fa1", "fa2", "fa3", "fa4", "cudnn", "flashinfer", "triton"])
def test_a_prefill_with_only_kv_lens_is_packed(impl):
    packed = attention(**HEADS, impl=impl, phase="prefill", kv_lens=[16, 16384])
    assert packed.time_us > 3000
    slack = 0.05 if impl == "fa3" else 0.02  # its uneven batches run the variant that packs heads
    assert packed.time_us == pytest.approx(attention(**HEADS, impl=impl, q_len=16384).time_us, rel=slack)
    assert packed.time_us == attention(**HEADS, impl=impl, q_lens=[16, 16384]).time_us


def test_a_backward_pass_is_packed_too():
    # Each causal sequence has n (n + 1) / 2 scores, each of 4 x 128 FLOPs in 32 heads, 2.5 times over.
    estimate = attention(**HEADS, phase="backward", kv_lens=[10, 100])
    assert estimate.flops == (55 + 5050) * 4 * 128 * 32 * 2.5


@pytest.mark.parametrize("gpu", ["a100", "h100", "b200", "mi300x"])
@pytest.mark.parametrize("engine", [None, "vllm", "sglang"])
def test_a_mixed_batch_counts_each_sequence(gpu, engine):
    call = HEADS | {"gpu": gpu, "engine": engine}
    mixed = attention(**call, q_lens=[1] * 64 + [2048], kv_lens=[4096] * 64 + [6000])
    parts = attention(**call, batch=64, kv_len=4096), attention(**call, q_len=2048, kv_len=6000)
    assert mixed.flops == sum(part.flops for part in parts)
    assert mixed.workload.min_bytes == sum(part.workload.min_bytes for part in parts)
    assert mixed.time_us > max(part.time_us for part in parts)
    assert mixed.workload.phase == "prefill"
    assert mixed.evidence == ("measured" if gpu == "h100" and engine != "sglang" else "extrapolated")


def test_equal_lengths_are_an_even_batch():
    even = attention(**HEADS, batch=3, q_len=7, kv_len=900).time_us
    assert attention(**HEADS, q_lens=[7] * 3, kv_lens=[900] * 3).time_us == even
    assert attention(**HEADS, q_lens=[7] * 3, kv_len=900).time_us == even


def test_mla_takes_them_too():
    assert mla(gpu="h100", q_heads=16, q_lens=[1, 4], kv_lens=[500, 900]).workload.tokens == 5


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ({"q_lens": [1], "kv_lens": [8, 8]}, "one per sequence"),
        ({"q_lens": [1], "q_len": 1, "kv_len": 8}, "not both"),
        ({"q_lens": [], "kv_len": 8}, "at least one"),
        ({"q_lens": [1, 2], "batch": 3}, "holds 2 lengths"),
        ({"q_lens": [1, 9], "kv_lens": [8, 8]}, "cannot exceed"),
        ({"q_lens": [1, 0], "kv_len": 8}, "at least 1"),
    ],
)
def test_lengths_that_disagree_are_refused(lengths, message):
    with pytest.raises(InputError, match=message):
        attention(**HEADS, **lengths)
