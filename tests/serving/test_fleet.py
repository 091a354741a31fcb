import json
import shlex
from dataclasses import replace
from functools import partial

import pytest

import tilecast
from tilecast import InputError, compare, simulate
from tilecast.model.llm.deployment import deploy
from tilecast.serving.fleet import sizing, trials
from tilecast.serving.fleet.launch import launch_command
from tilecast.serving.fleet.sizing import _least
from tilecast.serving.simulation import Plan
from tilecast.serving.simulation.calls import read_plan

MODEL = "llama-3.1-8b"
TRAFFIC = {
    "rate": 80,
    "input_len": "lognormal:1000:0.8:8k",
    "output_len": "uniform:20:100",
    "prefix_len": 100,
}
TARGETS = {"max_ttft_ms": 600, "max_itl_ms": 60}
PLAN = "tp pp ep dp_attention chunk_size max_seqs replicas prefill_replicas prefill_tp"
size = partial(compare, MODEL, gpu="h100", **TRAFFIC)


def replayed(row, **changes):
    return simulate(MODEL, gpu=row["gpu"], **TRAFFIC | {key: row[key] for key in PLAN.split()} | changes)


def meets(run):
    return run.ttft_p99_ms <= TARGETS["max_ttft_ms"] and run.itl_p99_ms <= TARGETS["max_itl_ms"]


@pytest.fixture(scope="module")
def sized():
    return size(price=2, **TARGETS)


def test_the_plan_meets_the_targets_in_simulate_and_has_no_replica_to_spare(sized):
    row = sized.to_dict()
    run = replayed(row)
    assert row["meets_targets"] and meets(run)
    assert (run.ttft_p99_ms, run.joules_per_token) == (row["ttft_p99_ms"], row["joules_per_token"])
    assert not meets(replayed(row, replicas=row["replicas"] - 1))


def test_it_breaks_just_past_max_rate(sized):
    row = sized.to_dict()
    assert row["max_rate"] >= 80 and meets(replayed(row, rate=row["max_rate"]))
    assert not meets(replayed(row, rate=1.3 * row["max_rate"]))


def test_the_bill_covers_the_whole_fleet(sized):
    row = sized.to_dict()
    assert row["gpus_needed"] == replayed(row).plan.gpus > 1
    assert row["cost_per_hour"] == 2 * row["gpus_needed"]
    assert row["cost_per_request"] == pytest.approx(row["cost_per_hour"] / (3600 * 80))
    assert row["cost_per_mtok"] == pytest.approx(1e6 * row["cost_per_request"] / 60, rel=0.03)  # tokens out


def test_a_gap_shorter_than_a_chunk_makes_separate_prefill_pay():
    choice = size(tp=1, pp=1, chunk_size=4096, max_ttft_ms=600, max_itl_ms=25).winner
    assert choice.fleet.plan.prefill_replicas and "Separate prefill pays" in choice.reason
    assert [json.loads(shlex.split(line)[-1])["kv_role"] for line in choice.launch_command.splitlines()] == [
        "kv_consumer",
        "kv_producer",
    ]


def test_the_search_goes_on_when_the_closed_form_is_far_too_hopeful():
    # Long prompts queue in bursts, so the likeliest layout needs over twice the replicas that it was given.
    traffic = {"rate": 50, "input_len": "lognormal:2000:1:32k", "output_len": 100, "requests": 500}
    ask = partial(compare, MODEL, gpu="h100", pp=1, prefill_replicas=0, max_ttft_ms=600, **traffic)
    assert ask(tp=[2, 4]).winner.gpus_needed <= ask(tp=4).winner.gpus_needed


def test_a_rival_that_only_won_a_brief_run_does_not_displace_a_sound_plan(monkeypatch):
    def lucky(best, *_):
        yield best._replace(plan=replace(best.plan, replicas=1, max_seqs=1))

    monkeypatch.setattr(sizing, "_challengers", lucky)
    (choice,) = size(tp=1, pp=1, prefill_replicas=0, requests=300, **TARGETS).choices
    assert meets(choice.fleet.simulation)


def test_a_lower_percentile_is_a_looser_target():
    ask = partial(size, tp=1, pp=1, replicas=4, prefill_replicas=0, chunk_size=2048, max_ttft_ms=120)
    strict = ask()
    assert ask(percentile=50).winner and not strict.winner
    assert "misses the p99 TTFT target" in strict.verdict


