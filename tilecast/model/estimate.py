"""The typed, immutable answer that every output renders."""

from dataclasses import dataclass, field
from functools import cached_property

from tilecast.hw_profiles import Accuracy, Evidence, Gpu
from tilecast.model.dtypes import peak_flops
from tilecast.model.evidence import accuracy_of, unchecked
from tilecast.model.launch import Blocks, Launch
from tilecast.model.resources import Bound, Busy, Traffic
from tilecast.model.result import Result
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.timing.core import TimedLaunch, time_launch
from tilecast.model.timing.power import Load, Sustainable, load_of
from tilecast.model.workloads import Collective, Workload

IDLE = Launch("none", "elementwise", 32, 0, 0, (Blocks.alike(1, 0),), ())  # the `main` of host work


@dataclass(frozen=True)
class Estimate(Result, Sustainable):
    """What one call costs on one GPU, and why."""

    workload: Workload
    gpu: Gpu
    impl: str
    launches: tuple[TimedLaunch, ...]
    time_us: float
    throttle_us: float = 0.0  # of time_us, what the power limit adds
    host_us: float = 0.0  # of time_us, for which the GPU waits for an engine's host
    stand_in: bool = False  # the workload only resembles what runs, so its timings are no evidence
    choice: KernelChoice = field(default_factory=KernelChoice)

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
            within, between = work.shortest_routes(gpu)
            peers = min(work.gpus, gpu.node_gpus)
            return 1e6 * max(within / gpu.peer_bandwidth(peers), between / work.network_bandwidth)
        return 1e6 * max(work.flops / peak_flops(gpu, work.dtype), work.min_bytes / gpu.hbm_bandwidth)

    @cached_property
    def _accuracy(self) -> Accuracy:
        if self.stand_in:
            return unchecked(self.gpu)
        return accuracy_of(self.workload, self.gpu, self.impl, self.main.launch, self.choice)

    @property
    def flops(self) -> float:
        return self.workload.flops

    @property
    def tflops(self) -> float:
        return self.flops / self.time_us / 1e6

    @cached_property
    def load(self) -> Load:
        return load_of(self.gpu, self.launches, self.flops, self.host_us)

    @property
    def _loaded(self) -> tuple[Gpu, Load]:
        return self.gpu, self.load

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
