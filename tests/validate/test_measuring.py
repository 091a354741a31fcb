import math

import pytest

from tilecast.errors import InputError
from tilecast.hw_profiles import load_gpu
from tilecast.kernels import compiler, probes
from tilecast.validate.claims.findings import Finding, Ratio
from tilecast.validate.measure import fa3_trial, nsight
from tilecast.validate.measure.card import Card
from tilecast.validate.measure.checks import awkward_trials, check
from tilecast.validate.measure.shapes import library_trials, own_trials
from tilecast.validate.measure.stopwatch import Timing, launch_count
from tilecast.validate.measure.trace import MARKER, Launched, read_trace
from tilecast.validate.measure.trials import decode, gemm
from tilecast.validate.scores.ranking import losses_pct


def test_a_timing_is_the_median_replay_over_the_launches():
    # Median 100 us over 20 launches; the range is 110 - 98 = 12 us.
    assert Timing.of([100, 98, 110, 99, 101], launches=20) == Timing(5.0, 12.0)


@pytest.mark.parametrize(
    ("launch_us", "input_bytes", "launches"),
    [(5, 1, 60), (400, 1, 20), (50_000, 1, 2), (5, 100, 10), (5, 5000, 2)],  # 8,000 us, and a pool of 1,000
)
def test_launches_fit_one_replay_and_the_pool(launch_us, input_bytes, launches):
    assert launch_count(launch_us, input_bytes, pool_bytes=1000) == launches


def test_a_trace_is_cut_at_its_markers_and_described_by_the_longest_kernel():
    def event(start, name, duration=1):
        launch = {
            "grid": [1, 7, 32],
            "block": [32, 4, 1],
            "registers per thread": 246,
            "shared memory": 81920,
        }
        return {"cat": "kernel", "ts": start, "dur": duration, "name": name, "args": launch}

    names = ["forward pass", MARKER, "void split<128>", "combine", MARKER]
    events = [event(i, name, 9 if "split" in name else 1) for i, name in enumerate(names)][::-1]
    assert read_trace([{"cat": "cuda_runtime"}, *events], 1) == [
        Launched(2, "1x7x32", 128, 246, 81920, "split<128>")
    ]
    assert read_trace(events, 2) == []


def test_counters_are_summed_and_the_combine_is_never_the_main_launch():
    def line(*cells):
        return ",".join(f'"{cell}"' for cell in cells)

    def kernel(number, name, duration, blocks):
        return line(number, name, "1,000", 10, 100, 7, duration, blocks, 128, 246, 16, "81,920", 12.5, 9.9)

    lines = ["==PROF== Connected", line("ID", "Kernel Name", *nsight.METRICS.values()), line("", "", "byte")]
    lines += [
        kernel(0, MARKER, 1, 1),
        kernel(1, "split", 5, 64),
        kernel(2, "combine", 9, 2),
        kernel(3, MARKER, 1, 1),
    ]
    # Two kernels: 2 x 100 sectors of 32 bytes, and 2 x 7 wavefronts of 128.
    assert nsight.parse(lines, 1) == [
        nsight.Counters(2000, 20, 6400, 1792, 64, 128, 246, 81936, 0.125, 0.099)
    ]


def test_a_kernel_that_raises_has_failed(card):
    def errors(trial):
        raise RuntimeError("an illegal memory access")

    card.errors = errors
    result = check(card, gemm("gemv", 1, (8, 8)), exactly=True)
    assert not result.passed and math.isnan(result.error) and "illegal" in result.raised


def test_a_tie_in_the_prediction_is_not_settled_by_the_measurement():
    # Ranked 1st and 2nd alike; the first was measured at 12 against the best of 10.
    assert losses_pct([(5, 12), (5, 10), (9, 15)]) == pytest.approx([20, 0, 50])


@pytest.mark.parametrize(
    ("published", "measured", "verdict"),
    [(16, 8.1, "holds"), (16, 7.9, "smaller"), (16, 1.9, "fails"), (1, 0.99, "holds"), (1, 0.9, "fails")],
)
def test_verdicts(published, measured, verdict):
    # Three quarters of 16 on a log scale is 8, and a quarter is 2.
    assert Finding(None, None, Ratio(published), None, {}, None, Ratio(measured)).verdict == verdict


def test_a_seed_fixes_the_shapes_and_a_gpu_gets_only_what_it_can_run():
    h100, a100 = load_gpu("h100"), load_gpu("a100")
    assert library_trials(h100, 1, 2) == library_trials(h100, 1, 2) != library_trials(h100, 2, 2)
    on_a100 = library_trials(a100, 0, 2) + own_trials(a100, 0, 1)
    assert not [trial for trial in on_a100 if trial.dtype == "fp8" or trial.impl == "wgmma"]


def test_a_missing_flashattention_3_is_named(monkeypatch):
    monkeypatch.setattr("tilecast.validate.measure.serving.flash.find_spec", lambda name: None)
    trial = fa3_trial.Fa3Trial.of(decode("split-kv", 1, (64, 1, 128), 512), "metadata")
    with pytest.raises(InputError, match="FlashAttention-3 is not installed"):
        trial.bind("q", "k", "v")


@pytest.mark.parametrize("name", probes.KERNELS)
def test_a_probe_compiles_with_nothing_in_local_memory(name):
    capability = compiler.HOPPER if "wgmma" in name else (8, 0)
    ptx = compiler.to_ptx(probes.KERNELS[name], "bf16", capability)
    assert compiler.assemble(ptx, capability).stack_bytes == 0


@pytest.mark.gpu
def test_on_a_gpu_every_kernel_passes_its_checks():
    card = Card()
    trials = [trial for trial in awkward_trials() if trial.runs_on(card.nearest_profile())]
    assert [str(trial) for trial in trials if not check(card, trial, exactly=True).passed] == []
