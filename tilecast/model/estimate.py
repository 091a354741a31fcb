"""The typed, immutable answer that every output renders."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from tilecast.hw_profiles import Evidence, Gpu
from tilecast.model.launch import Blocks, Launch
from tilecast.model.resources import Bound, Busy, Traffic
from tilecast.model.result import Result
from tilecast.model.timing.core import TimedLaunch, time_launch

WEAKEST_FIRST: tuple[Evidence, ...] = ("extrapolated", "published", "measured")
IDLE = Launch("none", "elementwise", 32, 0, 0, (Blocks.alike(1, 0),), ())  # the `main` of host work


class Workload(Protocol):
    @property
    def flops(self) -> float: ...
    @property
    def min_bytes(self) -> float: ...
    @property
    def dtype(self) -> str: ...
    @property
    def kind(self) -> str: ...


@dataclass(frozen=True)
class Estimate(Result):
    """What one call costs on one GPU, and why."""

    workload: Workload
    gpu: Gpu
    impl: str
    launches: tuple[TimedLaunch, ...]
    time_us: float
    low_us: float  # with high_us, an 80% range
    high_us: float
    ideal_us: float  # useful FLOPs or unavoidable bytes at rated peaks
    evidence: Evidence
    throttle_us: float = 0.0  # of time_us, what the power limit adds
    host_us: float = 0.0  # of time_us, for which the GPU waits for an engine's host

    @property
    def flops(self) -> float:
        return self.workload.flops

    @cached_property
    def main(self) -> TimedLaunch:
        return main_launch(self.launches or (time_launch(IDLE, self.gpu),))

    @cached_property
    def traffic(self) -> Traffic:
        return Traffic.total(timed.traffic for timed in self.launches)

    @cached_property
    def busy_us(self) -> Busy:
        return Busy.total([Busy(launch=self.host_us), *(timed.busy_us for timed in self.launches)])

    @property
    def bound(self) -> Bound:
        return self.busy_us.bound


def main_launch(launches: Sequence[TimedLaunch]) -> TimedLaunch:
    """The longest launch that does the call's own work: never a combine."""
    if len(launches) == 1:
        return launches[0]
    return max(launches, key=lambda timed: (not timed.launch.auxiliary, timed.time_us))
