import pytest

from tilecast import load_gpu
from tilecast.hw_profiles.constants import HostCosts
from tilecast.validate.datasets.published_requests import closed_loops, request_cases

# Made-up rows, in the published table's columns.
RUNS = """\
source,model,gpu,engine,tp,weight_dtype,kv_dtype,mode,batch,input_len,output_len,ttft_ms,tpot_ms,latency_s,energy_j_per_token,notes
a,llama-3.1-8b,h100,trtllm,1,fp8,,serving,16,1000,101,100,9,,,stat=mean; mean_concurrency=12.2
a,qwen3-30b-a3b,h200,sglang,2,bf16,,serving,8,500,100,,,2,,
a,llama-3.1-8b,h100,vllm,1,bf16,,serving,16,1000,100,,,2,,suspect=cached prompts
a,llama-3.1-8b,h100,vllm,1,bf16,,serving,900,9000,100,,,2,,
a,llama-3.1-8b,h100,nim,1,bf16,,serving,16,1000,100,,,2,,
a,llama-3.1-8b,h100,vllm,1,bf16,,disagg,4,200,20,,,0.2,,decode_workers=1; prefill_workers=1; prefill_tp=1
a,llama-3.1-8b,h100,vllm,1,bf16,,steady,8,,600,,,,0.4,token_weighted_output_len=900
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "serving").mkdir()
    (tmp_path / "serving" / "runs.csv").write_text(RUNS)
    return tmp_path


def test_only_sound_closed_loops_whose_cache_has_room_are_scored(folder):
    (dense, dense_s), (experts, experts_s) = closed_loops(folder)
    assert (dense.arguments["batch"], dense.arguments["kv_dtype"], dense_s) == (
        12,
        "fp8",
        1.0,
    )  # 100 + 100 x 9 ms
    assert (experts.arguments["kv_dtype"], experts_s) == ("bf16", 2)


def test_a_case_follows_generate_as_the_fit_moves_the_hosts_costs(folder):
    for (row, _), case in zip(closed_loops(folder), request_cases(folder), strict=False):
        costs = {row.arguments["engine"]: HostCosts(layer_us=40, sequence_us=70)}
        for gpu in (row.gpu, row.gpu.model_copy(update={"host": costs})):
            assert case.predict(gpu).time_us == pytest.approx(1e6 * row.predict(gpu).latency_s, rel=0.02)


def test_other_loads_are_scored_and_steer_nothing(folder):
    *_, separate, energy = request_cases(folder)
    assert (separate.label, energy.label) == ("latency with separate prefill", "energy per token")
    for case in (separate, energy):
        assert not case.fitted
        assert case.predict(load_gpu("h100")).time_us == pytest.approx(case.measured_us, rel=0.5)
