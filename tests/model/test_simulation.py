import numpy as np
import pytest

from tilecast import InputError, attention, load_gpu
from tilecast.model.simulation import simulate_launch
from tilecast.model.simulation.dispatch import compiled

FA2 = {"gpu": "h100", "impl": "fa2", "head_dim": 128}
PREFILL = {"phase": "prefill", "causal": True}


def both_ways(**call):
    estimate = attention(**call)
    return estimate.main, simulate_launch(estimate.main.launch, estimate.gpu)


@pytest.mark.parametrize(
    "call",
    [
        FA2 | {"batch": 8, "q_heads": 32, "kv_heads": 8, "kv_len": 4096},
        FA2 | {"batch": 4, "q_heads": 32, "kv_len": 2048, "phase": "prefill"},
        FA2 | PREFILL | {"batch": 2, "q_heads": 32, "kv_heads": 8, "kv_len": 4096},
        FA2
        | PREFILL
        | {"batch": 64, "q_heads": 8, "kv_heads": 2, "kv_len": 1024},  # heads return too late for L2
        FA2 | PREFILL | {"q_heads": 16, "kv_len": 8192, "window": 1024},
        FA2 | PREFILL | {"impl": "cudnn", "batch": 4, "q_heads": 16, "kv_len": 4096},
        FA2 | PREFILL | {"impl": "fa3", "batch": 4, "q_heads": 32, "kv_len": 4096},
    ],
)
def test_the_closed_forms_agree_with_the_simulation(call):
    closed, simulated = both_ways(**call)
    assert closed.time_us == pytest.approx(simulated.time_us, rel=0.1)
    assert closed.traffic.hbm_read_bytes == pytest.approx(simulated.traffic.hbm_read_bytes, rel=0.1)


def test_no_sm_holds_more_blocks_than_its_occupancy():
    closed, simulated = both_ways(**FA2, **PREFILL, q_heads=32, kv_len=2048)
    sm, start_us, end_us, _ = simulated.timeline
    beside = (sm == sm[:, None]) & (start_us <= start_us[:, None]) & (end_us > start_us[:, None])
    assert beside.sum(axis=1).max() == closed.occupancy.blocks_per_sm == 2
    assert np.unique(sm).size == 132


def test_mi300x_hit_rate_collapses_when_heads_take_turns():
    call = {"gpu": "mi300x", "impl": "triton", "head_dim": 128, "block_m": 128, "block_n": 64}
    call |= {"q_heads": 96, "q_len": 8192, "kv_len": 32768}
    rates = {
        order: [way.traffic.l2_hit_rate for way in both_ways(**call, tile_order=order)]
        for order in ("swizzled", "head-first", "block-first")
    }
    # 64 query tiles share a head. On one chiplet 63 of them can hit, and dealt over 8 only 56.
    assert all(0.9 < rate < 63 / 64 for rate in rates["swizzled"])
    assert all(0.7 < rate < 56 / 64 for rate in rates["head-first"])
    assert max(rates["block-first"]) < 0.15


def test_a_call_too_large_to_simulate_is_refused():
    with pytest.raises(InputError, match="too many"):
        both_ways(**FA2, **PREFILL, batch=64, q_heads=64, kv_len=2**20)


def test_it_compiles_where_numba_cannot_cache():
    # A function with no file gets the same refusal from numba as one in a read-only install.
    assert compiled(eval("lambda count: count + 1"))(1) == 2


def test_a_last_level_cache_serves_misses_on_a_gpu_that_ships_without_one():
    call = {"head_dim": 128, "q_heads": 32, "kv_heads": 8, "q_len": 1024, "kv_len": 65536}
    call |= {"block_m": 128, "tile_order": "block-first"}
    gpu = load_gpu("h100", {"l2_capacity": "8MiB", "llc_capacity": "1GiB", "llc_bandwidth": "6TB/s"})
    _, simulated = both_ways(gpu=gpu, **call)
    once_bytes = 2 * 128 * (32 * 1024 + 2 * 8 * 65536)  # Q, K and V, which the cache holds whole
    assert simulated.traffic.hbm_read_bytes == pytest.approx(once_bytes, rel=0.02)
    assert simulated.traffic.l2_miss_bytes > 2 * once_bytes
