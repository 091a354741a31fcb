from statistics import fmean

from tilecast.grouping import grouped
from tilecast.hw_profiles import load_gpu
from tilecast.validate.datasets.replays import replay_cases
from tilecast.validate.fit.refit import refit

LIMITS = {"TTFT": 15, "p99 TTFT": 15, "TPOT": 7, "p99 ITL": 20, "latency": 7, "throughput": 5}


def test_the_built_in_costs_replay_the_real_servers():
    """A guard against a change of mechanism that was not followed by a refit."""
    gpu = load_gpu("h100")
    for label, cases in grouped(replay_cases(), lambda case: case.label).items():
        errors = [100 * abs(case.predict(gpu).time_us / case.measured_us - 1) for case in cases]
        assert len(errors) == (13 if "draft" in label else 168)
        assert fmean(errors) < LIMITS[label.partition(", ")[2]], label


def test_a_replay_fits_only_the_host_costs_that_it_meets():
    cases = list(replay_cases())[:12]  # a dense model's one client, with short prompts and with long ones
    fitted = {constant.name for constant in refit(cases, ["vllm", "gpu"], folded=False).values}
    assert {"piecewise_layer_us", "request_us", "prompt_token_us"} <= fitted
    assert not fitted & {"eager_experts_us", "layer_us", "hbm_efficiency"}
