"""What a call asks of each of a GPU's resources, in bytes and in time."""

from collections.abc import Iterable
from typing import Literal, NamedTuple, cast

Bound = Literal["tensor", "softmax", "sram", "l2", "hbm", "latency", "launch", "link"]
RESOURCES: dict[Bound, str] = {
    "tensor": "tensor cores",
    "softmax": "softmax and other CUDA-core work",
    "sram": "shared memory",
    "l2": "L2",
    "hbm": "HBM",
    "latency": "latency",
    "launch": "launch cost",
    "link": "the links between GPUs",
}


class Traffic(NamedTuple):
    hbm_read_bytes: float = 0.0
    hbm_write_bytes: float = 0.0
    l2_bytes: float = 0.0  # between L2 and the SMs, both ways
    sram_bytes: float = 0.0
    l2_read_bytes: float = 0.0
    l2_miss_bytes: float = 0.0  # served by HBM or the last-level cache
    # Reads are counted as a profiler counts them, each launch from a cold cache. This much of them was
    # written by the launch before and is in fact still cached, so it costs no time.
    handed_over_bytes: float = 0.0

    @property
    def hbm_bytes(self) -> float:
        """What HBM really moves, both ways."""
        return self.hbm_read_bytes - self.handed_over_bytes + self.hbm_write_bytes

    @property
    def l2_hit_rate(self) -> float:
        return max(0.0, 1 - self.l2_miss_bytes / self.l2_read_bytes) if self.l2_read_bytes else 0.0

    @classmethod
    def total(cls, parts: Iterable["Traffic"]) -> "Traffic":
        return cls(*map(sum, zip(*parts, strict=True)))


class Busy(NamedTuple):
    """Microseconds that each resource would take alone: pipes on the busiest SM, memory on the chip."""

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
