"""How long one block takes on an SM, alone or beside others."""

from dataclasses import dataclass
from math import hypot, sqrt

from tilecast.model.launch import Launch, Work, larger, smaller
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
    once_us: float  # paid once a launch: the last store, and a persistent block's first load
    refetch_us: float  # waiting for instructions, once blocks are out of step and cannot share the fetch

    def duration_us(self, steps: float, masked_steps: float, residents: float) -> float:
        """A block's time among `residents` like it: its own when alone, and all their work when many."""
        extra = masked_steps * self.mask_us + self.prologue_epilogue_us
        alone = steps * self.step_alone_us + extra + self.latency_us
        if residents == 1:
            return alone
        busy = steps * self.step_busy_us + extra
        return sqrt(alone * alone + (residents * residents - 1) * busy * busy)


def block_time(
    launch: Launch, rates: Rates, step_read_bytes: float, block_write_bytes: float, from_hbm: float
) -> BlockTime:
    """`from_hbm` is the share of the block's loads that wait for HBM. The others wait for L2."""
    step, ends = _pipes(launch.step, rates), _pipes(launch.prologue_epilogue, rates)
    busiest = larger(step.tensor, larger(step.softmax, step.sram))
    pipes_us = busiest + (1 - rates.constants.overlap) * (step.tensor + step.softmax + step.sram - busiest)
    in_turn_us = launch.serial_share and launch.serial_share * smaller(
        step.softmax, larger(step.tensor, step.sram)
    )
    compute_us = hypot(pipes_us * rates.narrowness + in_turn_us, rates.step_stall_us)
    fetch_us = larger(step_read_bytes, launch.tile_bytes) * rates.fetch_byte_us
    load_us = rates.l2_latency_us + from_hbm * (rates.hbm_latency_us - rates.l2_latency_us)
    # Each buffer in turn waits for memory, is filled and is worked on, so with one buffer these add up.
    alone_us = larger(larger(compute_us, fetch_us), (load_us + fetch_us + compute_us) / launch.stages)
    # Only a persistent block can load its next tile's first step under the tile before.
    first_us = load_us * (1 - 1 / launch.stages)
    stalls_us = rates.block_stall_us + launch.lookups * rates.l2_latency_us
    store_us = block_write_bytes * rates.port_byte_us / STORE_SHARE
    hidden_us = store_us if launch.async_stores else 0.0
    return BlockTime(
        step,
        ends,
        fetch_us,
        larger(pipes_us, step_read_bytes * rates.port_byte_us),
        alone_us + launch.load_waits * load_us,
        launch.step.exps * rates.masked_score_us,
        ends.tensor + ends.softmax + ends.sram + store_us - hidden_us,
        stalls_us if launch.persistent else stalls_us + first_us,
        rates.l2_latency_us + hidden_us + (first_us if launch.persistent else 0.0),
        launch.long_code_share and rates.refetch_us * sqrt(launch.long_code_share),
    )


def _pipes(work: Work, rates: Rates) -> Pipes:
    tensor_flops, vector_flops, exps, sram_bytes = work
    softmax_us = exps * rates.exp_us + vector_flops * rates.vector_flop_us
    return Pipes(tensor_flops * rates.tensor_flop_us, softmax_us, sram_bytes * rates.sram_byte_us)
