"""How long one block takes on an SM, alone or beside others."""

from dataclasses import dataclass
from math import hypot, sqrt

from tilecast.model.launch import Launch, Work, larger
from tilecast.model.timing.rates import Rates

STORE_SHARE = 0.5  # an SM writes to L2 at half the rate at which it reads


@dataclass(slots=True, unsafe_hash=True)
class Pipes:
    """Microseconds for which some work keeps each of an SM's pipes busy."""

    tensor: float
    softmax: float
    sram: float


@dataclass(slots=True, unsafe_hash=True)
class BlockTime:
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


def block_time(launch: Launch, rates: Rates, step_read_bytes: float, block_write_bytes: float) -> BlockTime:
    constants, step, ends = (
        rates.constants,
        _pipes(launch.step, rates),
        _pipes(launch.prologue_epilogue, rates),
    )
    busiest = larger(step.tensor, larger(step.softmax, step.sram))
    pipes_us = busiest + (1 - constants.overlap) * (step.tensor + step.softmax + step.sram - busiest)
    compute_us = hypot(pipes_us * rates.narrowness, constants.step_latency_us)
    fetch_us = larger(step_read_bytes, launch.tile_bytes) * rates.fetch_byte_us
    return BlockTime(
        step,
        ends,
        fetch_us,
        larger(pipes_us, step_read_bytes * rates.port_byte_us),
        # With one buffer, a step's loads cannot run under the step before.
        larger(compute_us, fetch_us) if launch.stages > 1 else compute_us + fetch_us,
        launch.step.exps * rates.masked_score_us,
        ends.tensor + ends.softmax + ends.sram + block_write_bytes * rates.port_byte_us / STORE_SHARE,
        constants.block_latency_us,
        launch.long_code_share and constants.refetch_us * sqrt(launch.long_code_share),
    )


def _pipes(work: Work, rates: Rates) -> Pipes:
    tensor_flops, vector_flops, exps, sram_bytes = work
    softmax_us = exps * rates.exp_us + vector_flops * rates.vector_flop_us
    return Pipes(tensor_flops * rates.tensor_flop_us, softmax_us, sram_bytes * rates.sram_byte_us)
