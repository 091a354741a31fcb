"""The only place where a launch and a GPU become time.

The SMs work through the grid while the chip's shared resources serve it. Whichever is slowest sets the pace.
"""

from math import ceil
from typing import NamedTuple

from tilecast.hw_profiles import Gpu, KernelConstants
from tilecast.model.block_time import BlockTime, block_time
from tilecast.model.cache import traffic_of
from tilecast.model.dtypes import peak_flops
from tilecast.model.estimate import Busy, TimedLaunch, Traffic
from tilecast.model.launch import Launch
from tilecast.model.occupancy import CannotLaunchError, Occupancy, occupancy_of
from tilecast.model.waves import Census, Stretch, census, outcomes

# The power of the smooth maximum. Two resources that are equally busy take 9% longer than one, as queues form.
SHARPNESS = 8
DRAM_PAGE_BYTES = 2048


class Chip(NamedTuple):
    """Microseconds that each resource shared by all SMs needs for a launch."""

    hbm_us: float
    l2_us: float
    tensor_us: float  # at the rate that the chip's power delivery allows
    link_us: float

    @property
    def slowest_us(self) -> float:
        hbm, l2, tensor, link = self
        return float(
            (hbm**SHARPNESS + l2**SHARPNESS + tensor**SHARPNESS + link**SHARPNESS) ** (1 / SHARPNESS)
        )


class Demand(NamedTuple):
    """What a launch asks of a GPU, before its blocks are dealt to the SMs."""

    occupancy: Occupancy
    grid: Census
    traffic: Traffic
    block: BlockTime
    chip: Chip
    fixed_us: float  # the launch gap, the kernel's set-up and exchanges that wait for one another


def time_launch(launch: Launch, gpu: Gpu, warm: bool = False) -> TimedLaunch:
    demand = demand_of(launch, gpu, warm)
    occupancy, grid, traffic, block, chip, fixed_us = demand
    chip_us, time_us = chip.slowest_us, fixed_us
    for weight, stretches in outcomes(launch, grid, block, gpu.sms, occupancy.blocks_per_sm):
        time_us += weight * paced_us(stretches, chip_us, block.latency_us)

    slots = occupancy.blocks_per_sm * gpu.sms
    return TimedLaunch(
        launch,
        occupancy,
        min(grid.blocks, slots) if launch.persistent else grid.blocks,
        min(grid.blocks, gpu.sms),
        grid.blocks * grid.mean_steps / gpu.sms / _busiest_steps(grid, gpu.sms) if grid.mean_steps else 1.0,
        grid.blocks / slots,
        traffic,
        _busy(launch, gpu, demand),
        time_us,
        chip.tensor_us * gpu.measured.tensor_efficiency,
    )


def demand_of(launch: Launch, gpu: Gpu, warm: bool = False) -> Demand:
    occupancy = occupancy_of(gpu, launch.threads, launch.regs, launch.smem_bytes)
    if not occupancy.blocks_per_sm:
        raise CannotLaunchError(occupancy)
    grid, constants = census(launch.blocks), gpu.kernels[launch.family]
    blocks, steps = grid.blocks, grid.blocks * grid.mean_steps
    sram_bytes = steps * launch.step.sram_bytes + blocks * launch.edge.sram_bytes
    traffic = traffic_of(
        launch, gpu, blocks, min(blocks, occupancy.blocks_per_sm * gpu.sms), sram_bytes, warm
    )
    read_bytes, write_bytes = traffic.l2_read_bytes, traffic.l2_bytes - traffic.l2_read_bytes
    block = block_time(launch, gpu, read_bytes / steps if steps else 0.0, write_bytes / blocks)
    tensor_flops = steps * launch.step.tensor_flops + blocks * launch.edge.tensor_flops
    chip = _chip(launch, gpu, constants, traffic, tensor_flops)
    fixed_us = gpu.measured.launch_us + constants.setup_us + launch.link_hops * constants.hop_latency_us
    return Demand(occupancy, grid, traffic, block, chip, fixed_us)


def paced_us(stretches: tuple[Stretch, ...], chip_us: float, latency_us: float) -> float:
    """The stretches one after another, each at the pace of the SMs or of the chip."""
    # Nothing runs under the first prologue.
    total_us = exposed_us = latency_us
    for sm_us, share, steps in stretches:
        sm_us, shared_us, exposed_us = max(0.0, sm_us - exposed_us), share * chip_us, 0.0
        total_us += (sm_us**SHARPNESS + shared_us**SHARPNESS) ** (1 / SHARPNESS)
        # Nor does the first load overlap any work, or the last step any load.
        total_us += min(sm_us, shared_us) / max(steps, 1.0)
    return total_us


def _chip(
    launch: Launch, gpu: Gpu, constants: KernelConstants, traffic: Traffic, tensor_flops: float
) -> Chip:
    measured = gpu.measured
    # Short runs of addresses open a DRAM page for only part of its bytes.
    page_use = 1 - constants.page_miss_loss * max(0.0, 1 - launch.run_bytes / DRAM_PAGE_BYTES)
    streaming = constants.hbm_efficiency * page_use
    hbm_s = traffic.hbm_bytes / (gpu.hbm_bandwidth * measured.hbm_efficiency * streaming)
    l2_s = traffic.l2_bytes / (gpu.l2_bandwidth * measured.l2_efficiency)
    if gpu.llc_capacity and gpu.llc_bandwidth:
        l2_s = max(l2_s, traffic.l2_miss_bytes / (gpu.llc_bandwidth * measured.llc_efficiency))
    tensor_s = tensor_flops / (peak_flops(gpu, launch.dtype) * measured.tensor_efficiency)
    link_s = launch.link_bytes and launch.link_bytes / (
        gpu.peer_bandwidth(launch.link_gpus) * constants.link_efficiency
    )
    return Chip(1e6 * hbm_s, 1e6 * l2_s, 1e6 * tensor_s, 1e6 * link_s)


def _busiest_steps(grid: Census, sms: int) -> float:
    """The busiest SM holds its share of the blocks, and at least the longest one."""
    return max(ceil(grid.blocks / sms) * grid.mean_steps, grid.most_steps)


def _busy(launch: Launch, gpu: Gpu, demand: Demand) -> Busy:
    occupancy, grid, _, block, chip, fixed_us = demand
    blocks = ceil(grid.blocks / gpu.sms)
    rounds = ceil(blocks / occupancy.blocks_per_sm)
    steps = _busiest_steps(grid, gpu.sms)
    steps_in_turn = max(rounds * grid.mean_steps, grid.most_steps)
    stall_us = max(0.0, block.step_alone_us - block.step_busy_us)
    constants = gpu.kernels[launch.family]
    hops_us = launch.link_hops * constants.hop_latency_us
    return Busy(
        tensor=max(steps * block.step.tensor + blocks * block.edge.tensor, chip.tensor_us),
        softmax=steps * block.step.softmax
        + blocks * (block.edge.softmax + grid.mean_masked_steps * block.mask_us),
        sram=steps * block.step.sram + blocks * block.edge.sram,
        l2=max(chip.l2_us, steps * block.fetch_us * constants.fetch_efficiency),
        hbm=chip.hbm_us,
        latency=rounds * block.latency_us + steps_in_turn * stall_us,
        launch=fixed_us - hops_us,
        link=chip.link_us + hops_us,
    )
