"""Bytes at each memory level, from a launch's operands, its block order and the caches' capacities.

A byte that a second block reads is a hit if the bytes that passed through the cache in between fit in it.
NVIDIA's two halves of L2 act as one cache that holds shared data twice. AMD's L2s are private, and each
fetches its own copy.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilecast.hw_profiles import Gpu
from tilecast.model.launch import Launch, Operand, Sharing, larger, smaller
from tilecast.model.resources import Traffic

# Sets fill unevenly, so hits fade between these multiples of the capacity rather than ending at 1.
FITS, THRASHES = 0.7, 1.7
# How much of its piece a block reads, with the share of all the reads that such blocks make.
WHOLE: tuple[tuple[float, float], ...] = ((1.0, 1.0),)
TAPERED = tuple((prefix, prefix / 2) for prefix in (1 / 8, 3 / 8, 5 / 8, 7 / 8))
READ = ("input", "fresh")


@dataclass(frozen=True, slots=True)
class Cache:
    capacity_bytes: float
    halves: int

    def evicted(self, passed_bytes: float) -> float:
        """The share of some data that is gone once `passed_bytes`, its own included, have come through."""
        load = passed_bytes / self.capacity_bytes
        return 0.0 if load <= FITS else 1.0 if load >= THRASHES else (load - FITS) / (THRASHES - FITS)


class Caches(NamedTuple):
    last: Cache  # the one in front of HBM
    private: Cache | None  # each partition of an L2 that SMs do not share
    partitions: int
    merged_reads: float

    @classmethod
    def of(cls, gpu: Gpu) -> "Caches":
        parts = gpu.l2_partitions
        private = Cache(gpu.l2_capacity / parts, 1) if gpu.has("private_l2") else None
        last = Cache(gpu.llc_capacity or gpu.l2_capacity, 1 if private or gpu.llc_capacity else parts)
        return cls(last, private, parts, gpu.arch.merged_reads)


def traffic_of(
    launch: Launch, caches: Caches, blocks: int, in_flight: float, sram_bytes: float, warm: bool
) -> Traffic:
    operands, (last, private, parts, merged_reads) = launch.operands, caches
    reads, writes, kept = _spilled(operands, blocks, in_flight, last, warm)
    misses = reads
    if private:
        shares = [_dealt(operand, blocks, parts) for operand in operands]
        misses = larger(reads, parts * _spilled(shares, blocks / parts, in_flight / parts, private, warm)[0])

    l2_reads = l2_writes = 0.0
    for _, role, size, visits, sharing in operands:
        if role not in READ:
            l2_writes += size * visits
        elif visits > 1 and sharing.lockstep and sharing.run > 1:  # only the first wave starts together
            l2_reads += size * larger(1.0, visits * (1 - merged_reads * in_flight / blocks))
        else:
            l2_reads += size * visits
    return Traffic(reads, writes, l2_reads + l2_writes, sram_bytes, l2_reads, smaller(misses, l2_reads), kept)


def _spilled(
    operands: Sequence[Operand], blocks: float, in_flight: float, cache: Cache, warm: bool
) -> tuple[float, float, float]:
    """The bytes that one cache reads from the level behind it and writes to it, and those handed over."""
    # A line sits in its home half, and again in each other half whose SMs read it.
    halves, elsewhere = cache.halves, 1 - 1 / cache.halves
    held = []
    for _, _, size, visits, _ in operands:
        held.append(size * (halves - (halves - 1) * elsewhere**visits))
    lost = cache.evicted(sum(held))

    reads = writes = handed_over = 0.0
    for _, role, size, visits, sharing in operands:
        moved = size * lost if warm or role == "scratch" else size
        if role not in READ:
            writes += moved
            continue
        reads += moved
        if role == "fresh":
            handed_over += moved - size * lost
        if lost and visits > 1 and sharing.run * sharing.rounds > 1:
            # A visit follows either the round before, or a neighbour's in its own run.
            rounds = smaller(sharing.rounds, visits) if sharing.run > 1 else visits
            if sharing.tapers:  # a byte is in only some of the rounds
                rounds = larger(1.0, visits / sharing.run)
            prefixes, later = WHOLE, 1.0
            if sharing.tapers:  # the first wave of each cycle of pieces reads them together
                prefixes, later = (
                    TAPERED,
                    1 - smaller(0.5, in_flight / (sharing.run * sharing.cycle * sharing.rounds)),
                )
            for again, stride in ((rounds - 1, sharing.run * sharing.cycle), (visits - rounds, 1.0)):
                if again > 0 and not stride < in_flight == blocks:  # a lone wave runs in lockstep, and hits
                    for prefix, weight in prefixes:
                        rate = _miss_rate(stride, operands, held, blocks, in_flight, cache, prefix)
                        reads += size * again * weight * rate * later
    return reads, writes, handed_over


def _miss_rate(
    stride: float,
    operands: Sequence[Operand],
    held: list[float],
    blocks: float,
    in_flight: float,
    cache: Cache,
    prefix: float,
) -> float:
    """Of a block that reads the `prefix` of its piece that the block `stride` places before it read."""
    span, passed_bytes = larger(stride, in_flight), 0.0
    for index, operand in enumerate(operands):
        passed_bytes += prefix * held[index] * _touched(operand.sharing, span, blocks)
    rate = cache.evicted(passed_bytes)
    if not rate or stride >= in_flight:
        return rate
    # The first wave runs in lockstep. Later blocks trail the one that they follow, or miss its wave.
    lag = stride / in_flight
    return larger(cache.evicted(lag * passed_bytes), lag * rate) * (1 - in_flight / blocks)


def _touched(sharing: Sharing, span: float, blocks: float) -> float:
    """The share of an operand that `span` blocks in a row touch."""
    readers = sharing.run * sharing.rounds  # of one piece
    pieces = larger(smaller(span / sharing.run, sharing.cycle), 1.0)
    return smaller(1.0, larger(pieces * readers, span) / blocks)


def _dealt(operand: Operand, blocks: int, parts: int) -> Operand:
    """An operand as one of `parts` private caches sees it, when blocks are dealt to them in turn."""
    run, cycle, rounds, swizzled, *_ = operand.sharing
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
