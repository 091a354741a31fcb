"""The closed form with an engine: its defaults, and its agreement with the simulation."""

from functools import partial

import pytest

import tilecast
from tilecast.explain.verdicts import request_cause
from tilecast.tables.read import read_rows

serving = partial(tilecast.generate, gpu="h100", mode="serving")


@pytest.mark.parametrize(
    ("model", "clients", "options"),
    [
        ("llama-3.1-8b", 1, {}),
        ("llama-3.1-8b", 64, {}),
        ("llama-3.1-8b", 13, {"input_len": 6000}),
        ("llama-3.1-8b", 64, {"max_seqs": 16}),
        ("llama-3.1-8b", 64, {"engine": "sglang"}),
        ("llama-3.1-8b", 32, {"engine": "trtllm"}),
        ("qwen3-0.6b", 64, {}),
        ("llama-3.2-1b", 256, {"input_len": 64}),
        ("llama-3.1-8b", 4, {"draft": "llama-3.2-1b", "draft_len": 3, "acceptance": 0.7}),
        ("qwen3-30b-a3b", 32, {}),
        ("llama-3.3-70b", 16, {"tp": 4, "pp": 2, "input_len": 20_000}),
    ],
)
def test_generate_agrees_with_a_simulated_closed_loop(model, clients, options):
    options = {"engine": "vllm", "input_len": 1024, "output_len": 256} | options
    closed_form = serving(model, batch=clients, **options)
    simulated = tilecast.simulate(model, gpu="h100", concurrency=clients, requests=8 * clients, **options)
    assert closed_form.latency_s == pytest.approx(simulated.latency_s, rel=0.1)
    assert closed_form.tokens_per_s == pytest.approx(simulated.tokens_per_s, rel=0.1)
    if clients == 1:
        assert closed_form.ttft_ms == pytest.approx(simulated.ttft_ms, rel=0.1)


def test_a_front_end_limits_a_large_batch_unless_each_dp_group_has_its_own():
    run = partial(serving, "qwen3-30b-a3b", gpu="b200", batch=512, input_len=16, engine="vllm")
    one, four = run(tp=4), run(tp=4, ep=4, dp_attention=True)
    assert "front end" in request_cause(one)
    assert "front end" not in request_cause(four)
    assert four.tokens_per_s > 1.5 * one.tokens_per_s
    assert one.watts < run(tp=4, engine=None).watts * 0.7


def test_an_engine_chunks_by_default_and_that_bounds_the_worst_gap():
    run = partial(serving, "llama-3.1-8b", gpu="a100", batch=16, input_len=16384)
    chunked, whole = run(engine="vllm"), run(engine="vllm", chunk_size=16384)
    assert (chunked.chunk_size, run().chunk_size) == (2048, None)
    assert chunked.max_gap_ms == pytest.approx(249, rel=0.2)
    assert whole.max_gap_ms == pytest.approx(1350, rel=0.15)


def test_an_engine_that_does_not_mix_phases_stalls_for_a_whole_prompt():
    run = serving("llama-3.1-8b", batch=8, input_len=30_000, engine="sglang")
    assert run.max_gap_ms == pytest.approx(run.ttft_ms, rel=0.15)


@pytest.mark.parametrize("mode", ["serving", "static"])
def test_requests_beyond_the_budget_of_sequences_only_wait(mode):
    run = partial(serving, "qwen3-0.6b", gpu="a100", input_len=64, output_len=64, mode=mode)
    full, over = run(batch=256, engine="vllm"), run(batch=512, engine="vllm")
    assert over.tpot_ms == full.tpot_ms
    assert over.tokens_per_s == pytest.approx(full.tokens_per_s, rel=0.05)
    assert any("holds some requests back" in note for note in over.notes)
    assert run(batch=512, engine="vllm", max_seqs=512).wait_ms == run(batch=2048).wait_ms == 0


def test_a_decode_step_is_padded_to_its_graph():
    def tpot_ms(batch):
        return serving("qwen3-30b-a3b", batch=batch, input_len=16, engine="vllm", mode="static").tpot_ms

    assert tpot_ms(9) == pytest.approx(tpot_ms(16), rel=0.03)
    assert tpot_ms(9) > 1.2 * tpot_ms(8)


def test_with_dp_attention_every_rank_prefills_at_once():
    wide = {"ep": 32, "dp_attention": True, "engine": "sglang", "input_len": 2048, "output_len": 500}
    run = partial(serving, "deepseek-v3", batch=1024, **wide)
    assert run().tokens_per_s == pytest.approx(run(mode="static").tokens_per_s, rel=0.1)


@pytest.mark.parametrize("mode", ["serving", "static"])
def test_chunks_flow_through_a_pipeline(mode):
    run = partial(serving, "llama-3.3-70b", tp=8, input_len=127 * 1024, chunk_size=8192, mode=mode)
    # 16 chunks take 16 + 3 turns of a quarter of the layers, and the last ones are the slowest.
    assert 19 / 64 < run(pp=4).ttft_ms / run(pp=1).ttft_ms < 0.36
    assert run(pp=4).tpot_ms == pytest.approx(run(pp=1).tpot_ms, rel=0.1)


def test_an_engine_hides_a_small_steps_norms_and_shared_expert():
    def share(name, **options):
        step = tilecast.decode("deepseek-v3", gpu="h200", tp=8, batch=4, **options)
        (op,) = (op for op in step.operations if op.name == name)
        return op.time_us / (op.count * op.estimate.time_us)

    for name in ("add and norm", "shared down projection"):
        assert share(name, engine="vllm") < 0.5 < share(name)


@pytest.mark.parametrize(("gpu", "impls"), [("mi300x", ["triton", "aiter"]), ("a100", ["fa2"])])
def test_some_backends_run_a_mixed_steps_prompts_and_decodes_apart(gpu, impls):
    step = serving("llama-3.1-8b", gpu=gpu, batch=64, input_len=2048, engine="vllm").prefill
    assert [op.estimate.impl for op in step.operations if op.name == "attention"] == impls


def test_a_small_steps_router_is_one_launch():
    def router(batch):
        step = tilecast.decode("gpt-oss-120b", gpu="b200", batch=batch, engine="vllm")
        return next(op.estimate for op in step.operations if op.name == "router")

    assert len(router(16).launches) == 1
    assert router(16).time_us < 0.6 * router(17).time_us


def test_a_table_may_name_a_checkpoints_four_bit_scheme(tmp_path):
    table = tmp_path / "runs.csv"
    table.write_text(
        "model,gpu,engine,tp,weight_dtype,mode,input_len\n"
        "gpt-oss-120b,b200,vllm,1,mxfp4,serving,922\n"
        "llama-3.3-70b,b200,vllm,1,nvfp4,serving,922\n"
    )
    released, quantised = (row.predict(row.gpu) for row in read_rows(table))
    assert released.latency_s == serving("gpt-oss-120b", gpu="b200", engine="vllm", input_len=922).latency_s
    gemm = next(op.estimate.workload for op in quantised.decode.operations if op.name == "down projection")
    assert (gemm.scales, gemm.sized_dtypes) == ("nvfp4", ("fp4:4.5", "fp4:4.5"))
