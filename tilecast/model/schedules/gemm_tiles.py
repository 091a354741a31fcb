"""How a GEMM library picks its tile and its split of K.

The vendors' heuristics are closed. This one picks from the same menus, by a rough count of clocks. Like
theirs it is tuned for an architecture and reads only the SM count, so faster memory never changes the kernel.
"""

from functools import lru_cache
from typing import NamedTuple

from tilecast.model.launch import ceil_div, round_up

STEP_BYTES = 128  # of each row of a tile: one swizzled line of shared memory
LONGEST_SIDE = 256

# The heuristic's rules of thumb, in SM clocks. They were set to match cuBLAS's choices on Hopper.
LEAST_STEP = 170  # a step's barriers, however small its tile
ROW_FETCH = 3.0  # to bring one row of a step from L2; clusters halve it
ROW_STREAM = 8.0  # the same from HBM, when every SM does so
SPLITTING = 2000  # the second launch
EACH_SPLIT = 600
UNHIDDEN = 0.3  # the share of the less busy resource's time that is counted as well


class Library(NamedTuple):
    """The kernels that a vendor ships for one architecture."""

    sides: tuple[int, ...]  # one side of a tile is among these
    granule: int  # the other is a multiple of this, or with 0 a power of two
    accumulators: int  # the largest tile that fits in registers
    tensor_flops_per_clock: int  # of the SM that the heuristic was tuned on
    max_stages: int = 4
    least_split_steps: int = 6  # 0 if it never splits K
    warpgroups: bool = False  # persistent blocks in clusters, whose tensor cores read shared memory


LIBRARIES = {
    "ampere": Library((64, 128, 256), 0, 128 * 256, 2048),
    "ada": Library((64, 128, 256), 0, 128 * 256, 1024),
    "hopper": Library((64, 128, 192, 256), 8, 160 * 256, 4096, 16, 20, warpgroups=True),
    "blackwell": Library((64, 128, 256), 8, 256 * 256, 8192, 16, 20, warpgroups=True),
    "cdna2": Library((32, 64, 128, 256), 0, 128 * 256, 1024),
    "cdna3": Library((32, 64, 128, 256), 16, 256 * 256, 2048),
    "rdna3": Library((32, 64, 128), 0, 128 * 128, 1024),
}


class Tile(NamedTuple):
    block_m: int
    block_n: int
    splits: int = 1


@lru_cache(maxsize=4096)
def choose_tile(library: Library, sms: int, batch: int, m: int, n: int, steps: int) -> Tile:
    """The tile for `batch` results of m x n, each of which takes `steps` along K."""
    streaming = batch * (m + n) * steps * ROW_STREAM / sms
    partials = batch * m * n * 8 / STEP_BYTES * ROW_STREAM / sms  # in fp32, written and read
    row_fetch = ROW_FETCH / 2 if library.warpgroups else ROW_FETCH
    most_splits = library.least_split_steps and steps // library.least_split_steps
    candidates = []
    for block_m, block_n in _shapes(library, sms, batch, m, n):
        tiles = batch * ceil_div(m, block_m) * ceil_div(n, block_n)
        fetch = row_fetch * (block_m + block_n)
        tensor = block_m * block_n * STEP_BYTES / library.tensor_flops_per_clock
        step = max(tensor, fetch, LEAST_STEP) + UNHIDDEN * fetch
        for splits in _split_counts(library, sms, tiles, most_splits):
            work = ceil_div(tiles * splits, sms) * steps / splits * step
            extra = SPLITTING + splits * (EACH_SPLIT + partials) if splits > 1 else 0
            candidates.append((max(work, streaming) + UNHIDDEN * work + extra, block_m, block_n, splits))
    return Tile(*min(candidates)[1:])


def _shapes(library: Library, sms: int, batch: int, m: int, n: int) -> set[tuple[int, int]]:
    """For each side and either way round, the longest tile, and the shortest that needs no more waves."""
    granule, shapes = library.granule, set()
    for side in library.sides:
        longest = min(LONGEST_SIDE, library.accumulators // side // (granule or 1) * (granule or 1))
        for across, along, upright in ((n, m, True), (m, n, False)):
            panels, fewest = batch * ceil_div(across, side), ceil_div(along, longest)
            for count in {fewest, round_up(panels * fewest, sms) // panels}:
                length = ceil_div(along, count)
                length = round_up(length, granule) if granule else max(16, power_of_two(length))
                shapes.add((length, side) if upright else (side, length))
    return shapes


def _split_counts(library: Library, sms: int, tiles: int, most: int) -> set[int]:
    """No split, and those that just fill a few waves. A fine menu of tiles fills later waves without."""
    waves = (1,) if library.granule else (1, 2, 3, 5)
    return {1} | {min(count * sms // tiles, most) or 1 for count in waves}


def power_of_two(size: int) -> int:
    """The least that holds `size`."""
    return 1 << (size - 1).bit_length()
