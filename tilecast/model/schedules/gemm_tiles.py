"""How a GEMM library picks its tile and its split of K.

The vendors' heuristics are closed. This one picks from the same menus, by a rough count of clocks. Like theirs,
it is tuned for an architecture and reads only a GPU's SM count, so a faster memory never changes the kernel.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from tilecast.model.launch import ceil_div, round_up

STEP_BYTES = 128  # of each row of a tile: one swizzled line of shared memory
LONGEST_SIDE = 256

# The heuristic's own rules of thumb, in SM clocks.
LEAST_STEP = 170  # a step's barriers, however small its tile
ROW_FETCH = 2.0  # to bring one row of a step from L2
ROW_STREAM = 10.0  # the same from HBM, when every SM does so
REDUCTION = 4000  # the second launch that a split needs
LEAST_SPLIT_STEPS = 20


class Library(NamedTuple):
    """The kernels that a vendor ships for one architecture."""

    sides: tuple[int, ...]  # one side of a tile is among these
    granule: int  # the other is a multiple of this, or with 0 a power of two
    accumulators: int  # the largest tile that fits in registers
    tensor_flops_per_clock: int  # of the SM that the heuristic was tuned on
    threads: int
    regs: int
    max_stages: int
    warpgroups: bool = (
        False  # persistent blocks in clusters, whose tensor cores read shared memory themselves
    )


LIBRARIES = {
    "ampere": Library((64, 128, 256), 0, 128 * 256, 2048, 256, 216, 6),
    "ada": Library((64, 128, 256), 0, 128 * 256, 1024, 256, 216, 6),
    "hopper": Library((64, 128, 192, 256), 8, 160 * 256, 4096, 384, 168, 16, warpgroups=True),
    "blackwell": Library((64, 128, 256), 8, 256 * 256, 8192, 256, 168, 16, warpgroups=True),
    "cdna2": Library((32, 64, 128, 256), 0, 128 * 256, 1024, 256, 256, 4),
    "cdna3": Library((32, 64, 128, 256), 16, 256 * 256, 2048, 256, 512, 4),
    "rdna3": Library((32, 64, 128), 0, 128 * 128, 1024, 256, 192, 4),
}


class Tile(NamedTuple):
    block_m: int
    block_n: int
    splits: int = 1


@lru_cache(maxsize=4096)
def choose_tile(library: Library, sms: int, batch: int, m: int, n: int, steps: int) -> Tile:
    """The tile for `batch` results of m x n, each of which takes `steps` along K."""
    streaming = batch * (m + n) * steps * ROW_STREAM / sms
    clocks_per_result = STEP_BYTES / library.tensor_flops_per_clock
    candidates = []
    for block_m, block_n in _shapes(library, sms, batch, m, n):
        tiles = batch * ceil_div(m, block_m) * ceil_div(n, block_n)
        fetch = ROW_FETCH * (block_m + block_n)
        step = max(block_m * block_n * clocks_per_result, fetch, LEAST_STEP) + 0.2 * fetch
        whole = ceil_div(tiles, sms) * steps * step
        candidates.append((max(whole, streaming) + 0.1 * whole, block_m, block_n, 1))
        if (splits := min(sms // tiles, steps // LEAST_SPLIT_STEPS)) > 1:
            part = whole / splits
            candidates.append((max(part, streaming) + 0.1 * part + REDUCTION, block_m, block_n, splits))
    return Tile(*min(candidates)[1:])


def _shapes(library: Library, sms: int, batch: int, m: int, n: int) -> Iterator[tuple[int, int]]:
    """For each side and either way round, the shortest tile that needs no more waves than the longest."""
    granule = library.granule
    for side in library.sides:
        longest = min(LONGEST_SIDE, library.accumulators // side // (granule or 1) * (granule or 1))
        for across, along, upright in ((n, m, True), (m, n, False)):
            panels = batch * ceil_div(across, side)
            slots = round_up(panels * ceil_div(along, longest), sms)
            length = ceil_div(along, slots // panels)
            length = round_up(length, granule) if granule else max(16, power_of_two(length))
            yield (length, side) if upright else (side, length)


def power_of_two(size: int) -> int:
    """The least that holds `size`."""
    return 1 << (size - 1).bit_length()
