import pickle
from itertools import pairwise

import numpy as np
import pytest

import tilecast
from tilecast import InputError
from tilecast.hw_profiles import load_engine
from tilecast.hw_profiles.constants import HostCosts
from tilecast.model.llm.deployment import deploy
from tilecast.model.llm.host import Host
from tilecast.model.llm.transfer import transfer_us
from tilecast.serving.simulation import Plan, Request, Traffic, read_traffic, run
from tilecast.serving.simulation.traffic import MAX_REQUESTS

LLAMA = "llama-3.1-8b"
CHAT = {"input_len": "lognormal:600:1:6000", "output_len": "uniform:1:150", "requests": 200}


def simulate(model=LLAMA, **inputs):
    return tilecast.simulate(model, **{"gpu": "h100", **inputs})


def served(requests, engine="vllm", layout=None, **plan):
    deployment = deploy(LLAMA, "h100", engine=engine, **(layout or {}))
    return run(Plan(deployment, **plan), Traffic(tuple(Request(*one) for one in requests))).served


def vllm_with(table, **changes):
    engine = load_engine("vllm")
    return engine.model_copy(update={table: getattr(engine, table).model_copy(update=changes)})


def test_with_no_engine_a_lone_request_takes_its_steps_times():
    one = simulate(engine="none", concurrency=1, requests=1, input_len=4096, output_len=201)
    prefill, decode = (
        tilecast.prefill(LLAMA, gpu="h100", context=4096),
        tilecast.decode(LLAMA, gpu="h100", context=4196),
    )
    assert one.ttft_ms == pytest.approx(prefill.sustained_us / 1000, rel=0.01)
    assert one.tpot_ms == pytest.approx(decode.time_us / 1000, rel=0.01)
    assert (one.ttft_queue_ms, one.ttft_host_ms) == pytest.approx((0, 0), abs=1e-6)
    assert one.joules == pytest.approx(prefill.joules + 200 * decode.joules, rel=0.02)


def test_the_host_hides_behind_the_gpu_until_it_is_slower_and_only_if_it_runs_ahead():
    def tpot_ms(step_us, runs_ahead=True):
        engine = vllm_with("host", step_us={"hopper": step_us}, schedule_us={"hopper": 0})
        engine = engine.model_copy(
            update={"scheduler": vllm_with("scheduler", runs_ahead=runs_ahead).scheduler}
        )
        return served([(0, 100, 400)], engine)[0].tpot_ms

    gpu_ms = tpot_ms(0)
    assert tpot_ms(3000) == pytest.approx(gpu_ms, rel=0.005)
    assert tpot_ms(20_000) == pytest.approx(20, rel=0.005)
    assert tpot_ms(3000, runs_ahead=False) == pytest.approx(gpu_ms + 3, rel=0.005)


def test_a_small_models_prompt_waits_for_its_launches():
    host = Host.of(deploy("qwen3-0.6b", "h100", engine="vllm"))
    short, long = (
        simulate("qwen3-0.6b", concurrency=1, requests=1, input_len=n, output_len=1) for n in (512, 513)
    )
    piecewise_us = host.front_us(512) + host.prepare_us(1) + 28 * host.piecewise_layer_us
    assert short.ttft_ms == pytest.approx(piecewise_us / 1000, rel=0.02)
    assert long.ttft_host_ms > short.ttft_host_ms + 2 > short.ttft_gpu_ms


def test_a_request_waits_for_the_running_step_and_the_one_queued_behind_it():
    arrivals = [(0, 100, 4000), *((0.1 + 0.1 * turn + 1e-4 * turn**2, 100, 1) for turn in range(100))]
    first, *others = served(arrivals)
    waits = [1000 * one.queue_s / first.tpot_ms for one in others]
    assert 0.9 < min(waits) < 1.2
    assert 1.8 < max(waits) < 2.1


def test_decodes_are_padded_to_the_next_graph():
    host = Host.of(deploy(LLAMA, "h100", engine="vllm"))
    assert [host.padded(n) for n in (1, 2, 3, 5, 9, 257, 512, 513)] == [1, 2, 4, 8, 16, 272, 512, 513]


def test_small_chunks_shorten_the_stall_and_lengthen_ttft():
    small, large = (
        simulate(concurrency=4, requests=40, input_len=8000, output_len="uniform:20:60", chunk_size=n)
        for n in (512, 8192)
    )
    assert small.itl_p99_ms < large.itl_p99_ms / 5
    assert small.ttft_ms > large.ttft_ms


