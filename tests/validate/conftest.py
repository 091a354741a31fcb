from types import SimpleNamespace

import pytest

from tilecast.hw_profiles import load_gpu
from tilecast.validate.measure import card as card_module
from tilecast.validate.measure.microbenchmarks import Probed
from tilecast.validate.measure.nsight import Counters
from tilecast.validate.measure.power import Sustained
from tilecast.validate.measure.stopwatch import Timing
from tilecast.validate.measure.trace import Launched


class ModelCard(card_module.Card):
    """An H200 whose kernels take what the model says of `truth`, times `slowdown`."""

    def __init__(self):
        self.name, self.has_kernels = "NVIDIA H200", True
        self.libraries = ()
        self.truth, self.slowdown = load_gpu("h200"), 1.0
        self.wrong, self.timed, self.interrupt_after, self.profiled = {}, [], None, False
        self.properties = SimpleNamespace(
            major=9,
            minor=0,
            multi_processor_count=132,
            clock_rate=1_980_000,
            memory_clock_rate=3_201_000,
            memory_bus_width=6016,
            total_memory=143155 * 2**20,
            L2_cache_size=60 * 2**20,
            shared_memory_per_multiprocessor=233472,
            max_threads_per_multi_processor=2048,
            warp_size=32,
        )

    versions = "NVIDIA H200; torch 2.11.0; CUDA 13.0"

    def has(self, library):
        return library == "torch" or library in self.libraries

    def compile_kernels(self):
        pass

    def time(self, trial):
        assert not self.profiled, "the profiler slows whatever is timed after it"
        if len(self.timed) == self.interrupt_after:
            raise KeyboardInterrupt
        self.timed.append(trial)
        return Timing(self.slowdown * trial.predicted_us(self.truth), 0.3)

    def sustain(self, trial):
        assert not self.profiled
        estimate = trial.predict(self.truth)
        return Sustained(estimate.sustained_us, 1.1 * estimate.watts, 1500.0, self.truth.power_limit)

    def trace(self, trials):
        self.profiled = True
        return [Launched(1, "1x2x3", 128, 255, 65536, f"{trial.impl}_kernel") for trial in trials]

    def errors(self, trial):
        return self.wrong.get(trial.impl, 0.002), 0.002

    def disagreement(self, trial):
        return 0.003

    def counters(self, trials):
        estimates = [trial.predict(self.truth) for trial in trials]
        return [
            Counters(*(round(1.25 * size) for size in e.traffic[:4]), e.main.blocks, 128, 255, 0, 0.999, 0.9)
            for e in estimates
        ]

    def probe(self, gpu):
        rates = 4.5e12, 10e12, 33e12, 850e12, 700e12
        return Probed(*rates, hbm_latency_us=0.35, l2_latency_us=0.15, launch_us=0.8)


@pytest.fixture
def card(monkeypatch, tmp_path):
    """Stands in for this machine's GPU, in an empty working folder."""
    stand_in = ModelCard()
    monkeypatch.setattr(card_module, "Card", lambda: stand_in)
    monkeypatch.setattr("tilecast.validate.measure.run.LIBRARY_SHAPES", 1)
    monkeypatch.setattr("tilecast.validate.measure.run.POWER_SHAPES", 2)
    monkeypatch.setattr("tilecast.validate.measure.run.OWN_SHAPES", 1)
    monkeypatch.setattr("tilecast.cli.commands.calibrate.LIBRARY_SHAPES", 2)
    monkeypatch.chdir(tmp_path)
    return stand_in


@pytest.fixture
def no_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr(card_module, "find_spec", lambda name: None)
    monkeypatch.chdir(tmp_path)
