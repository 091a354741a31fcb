"""The typed, immutable answer that every output renders."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from tilecast.hw_profiles import Accuracy, Evidence, Gpu
from tilecast.model.dtypes import peak_flops
from tilecast.model.launch import Blocks, Launch
from tilecast.model.resources import Bound, Busy, Traffic
from tilecast.model.result import Result
from tilecast.model.timing.core import TimedLaunch, time_launch
from tilecast.model.workloads import Collective, HostWork

WEAKEST_FIRST: tuple[Evidence, ...] = ("extrapolated", "published", "measured")
# A judgement, since nothing checks it: wider than the range of any family that was checked.
UNCHECKED = Accuracy(evidence="extrapolated", low=0.7, high=1.5)
# Whole requests check host costs only in sum, so this is a judgement too: engines' releases differ as much.
HOST_CHECKED = Accuracy(evidence="published", low=0.6, high=2.0)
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
    throttle_us: float = 0.0  # of time_us, what the power limit adds
    host_us: float = 0.0  # of time_us, for which the GPU waits for an engine's host
    stand_in: bool = False  # the workload only resembles what runs, so its timings are no evidence

    @property
    def low_us(self) -> float:
        """With `high_us`, an 80% range. Only a warm cache beats the ideal."""
        return max(self.time_us * self._accuracy.low, self.ideal_us if self.ideal_us <= self.time_us else 0.0)

    @property
    def high_us(self) -> float:
        return self.time_us * self._accuracy.high

    @property
    def evidence(self) -> Evidence:
        return self._accuracy.evidence

    @cached_property
    def ideal_us(self) -> float:
        """Useful FLOPs or unavoidable bytes at rated peaks."""
        work, gpu = self.workload, self.gpu
        if isinstance(work, Collective):
            return 1e6 * work.sent_bytes / gpu.peer_bandwidth(work.gpus)
        return 1e6 * max(work.flops / peak_flops(gpu, work.dtype), work.min_bytes / gpu.hbm_bandwidth)

    @cached_property
    def _accuracy(self) -> Accuracy:
        work, checked = self.workload, self.gpu.accuracy
        if self.stand_in or not checked:
            return UNCHECKED
        if isinstance(work, HostWork):
            return HOST_CHECKED if self.gpu.name in work.engine.host.checked_on else UNCHECKED
        return checked.get(self.main.launch.family, {}).get(work.kind, UNCHECKED)

    @property
    def flops(self) -> float:
        return self.workload.flops

    @cached_property
    def main(self) -> TimedLaunch:
        """The longest launch that does the call's own work: never a combine."""
        launches = self.launches or [time_launch(IDLE, self.gpu)]
        return max(launches, key=lambda timed: (not timed.launch.auxiliary, timed.time_us))

    @cached_property
    def traffic(self) -> Traffic:
        return Traffic.total(timed.traffic for timed in self.launches)

    @cached_property
    def busy_us(self) -> Busy:
        return Busy.total([Busy(launch=self.host_us), *(timed.busy_us for timed in self.launches)])

    @property
    def bound(self) -> Bound:
        return self.busy_us.bound
