"""The power limit: under long, heavy load the clock drops until the GPU fits its budget."""

from collections.abc import Iterable
from math import sqrt

from tilecast.hw_profiles import Gpu
from tilecast.model.timing.core import TimedLaunch


def outlasts_burst(gpu: Gpu, time_us: float) -> bool:
    return time_us > 1e3 * gpu.measured.burst_ms


def throttle_us(gpu: Gpu, calls: Iterable[tuple[float, Iterable[TimedLaunch]]], idle_us: float) -> float:
    """What the power limit adds to some work that runs over and over: calls' launches, with their counts."""
    measured, vector_share = gpu.measured, gpu.measured.vector_power_share
    time_us, energy_us = idle_us, 0.0
    for count, launches in calls:
        for timed in launches:
            time_us += count * timed.time_us
            energy_us += count * (timed.chip.energy_us + vector_share * timed.vector_us)
    if not outlasts_burst(gpu, time_us):
        return 0.0
    # Voltage falls with the clock, so power goes as its square. Tensor work alone slows from the burst's
    # efficiency to the sustained one.
    slowdown = sqrt(energy_us / time_us * measured.tensor_efficiency) / measured.sustained_efficiency
    return max(0.0, slowdown - 1) * (time_us - 1e3 * measured.burst_ms)