def test_max_seqs_holds_requests_back_in_order():
    three = served([(0, 100, 50)] * 3, max_seqs=1)
    assert all(before.last_s < after.first_s for before, after in pairwise(three))


def test_an_engine_that_does_not_mix_phases_stalls_decodes_for_a_whole_prompt():
    def longest_gap_ms(mixes_phases):
        deployment = deploy(LLAMA, "h100", engine=vllm_with("scheduler", mixes_phases=mixes_phases))
        traffic = Traffic((Request(0, 100, 200), Request(0.2, 8192, 1)))
        return run(Plan(deployment, chunk_size=2048), traffic).percentile("itl", 100)

    assert longest_gap_ms(False) > 3 * longest_gap_ms(True)  # four chunks, against one


def test_a_full_cache_preempts_the_newest_and_keeps_within_its_size():
    full = simulate(concurrency=40, requests=40, input_len=100, output_len=2000, memory_fraction=0.3)
    assert full.served[0].preemptions == 0 < full.served[-1].preemptions
    assert 0.99 < max(sample.cache_share for sample in full.samples) < 1.01
    assert full.latency_s > simulate(concurrency=40, requests=40, input_len=100, output_len=2000).latency_s


def test_the_cache_admits_as_many_requests_as_memory_says():
    memory = tilecast.memory(LLAMA, gpu="h100", engine="vllm", context=15_800)
    crowd = simulate(concurrency=50, requests=50, input_len=15_800, output_len=200)
    assert max(sample.running for sample in crowd.samples) == memory.max_batch


def test_a_prefix_is_found_in_whole_pages_by_all_but_its_first_request():
    shared = simulate(rate=5, requests=100, input_len=2000, prefix_len=1000, prefixes=4, output_len=5)
    assert shared.prefix_hit_rate == pytest.approx(96 * 992 / (100 * 2000))  # 992 = 62 pages of 16
    assert shared.ttft_ms < 0.75 * simulate(rate=5, requests=100, input_len=2000, output_len=5).ttft_ms


def test_a_prefix_is_found_up_to_its_first_other_block_and_until_it_is_evicted():
    ab, ac = (("a", 512), ("b", 512)), (("a", 512), ("c", 512))
    flood = [(10 + turn, 100_000, 1) for turn in range(6)]  # the cache holds about 460,000 tokens
    ones = served([(0, 1024, 1, ab), (1, 1024, 1, ac), (2, 1024, 1, ab), *flood, (200, 1024, 1, ab)])
    assert [one.cached_tokens for one in ones if one.request.prefix] == [0, 512, 1008, 0]


def test_a_shared_prefix_is_held_once():
    crowd = {"concurrency": 100, "requests": 100, "input_len": 20_100, "output_len": 200}
    assert max(sample.running for sample in simulate(**crowd, prefix_len=20_000).samples) == 100


def test_speculation_gives_the_expected_tokens_in_a_step():
    fast = simulate(concurrency=4, requests=40, output_len=2000, draft="ngram", draft_len=4, acceptance=0.7)
    assert fast.itl_ms / fast.tpot_ms == pytest.approx((1 - 0.7**5) / (1 - 0.7), rel=0.02)


def test_a_draft_model_costs_its_steps_or_in_vllm_its_launches():
    def round_ms(draft, engine):
        load = {"concurrency": 4, "requests": 8, "output_len": 2000, "draft_len": 4, "acceptance": 0.7}
        return simulate(draft=draft, engine=engine, **load).itl_ms

    draft_ms = tilecast.decode("llama-3.2-1b", gpu="h100", batch=4, context=2000).time_us / 1000
    added_ms = round_ms("llama-3.2-1b", "sglang") - round_ms("ngram", "sglang")
    assert added_ms == pytest.approx(4 * draft_ms, rel=0.2)
    host = Host.of(deploy(LLAMA, "h100", engine="vllm"), tilecast.load_model("llama-3.2-1b"))
    assert 1000 * round_ms("llama-3.2-1b", "vllm") == pytest.approx(
        4 * host.draft_us + host.step_us, rel=0.05
    )


