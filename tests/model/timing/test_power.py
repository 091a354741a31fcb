import pytest

import tilecast
from tilecast import InputError, load_gpu
from tilecast.cli.render.summary import POWER_READ_ON
from tilecast.explain.verdicts import cause
from tilecast.hw_profiles import gpu_names
from tilecast.model.timing.power import Load, idle_watts, throttle_us
from tilecast.validate.datasets.cases import RECORDED
from tilecast.validate.fit.draft import Draft

CUBE = {"m": 8192, "n": 8192, "k": 8192}
LLAMA = {"q_heads": 32, "kv_heads": 8, "head_dim": 128}


def limited(watts, name="h100", **more):
    return load_gpu(name, {"power_limit": f"{watts}W", **more})


@pytest.mark.parametrize(
    ("load", "slowdown"),
    [
        (Load(1e6, 1e6, 560e6), 1),  # just within the 560 W above idle
        (
            Load(1e6, 1e6, 875e6),
            1.25,
        ),  # at 0.8 of the clock it takes 1.25 s, and 0.8 x 875 J = 560 W x 1.25 s
        (Load(1e6, 0, 400e6, 240e6), 1),  # it only waits for HBM, so 0.8 of the clock costs nothing
        (Load(1e6, 0, 1000e6, 240e6), 1.5),  # the voltage stops at 0.6, and 840 J take 1.5 s
    ],
)
def test_the_clock_drops_until_the_load_fits(load, slowdown):
    gpu = load_gpu("h100", {"idle_power": 0.2, "burst_ms": 10})
    assert throttle_us(gpu, load) == pytest.approx((slowdown - 1) * 990e3, abs=1e-3)


@pytest.mark.parametrize("name", gpu_names())
def test_every_gpu_runs_from_idle_to_its_limit(name):
    gpu = load_gpu(name)
    tiny, streaming, large = (
        tilecast.gemm(gpu=gpu, m=m, n=n, k=n) for m, n in ((1, 64), (1, 16384), (16384, 16384))
    )
    assert idle_watts(gpu) < tiny.watts < 1.1 * idle_watts(gpu)
    assert 0.4 * gpu.tdp < streaming.watts <= gpu.power_limit
    assert streaming.sustained_us < 1.1 * streaming.time_us
    assert 0.75 * gpu.tdp < large.watts <= gpu.power_limit
    assert large.joules == pytest.approx(large.watts * large.sustained_us / 1e6)


def test_a_sustained_decode_meets_the_limit_but_slows_little():
    decode = tilecast.attention(gpu="h100", batch=64, kv_len=8192, **LLAMA)
    assert decode.watts == 700 and decode.time_us < decode.sustained_us < 1.15 * decode.time_us


@pytest.mark.parametrize("m", [8192, 131072])  # within a burst, and far beyond one
def test_the_limit_moves_time_and_watts_both_ways(m):
    low, usual, high = (tilecast.gemm(gpu=limited(watts), **CUBE | {"m": m}) for watts in (350, 700, 850))
    assert (low.watts, usual.watts) == (350, 700) and 700 < high.watts <= 850
    assert 1.3 < low.time_us / usual.time_us < 2
    assert high.time_us < usual.time_us
    assert low.evidence == "extrapolated" and "the 350 W power limit is" in cause(low)


def test_a_limit_that_is_not_met_changes_nothing():
    light = [tilecast.attention(gpu=gpu, kv_len=256, **LLAMA) for gpu in ("h100", limited(350))]
    assert len({(one.time_us, one.watts) for one in light}) == 1


def test_a_lower_limit_slows_prefill_more_than_decode():
    def slowdown(step):
        return step("llama-3.1-8b", gpu=limited(400)).time_us / step("llama-3.1-8b", gpu="h100").time_us

    assert 1 < slowdown(tilecast.decode) < slowdown(tilecast.prefill)


def test_a_limit_under_the_idle_power_is_refused():
    with pytest.raises(InputError, match=r"power_limit must be over the 1\d\d W"):
        limited(50)


@pytest.mark.parametrize(
    "change",
    [{"sustained_efficiency": 0.5}, {"burst_ms": 1}, {"hbm_power_share": 0.6}, {"vector_power_share": 0.9}],
)
def test_the_released_power_figures_still_slow_a_long_step(change):
    def time_us(gpu):
        return tilecast.prefill("llama-3.1-8b", gpu=gpu, context=2048).time_us

    assert time_us(load_gpu("h100", change)) > 1.005 * time_us("h100")


@pytest.mark.parametrize(
    ("rest", "tdp"), [("", 700), ("sms = 78", 400), ("[measured]\nsustained_efficiency = 0.5", 400)]
)
def test_a_files_limit_is_its_tdp_if_it_describes_its_own_card(tmp_path, rest, tdp):
    (path := tmp_path / "mine.toml").write_text(f'base = "h100"\npower_limit = "400 W"\n{rest}\n')
    assert (load_gpu(path).power_limit, load_gpu(path).tdp) == (400, tdp)


def test_calibrating_a_capped_card_keeps_its_tdp(tmp_path):
    (path := tmp_path / "mine.toml").write_text('base = "h100"\npower_limit = "400 W"\n')
    Draft(str(path)).save(path, "a test")
    path.write_text(path.read_text() + "[measured]\nsustained_efficiency = 0.7\n")
    assert load_gpu(path).tdp == 700


def test_a_batch_of_requests_draws_between_its_two_phases():
    asked = {"gpu": "h100", "input_len": 2048, "output_len": 100, "tp": 2, "batch": 4}
    for mode in ("static", "serving"):
        run = tilecast.generate("llama-3.1-8b", mode=mode, **asked)
        assert run.decode.watts < run.watts < run.prefill.watts <= 700
        assert run.joules == pytest.approx(run.watts * run.latency_s)
        # Two FLOPs for each of 7.0B layer weights and 4 x 2,148 tokens, on each of two GPUs, and attention.
        assert run.tflops * run.latency_s == pytest.approx(7.0e9 * 4 * 2148 / 1e12, rel=0.08)
    assert tilecast.generate("llama-3.1-8b", step_overhead_us=5000, **asked).watts < 0.7 * run.watts


def test_only_gpus_with_readings_are_called_checked():
    assert set(POWER_READ_ON) == {path.parent.name for path in RECORDED.glob("*/power*.csv")}
