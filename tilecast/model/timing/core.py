"""The only place where a launch and a GPU become time.

The SMs work through the grid while the chip's shared resources serve it. Whichever is slowest sets the pace.
"""

from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

from tilecast.hw_profiles import Gpu
from tilecast.model.launch import Launch, larger, smaller
from tilecast.model.resources import Busy, Traffic
from tilecast.model.timing.block import BlockTime, block_time
from tilecast.model.timing.cache import traffic_of
from tilecast.model.timing.occupancy import CannotLaunchError, Occupancy
from tilecast.model.timing.rates import Rates, rates_of
from tilecast.model.timing.waves import GridStats, WavePhase, grid_stats, outcomes

# The power of the smooth maximum. Two equally busy resources take 9% longer than one, as queues form.
SHARPNESS = 8.0
DRAM_PAGE_BYTES = 2048


@dataclass(slots=True, unsafe_hash=True)
class Chip:
    """Microseconds that the resources shared by all SMs need for a launch."""

    hbm_us: float
    l2_us: float
    link_us: float
    tensor_flops: float  # as issued, so padding counts
    tensor_us: float  # those, at the rated peak
    slowest_us: float  # all of them together


class TimedLaunch(NamedTuple):
    """A launch's time, with the working behind it."""

    launch: Launch
    gpu: Gpu
    time_us: float
    fixed_us: float  # the launch gap, the kernel's set-up, and exchanges that wait for one another
    occupancy: Occupancy
    grid: GridStats
    traffic: Traffic
    block: BlockTime
    chip: Chip

    def __repr__(self) -> str:
        return f"<TimedLaunch: {self.launch.kernel}, {self.blocks:,} blocks, {self.time_us:.3g} us>"

    @property
    def waves(self) -> float:
        return self.grid.blocks / (self.occupancy.blocks_per_sm * self.gpu.sms)

    @property
    def blocks(self) -> int:
        """In the grid. A persistent kernel launches no more than the GPU holds."""
        slots = self.occupancy.blocks_per_sm * self.gpu.sms
        return min(self.grid.blocks, slots) if self.launch.persistent else self.grid.blocks

    @property
    def busy_sms(self) -> int:
        return min(self.grid.blocks, self.gpu.sms)

    @property
    def balance(self) -> float:
        """The average SM's work over the busiest one's."""
        steps = self.grid.blocks * self.grid.mean_steps
        return steps / self.gpu.sms / self._busiest_steps if steps else 1.0

    @property
    def tensor_us(self) -> float:
        return self.chip.tensor_us

    @property
    def vector_us(self) -> float:
        """For which the average SM's CUDA cores are busy."""
        return self.grid.blocks * self.grid.mean_steps * self.block.step.softmax / self.gpu.sms

    @property
    def busy_us(self) -> Busy:
        grid, block, chip, constants = self.grid, self.block, self.chip, self.gpu.kernels[self.launch.family]
        blocks, steps, rounds = ceil(grid.blocks / self.gpu.sms), self._busiest_steps, ceil(self.waves)
        stalls_us = max(rounds * grid.mean_steps, grid.most_steps) * (
            block.step_alone_us - block.step_busy_us
        )
        tensor_us = steps * block.step.tensor + blocks * block.prologue_epilogue.tensor
        masks_us = blocks * grid.mean_masked_steps * block.mask_us
        hops_us = self.launch.link_hops * constants.hop_latency_us
        return Busy(
            tensor=max(tensor_us, chip.tensor_us / self.gpu.measured.tensor_efficiency),
            softmax=steps * block.step.softmax + blocks * block.prologue_epilogue.softmax + masks_us,
            sram=steps * block.step.sram + blocks * block.prologue_epilogue.sram,
            l2=max(chip.l2_us, steps * block.fetch_us * constants.fetch_efficiency),
            hbm=chip.hbm_us,
            latency=block.once_us + rounds * block.latency_us + max(0.0, stalls_us),
            launch=self.fixed_us - hops_us,
            link=chip.link_us + hops_us,
        )

    @property
    def _busiest_steps(self) -> float:
        """The busiest SM holds its share of the blocks, and at least the longest one."""
        return max(ceil(self.grid.blocks / self.gpu.sms) * self.grid.mean_steps, self.grid.most_steps)


def time_launch(launch: Launch, gpu: Gpu, warm: bool = False) -> TimedLaunch:
    rates = rates_of(gpu, launch.family, launch.dtype, launch.threads, launch.regs, launch.smem_bytes)
    if not (residents := rates.occupancy.blocks_per_sm):
        raise CannotLaunchError(rates.occupancy)
    grid = grid_stats(launch.blocks)
    blocks = grid.blocks
    sram_bytes = blocks * (grid.mean_steps * launch.step.sram_bytes + launch.prologue_epilogue.sram_bytes)
    in_flight = smaller(blocks, residents * rates.sms)
    traffic = traffic_of(launch, rates.caches, blocks, in_flight, sram_bytes + launch.zero_fill_bytes, warm)
    return _timed(launch, gpu, rates, grid, traffic)