def test_decodes_read_a_shared_prefix_from_l2_while_it_fits():
    def step_ms(**prefix):
        load = {"concurrency": 48, "requests": 48, "input_len": 8100, "output_len": 300}
        return simulate(**load, **prefix).percentile("itl", 50)

    one, many = step_ms(prefix_len=8000), step_ms(prefix_len=8000, prefixes=12)
    weights_ms = tilecast.decode(LLAMA, gpu="h100", batch=48, context=1).time_us / 1000
    assert weights_ms < one < 0.7 * many < many < step_ms()


def test_a_front_end_that_falls_behind_merges_a_small_batchs_tokens_and_delays_a_large_ones():
    engine = vllm_with("host", reply_us={"hopper": 500})
    small, large = (
        simulate(engine=engine, concurrency=n, requests=n, input_len=16, output_len=200) for n in (100, 200)
    )
    assert small.itl_ms == pytest.approx(100 * 0.5, rel=0.1)
    assert small.tpot_ms < 10
    assert large.tpot_ms == pytest.approx(200 * 0.5, rel=0.05)


def test_a_new_request_waits_for_a_busy_front_end():
    def late_ttft_ms(crowding_us):
        engine = vllm_with("host", crowding_us={"hopper": crowding_us}, reply_us={"hopper": 500})
        return served([(0, 16, 400)] * 50 + [(1, 16, 1)], engine)[-1].ttft_ms

    assert late_ttft_ms(4000) - late_ttft_ms(0) == pytest.approx(50 * 4, rel=0.15)


def test_a_long_prompts_chunks_flow_through_a_pipeline_but_a_decode_does_not():
    one, four = (served([(0, 32_768, 100)], None, {"pp": pp}, chunk_size=2048)[0] for pp in (1, 4))
    assert four.ttft_ms / one.ttft_ms == pytest.approx((16 + 3) / (16 * 4), rel=0.15)
    assert one.tpot_ms < four.tpot_ms < 1.05 * one.tpot_ms


def test_replicas_share_the_load():
    alone, four = simulate(concurrency=16, requests=64), simulate(concurrency=64, requests=256, replicas=4)
    assert four.tokens_per_s == pytest.approx(4 * alone.tokens_per_s, rel=0.02)
    assert np.bincount([one.replica for one in four.served]).tolist() == [64] * 4


def test_separate_prefill_frees_decodes_from_stalls_and_pays_for_the_transfer():
    load = {"rate": 4, "requests": 200, "input_len": 4000, "output_len": 100}
    apart, together = simulate(**load, prefill_replicas=1), simulate(**load, replicas=2)
    assert apart.itl_p99_ms < together.itl_p99_ms / 5
    assert min(one.transfer_s for one in apart.served) == pytest.approx(
        transfer_us(*[apart.deployment] * 2, 4000) / 1e6
    )
    choked = simulate(**load, prefill_replicas=1, network=10)  # 4 x 524 MB a second, against 1.25 GB
    assert (apart.sustained, choked.sustained) == (True, False)


@pytest.mark.parametrize(
    "plan",
    [
        {},
        {"engine": "sglang"},
        {"engine": "none", "chunk_size": 100},
        {"pp": 3, "replicas": 2, "prefix_len": 300, "prefixes": 5},
        {"memory_fraction": 0.23, "prefix_len": 300, "prefixes": 5},
        {"memory_fraction": 0.14, "pp": 2, "engine": "vllm"},
        {"memory_fraction": 0.23, "prefill_replicas": 2, "prefill_tp": 2, "prefix_len": 64},
        {"memory_fraction": 0.23, "prefill_replicas": 2, "engine": "sglang"},
        {"model": "qwen3-30b-a3b", "tp": 4, "ep": 4, "dp_attention": True},
        {"model": "qwen3-next-80b-a3b", "tp": 4, "prefix_len": 64},
        {"model": "gpt-oss-20b", "gpu": "mi300x"},
    ],
)
def test_every_request_ends_and_every_token_is_counted_once(plan):
    never_merging = dict.fromkeys(("vllm", "sglang"), HostCosts(reply_us=0, prompt_token_us=0))
    gpu = tilecast.load_gpu(plan.get("gpu", "h100")).model_copy(update={"host": never_merging})
    result = simulate(**CHAT, rate=60, **plan | {"gpu": gpu})
    assert result.requests == 200
    assert all(one.arrival_s < one.first_s <= one.last_s for one in result.served)
    assert all(one.queue_s + one.gpu_s + one.transfer_s <= one.ttft_ms / 1000 + 1e-9 for one in result.served)
    gaps = result.spreads["itl"]
    assert gaps.ranks[-1] == sum(one.request.output_len - 1 for one in result.served)
    decoding_ms = 1000 * sum(one.last_s - one.first_s for one in result.served)
    assert gaps.mean * gaps.ranks[-1] == pytest.approx(decoding_ms, rel=0.01)
    assert (result.samples[-1].running, result.samples[-1].cache_share) == pytest.approx((0, 0), abs=1e-6)


