"""How a GEMM library picks its tile and its split of K.

The vendors' heuristics are closed. This one picks from the same menus, by a rough count of clocks. Like
theirs it is tuned for an architecture and reads only the SM count, so faster memory never changes the kernel.
"""

from functools import lru_cache
from math import ceil
from typing import NamedTuple

from tilecast.hw_profiles.architectures import GemmLibrary
from tilecast.model.launch import next_power_of_two

STEP_BYTES = 128  # of each row of a tile: one swizzled line of shared memory
LONGEST_SIDE = 256

# The heuristic's rules of thumb, in SM clocks. They were set to match cuBLAS's choices on Hopper.
LEAST_STEP = 170  # a step's barriers, however small its tile
ROW_FETCH = 3.0  # to bring one row of a step from L2; clusters halve it
ROW_STREAM = 8.0  # the same from HBM, when every SM does so
EACH_TILE = 1000  # to start it and store it
SPLITTING = 2000  # the second launch
EACH_SPLIT = 600
UNHIDDEN = 0.3  # the share of the less busy resource's time that is counted as well


class Tile(NamedTuple):
    block_m: int
    block_n: int
    splits: int = 1


@lru_cache(maxsize=4096)
def choose_tile(library: GemmLibrary, sms: int, largest: int, batch: int, m: int, n: int, steps: int) -> Tile:
    """The tile, of at most `largest` results, for `batch` products of m x n that take `steps` along K."""
    streaming = batch * (m + n) * steps * ROW_STREAM / sms
    each_split = EACH_SPLIT + batch * m * n * 8 / STEP_BYTES * ROW_STREAM / sms  # fp32, written and read
    row_fetch = ROW_FETCH / 2 if library.warpgroups else ROW_FETCH
    result_clocks = STEP_BYTES / library.tensor_flops_per_clock
    most_splits = library.least_split_steps and steps // library.least_split_steps
    # Try the splits that just fill some waves. A fine menu of tiles needs them only for the first.
    split_slots = () if most_splits < 2 else (sms,) if library.granule else (sms, 2 * sms, 3 * sms, 5 * sms)

    candidates = []
    for block_m, block_n, tiles in _shapes(library, sms, largest, batch, m, n):
        fetch = row_fetch * (block_m + block_n)
        step = max(block_m * block_n * result_clocks, fetch, LEAST_STEP) + UNHIDDEN * fetch
        work = ceil(tiles / sms) * (steps * step + EACH_TILE)
        candidates.append((max(work, streaming) + UNHIDDEN * work, block_m, block_n, 1))
        for slots in split_slots:
            if slots >= 2 * tiles:
                splits = min(slots // tiles, most_splits)
                work = ceil(tiles * splits / sms) * (steps / splits * step + EACH_TILE)
                clocks = max(work, streaming) + UNHIDDEN * work + SPLITTING + splits * each_split
                candidates.append((clocks, block_m, block_n, splits))
    return Tile(*min(candidates)[1:])


@lru_cache(maxsize=64)  # a layer's two projections back to the hidden size have the same
def _shapes(
    library: GemmLibrary, sms: int, largest: int, batch: int, m: int, n: int
) -> set[tuple[int, int, int]]:
    """For each side and either way round, the longest tile, and the shortest that needs no more waves.

    Each comes with how many of it cover the results.
    """
    granule, shapes = library.granule, set()
    for across, along, upright in ((n, m, True), (m, n, False)):
        for side in library.sides:
            longest = min(LONGEST_SIDE, largest // side)
            longest = longest // granule * granule if granule else next_power_of_two(longest + 1) // 2
            panels, fewest = batch * ceil(across / side), ceil(along / longest)
            for count in {fewest, ceil(panels * fewest / sms) * sms // panels}:
                length = ceil(along / count)
                length = ceil(length / granule) * granule if granule else max(16, next_power_of_two(length))
                tiles = panels * ceil(along / length)
                shapes.add((length, side, tiles) if upright else (side, length, tiles))
            if side >= across:  # a wider one would only add padding
                break
    return shapes