def test_a_target_out_of_reach_is_not_chased_with_a_replica_for_each_request():
    ask = partial(compare, MODEL, gpu="h100", tp=1, pp=1, rate=5, requests=100, max_ttft_ms=5)
    [nearest], [plain] = ask().choices, ask(prefill_replicas=0).choices
    assert not nearest.meets_targets and nearest.gpus_needed < 5 * nearest.fleet.simulation.latency_s
    assert nearest.fleet.simulation.ttft_p99_ms <= plain.fleet.simulation.ttft_p99_ms


def test_given_workers_that_fall_short_get_the_rate_that_they_can_take():
    row = size(tp=1, pp=1, replicas=1, prefill_replicas=0, **TARGETS).to_dict()
    assert (row["meets_targets"], row["gpus_needed"]) == (False, 1)
    assert row["max_rate"] < 80 and meets(replayed(row, rate=row["max_rate"]))


def test_a_fleet_too_large_to_fill_in_one_run_is_sized_for_its_steady_state():
    ask = partial(
        compare,
        MODEL,
        gpu="h100",
        tp=1,
        pp=1,
        prefill_replicas=0,
        chunk_size=2048,
        output_len=100,
        max_tpot_ms=40,
    )
    small, large = ask(rate=100).winner, ask(rate=3000).winner
    assert large.gpus_needed == pytest.approx(3000 / small.max_rate * small.gpus_needed, rel=0.2)


def test_a_trace_is_sized_for_its_bursts(tmp_path):
    def gpus(name, arrival_s):
        trace = tmp_path / name
        rows = (f"{arrival_s(number)},2000,20" for number in range(400))
        trace.write_text("\n".join(["arrival_s,input_len,output_len", *rows]))
        return compare(MODEL, gpu="h100", tp=1, pp=1, trace=trace, max_ttft_ms=1000).winner.gpus_needed

    assert gpus("even.csv", lambda number: number / 4) == 1
    assert gpus("bursts.csv", lambda number: number // 100 * 25 + number % 100 / 100) >= 3


def test_a_long_trace_is_sized_for_a_burst_outside_its_busiest_stretch(tmp_path, monkeypatch):
    monkeypatch.setattr(trials, "BRIEF_REQUESTS", 200)
    monkeypatch.setattr(trials, "BUSIEST_REQUESTS", 100)
    arrivals_s = [*(at / 10 for at in range(150)), *range(20, 100), *[100] * 40, *range(101, 180)]
    rows = (f"{arrival_s},2000,5" for arrival_s in arrivals_s)
    (trace := tmp_path / "trace.csv").write_text("\n".join(["arrival_s,input_len,output_len", *rows]))
    given = {"gpu": "h100", "tp": 1, "pp": 1, "prefill_replicas": 0, "chunk_size": 2048, "trace": trace}
    replicas = compare(MODEL, max_ttft_ms=600, **given).winner.gpus_needed
    enough, fewer = (simulate(MODEL, replicas=count, **given) for count in (replicas, replicas - 1))
    assert enough.ttft_p99_ms <= 600 < fewer.ttft_p99_ms


def test_requests_for_one_token_are_sized_by_their_prefill():
    row = compare(
        MODEL, gpu="h100", tp=1, pp=1, rate=100, input_len=4096, output_len=1, max_ttft_ms=2000
    ).to_dict()
    busy = 100 * tilecast.prefill(MODEL, gpu="h100", context=4096, engine="vllm").time_us / 1e6
    assert row["meets_targets"] and 0.9 * busy < row["gpus_needed"] < 1.4 * busy


def test_a_prefill_worker_that_is_too_small_is_a_miss():
    result = compare("llama-3.1-70b", gpu="h100", tp=4, pp=1, rate=1, prefill_tp=1)
    assert not result.winner and "misses a prefill worker" in result.verdict


def test_a_gpu_that_cannot_hold_the_model_has_the_same_keys_and_no_figures():
    rows = tilecast.sweep(
        compare, "llama-3.1-70b", gpu="h100,mi300x", tp=1, pp=1, rate=0.2, requests=30, price=2
    )
    assert rows[0].keys() == rows[1].keys()
    assert [(row["fits"], row["cost_per_hour"]) for row in rows] == [(True, 2), (False, None)]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"rate": 1, "users": 8}, "users"),
        ({"rate": 1, "batch": 8}, "batch"),
        ({"rate": 1, "mode": "static"}, "mode"),
        ({"rate": 1, "percentile": 101}, "percentile"),
        ({"rate": 1, "prefill_replicas": 0, "prefill_tp": 2}, "prefill_tp"),
        ({"percentile": 90}, "percentile"),
        ({"replicas": 2}, "replicas"),
        ({"prefix_len": 2}, "prefix_len"),
        ({"input_len": "uniform:1:9"}, "input_len"),
    ],
)
def test_an_input_that_would_go_unused_is_refused(options, named):
    with pytest.raises(InputError) as refusal:
        compare(MODEL, gpu="h100", **options)
    assert named in refusal.value.inputs


