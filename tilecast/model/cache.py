"""Bytes at each memory level, from a launch's operands, its block order and the caches' capacities.

A byte that a second block reads is a hit if the bytes that passed through the cache in between fit in it.
NVIDIA's two halves of L2 act as one cache that holds shared data twice. AMD's L2s are private: each fetches its own copy.
"""

import math
from collections.abc import Sequence

from tilecast.hw_profiles import Gpu
from tilecast.model.estimate import Traffic
from tilecast.model.launch import Launch, Operand, Sharing

# Sets fill unevenly, so hits fade between these multiples of the capacity rather than ending at 1.
FITS, THRASHES = 0.7, 1.7


def traffic_of(
    launch: Launch, gpu: Gpu, blocks: int, in_flight: int, sram_bytes: float, warm: bool
) -> Traffic:
    operands, private = launch.operands, gpu.arch.vendor == "amd"
    if gpu.llc_capacity:
        capacity, halves = gpu.llc_capacity, 1
    else:
        capacity, halves = gpu.l2_capacity, 1 if private else gpu.l2_partitions
    reads, writes = _spilled(operands, blocks, in_flight, capacity, halves, warm)

    misses = reads
    if private:
        parts = gpu.l2_partitions
        shares = [_dealt(operand, blocks, parts) for operand in operands]
        misses = (
            parts * _spilled(shares, blocks / parts, in_flight / parts, gpu.l2_capacity / parts, 1, warm)[0]
        )

    l2_reads = l2_writes = 0.0
    for _, role, size, visits, sharing in operands:
        if role in ("input", "fresh"):
            # Only the first wave starts together.
            merged = (
                gpu.arch.merged_reads * in_flight / blocks if sharing.in_step and sharing.run > 1 else 0.0
            )
            l2_reads += size * max(min(1.0, visits), visits * (1 - merged))
        else:
            l2_writes += size * visits
    misses = min(max(misses, reads), l2_reads)
    return Traffic(reads, writes, l2_reads + l2_writes, sram_bytes, l2_reads, misses)


def evicted(passed_bytes: float, capacity_bytes: float) -> float:
    """The share of some data that is gone once `passed_bytes`, its own included, have been through the cache."""
    load = passed_bytes / capacity_bytes
    return 0.0 if load <= FITS else min(1.0, (load - FITS) / (THRASHES - FITS))


def _spilled(
    operands: Sequence[Operand], blocks: float, in_flight: float, capacity: float, halves: int, warm: bool
) -> tuple[float, float]:
    """The bytes that one cache reads from the level behind it, and writes to it."""
    # A line sits in its home half, and again in each other half whose SMs read it.
    held = [
        size * (1 + (halves - 1) * (1 - (1 - 1 / halves) ** visits)) for _, _, size, visits, _ in operands
    ]
    lost = evicted(sum(held), capacity)

    def passed(span: float) -> float:
        """Bytes that `span` blocks in a row touch."""
        return sum(
            size * _touched(operand.sharing, span, blocks)
            for size, operand in zip(held, operands, strict=True)
        )

    def miss_rate(stride: float) -> float:
        """Of a block that reads what the block `stride` places before it read."""
        if stride >= in_flight:
            return evicted(passed(stride), capacity)
        # The first wave runs in step. Later blocks trail their neighbours, or belong to the next wave.
        lag, wave_bytes = stride / in_flight, passed(in_flight)
        return max(evicted(lag * wave_bytes, capacity), lag * evicted(wave_bytes, capacity)) * (
            1 - in_flight / blocks
        )

    reads = writes = 0.0
    for _, role, size, visits, (run, cycle, rounds, _, _) in operands:
        if role == "output":
            writes += size * lost if warm else size
        elif role == "scratch":
            writes += size * lost
        else:
            reads += size * lost if warm or role == "fresh" else size
            if lost and visits > 1 and run * rounds > 1:
                again = rounds * (run - 1) * miss_rate(1) if run > 1 else 0.0
                again += (rounds - 1) * miss_rate(run * cycle) if rounds > 1 else 0.0
                reads += size * (visits - 1) * again / (run * rounds - 1)
    return reads, writes


def _touched(sharing: Sharing, span: float, blocks: float) -> float:
    """The share of an operand that `span` blocks in a row touch."""
    run, cycle, rounds, _, _ = sharing
    pieces = max(1.0, min(span / run, cycle), span / (run * rounds))
    return min(1.0, pieces * run * rounds / blocks)


def _dealt(operand: Operand, blocks: int, parts: int) -> Operand:
    """An operand as one of `parts` private caches sees it, when blocks are dealt to them in turn."""
    run, cycle, rounds, swizzled, _ = operand.sharing
    if swizzled:  # each cache gets one stretch of the launch order
        its_rounds = max(1.0, min(rounds, blocks / parts / (run * cycle)))
        its_run = max(1.0, min(run, blocks / parts))
        copies, its_cycle = run * rounds / (its_run * its_rounds), cycle
    else:
        # A piece's next round lands on the same caches only if the rounds are a multiple of `parts` apart.
        copies = min(parts, run * min(rounds, parts // math.gcd(int(run * cycle), parts)))
        its_run = max(1.0, run / parts)
        its_rounds, its_cycle = run * rounds / (copies * its_run), max(1.0, cycle * copies / parts)
    copies = min(copies, parts, operand.visits)
    sharing = Sharing(its_run, its_cycle, its_rounds)
    return Operand(
        operand.name, operand.role, operand.bytes * copies / parts, operand.visits / copies, sharing
    )
