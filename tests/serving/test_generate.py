from functools import partial
from itertools import pairwise

import pytest

import tilecast
from tilecast import InputError
from tilecast.serving.speculation import tokens_per_step

generate = partial(tilecast.generate, "llama-3.1-8b", gpu="h100")


def test_a_static_batch_is_a_prefill_and_then_decode_steps_over_a_growing_cache():
    run = generate(batch=16, input_len=1000, output_len=8001)
    step = partial(tilecast.decode, "llama-3.1-8b", gpu="h100", batch=16)
    mean_us = sum(step(context=context).time_us for context in range(1100, 9000, 200)) / 40
    prefill = tilecast.prefill("llama-3.1-8b", gpu="h100", batch=16, context=1000)
    assert run.ttft_ms == pytest.approx(prefill.time_us / 1000)
    assert run.tpot_ms == pytest.approx(mean_us / 1000, rel=0.05)
    assert run.max_gap_ms == pytest.approx(step(context=9000).time_us / 1000, rel=0.05)
    assert run.latency_s == pytest.approx((run.ttft_ms + 8000 * run.tpot_ms) / 1000)
    assert run.tokens_per_s == pytest.approx(16 * 8001 / run.latency_s)


def test_in_serving_the_others_prefills_delay_a_requests_tokens():
    shape = {"batch": 32, "input_len": 4096, "output_len": 257}
    static, serving = generate(**shape), generate(mode="serving", **shape)
    assert serving.ttft_ms == pytest.approx(static.ttft_ms / 32, rel=0.2)
    # 31 other prompts are prefilled during a request's 256 later tokens.
    delay_ms = 31 * (serving.ttft_ms - static.tpot_ms) / 256
    assert serving.tpot_ms == pytest.approx(static.tpot_ms + delay_ms, rel=0.02)
    assert serving.max_gap_ms == pytest.approx(serving.ttft_ms)


@pytest.mark.parametrize("shape", [{"batch": 1}, {"batch": 64, "output_len": 1}])
def test_the_modes_agree_where_nothing_interleaves(shape):
    assert generate(mode="serving", **shape).latency_s == pytest.approx(generate(**shape).latency_s, rel=0.15)


def test_smaller_chunks_shorten_the_worst_gap_and_delay_the_first_token():
    shape = {"mode": "serving", "batch": 4, "input_len": 40_000, "output_len": 2048}
    runs = [generate(chunk_size=size, **shape) for size in (None, 4096, 256)]
    assert all(a.max_gap_ms > 3 * b.max_gap_ms for a, b in pairwise(runs))
    assert runs[0].ttft_ms < runs[2].ttft_ms
    assert runs[1].max_gap_ms > runs[1].ttft_ms / 10  # of ten chunks, the late ones are the slowest


def test_chunks_that_cannot_keep_up_make_prompts_wait():
    few, many = (
        generate(mode="serving", batch=batch, input_len=8192, output_len=64, chunk_size=512)
        for batch in (4, 40)
    )
    assert few.wait_ms == 0 < many.wait_ms  # a prompt takes 16 of a request's 79 steps, so four can run
    assert many.tokens_per_s == pytest.approx(few.tokens_per_s)
    assert "wait" in many.notes[-1]


def test_a_step_overhead_is_paid_by_every_token():
    plain, slow = generate(), generate(step_overhead_us=2000)
    assert (slow.tpot_ms - plain.tpot_ms, slow.ttft_ms - plain.ttft_ms) == pytest.approx((2, 2))
    assert (plain.overhead_ms, slow.overhead_ms) == (0, 2)
    assert generate(engine="vllm").overhead_ms > 0


def test_a_pipeline_runs_one_micro_batch_a_stage():
    one, two = generate(batch=32, mode="serving"), generate(batch=64, pp=2, mode="serving")
    assert two.tokens_per_s == pytest.approx(2 * one.tokens_per_s, rel=0.02)


def test_cost_and_gpus_needed():
    run = generate(batch=30, tp=2, price=3.6, users=100)
    assert run.cost_per_mtok == pytest.approx(2 * 0.001 / run.tokens_per_s * 1e6)  # $0.001 a GPU-second
    assert run.gpus_needed == 4 * 2


def test_tokens_a_round():
    assert tokens_per_step(0.8, 4) == pytest.approx(1 + 0.8 + 0.64 + 0.512 + 0.4096)
    assert (tokens_per_step(0, 4), tokens_per_step(1, 4)) == (1, 5)


def test_speculation_gives_its_speedup_best_length_and_break_even():
    speculate = partial(generate, draft=0.05, draft_len=4)
    run = speculate(acceptance=0.8)
    speculation = run.speculation
    assert speculation.speedup == pytest.approx(3.3616 / (4 * 0.05 + 1), rel=0.1)  # verifying is nearly free
    assert generate().tpot_ms / run.tpot_ms == pytest.approx(speculation.speedup, rel=0.03)
    assert speculate(acceptance=speculation.break_even_acceptance).speculation.speedup == pytest.approx(
        1, abs=0.01
    )
    best = speculate(acceptance=0.8, draft_len=None).speculation
    assert best.draft_len == speculation.best_draft_len
    assert best.speedup >= speculation.speedup


def test_speculation_stops_paying_once_verification_is_compute_bound():
    speculation = generate(batch=256, input_len=128, draft="ngram", draft_len=5, acceptance=0.3).speculation
    assert (speculation.verify_bound, speculation.draft_ms) == ("tensor", 0)
    assert speculation.speedup < 1


def test_a_draft_model_costs_time_and_memory():
    run = generate(draft="llama-3.2-1b", draft_len=3, acceptance=0.7)
    draft = tilecast.decode("llama-3.2-1b", gpu="h100", context=1152)
    assert run.speculation.draft_ms == pytest.approx(3 * draft.time_us / 1000)
    assert run.memory.weight_bytes == generate().memory.weight_bytes + draft.memory.weight_bytes


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"mode": "offline"}, "mode"),
        ({"output_len": 0}, "output_len"),
        ({"chunk_size": -1}, "chunk_size"),
        ({"step_overhead_us": float("nan")}, "step_overhead_us"),
        ({"draft": "ngram"}, "acceptance"),
        ({"acceptance": 70}, "acceptance"),
        ({"draft": 5, "acceptance": 0.5}, "draft"),
        ({"price": 0}, "price"),
    ],
)
def test_bad_input_names_its_argument(options, named):
    with pytest.raises(InputError) as refusal:
        generate(**options)
    assert refusal.value.inputs == [named]


def test_a_vllm_that_does_not_schedule_ahead_waits_for_each_step():
    old, first, new = (
        tilecast.generate("llama-3.1-8b", gpu="h100", engine=name)
        for name in ("vllm-0.9.1", "vLLM v0.14.0", "vllm")
    )
    assert first.tpot_ms == new.tpot_ms < old.tpot_ms - 1
    assert "0.9.1" in str(old.to_dict())  # so that its row reads back the same
