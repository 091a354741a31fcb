"""Facts from the sources of FlashAttention-3, FlashInfer and FlashMLA, and from our counters."""

import pytest

from tilecast import attention, mla
from tilecast.model.schedules.attention.mla import _flashmla_cuts

LLAMA = {"gpu": "h100", "q_heads": 32, "kv_heads": 8, "head_dim": 128}
PROMPTS = {"gpu": "h100", "impl": "fa3", "batch": 4, "q_heads": 32, "head_dim": 128, "q_len": 4096}


def names(estimate):
    return [timed.launch.kernel for timed in estimate.launches]


def test_fa3_reads_what_nsight_compute_counted():
    assert attention(**PROMPTS, causal=True).traffic.hbm_read_bytes == pytest.approx(521_773_824, rel=0.05)
    assert attention(**PROMPTS).traffic.hbm_read_bytes == pytest.approx(403_938_560, rel=0.05)


def test_only_a_masked_call_needs_the_tile_counter():
    assert "counter reset" in names(attention(**PROMPTS, causal=True))
    assert len(names(attention(**PROMPTS))) == 1


def test_an_even_count_of_unmasked_tiles_pairs_up_and_shares_its_keys():
    even, odd = (attention(**PROMPTS | {"q_len": 128 * tiles}, kv_len=4096) for tiles in (32, 33))
    assert even.traffic.l2_bytes == pytest.approx(4_835_163_008, rel=0.1)  # as counted
    assert odd.traffic.l2_bytes > 1.7 * even.traffic.l2_bytes


def test_vllm_plans_its_tiles_once_a_step():
    sglang, vllm = (names(attention(**LLAMA, kv_len=4096, engine=engine)) for engine in ("sglang", "vllm"))
    assert "tile scheduler" in sglang
    assert "tile scheduler" not in vllm


@pytest.mark.parametrize(
    ("more", "threads"), [({}, 384), ({"engine": "vllm"}, 256), ({"engine": "vllm", "window": 1024}, 384)]
)
def test_an_engines_decode_has_one_warpgroup_unless_it_has_a_window(more, threads):
    assert attention(**LLAMA, batch=8, kv_len=4096, **more).main.launch.threads == threads


def test_fa3_splits_only_the_long_sequence_of_an_uneven_decode():
    uneven = attention(**LLAMA, kv_lens=[512] * 31 + [65536])
    assert 8 * 32 < uneven.main.launch.block_count < 8 * 64
    assert uneven.time_us < 0.5 * attention(**LLAMA, kv_lens=[512] * 31 + [65536], splits=1).time_us


def test_flashmla_carries_a_sequence_over_into_the_next_part():
    # Each of the two parts holds (40 + 2 x 5) / 2 + 5 = 30 steps, and a piece costs 5 to start.
    assert _flashmla_cuts([30, 10], parts=2) == [[25, 5], [10]]


@pytest.mark.parametrize("impl", ["fa3", "flashmla", "flashinfer"])
def test_mla_takes_pages_fp8_and_several_tokens(impl):
    call = {"gpu": "h100", "impl": impl, "q_heads": 16, "batch": 64, "kv_len": 8192, "page_size": 64}
    plain, narrow, speculative = mla(**call), mla(**call, kv_dtype="fp8"), mla(**call, q_len=4)
    assert plain.traffic.hbm_read_bytes == pytest.approx(64 * 8192 * 576 * 2, rel=0.05)
    assert narrow.traffic.hbm_read_bytes == pytest.approx(64 * 8192 * 576, rel=0.05)
    assert plain.time_us <= speculative.time_us < 1.2 * plain.time_us  # 64 rows are still one tile
