"""What a kernel's work costs on a GPU, per unit. It is worked out once for all of the kernel's launches."""

from functools import lru_cache

from tilecast.hw_profiles import Gpu
from tilecast.model.dtypes import matrix_flops_per_clock, peak_flops
from tilecast.model.timing.cache import Caches
from tilecast.model.timing.occupancy import REGISTER_BANKS, occupancy_of


@lru_cache(maxsize=1024)
def rates_of(gpu: Gpu, family: str, dtype: str, threads: int, regs: int, smem_bytes: int) -> "Rates":
    return Rates(gpu, family, dtype, threads, regs, smem_bytes)


class Rates:
    def __init__(self, gpu: Gpu, family: str, dtype: str, threads: int, regs: int, smem_bytes: int) -> None:
        measured, constants, cycle_us = gpu.measured, gpu.kernels[family], 1e6 / gpu.clock
        self.constants, self.sms, self.caches = constants, gpu.sms, Caches.of(gpu)
        self.occupancy = occupancy_of(gpu, threads, regs, smem_bytes)
        self.launch_us = measured.launch_us * (1 - constants.launch_overlap) + constants.setup_us
        self.hbm_latency_us, self.l2_latency_us = measured.hbm_latency_us, measured.l2_latency_us
        self.step_stall_us = cycle_us * constants.step_cycles
        self.block_stall_us = cycle_us * constants.block_cycles
        self.refetch_us = measured.l2_latency_us * constants.code_fetches
        # Each warp is tied to one quarter of the SM, so a block of fewer than four cannot use it all.
        self.narrowness = max(1.0, REGISTER_BANKS * gpu.warp_size / threads)

        # One FLOP, exponential or byte on one SM.
        self.tensor_flop_us = cycle_us / (matrix_flops_per_clock(gpu, dtype) * constants.tensor_efficiency)
        self.vector_flop_us = cycle_us / (gpu.vector_flops_per_clock * constants.vector_efficiency)
        self.exp_us = cycle_us / (gpu.exps_per_clock * constants.vector_efficiency)
        self.masked_score_us = cycle_us * constants.mask_cycles
        self.sram_byte_us = cycle_us / (gpu.sram_bytes_per_clock * constants.sram_efficiency)
        self.port_byte_us = cycle_us / gpu.l2_bytes_per_clock
        self.fetch_byte_us = self.port_byte_us / constants.fetch_efficiency

        # One FLOP or byte on the whole chip.
        self.rated_flop_us = 1e6 / peak_flops(gpu, dtype)
        self.hbm_byte_us = 1e6 / (gpu.hbm_bandwidth * measured.hbm_efficiency * constants.hbm_efficiency)
        self.hbm_byte_energy_us = 1e6 * measured.hbm_power_share / gpu.hbm_bandwidth
        self.l2_byte_us = 1e6 / (gpu.l2_bandwidth * measured.l2_efficiency)
        has_llc = gpu.llc_capacity and gpu.llc_bandwidth
        self.llc_byte_us = 1e6 / (gpu.llc_bandwidth * measured.llc_efficiency) if has_llc else 0.0
        # A raised limit leaves a burst more power too. timing/power.py slows the bursts under a lowered one.
        self.burst_efficiency = measured.tensor_efficiency * max(1.0, gpu.power_limit / gpu.tdp) ** 0.5
