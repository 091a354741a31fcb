"""How a GEMM library picks its tile and its split of K.

The vendors' heuristics are closed. This one picks from the same menus, by a rough count of clocks. Like
theirs it is tuned for an architecture and reads only the SM count, so faster memory never changes the kernel.
"""

from collections import defaultdict
from functools import cache, lru_cache
from math import ceil, inf
from typing import NamedTuple

from tilecast.hw_profiles.architectures import GemmLibrary
from tilecast.model.launch import larger, next_power_of_two, round_up

STEP_BYTES = 128  # of each row of a tile: one swizzled line of shared memory
LEAST_SIDE, LONGEST_SIDE = 16, 256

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


def choose_tile(library: GemmLibrary, sms: int, largest: int, batch: int, m: int, n: int, steps: int) -> Tile:
    """The tile, of at most `largest` results, for `batch` GEMMs of m x n that take `steps` along K."""
    candidates = _candidates(
        library, sms, largest, batch, round_up(m, library.granule or LEAST_SIDE), n, steps
    )
    best, least = candidates[0][1], inf
    if len(candidates) == 1:
        return best
    streaming = batch * (m + n) * steps * ROW_STREAM / sms
    each_split = EACH_SPLIT + batch * m * n * 8 / STEP_BYTES * ROW_STREAM / sms  # fp32, written and read
    for work, tile in candidates:
        clocks = larger(work, streaming) + UNHIDDEN * work
        clocks += SPLITTING + tile.splits * each_split if tile.splits > 1 else 0
        if clocks < least:
            best, least = tile, clocks
    return best


@lru_cache(maxsize=4096)
def _candidates(
    library: GemmLibrary, sms: int, largest: int, batch: int, m: int, n: int, steps: int
) -> list[tuple[float, Tile]]:
    """For each count of splits, the fewest clocks for which a tile keeps the SMs busy, and that tile."""
    row_fetch = ROW_FETCH / 2 if library.warpgroups else ROW_FETCH
    result_clocks = STEP_BYTES / library.tensor_flops_per_clock
    most_splits = library.least_split_steps and steps // library.least_split_steps
    # Try the splits that just fill some waves. A fine menu of tiles needs them only for the first.
    split_slots = () if most_splits < 2 else (sms,) if library.granule else (sms, 2 * sms, 3 * sms, 5 * sms)

    whole, split = [], defaultdict(list)
    for block_m, block_n, tiles in _shapes(library, sms, largest, batch, m, n):
        fetch = row_fetch * (block_m + block_n)
        step = larger(block_m * block_n * result_clocks, larger(fetch, LEAST_STEP)) + UNHIDDEN * fetch
        whole.append((ceil(tiles / sms) * (steps * step + EACH_TILE), block_m, block_n, 1))
        for slots in split_slots:
            if slots >= 2 * tiles:
                splits = min(slots // tiles, most_splits)
                work = ceil(tiles * splits / sms) * (steps / splits * step + EACH_TILE)
                split[splits].append((work, block_m, block_n, splits))
    return [(best[0], Tile(*best[1:])) for best in map(min, (whole, *split.values()))]


@lru_cache(maxsize=64)  # a layer's two projections back to the hidden size have the same
def _shapes(
    library: GemmLibrary, sms: int, largest: int, batch: int, m: int, n: int
) -> set[tuple[int, int, int]]:
    """For each side and either way round, the longest tile, and the shortest that needs no more waves.

    Each comes with how many of it cover the results.
    """
    granule, shapes = library.granule, set()
    for across, along, upright in ((n, m, True), (m, n, False)):
        for side, longest in _menu(library, largest):
            panels, fewest = batch * ceil(across / side), ceil(along / longest)
            for count in {fewest, ceil(panels * fewest / sms) * sms // panels}:
                if granule:
                    length = ceil(along / (count * granule)) * granule
                else:
                    length = max(LEAST_SIDE, next_power_of_two(ceil(along / count)))
                tiles = panels * ceil(along / length)
                shapes.add((length, side, tiles) if upright else (side, length, tiles))
            if side >= across:  # a wider one would only add padding
                break
    return shapes


@cache
def _menu(library: GemmLibrary, largest: int) -> list[tuple[int, int]]:
    """Each side, with the longest other side that a block can hold."""
    limits, granule = ((side, min(LONGEST_SIDE, largest // side)) for side in library.sides), library.granule
    return [
        (side, most - most % granule if granule else next_power_of_two(most + 1) // 2)
        for side, most in limits
    ]
