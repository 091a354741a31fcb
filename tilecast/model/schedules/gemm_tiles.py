"""How a GEMM library picks its tile and its split of K.

The vendors' heuristics are closed. This one picks from the same menu, and for the same reasons.
"""

from collections.abc import Iterator
from typing import NamedTuple

from tilecast.hw_profiles import Gpu
from tilecast.model.dtypes import ELEMENT_BYTES, matrix_flops_per_clock
from tilecast.model.launch import ceil_div, round_up
from tilecast.model.workloads import Gemm

SIDES = (64, 128, 192, 256)
STEP_BYTES = 128  # of each row of a tile: one swizzled line of shared memory


class Tile(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    splits: int = 1


def choose_tile(work: Gemm, gpu: Gpu) -> Tile:
    block_k = int(STEP_BYTES / ELEMENT_BYTES[work.dtype])
    steps = ceil_div(work.k, block_k)
    area_per_clock = matrix_flops_per_clock(gpu, work.dtype) / (2 * block_k)
    rows_per_clock = gpu.l2_bytes_per_clock / STEP_BYTES
    best = None
    for block_m, block_n in _shapes(work, gpu):
        tiles = work.batch * ceil_div(work.m, block_m) * ceil_div(work.n, block_n)
        splits = max(1, min(gpu.sms // tiles, steps // 20))
        step = block_m * block_n / area_per_clock + 0.3 * (block_m + block_n) / rows_per_clock
        cost = ceil_div(tiles, gpu.sms) * steps / splits * step + 3000 * (splits > 1)
        if best is None or cost < best[0]:
            best = cost, block_m, block_n, splits
    assert best
    return Tile(best[1], best[2], block_k, best[3])


def _shapes(work: Gemm, gpu: Gpu) -> Iterator[tuple[int, int]]:
    for side in SIDES:
        longest = min(256, 40960 // side // 8 * 8)
        for swap, (across, along) in enumerate(((work.n, work.m), (work.m, work.n))):
            panels = work.batch * ceil_div(across, side)
            waves = ceil_div(panels * ceil_div(along, longest), gpu.sms)
            length = round_up(ceil_div(along, waves * gpu.sms // panels), 8)
            yield (side, length) if swap else (length, side)