def test_a_load_is_sustained_below_the_closed_loops_throughput_and_not_above():
    most = simulate(concurrency=400, requests=2000, output_len=100).requests_per_s
    below, above = (simulate(rate=share * most, requests=2000, output_len=100) for share in (0.85, 1.15))
    assert (below.sustained, above.sustained) == (True, False)
    assert not below.warnings
    assert "cannot be sustained" in above.warnings[0]


def test_a_batch_that_swells_is_told_from_one_that_is_still_filling():
    swelling, filling = simulate(rate=25, requests=500), simulate(rate=60, replicas=4, chunk_size=1024)
    assert max(swelling.ttft_p99_ms, filling.ttft_p99_ms) < 1000  # neither has a queue yet
    assert (swelling.sustained, filling.sustained) == (False, True)


def test_percentiles_are_numpys():
    result = simulate(**CHAT, rate=20)
    for percent in 0, 50, 99, 100:
        assert result.percentile("ttft", percent) == pytest.approx(
            np.percentile([one.ttft_ms for one in result.served], percent)
        )


def test_a_seed_fixes_the_run_and_a_result_survives_pickling():
    first, again, other = (simulate(**CHAT, rate=10, seed=seed) for seed in (1, 1, 2))
    assert first.to_dict() == again.to_dict() == pickle.loads(pickle.dumps(first)).to_dict()
    assert first.ttft_ms != other.ttft_ms


def test_drawn_traffic_has_its_distributions_and_its_rate():
    traffic = read_traffic(
        input_len="lognormal:500:1.0:4000", output_len="uniform:10:30", rate=7, requests=5000
    )
    arrivals, inputs, outputs, _ = zip(*traffic.requests, strict=True)
    assert np.percentile(inputs, [50, 84.13, 100]) == pytest.approx([500, 500 * np.e, 4000], rel=0.06)
    assert set(outputs) == set(range(10, 31))
    assert (np.diff(arrivals).mean(), np.diff(arrivals).std()) == pytest.approx((1 / 7, 1 / 7), rel=0.05)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "give the load"),
        ({"rate": 1, "concurrency": 1}, "not both"),
        ({"rate": 1, "requests": MAX_REQUESTS + 1}, "at most 200,000"),
        ({"rate": 1e-12}, "three years"),
        ({"rate": 1, "output_len": 2**30}, "lower `requests`"),
        ({"rate": 1, "input_len": 100_000, "chunk_size": 1}, "raise `chunk_size`"),
        ({"rate": 1, "input_len": "uniform:9:3"}, "LOW must be"),
        ({"rate": 1, "input_len": "lognormal:500:300"}, "SIGMA"),
        ({"rate": 1, "input_len": "normal:5:1"}, "is not a number, uniform"),
        ({"rate": 1, "input_len": 600_000}, "the longest request has 600,256 tokens"),
        ({"rate": 1, "model": "llama-3.1-405b"}, "does not fit"),
        ({"rate": 1, "prefixes": 2}, "needs `prefix_len`"),
        ({"rate": 1, "prefix_len": 2000}, "a part of `input_len`"),
        ({"rate": 1, "prefill_tp": 2}, "needs `prefill_replicas`"),
        ({"rate": 1, "replicas": 10**6}, "at most 1,024"),
        ({"rate": 1, "draft_len": 2}, "needs `acceptance`"),
        ({"trace": "any.csv", "input_len": 5}, "leave `input_len` out"),
    ],
)
def test_bad_input_is_refused(inputs, message):
    with pytest.raises(InputError, match=message):
        simulate(**inputs)


def test_the_closed_form_takes_no_distribution():
    with pytest.raises(InputError, match="must be one number here"):
        tilecast.generate(LLAMA, gpu="h100", input_len="uniform:1:9")
