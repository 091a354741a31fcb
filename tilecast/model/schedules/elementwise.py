"""Kernels that pass once over a tensor: norms, RoPE, activations and casts."""

import math
from collections.abc import Iterator

from tilecast.hw_profiles import Gpu
from tilecast.model.launch import Blocks, Launch, Operand, Plan, Work, ceil_div, larger, round_up, smaller
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.timing.occupancy import MAX_THREADS_PER_BLOCK
from tilecast.model.workloads import Elementwise

THREADS = 256
THREAD_BYTES = 32  # each thread has two 16-byte loads in flight


def plans(work: Elementwise, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    yield (one_pass(work),)


def one_pass(work: Elementwise, family: str = "elementwise", auxiliary: bool = False) -> Launch:
    return _launch(work, family, Operand("input", "input", work.read_bytes), auxiliary)


def helper_pass(work: Elementwise, family: str = "elementwise") -> Launch:
    """A pass within a larger call, over what the launch before it has just written."""
    return _launch(work, family, Operand("input", "fresh", work.read_bytes), auxiliary=True)


def _launch(work: Elementwise, family: str, source: Operand, auxiliary: bool) -> Launch:
    """A row that is summed belongs to one block, which walks it and then writes it. Others are cut evenly."""
    loads = math.ceil((work.read_bytes or work.write_bytes) / THREAD_BYTES) or 1
    if work.reduces:  # a wider row gets a wider block
        row_loads = ceil_div(loads, work.rows)
        threads = int(smaller(MAX_THREADS_PER_BLOCK, larger(THREADS, round_up(row_loads // 2, 64))))
        count, steps = work.rows, ceil_div(row_loads, threads) + 1
    else:
        threads, count, steps = THREADS, ceil_div(loads, THREADS), 1
    blocks = (Blocks(1, steps, steps, count),)
    operands = source, Operand("result", "output", work.write_bytes)
    step = Work(0.0, work.flops / (count * steps), work.exps / (count * steps))
    return Launch(work.name, family, threads, 32, 0, blocks, operands, step, stages=1, auxiliary=auxiliary)