@pytest.mark.parametrize("start", [1, 5, 17, 40])
def test_the_least_count_is_found_from_any_guess(start):
    for least in range(1, 42):
        assert _least(least.__le__, start, 1, 40, 2) == (least if least <= 40 else None)


@pytest.mark.parametrize(
    ("engine", "line"),
    [
        (
            "vllm",
            "vllm serve deepseek-ai/DeepSeek-V3 --tensor-parallel-size 1 --data-parallel-size 16 "
            "--enable-expert-parallel --all2all-backend deepep_v2 --max-num-batched-tokens 512 "
            "--max-num-seqs 64 --max-model-len 4096 --kv-cache-dtype fp8 --nnodes 2 --node-rank 0 "
            '--master-addr "$HEAD_NODE"',
        ),
        (
            "sglang",  # which divides both budgets among the 16 ranks
            "python -m sglang.launch_server --model-path deepseek-ai/DeepSeek-V3 --tp-size 16 --dp-size 16 "
            "--enable-dp-attention --moe-dense-tp-size 1 --ep-size 16 --moe-a2a-backend deepep "
            "--chunked-prefill-size 8192 "
            "--max-running-requests 1024 --context-length 4104 --kv-cache-dtype fp8_e4m3 --nnodes 2 "
            '--node-rank 0 --dist-init-addr "$HEAD_NODE:5000"',
        ),
        ("trtllm", None),
    ],
)
def test_each_engine_gets_the_layout_in_its_own_flags(engine, line):
    given = {"ep": 16, "engine": engine, "kv_dtype": "fp8", "chunk_size": 512, "max_seqs": 64}
    assert launch_command(read_plan("deepseek-v3", "h100", given), 4096) == line


@pytest.mark.parametrize(
    ("model", "given", "words"),
    [
        # 512 / (1 + 3) sequences, and vLLM takes a token for each out of the budget.
        (
            MODEL,
            {"draft": "llama-3.2-1b", "acceptance": 0.7, "chunk_size": 512},
            "batched-tokens 640 --max-num-seqs 128 ",
        ),
        (MODEL, {"tp": 4, "pp": 3}, "--nnodes 3 "),  # on two, a stage would span them
        (MODEL, {"kv_dtype": "int8"}, "--kv-cache-dtype int8_per_token_head"),
        (MODEL, {"dtype": "int8"}, 'serve "$MODEL" '),
        (MODEL, {"engine": "sglang", "chunk_size": 1000}, "--chunked-prefill-size 1024 "),
        ("llama-2-7b", {"engine": "sglang"}, "--context-length 4096"),  # the model's own limit
        ("llama-2-7b-awq", {}, 'serve "$MODEL" '),
        ("deepseek-v3", {"ep": 16, "prefill_replicas": 1}, "low_latency --max-num-batched-tokens 256 "),
    ],
)
def test_the_command_keeps_to_what_the_engine_starts_with(model, given, words):
    assert words in launch_command(read_plan(model, "h100", {"engine": "vllm"} | given), 4096)


def test_the_command_loads_the_weights_that_were_asked_for():
    def words(weight_dtype):
        return launch_command(
            Plan(deploy(MODEL, "h100", engine="vllm", weight_dtype=weight_dtype)), 99
        ).split()

    assert words("fp8")[2] == "meta-llama/Llama-3.1-8B" and words("fp8")[-2:] == ["--quantization", "fp8"]
    assert words("int4")[2] == '"$MODEL"' and "--quantization" not in words("int4")


def test_a_checkpoints_folder_is_quoted_for_the_shell(tmp_path):
    folder = tmp_path / "it's $(my) model; v2"
    folder.mkdir()
    sizes = {"hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 512}
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 999, **sizes}))
    command = compare(folder, gpu="h100", tp=1, pp=1, batch=4).winner.launch_command
    assert command.startswith(f"vllm serve {shlex.quote(str(folder))} ") and "--max-num-seqs 4 " in command
    drafted = launch_command(
        read_plan(MODEL, "h100", {"engine": "vllm", "draft": folder, "acceptance": 0.7}), 99
    )
    assert json.loads(shlex.split(drafted)[-1])["model"] == str(folder)
    two_lines = folder.rename(tmp_path / "a\n$(b)")
    assert launch_command(Plan(deploy(two_lines, "h100", engine="vllm")), 99).startswith(
        'vllm serve "$MODEL"'
    )
