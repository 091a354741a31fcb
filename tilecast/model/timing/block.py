"""How long one block takes on an SM, alone or beside others."""

from math import hypot, sqrt
from typing import NamedTuple

from tilecast.hw_profiles import Gpu, KernelConstants
from tilecast.model.dtypes import matrix_flops_per_clock
from tilecast.model.launch import Launch, Work
from tilecast.model.timing.occupancy import REGISTER_BANKS

STORE_SHARE = 0.5  # an SM writes to L2 at half the rate at which it reads


class Pipes(NamedTuple):
    """Microseconds for which some work keeps each of an SM's pipes busy."""

    tensor: float
    softmax: float
    sram: float


class BlockTime(NamedTuple):
    """The parts of a block's time, in microseconds."""

    step: Pipes
    prologue_epilogue: Pipes
    fetch_us: float  # a step's loads, at the rate that one block reaches
    step_busy_us: float  # how long a step keeps other blocks from the SM
    step_alone_us: float  # how long it takes, stalls included
    mask_us: float  # what a mask adds to a step
    prologue_epilogue_us: float  # the work of the prologue and epilogue
    latency_us: float  # their stalls
    refetch_us: float  # waiting for instructions, once blocks are out of step and cannot share the fetch

    def duration_us(self, steps: float, masked_steps: float, residents: float) -> float:
        """A block's time among `residents` like it: its own when alone, and all their work when many."""
        extra = masked_steps * self.mask_us + self.prologue_epilogue_us
        alone = steps * self.step_alone_us + extra + self.latency_us
        if residents == 1:
            return alone
        busy = steps * self.step_busy_us + extra
        return sqrt(alone * alone + (residents * residents - 1) * busy * busy)


def block_time(launch: Launch, gpu: Gpu, step_read_bytes: float, block_write_bytes: float) -> BlockTime:
    constants = gpu.kernels[launch.family]
    cycle_us = 1e6 / gpu.clock
    matrix_rate = matrix_flops_per_clock(gpu, launch.dtype)
    step = _pipes(launch.step, gpu, constants, matrix_rate, cycle_us)
    prologue_epilogue = _pipes(launch.prologue_epilogue, gpu, constants, matrix_rate, cycle_us)

    busiest = max(step)
    pipes_us = busiest + (1 - constants.overlap) * (sum(step) - busiest)
    # Each warp is tied to one quarter of the SM, so a block of fewer than four cannot use it all.
    narrowness = max(1.0, REGISTER_BANKS * gpu.warp_size / launch.threads)
    compute_us = hypot(pipes_us * narrowness, constants.step_latency_us)
    byte_us = cycle_us / gpu.l2_bytes_per_clock
    fetch_us = max(step_read_bytes, launch.tile_bytes) * byte_us / constants.fetch_efficiency
    return BlockTime(
        step,
        prologue_epilogue,
        fetch_us,
        max(pipes_us, step_read_bytes * byte_us),
        # With one buffer, a step's loads cannot run under the step before.
        max(compute_us, fetch_us) if launch.stages > 1 else compute_us + fetch_us,
        constants.mask_cycles * launch.step.exps * cycle_us,
        sum(prologue_epilogue) + block_write_bytes * byte_us / STORE_SHARE,
        constants.block_latency_us,
        constants.refetch_us * sqrt(launch.long_code_share),
    )


def _pipes(work: Work, gpu: Gpu, constants: KernelConstants, matrix_rate: float, cycle_us: float) -> Pipes:
    tensor_flops, vector_flops, exps, sram_bytes = work
    vector_cycles = exps / gpu.exps_per_clock + vector_flops / gpu.vector_flops_per_clock
    return Pipes(
        cycle_us * tensor_flops / (matrix_rate * constants.tensor_efficiency),
        cycle_us * vector_cycles / constants.vector_efficiency,
        cycle_us * sram_bytes / (gpu.sram_bytes_per_clock * constants.sram_efficiency),
    )
