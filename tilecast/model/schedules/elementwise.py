"""Kernels that pass once over a tensor: norms, RoPE, activations and casts."""

import math
from collections.abc import Iterator
from functools import lru_cache

from tilecast.hw_profiles import Gpu
from tilecast.model.dtypes import ELEMENT_BYTES, base_dtype
from tilecast.model.launch import Blocks, Launch, Operand, Plan, Work, ceil_div, larger, round_up, smaller
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.timing.cache import Caches
from tilecast.model.timing.occupancy import MAX_THREADS_PER_BLOCK
from tilecast.model.workloads import Elementwise

THREADS = 256
THREAD_BYTES = 32  # each thread has two 16-byte loads in flight
STAGED_VALUES = 2048  # that a block of vLLM's group quantiser holds in shared memory
QUANTISE_FLOPS = 24  # to widen, compare, divide, clamp and narrow a value: 12 instructions, rated at two each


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


@lru_cache(maxsize=64)  # a step quantises the same width several times
def quantisation(quantiser: str, rows: int, width: int, dtype: str, gpu: Gpu, fresh: bool = False) -> Plan:
    """From 16 bits to `dtype`, by one of the kernels that an engine's file can name."""
    values, name = rows * width, f"quantise to {base_dtype(dtype)}"
    source = Operand("activations", "fresh" if fresh else "input", 2.0 * values)
    cast = Elementwise(name, rows, source.bytes, values * ELEMENT_BYTES[dtype], QUANTISE_FLOPS * values)
    if quantiser == "streamed":
        return (_launch(cast, "elementwise", source, True),)
    if quantiser == "whole-input":  # no value can be cast until the largest of all is known
        largest = Elementwise("largest magnitude", rows, source.bytes, 4)
        return _launch(largest, "quantise-whole", source, True), helper_pass(cast, "quantise-whole")
    # A block walks its values twice: for the largest, and then to cast them. By then L2 may have lost them.
    count = ceil_div(values, STAGED_VALUES) if quantiser == "staged" else rows
    if quantiser == "inductor":  # it cuts a few long rows into parts
        count = max(rows, min(gpu.sms, values // STAGED_VALUES))
    in_flight = smaller(count, gpu.sms * gpu.max_warps_per_sm * gpu.warp_size / THREADS)
    lost = Caches.of(gpu).last.evicted(cast.min_bytes * in_flight / count)
    source = source._replace(bytes=source.bytes * (1 + lost), visits=2 / (1 + lost))
    steps = 2 * ceil_div(2 * values, count * THREADS * THREAD_BYTES)
    blocks, step = (Blocks.alike(count, steps),), Work(vector_flops=cast.flops / (count * steps))
    work = blocks, (source, Operand("result", "output", cast.write_bytes)), step
    return (Launch(name, f"quantise-{quantiser}", THREADS, 32, 0, *work, stages=1, auxiliary=True),)
