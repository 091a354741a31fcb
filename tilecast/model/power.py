"""The power limit: under long, heavy load the clock drops until the GPU fits its budget."""

from collections.abc import Iterable

from tilecast.hw_profiles import Gpu
from tilecast.model.timing import TimedLaunch


def outlasts_burst(gpu: Gpu, time_us: float) -> bool:
    return time_us > 1e3 * gpu.measured.burst_ms


def throttle_us(gpu: Gpu, launches: Iterable[tuple[float, TimedLaunch]]) -> float:
    """What the power limit adds to some work that runs over and over: launches, each with its count."""
    measured = gpu.measured
    time_us = energy_us = (
        0.0  # energy as the time for which the tensor cores would draw it at their rated peak
    )
    for count, timed in launches:
        time_us += count * timed.time_us
        energy_us += count * (timed.chip.energy_us + measured.vector_power_share * timed.vector_us)
    if not outlasts_burst(gpu, time_us):
        return 0.0
    burst_us = 1e3 * measured.burst_ms
    return max(0.0, energy_us / measured.sustained_efficiency - time_us) * (1 - burst_us / time_us)
