"""Power: what work costs in energy, and how far the clock drops until the GPU fits its limit.

A GPU draws its idle power, plus some energy for each FLOP and each byte. Voltage falls with the clock, and
the chip's energies fall with it, but HBM's does not. Nor does the time spent waiting for HBM grow.
"""

from collections.abc import Iterable
from functools import lru_cache
from math import sqrt
from typing import NamedTuple

from tilecast.hw_profiles import Gpu
from tilecast.model.launch import larger, smaller
from tilecast.model.timing.core import SHARPNESS, TimedLaunch

# Below this share of the clock, voltage falls no further. It is assumed, since we never lowered a limit.
LOWEST_VOLTAGE_CLOCK = 0.6
# The FLOPs that a large GEMM gets from a byte of each level. Warps that load their own operands share less.
GEMM_FLOPS_PER_HBM_BYTE, GEMM_FLOPS_PER_L2_BYTE = 1000, 100
GEMM_FLOPS_PER_SRAM_BYTE, ASYNC_GEMM_FLOPS_PER_SRAM_BYTE = 32, 48
LEAST_TENSOR_SHARE = 0.2  # of that GEMM's energy, however a profile's figures disagree
MOST_HBM_SHARE = 0.4  # of the TDP. The rest of a larger `hbm_power_share` is spent on the chip


class Load(NamedTuple):
    """Some work, at the clock of a burst."""

    time_us: float = 0.0
    clocked_us: float = 0.0  # of that, what a lower clock stretches
    chip_uj: float = 0.0
    hbm_uj: float = 0.0

    @classmethod
    def total(cls, counted: Iterable[tuple[float, "Load"]]) -> "Load":
        time_us = clocked_us = chip_uj = hbm_uj = 0.0
        for count, load in counted:
            time_us += count * load.time_us
            clocked_us += count * load.clocked_us
            chip_uj += count * load.chip_uj
            hbm_uj += count * load.hbm_uj
        return cls(time_us, clocked_us, chip_uj, hbm_uj)


class Energies(NamedTuple):
    """What a GPU's work costs at the voltage of a burst. Energies are in microjoules."""

    tensor_w: float  # at the rated rate
    vector_w: float  # while busy
    l2_byte_uj: float
    sram_byte_uj: float
    fabric_byte_uj: float  # on the chip, for a byte of HBM
    hbm_byte_uj: float


def idle_watts(gpu: Gpu) -> float:
    return gpu.measured.idle_power * gpu.tdp


@lru_cache(maxsize=64)
def energies_of(gpu: Gpu) -> Energies:
    """A large GEMM meets the TDP at `sustained_efficiency`, which sets the tensor cores' energy."""
    measured = gpu.measured
    voltage_squared = larger(LOWEST_VOLTAGE_CLOCK, measured.sustained_efficiency / measured.tensor_efficiency)
    gemm_w = (gpu.tdp - idle_watts(gpu)) / (measured.sustained_efficiency * voltage_squared)
    l2_byte_j = gpu.tdp * measured.l2_power / gpu.l2_bandwidth
    sram_byte_j = gpu.tdp * measured.sram_power / gpu.sram_bandwidth
    fabric_byte_j = gpu.tdp * measured.fabric_power / gpu.hbm_bandwidth
    per_sram_byte = ASYNC_GEMM_FLOPS_PER_SRAM_BYTE if gpu.has("async_mma") else GEMM_FLOPS_PER_SRAM_BYTE
    feed_w = gpu.tensor_rate * (
        fabric_byte_j / GEMM_FLOPS_PER_HBM_BYTE
        + l2_byte_j / GEMM_FLOPS_PER_L2_BYTE
        + sram_byte_j / per_sram_byte
    )
    scale = 1e6 * smaller(1.0, (1 - LEAST_TENSOR_SHARE) * gemm_w / feed_w) if feed_w else 0.0
    streaming_w = gemm_w * measured.hbm_power_share
    hbm_w = smaller(streaming_w, MOST_HBM_SHARE * gpu.tdp)
    return Energies(
        tensor_w=gemm_w - feed_w * scale / 1e6,
        vector_w=gemm_w * measured.vector_power_share,
        l2_byte_uj=scale * l2_byte_j,
        sram_byte_uj=scale * sram_byte_j,
        fabric_byte_uj=larger(scale * fabric_byte_j, 1e6 * (streaming_w - hbm_w) / gpu.hbm_bandwidth),
        hbm_byte_uj=1e6 * hbm_w / gpu.hbm_bandwidth,
    )


