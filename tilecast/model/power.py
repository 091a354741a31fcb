"""The power limit: under long, heavy load the clock drops until the GPU fits its budget."""

from collections.abc import Iterable

from tilecast.hw_profiles import Gpu
from tilecast.model.estimate import TimedLaunch


def throttle_us(gpu: Gpu, launches: Iterable[tuple[float, TimedLaunch]]) -> float:
    """What the power limit adds to a stretch of work: launches, each with how often it runs."""
    time_us = load_us = 0.0
    measured = gpu.measured
    for count, timed in launches:
        time_us += count * timed.time_us
        load_us += count * (timed.tensor_us + measured.hbm_power_share * timed.busy_us.hbm)
    sustained_us = load_us / (measured.sustained_efficiency + 0.1)
    return max(0.0, sustained_us - time_us) * time_us / (time_us + 1000 * measured.burst_ms)
