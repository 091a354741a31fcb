"""How long blocks take to empty a queue of tiles, when each takes the next as soon as it is free.

The early tiles only add up. The last few waves decide how ragged the end is, so they are dealt out.
"""

from collections.abc import Callable, Iterator
from heapq import heappush, heapreplace
from itertools import accumulate
from math import gcd, sqrt

from tilecast.model.launch import Launch, ceil_div, larger, smaller

Duration = Callable[[float, float], float]  # of a tile, by its steps and those that are masked
Group = tuple[int, float, float]  # tiles that are alike, the time of each, and how fast each draws on HBM
Span = tuple[float, float, int, float]  # from when and until when so many tiles draw on HBM that fast

DEALT_TILES = 2.0  # dealing starts so many times the longest tile before the end
LANES = 12  # a wave is dealt in no more groups than this
MOST_GROUPS = 24  # in a run of tiles whose lengths change steadily
SLICES = 6  # of the launch's time, in each of which the load on the chip is taken as steady


def slices(
    launch: Launch, duration_us: Duration, slots: int, mean_us: float, spread_us: float, longest_us: float
) -> tuple[float, list[tuple[float, float]]]:
    """The SMs' time, and for equal slices of it, their shares of the work and of HBM's traffic."""
    blocks = left = launch.block_count
    tail: list[Group] = []
    dealt_us = 0.0
    for tiles, time_us, hbm_rate in _backwards(launch, duration_us, slots):
        # Whole waves stay behind, so that tiles that are alike stay in step.
        enough = dealt_us >= DEALT_TILES * slots * longest_us and left % slots < tiles
        taken = left % slots if enough else tiles
        tail.append((taken, time_us, hbm_rate))
        dealt_us, left = dealt_us + taken * time_us, left - taken
        if enough:
            break

    start_us = larger(0.0, blocks * mean_us - dealt_us) / slots if left else 0.0
    stagger_us = smaller(smaller(mean_us, start_us), spread_us * sqrt(12 * left / slots))
    lanes = min(LANES, slots) if stagger_us else 1
    free = [(start_us + stagger_us * ((i + 0.5) / lanes - 0.5), (slots + i) // lanes) for i in range(lanes)]
    spans = _deal(tail[::-1], free)
    if max(launch.queue) < 2 * min(launch.queue) or min(launch.queue) > LANES:  # HBM's load follows the work
        spans = [(0.0, end_us, count, 1.0) for end_us, count in free]
    elif left:
        spans += _early_spans(launch, duration_us, slots, start_us)
    end_us = max(free)[0]
    return end_us, _shares(spans, end_us)


def _backwards(launch: Launch, duration_us: Duration, slots: int) -> Iterator[Group]:
    """The queue from its end."""
    runs = list(zip(launch.blocks[::-1], launch.queue[::-1], strict=True))
    repeats = gcd(*[run.copies for run in launch.blocks]) if len(runs) > 1 else 1
    for _ in range(repeats):
        for (length, first, last, copies, masked), readers in runs:
            if first == last:
                time_us, count = duration_us(first, masked), length * copies // repeats
                for done in range(0, count, slots):
                    yield min(slots, count - done), time_us, first / readers / time_us
                continue
            rise = (first - last) / max(1, length - 1)
            grain = max(ceil_div(slots, LANES), ceil_div(length, MOST_GROUPS))
            for _ in range(copies // repeats):
                for done in range(0, length, grain):
                    tiles = min(grain, length - done)
                    steps = last + rise * (done + (tiles - 1) / 2)
                    time_us = duration_us(steps, masked)
                    yield tiles, time_us, steps / readers / time_us


def _deal(groups: list[Group], free: list[tuple[float, int]]) -> list[Span]:
    """`free` is a heap of when slots come free, and how many do then. It ends as when they finish."""
    spans = []
    slots = sum([count for _, count in free])
    for tiles, time_us, hbm_rate in groups:
        if tiles > 2 * slots and max(free)[0] - free[0][0] <= time_us:  # every slot takes one in each round
            rounds = tiles // slots
            spans += [(free_us, free_us + rounds * time_us, count, hbm_rate) for free_us, count in free]
            free[:] = [(free_us + rounds * time_us, count) for free_us, count in free]
            tiles -= rounds * slots
        while tiles:
            free_us, count = free[0]
            if count > tiles:
                free[0], count = (free_us, count - tiles), tiles
                heappush(free, (free_us + time_us, count))
            else:
                heapreplace(free, (free_us + time_us, count))
            spans.append((free_us, free_us + time_us, count, hbm_rate))
            tiles -= count
    return spans


def _early_spans(launch: Launch, duration_us: Duration, slots: int, until_us: float) -> list[Span]:
    """What runs before the dealing starts, with every slot busy."""
    spans, start_us = [], 0.0
    for (length, first, last, copies, masked), readers in zip(launch.blocks, launch.queue, strict=True):
        time_us = duration_us((first + last) / 2, masked)
        end_us = smaller(until_us, start_us + length * copies * time_us / slots)
        spans.append((start_us, end_us, slots, (first + last) / 2 / readers / time_us))
        if (start_us := end_us) == until_us:
            break
    return spans


def _shares(spans: list[Span], end_us: float) -> list[tuple[float, float]]:
    """Tiles count in part towards the slices in which they start and stop, and in full between."""
    width_us = end_us / SLICES
    running, drawing = [0.0] * (SLICES + 2), [0.0] * (SLICES + 2)  # changes from the slice before
    for start_us, stop_us, tiles, hbm_rate in spans:
        for moment, change in ((start_us / width_us, tiles), (stop_us / width_us, -tiles)):
            index = int(moment)
            late = change * (moment - index)
            running[index] += change - late
            running[index + 1] += late
            drawing[index] += (change - late) * hbm_rate
            drawing[index + 1] += late * hbm_rate
    work, traffic = (list(accumulate(changes[:SLICES])) for changes in (running, drawing))
    all_work, all_traffic = sum(work), sum(traffic) or 1.0
    return [
        (done / all_work, larger(0.0, moved / all_traffic)) for done, moved in zip(work, traffic, strict=True)
    ]
