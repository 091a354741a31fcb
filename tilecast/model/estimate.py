"""The typed, immutable answer that every output renders."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, cast

from tilecast.hw_profiles import Evidence, Gpu
from tilecast.model.launch import Launch
from tilecast.model.occupancy import Occupancy

Bound = Literal["tensor", "softmax", "sram", "l2", "hbm", "latency", "launch", "link"]
WEAKEST_FIRST: tuple[Evidence, ...] = ("extrapolated", "published", "measured")


class Workload(Protocol):
    @property
    def flops(self) -> float: ...
    @property
    def min_bytes(self) -> float: ...
    @property
    def dtype(self) -> str: ...
    @property
    def kind(self) -> str: ...


class Traffic(NamedTuple):
    hbm_read_bytes: float = 0.0
    hbm_write_bytes: float = 0.0
    l2_bytes: float = 0.0  # between L2 and the SMs, both ways
    sram_bytes: float = 0.0
    l2_read_bytes: float = 0.0
    l2_miss_bytes: float = 0.0  # served by HBM or the last-level cache

    @property
    def hbm_bytes(self) -> float:
        return self.hbm_read_bytes + self.hbm_write_bytes

    @property
    def l2_hit_rate(self) -> float:
        return max(0.0, 1 - self.l2_miss_bytes / self.l2_read_bytes) if self.l2_read_bytes else 0.0

    @classmethod
    def total(cls, parts: Iterable["Traffic"]) -> "Traffic":
        return cls(*map(sum, zip(*parts, strict=True)))


class Busy(NamedTuple):
    """Microseconds that each resource would take alone: an SM's pipes on the busiest SM, memory on the chip."""

    tensor: float = 0.0
    softmax: float = 0.0  # exponentials and other CUDA-core work
    sram: float = 0.0
    l2: float = 0.0
    hbm: float = 0.0
    latency: float = 0.0
    launch: float = 0.0
    link: float = 0.0

    @property
    def bound(self) -> Bound:
        return cast(Bound, self._fields[self.index(max(self))])

    @classmethod
    def total(cls, parts: Iterable["Busy"]) -> "Busy":
        return cls(*map(sum, zip(*parts, strict=True)))


class TimedLaunch(NamedTuple):
    launch: Launch
    occupancy: Occupancy
    blocks: int  # in the grid
    busy_sms: int
    balance: float  # the average SM's work over the busiest one's
    waves: float
    traffic: Traffic
    busy_us: Busy
    time_us: float
    tensor_us: float  # of issued matrix work at the rated peak, which is what draws power


@dataclass(frozen=True)
class Estimate:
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

    @property
    def flops(self) -> float:
        return self.workload.flops

    @property
    def main(self) -> TimedLaunch:
        return main_launch(self.launches)

    @property
    def traffic(self) -> Traffic:
        return Traffic.total(timed.traffic for timed in self.launches)

    @property
    def busy_us(self) -> Busy:
        return Busy.total(timed.busy_us for timed in self.launches)

    @property
    def bound(self) -> Bound:
        return self.busy_us.bound


def main_launch(launches: Sequence[TimedLaunch]) -> TimedLaunch:
    """The longest launch that does the call's own work: never a combine."""
    if len(launches) == 1:
        return launches[0]
    return max(launches, key=lambda timed: (not timed.launch.auxiliary, timed.time_us))
