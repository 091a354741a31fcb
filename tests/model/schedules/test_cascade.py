import pytest

import tilecast
from tilecast import InputError
from tilecast.explain.remedies import remedy

SHAPE = {"q_heads": 32, "kv_heads": 8, "head_dim": 128, "batch": 128, "kv_len": 16384 + 256}


def call(gpu="h100", shared_prefix=16384, **arguments):
    return tilecast.attention(gpu=gpu, shared_prefix=shared_prefix, **SHAPE | arguments)


def test_the_prefix_is_held_once_and_the_flops_stay():
    shared, apart = call(), call(shared_prefix=0)
    assert shared.workload.kv_bytes == (16384 + 128 * 256) * 8 * 2 * 128 * 2
    assert shared.flops == apart.flops
    assert shared.ideal_us < apart.ideal_us / 20
    assert shared.traffic.hbm_read_bytes < apart.traffic.hbm_read_bytes / 10


def test_flashinfers_cascade_is_two_prefill_kernels_and_a_merge_on_hopper():
    prefix, own, merge = (timed.launch for timed in call().launches)
    assert (prefix.block_count, own.block_count, merge.kernel) == (32, 128 * 32, "merge")
    assert prefix.step_count == 32 * -(-16384 // 96)
    assert (call().impl, call().evidence) == ("flashinfer", "measured")


@pytest.mark.parametrize(
    ("gpu", "arguments"),
    [("a100", {}), ("b200", {}), ("mi300x", {}), ("h100", {"impl": "fa3"}), ("h100", {"engine": "vllm"})],
)
def test_other_cascades_gain_too_and_are_extrapolated(gpu, arguments):
    shared = call(gpu, **arguments)
    assert shared.ideal_us < shared.time_us < call(gpu, 0, **arguments).time_us / 2
    assert shared.evidence == "extrapolated"


def test_splits_cut_the_prefix_alone():
    launches = [timed.launch for timed in call(splits=4).launches if not timed.launch.auxiliary]
    assert [launch.splits for launch in launches] == [4, 1]
    assert call(split_policy="best").time_us <= call(splits=4).time_us < call().time_us


def test_sequences_may_differ_beyond_the_prefix():
    uneven = call(batch=None, kv_len=None, q_lens=[1, 64], kv_lens=[17000, 20000], causal=True)
    assert uneven.workload.kv_bytes == (17000 + 20000 - 16384) * 8 * 2 * 128 * 2


def test_a_cascade_that_does_not_pay_is_advised_against():
    assert remedy(call(batch=1, kv_len=2048, shared_prefix=1024)).change == "one call with no cascade"
    assert remedy(call()).change != "one call with no cascade"


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"kv_len": 16384}, "cannot exceed the 16383 keys before the new tokens"),
        ({"window": 128}, "cannot go with"),
        ({"phase": "backward"}, "cannot go with"),
        ({"impl": "cudnn"}, "cudnn has no cascade"),
    ],
)
def test_what_cannot_cascade_is_refused(arguments, reason):
    with pytest.raises(InputError, match=reason):
        call(**arguments)
