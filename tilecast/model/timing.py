"""The only place where a launch and a GPU become time."""

import math

from tilecast.hw_profiles import Gpu
from tilecast.model.cache import traffic_of
from tilecast.model.dtypes import matrix_flops_per_clock, peak_flops
from tilecast.model.estimate import Busy, TimedLaunch
from tilecast.model.launch import Launch
from tilecast.model.occupancy import CannotLaunchError, occupancy_of


def time_launch(launch: Launch, gpu: Gpu, warm: bool = False) -> TimedLaunch:
    occupancy = occupancy_of(gpu, launch.threads, launch.regs, launch.smem_bytes)
    if not occupancy.blocks_per_sm:
        raise CannotLaunchError(occupancy)
    k, m = gpu.kernels[launch.family], gpu.measured
    count, steps = launch.block_count, launch.step_count
    slots = occupancy.blocks_per_sm * gpu.sms
    traffic = traffic_of(launch, gpu, min(count, slots), warm)
    mhz = gpu.clock / 1e6
    per_sm = math.ceil(count / gpu.sms) / count
    flops, vector, exps, sram = (s * steps + e * count for s, e in zip(launch.step, launch.edge, strict=True))
    pipes = (
        flops / matrix_flops_per_clock(gpu, launch.dtype) / k.tensor_efficiency / mhz * per_sm,
        (exps / gpu.exps_per_clock + vector / gpu.vector_flops_per_clock)
        / k.vector_efficiency
        / mhz
        * per_sm,
        sram / gpu.sram_bytes_per_clock / k.sram_efficiency / mhz * per_sm,
    )
    latency = math.ceil(count / slots) * (k.block_latency_us + steps / count * k.step_latency_us)
    l2 = traffic.l2_bytes * per_sm / gpu.l2_bytes_per_clock / k.fetch_efficiency / mhz
    hbm = 1e6 * traffic.hbm_bytes / (gpu.hbm_bandwidth * m.hbm_efficiency * k.hbm_efficiency)
    link = launch.link_hops * k.hop_latency_us
    link += 1e6 * launch.link_bytes / (gpu.peer_bandwidth(launch.link_gpus) * k.link_efficiency)
    sm = max(pipes) + (1 - k.overlap) * (sum(pipes) - max(pipes)) + latency
    busy = Busy(*pipes, l2, hbm, latency, m.launch_us + k.setup_us, link)
    time = busy.launch + (sm**4 + max(hbm, l2, link) ** 4) ** 0.25
    grid = min(count, slots) if launch.persistent else count
    tensor_us = 1e6 * flops / peak_flops(gpu, launch.dtype)
    return TimedLaunch(
        launch, occupancy, grid, min(count, gpu.sms), count / slots, traffic, busy, time, tensor_us
    )