def retimed(timed: TimedLaunch, gpu: Gpu) -> TimedLaunch:
    """The launch under other fitted constants, which change neither its grid nor its traffic."""
    launch, before = timed.launch, timed.gpu
    if gpu.measured is before.measured and gpu.kernels[launch.family] is before.kernels[launch.family]:
        return timed
    rates = rates_of(gpu, launch.family, launch.dtype, launch.threads, launch.regs, launch.smem_bytes)
    return _timed(launch, gpu, rates, timed.grid, timed.traffic)


def _timed(launch: Launch, gpu: Gpu, rates: Rates, grid: GridStats, traffic: Traffic) -> TimedLaunch:
    blocks, steps, read_bytes = grid.blocks, grid.blocks * grid.mean_steps, traffic.l2_read_bytes
    from_hbm = read_bytes and smaller(1.0, (traffic.l2_miss_bytes - traffic.handed_over_bytes) / read_bytes)
    write_bytes = (traffic.l2_bytes - read_bytes) / blocks
    block = block_time(launch, rates, steps and read_bytes / steps, write_bytes, from_hbm)
    block.step_alone_us += launch.clipped_bytes * rates.constants.clipped_cost * rates.port_byte_us
    tensor_flops = steps * launch.step.tensor_flops + blocks * launch.prologue_epilogue.tensor_flops
    chip = _chip(launch, gpu, rates, traffic, tensor_flops)

    fixed_us = rates.launch_us + launch.link_hops * rates.constants.hop_latency_us
    time_us = fixed_us + block.once_us
    for weight, phases in outcomes(launch, grid, block, rates.sms, rates.occupancy.blocks_per_sm):
        time_us += weight * paced_us(phases, chip, block.latency_us)
    return TimedLaunch(launch, gpu, time_us, fixed_us, rates.occupancy, grid, traffic, block, chip)


def paced_us(phases: tuple[WavePhase, ...], chip: Chip, latency_us: float) -> float:
    """The phases one after another, each at the pace of the SMs or of the chip."""
    # Nothing runs under the first prologue.
    total_us = exposed_us = latency_us
    for phase in phases:
        sm_us, exposed_us = larger(0.0, phase.sm_us - exposed_us), larger(0.0, exposed_us - phase.sm_us)
        shared_us = phase.share * chip.slowest_us
        if phase.hbm_share is not None:
            others = larger(0.0, shared_us**SHARPNESS - (phase.share * chip.hbm_us) ** SHARPNESS)
            shared_us = (others + (phase.hbm_share * chip.hbm_us) ** SHARPNESS) ** (1 / SHARPNESS)
        total_us += (sm_us**SHARPNESS + shared_us**SHARPNESS) ** (1 / SHARPNESS)
        # Nor does the first load overlap any work, or the last step any load.
        total_us += smaller(sm_us, shared_us) / larger(phase.steps, 1.0)
    return total_us


def _chip(launch: Launch, gpu: Gpu, rates: Rates, traffic: Traffic, tensor_flops: float) -> Chip:
    hbm_bytes = traffic.hbm_bytes
    hbm_us = hbm_bytes * rates.hbm_byte_us
    if launch.run_bytes < DRAM_PAGE_BYTES:  # a page is opened for only part of its bytes
        hbm_us /= 1 - rates.constants.page_miss_loss * (1 - launch.run_bytes / DRAM_PAGE_BYTES)
    l2_us = larger(traffic.l2_bytes * rates.l2_byte_us, traffic.l2_miss_bytes * rates.llc_byte_us)
    link_us = 0.0
    if launch.link_gpus > 1:
        within_s = launch.link_bytes / gpu.peer_bandwidth(launch.link_gpus)
        between_s = launch.network_bytes / launch.network_bandwidth
        link_us = 1e6 * larger(within_s, between_s) / rates.constants.link_efficiency

    # Even in a burst, the tensor cores and HBM share only so much power.
    tensor_us = tensor_flops * rates.rated_flop_us
    energy_us = tensor_us + hbm_bytes * rates.hbm_byte_energy_us
    power_us = tensor_flops and energy_us / rates.burst_efficiency
    together = hbm_us**SHARPNESS + l2_us**SHARPNESS + link_us**SHARPNESS + power_us**SHARPNESS
    return Chip(hbm_us, l2_us, link_us, tensor_flops, tensor_us, together ** (1 / SHARPNESS))