def load_of(gpu: Gpu, launches: Iterable[TimedLaunch], useful_flops: float, host_us: float) -> Load:
    """One call. The rest of its tensor work multiplies padding, whose zeros cost less."""
    energies, time_us = energies_of(gpu), host_us
    clocked_us = tensor_us = issued_flops = chip_uj = hbm_bytes = 0.0
    for timed in launches:
        chip, traffic, work_us = timed.chip, timed.traffic, timed.time_us - timed.fixed_us
        time_us += timed.time_us
        # The slope of the smooth maximum: next to nothing, for a launch that only waits for HBM or a link.
        waiting = smaller(1.0, larger(chip.hbm_us, chip.link_us) / work_us) if work_us > 0 else 0.0
        clocked_us += work_us * (1 - waiting**SHARPNESS)
        tensor_us, issued_flops = tensor_us + chip.tensor_us, issued_flops + chip.tensor_flops
        hbm_bytes += traffic.hbm_bytes
        chip_uj += timed.vector_us * energies.vector_w
        chip_uj += traffic.l2_bytes * energies.l2_byte_uj + traffic.sram_bytes * energies.sram_byte_uj
    padding = 1 - useful_flops / issued_flops if issued_flops > useful_flops else 0.0
    chip_uj += tensor_us * energies.tensor_w * (1 - padding * (1 - gpu.measured.padding_energy))
    chip_uj += hbm_bytes * energies.fabric_byte_uj
    return Load(time_us, clocked_us, chip_uj, hbm_bytes * energies.hbm_byte_uj)


class Sustainable:
    """A call or a step. These are one GPU's figures, when its work runs over and over."""

    @property
    def _loaded(self) -> tuple[Gpu, Load]:
        raise NotImplementedError

    @property
    def sustained_us(self) -> float:
        gpu, load = self._loaded
        return load.time_us * _slowdown(gpu, load, gpu.power_limit)

    @property
    def watts(self) -> float:
        gpu, load = self._loaded
        return smaller(gpu.power_limit, idle_watts(gpu) + (load.chip_uj + load.hbm_uj) / load.time_us)

    @property
    def joules(self) -> float:
        return self.watts * self.sustained_us / 1e6


def may_throttle(gpu: Gpu, time_us: float) -> bool:
    return time_us > 1e3 * gpu.measured.burst_ms or gpu.power_limit < gpu.tdp


def throttle_us(gpu: Gpu, load: Load, in_a_row: float = 1) -> float:
    """What the power limit adds to each of `in_a_row` runs of some work.

    Their first `burst_ms` are spared, except that a limit under the TDP slows them as it slows the rest.
    """
    burst_us = smaller(load.time_us, 1e3 * gpu.measured.burst_ms / in_a_row)
    slowdown = _slowdown(gpu, load, gpu.power_limit)
    lowered = slowdown / _slowdown(gpu, load, gpu.tdp) if gpu.power_limit < gpu.tdp else 1.0
    return burst_us * (lowered - 1) + (load.time_us - burst_us) * (slowdown - 1)


def _slowdown(gpu: Gpu, load: Load, limit_w: float) -> float:
    """At a share f of the clock, `clocked_us` grows by 1 / f, and the energy is f x chip_uj + hbm_uj."""
    time_us, clocked_us, chip_uj, hbm_uj = load
    spare_w = limit_w - idle_watts(gpu)
    if chip_uj + hbm_uj <= spare_w * time_us:
        return 1.0
    # Energy equals the spare power times the time, which is a quadratic in f.
    half_slope = (spare_w * (time_us - clocked_us) - hbm_uj) / (2 * chip_uj)
    clock = half_slope + sqrt(half_slope**2 + spare_w * clocked_us / chip_uj)
    return (larger(clock, LOWEST_VOLTAGE_CLOCK) * chip_uj + hbm_uj) / (spare_w * time_us)
