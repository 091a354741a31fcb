"""Pass every tile that a launch touches through LRU caches, in the order that its blocks touch them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilecast.errors import InputError
from tilecast.hw_profiles import Gpu
from tilecast.model.launch import Launch, Operand
from tilecast.model.simulation.dispatch import Floats, Ints, Timeline, compiled

MAX_VISITS = 12_000_000
LEAST_TILE_BYTES = 16 * 1024
LEAST_TILES_CACHED = 128  # coarser tiles than this would decide the result themselves


class Visits(NamedTuple):
    time_us: Floats
    tile: Ints
    block: Ints
    tile_bytes: Floats  # by tile, unlike the fields above


def replay(launch: Launch, gpu: Gpu, timeline: Timeline) -> tuple[float, float]:
    """The bytes of reads that missed L2, and of those that reached HBM."""
    if not launch.operands:
        return 0.0, 0.0
    parts, part_bytes = gpu.l2_partitions, gpu.l2_capacity / gpu.l2_partitions
    requested_bytes = sum(operand.bytes * operand.visits for operand in launch.operands)
    tile_bytes = max(LEAST_TILE_BYTES, requested_bytes / MAX_VISITS)
    if tile_bytes > max(LEAST_TILE_BYTES, part_bytes / LEAST_TILES_CACHED):
        raise InputError("this call moves too many bytes to simulate; try fewer heads or shorter sequences")

    each = [_visits(operand, timeline, tile_bytes) for operand in launch.operands]
    counts = [visits.tile_bytes.size for visits in each]
    first_tiles = np.cumsum([0, *counts[:-1]])
    order = np.argsort(np.concatenate([visits.time_us for visits in each]), kind="stable")
    tiles = [visits.tile + first for visits, first in zip(each, first_tiles, strict=True)]
    tile = np.concatenate(tiles)[order]
    part = timeline.sm[np.concatenate([visits.block for visits in each])[order]] % parts
    size = np.concatenate([visits.tile_bytes for visits in each])
    read_bytes = size * np.repeat([operand.role in ("input", "fresh") for operand in launch.operands], counts)

    # Unless partitions are private, a miss in one goes to the tile's home partition before HBM.
    home = part if gpu.has("private_l2") else tile % parts
    tile = tile[_misses(tile, part, home, size, parts, part_bytes)]
    l2_miss_bytes = float(read_bytes[tile].sum())
    if gpu.llc_capacity:
        only = np.zeros_like(tile)
        tile = tile[_misses(tile, only, only, size, 1, float(gpu.llc_capacity))]
    return l2_miss_bytes, float(read_bytes[tile].sum())


def _visits(operand: Operand, timeline: Timeline, tile_bytes: float) -> Visits:
    """Each block walks its part of its piece from the far end, at a steady pace."""
    run, cycle, rounds = (max(1, round(count)) for count in operand.sharing[:3])
    blocks = np.arange(timeline.sm.size)
    piece = blocks // run % cycle + blocks // (run * cycle * rounds) * cycle
    pieces = int(piece.max()) + 1
    tiles = max(1, round(operand.bytes / pieces / tile_bytes))

    # Blocks with more steps cover more of a piece that they share.
    weight = timeline.steps if run * rounds > 1 and timeline.steps.any() else np.ones(blocks.size)
    share = np.minimum(1, weight * operand.visits * pieces / weight.sum())
    count = np.round(share * tiles).astype(np.int64).clip(min=weight > 0)
    # A causal mask leaves each block a prefix, and a window a band.
    stop = count if share.max() > 0.75 else np.maximum(count, (blocks % run + 1) * tiles // run)

    block = np.repeat(blocks, count)
    turn = np.arange(block.size) - np.repeat(np.cumsum(count) - count, count)
    time_us = timeline.start_us[block] + (timeline.end_us - timeline.start_us)[block] * turn / count[block]
    tile = piece[block] * tiles + stop[block] - 1 - turn
    return Visits(time_us, tile, block, np.full(pieces * tiles, operand.bytes / (pieces * tiles)))


@compiled
def _misses(
    tile: Ints, near: Ints, home: Ints, size: Floats, caches: int, capacity: float
) -> NDArray[np.bool_]:
    """Which visits find their tile in neither their `near` cache nor its `home` one."""
    ring = size.size  # each cache is a ring of its tiles, newest first, through this extra entry
    older, newer = np.full((caches, ring + 1), -1, np.int32), np.full((caches, ring + 1), -1, np.int32)
    older[:, ring] = newer[:, ring] = ring
    used = np.zeros(caches)

    def remove(cache: int, entry: int) -> None:
        older[cache, newer[cache, entry]] = older[cache, entry]
        newer[cache, older[cache, entry]] = newer[cache, entry]
        older[cache, entry] = -1
        used[cache] -= size[entry]

    def touch(cache: int, entry: int) -> bool:
        hit = older[cache, entry] >= 0
        if hit:
            remove(cache, entry)
        older[cache, entry], newer[cache, entry] = older[cache, ring], ring
        newer[cache, older[cache, ring]] = entry
        older[cache, ring] = entry
        used[cache] += size[entry]
        while used[cache] > capacity and newer[cache, ring] != entry:
            remove(cache, newer[cache, ring])
        return bool(hit)

    missed = np.zeros(tile.size, np.bool_)
    for visit in range(tile.size):
        if not touch(near[visit], tile[visit]):
            missed[visit] = home[visit] == near[visit] or not touch(home[visit], tile[visit])
    return missed
