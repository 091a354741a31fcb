import pytest

import tilecast
from tilecast.model.llm.deployment import deploy
from tilecast.model.llm.transfer import transfer_us

WIDE = {"gpu": "h100", "ep": 32, "dp_attention": True, "engine": "sglang"}


def exchanges(step, name):
    return [op for op in step.operations if op.name == name]


def test_wide_experts_dispatch_in_fp8_and_combine_in_bf16():
    dispatch, combine = exchanges(tilecast.decode("deepseek-v3", batch=32 * 64, **WIDE), "all-to-all")
    assert (dispatch.count, combine.count) == (58, 58)
    assert dispatch.estimate.main.launch.network_bytes == 64 * 8 * 7168 * 3 / 4
    assert combine.estimate.main.launch.network_bytes == 2 * 64 * 8 * 7168 * 3 / 4


def test_a_prompts_token_crosses_to_each_node_only_once():
    dispatch, _ = exchanges(tilecast.prefill("deepseek-v3", batch=32, context=4096, **WIDE), "all-to-all")
    # Each of 3 other nodes holds at least one of its 8 experts with chance 1 - (3/4)^8.
    assert dispatch.estimate.main.launch.network_bytes == pytest.approx(4096 * 7168 * 3 * (1 - 0.75**8))


def test_only_the_stages_at_a_nodes_edge_use_the_network():
    step = tilecast.prefill("llama-3.1-70b", gpu="h100", tp=4, pp=4)
    assert [exchanges(step, f"send to next {place}")[0].count for place in ("stage", "node")] == [2, 1]
    assert tilecast.prefill("llama-3.1-70b", gpu="h100", tp=4, pp=4, network=10).time_us > step.time_us
    assert "A replica spans 2 nodes, joined at 400 Gb/s per GPU." in step.notes


def test_a_network_that_is_not_used_is_named():
    assert any(
        "do not use `network`" in note
        for note in tilecast.decode("llama-3.1-8b", gpu="h100", network=100).notes
    )


def test_a_cache_moves_at_the_pace_of_the_side_with_fewer_links():
    one, four = (deploy("llama-3.1-8b", "h100", tp=tp) for tp in (1, 4))
    rated_us = 32768 * 131072 / 50e3  # 128 KiB per token, at 50 GB/s
    assert rated_us < transfer_us(one, one, 32768) < 1.5 * rated_us
    assert transfer_us(one, four, 32768) == transfer_us(four, one, 32768) == transfer_us(one, one, 32768)
    assert transfer_us(four, four, 32768) == pytest.approx(transfer_us(one, one, 32768) / 4, rel=0.02)
