"""The performance model, called as triton.autotune calls it: with every argument and the config, by name."""

import math
from types import SimpleNamespace

import pytest

import tilecast
from tilecast import InputError

ARGUMENTS = {"Q": SimpleNamespace(shape=(4, 4096, 32, 128), dtype="torch.float16"), "S": 4096, "D": 128}
LAUNCH = {"grid": lambda tile: (1,), "warmup": False, "num_ctas": 1}


def model(**changes):
    inputs = {"batch": lambda given: given["Q"].shape[0], "dtype": lambda given: given["Q"].dtype}
    inputs |= {"gpu": "NVIDIA H100 80GB HBM3", "q_heads": 32, "q_len": "S", "head_dim": "D", "causal": True}
    return tilecast.triton_perf_model(**inputs | changes)


def cost(perf_model, block_m=128, block_n=64, stages=3, warps=8, **more):
    config = {"BLOCK_M": block_m, "BLOCK_N": block_n, "num_stages": stages, "num_warps": warps}
    return perf_model(**ARGUMENTS | LAUNCH | config | more)


def test_it_gives_the_prediction_in_milliseconds():
    shape = {"batch": 4, "q_heads": 32, "q_len": 4096, "head_dim": 128, "causal": True, "dtype": "fp16"}
    expected = tilecast.attention(gpu="h100", **shape, block_m=128, block_n=64, stages=3, warps=8)
    assert cost(model()) == pytest.approx(expected.time_us / 1000)


@pytest.mark.parametrize("tile", [{"block_n": 256}, {"block_m": 96}, {"warps": 64}])
def test_a_tile_that_cannot_run_ranks_last(tile):
    assert cost(model(), **tile) == math.inf


def test_a_cap_on_registers_counts_only_where_it_binds():
    assert cost(model(), maxnreg=255) == cost(model()) < cost(model(), maxnreg=64)


def test_tiles_may_have_other_names():
    assert cost(model(block_m="BM"), block_m=16, BM=128) == cost(model())


def test_mistakes_are_raised_and_never_ranked():
    with pytest.raises(TypeError, match="heads"):
        model(heads=32)
    with pytest.raises(InputError, match=r"`block_n`: unknown kernel argument 'BLOK_N'; .*BLOCK_N"):
        cost(model(block_n="BLOK_N"))
    with pytest.raises(InputError, match="multiple of `kv_heads`"):
        cost(model(kv_heads=5))
    with pytest.warns(UserWarning, match="num_ctas"):
        cost(model(), num_ctas=2)
