"""The model's picture of our own kernels."""

import pytest

import tilecast
from tilecast.errors import InputError
from tilecast.hw_profiles import gpu_names, load_gpu
from tilecast.model.schedules.own.pick import crossovers, dataflow
from tilecast.model.schedules.own.tiles import choices
from tilecast.validate.datasets.saved import SavedRuns
from tilecast.validate.scores.counters import counter_scores

HEADS = {"gpu": "h100", "q_heads": 32, "kv_heads": 8, "head_dim": 128}


def test_causal_jobs_are_pairs_until_two_tiles_per_sm_are_left():
    tiles = choices("wgmma", 128)[0]
    # 1,100 tokens are 9 tiles, so 264 tiles take 30 heads, and 31 if the others are then odd in number.
    assert (
        tiles.jobs(128, 1100, 1100, causal=True, sms=132) == tiles.jobs(129, 1100, 1100, True, 132) == (98, 2)
    )
    assert tiles.jobs(8, 1100, 1100, causal=True, sms=132) == (0, 2)
    # A short chunk's tiles are nearly alike.
    assert tiles.jobs(128, 1100, 9000, causal=True, sms=132) == (128, 1)


def test_the_ragged_query_tile_comes_first():
    shape = HEADS | {"head_dim": 64, "q_len": 1024, "kv_len": 1024, "causal": True}
    launch = tilecast.attention(**shape, impl="wgmma", block_m=192).main.launch
    # Tiles end at 64, 256, 448, 640, 832 and 1,024 tokens. With the ragged one last they would take 32 steps.
    assert launch.step_count == 32 * (1 + 2 + 4 + 5 + 7 + 8)


def test_the_fast_kernels_bytes_are_within_a_tenth_of_the_counters():
    scores = counter_scores(SavedRuns.recorded(load_gpu("h100")).rows("counters"))
    errors = {score.impl: max(score.l2_error_pct, score.sram_error_pct or 0) for score in scores}
    assert all(errors[impl] < 10 for impl in ("mma", "wgmma", "split-kv", "gemv", "flat", "flat-double"))


def test_splits_differ_by_a_step_at_most():
    launch = tilecast.attention(**HEADS, impl="split-kv", kv_len=1400, splits=3, block_n=128).main.launch
    # 11 tiles of keys go 4, 4 and 3, in each of 8 KV heads.
    assert [(run.copies, run.first_steps) for run in launch.blocks] == [(16, 4), (8, 3)]


def test_the_default_split_is_the_best():
    shape = HEADS | {"impl": "split-kv", "kv_len": 16384}
    best = tilecast.attention(**shape)
    assert best.main.launch.splits > 1
    assert all(
        best.time_us <= tilecast.attention(**shape, splits=count).time_us for count in (1, 2, 8, 16, 64)
    )


def test_tiling_keeps_the_scores_out_of_hbm():
    naive, tiled = (
        tilecast.attention(**HEADS, impl=impl, q_len=4096, kv_len=4096) for impl in ("naive", "tiled")
    )
    score_bytes = 4 * 32 * 4096**2  # written twice and read twice
    assert naive.traffic.hbm_bytes == pytest.approx(4 * score_bytes, rel=0.05)
    assert tiled.traffic.hbm_bytes < score_bytes / 10


@pytest.mark.parametrize("gpu", gpu_names())
def test_the_decode_and_linear_kernels_have_a_tile_for_every_gpu(gpu):
    estimates = [tilecast.attention(**HEADS | {"gpu": gpu}, impl="unified-max", kv_len=1024)]
    estimates += [tilecast.gemm(gpu=gpu, impl=impl, m=40, n=4096, k=4096) for impl in ("gemv", "flat-double")]
    assert all(estimate.time_us > estimate.ideal_us for estimate in estimates)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"window": 64}, "does not support `window`"),
        ({"phase": "backward"}, "does not support a backward pass"),
        ({"dtype": "fp8"}, "bf16 or fp16"),
        ({"warps": 3}, "not built with `warps` 3; choose from 4"),
    ],
)
def test_what_the_kernel_cannot_do_is_not_predicted(changes, words):
    with pytest.raises(InputError, match=words):
        tilecast.attention(**HEADS, impl="mma", q_len=256, kv_len=256, **changes)


def test_crossovers_by_hand():
    # 8 + m is the least up to m = 2 (10 against 10.7), then 10.5 + m / 10 up to 9 (11.4 against 12).
    times = {"gemv": lambda m: 8 + m, "flat-double": lambda m: 10.5 + m / 10, "cublas": lambda m: 12}
    flow = crossovers(lambda impl, m: times[impl](m))
    assert flow == (3, 17)
    assert [flow.impl(m) for m in (2, 3, 16, 17)] == ["gemv", "flat-double", "flat-double", "cublas"]


def test_the_dataflow_leaves_large_products_to_the_library():
    flow = dataflow(4096, 4096, load_gpu("h100"))
    assert (flow.impl(8), flow.impl(512)) == ("flat-double", "cublas")
