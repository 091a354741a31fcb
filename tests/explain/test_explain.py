from functools import partial

import pytest

import tilecast
from tilecast.explain import remedies, stalls, verdicts
from tilecast.explain.gap import THE_REMAINDER, gap, step_gap

GQA = {"q_heads": 32, "kv_heads": 8, "head_dim": 128}
CALLS = [
    partial(tilecast.attention, **GQA, kv_len=64),
    partial(tilecast.attention, **GQA, kv_len=32768),
    partial(tilecast.attention, **GQA, kv_len=1024, batch=4, cache="warm", engine="vllm"),
    partial(tilecast.attention, **GQA, q_len=32768, causal=True),
    partial(tilecast.attention, **GQA, q_len=1000, impl="unfused"),
    partial(tilecast.attention, **GQA, kv_len=2048, phase="backward"),
    partial(tilecast.gemm, m=3000, n=5000, k=4096),
    partial(tilecast.experts, tokens=64, hidden=2048, inter=768, experts=128, topk=8),
    partial(tilecast.collective, op="allreduce", gpus=8, bytes=2**24),
]


@pytest.mark.parametrize("gpu", ["a100", "h100", "mi300x"])
@pytest.mark.parametrize("call", CALLS)
def test_the_gap_leads_from_the_ideal_to_the_estimate(call, gpu):
    estimate = call(gpu=gpu)
    terms = gap(estimate)
    assert terms[0] == ("ideal", estimate.ideal_us)
    assert sum(term.time_us for term in terms) == pytest.approx(estimate.time_us)
    negative = {name for name, time_us in terms if time_us < -0.02 * estimate.time_us}
    assert negative <= {"traffic that caches absorb"}


@pytest.mark.parametrize("call", [tilecast.decode, tilecast.prefill])
def test_a_steps_gap_and_shares_add_up(call):
    step = call("mixtral-8x7b", gpu="h100", tp=2, batch=4, engine="vllm")
    terms = dict(step_gap(step))
    assert terms["ideal"] == pytest.approx(step.ideal_us)
    assert sum(terms.values()) == pytest.approx(step.time_us)
    shares = verdicts.shares(step, ["attention"])
    assert [share.name for share in shares] == ["attention", "the rest"]
    assert sum(share.time_us for share in shares) == pytest.approx(step.time_us)


def test_an_unsplit_decode_loses_its_time_to_idle_sms_and_splits_are_the_remedy():
    ask = partial(tilecast.attention, gpu="h100", **GQA, kv_len=32768, impl="fa2", splits=1)
    estimate = ask()
    assert verdicts.cause(estimate) == "8 of 132 SMs have work"
    assert max(gap(estimate), key=lambda term: term.time_us).name == "idle SMs and the last wave"
    remedy = remedies.remedy(estimate)
    splits = int(remedy.change.removesuffix(" splits"))
    assert remedy.speedup == estimate.time_us / ask(splits=splits).time_us > 4


def test_a_combine_that_takes_much_of_the_time_is_named():
    estimate = tilecast.attention(
        gpu="h100", q_heads=8, kv_heads=1, head_dim=128, kv_len=16384, impl="fa2", splits=128
    )
    assert "the combine" in verdicts.cause(estimate)


def test_a_streaming_product_gains_only_from_bandwidth_or_narrower_weights():
    ask = partial(tilecast.gemm, gpu="h100", m=1, n=32768, k=8192)
    assert verdicts.cause(ask()).startswith("HBM-bound, moving 512 MiB")  # 32,768 x 8,192 x 2 bytes
    assert remedies.remedy(ask()).change == "fp8 weights"
    first, second, *_ = remedies.doublings(ask())
    assert first.change == "hbm_bandwidth"
    assert second.speedup < 1.1 < 1.5 < first.speedup <= 2


def test_a_decode_step_names_the_caches_share_of_its_bytes():
    # 32 x 4,096 tokens of 131,072 bytes are 16 GiB, beside 14 GiB of streamed weights.
    assert "(53% of it KV cache)" in verdicts.step_cause(
        tilecast.decode("llama-3.1-8b", gpu="h100", batch=32)
    )


def test_one_long_sequence_is_named_as_the_cause():
    estimate = tilecast.attention(gpu="h100", **GQA, kv_lens=[512] * 31 + [65536], impl="fa2")
    assert verdicts.cause(estimate).startswith("one long sequence keeps 8 of 132 SMs busy")  # its KV heads


def test_tensor_cores_that_multiply_padding_are_named_as_the_cause():
    estimate = tilecast.attention(gpu="h100", **GQA, batch=64, q_len=4, kv_len=4096, causal=True, impl="fa2")
    assert "97% of their work is on the padding" in verdicts.cause(estimate)  # 4 rows of 128


def test_a_triton_prefills_stalls_are_named_and_follow_the_stages():
    ask = partial(tilecast.attention, gpu="h100", **GQA, batch=4, q_len=4096, causal=True, impl="triton")
    one, three = (dict(gap(ask(block_m=128, block_n=128, stages=stages, warps=8))) for stages in (1, 3))
    assert three[THE_REMAINDER] < 0.2 * (sum(three.values()) - three["ideal"])
    assert three[stalls.SOFTMAX] > 0
    assert one[stalls.LOADS] > 5 * three.get(stalls.LOADS, 0)


def test_a_change_that_also_changes_the_splits_or_cannot_change_the_tiles_says_so():
    ask = partial(tilecast.attention, **GQA, batch=4, kv_len=8192, impl="fa2")
    assert "also picks 16 splits, not 7" in ask(gpu=tilecast.load_gpu("h100", {"sms": "2x"})).notes[0]
    assert "cannot change them" in ask(gpu=tilecast.load_gpu("h100", {"smem_per_sm": "2x"})).notes[0]
    text = " ".join(ask(gpu="h100").explain().split())
    assert "also picks 16 splits, not 7" in text and "cannot change them" in text


def test_an_override_that_moves_nothing_says_so():
    gpu = tilecast.load_gpu("h100", {"hbm_bandwidth": "2x", "hbm_capacity": "2x", "clock": "1x"})
    (warning,) = tilecast.gemm(gpu=gpu, m=1, n=4096, k=4096).warnings
    assert "hbm_capacity=2x moves nothing" in warning
    assert not tilecast.decode("llama-3.1-8b", gpu=gpu).warnings  # more of its cache fits


def test_spills_are_named_as_the_cause():
    estimate = tilecast.attention(
        gpu="h100", **GQA, batch=4, q_len=4096, block_m=256, block_n=128, warps=4, stages=2
    )
    assert verdicts.cause(estimate).startswith("bound by register spills")
