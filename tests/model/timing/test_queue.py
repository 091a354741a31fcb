import heapq
import random
import statistics

import pytest

from tilecast.model.launch import Blocks, Launch
from tilecast.model.timing import queue


def dealt(runs, slots):
    """`runs` are counts of tiles and the time of each."""
    blocks = tuple(Blocks.alike(count, time) for count, time in runs)
    launch = Launch("main", "fa3", 384, 168, 0, blocks, (), queue=(1.0,) * len(blocks))
    times = [time for count, time in runs for _ in range(count)]
    figures = statistics.fmean(times), statistics.pstdev(times), max(times)
    return queue.slices(launch, lambda steps, masked: steps, slots, *figures)


@pytest.mark.parametrize(
    ("runs", "end_us"),
    [
        ([(8, 5)], 10),
        ([(9, 5)], 15),
        ([(1, 10), (30, 1)], 10),  # three slots take the short tiles beside the long one
        ([(32, 1), (1, 10)], 18),  # the long one starts last
    ],
)
def test_four_slots_by_hand(runs, end_us):
    assert dealt(runs, 4)[0] == pytest.approx(end_us)


def test_the_slices_show_a_tail_that_leaves_the_chip_idle():
    _, shares = dealt([(4, 1), (1, 5)], 4)
    assert [work for work, _ in shares] == pytest.approx([4 / 9, *[1 / 9] * 5])
    assert sum(traffic for _, traffic in shares) == pytest.approx(1)


@pytest.mark.parametrize("seed", range(20))
def test_it_is_near_a_deal_of_every_tile(seed):
    sample = random.Random(seed)
    runs = [(sample.randint(1, 600), sample.randint(1, 64)) for _ in range(sample.randint(2, 12))]
    free = [0.0] * 132
    for count, time in runs:
        for _ in range(count):
            heapq.heapreplace(free, free[0] + time)
    assert dealt(runs, 132)[0] == pytest.approx(max(free), rel=0.05)
