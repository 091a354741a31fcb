"""How long the SMs take to work through a grid, in closed form: full waves, and their uneven tail."""

from dataclasses import dataclass
from functools import partial
from math import gcd, hypot, sqrt

from tilecast.model.launch import Blocks, Launch, ceil_div, larger, smaller
from tilecast.model.timing import queue
from tilecast.model.timing.block import BlockTime

# Blocks whose lengths vary by this share of their mean soon fall out of step, and waves dissolve.
WAVES_DISSOLVE_AT = 0.2
LEAST_DRIFT = 0.1  # even blocks that are alike drift this far out of step


@dataclass(slots=True, unsafe_hash=True)
class GridStats:
    """A grid's blocks, summed up by their steps."""

    blocks: int
    mean_steps: float
    mean_masked_steps: float
    variance: float
    fewest_steps: float
    most_steps: float
    longest: Blocks  # the run that holds the longest block


@dataclass(slots=True, unsafe_hash=True)
class WavePhase:
    """A part of a launch during which the load on the chip is steady."""

    sm_us: float
    share: float  # of the launch's work
    steps: float  # that run one after another
    hbm_share: float | None = None  # of HBM's traffic, if that does not follow the work


def grid_stats(runs: tuple[Blocks, ...]) -> GridStats:
    length, first, last, copies, masked_steps = longest = runs[0]
    if first == last and len(runs) == 1:  # all blocks are alike, as in most launches
        return GridStats(length * copies, first, masked_steps, 0.0, first, first, longest)
    blocks, steps, masked, squares = 0, 0.0, 0.0, 0.0
    fewest, most = first, -1.0
    for run in runs:
        length, first, last, copies, masked_steps = run
        count, mean = length * copies, (first + last) / 2
        blocks += count
        steps += count * mean
        masked += count * masked_steps
        squares += count * mean * mean
        if first != last:
            squares += count * (last - first) ** 2 / 12 * (length + 1) / max(length - 1, 1)
            first, last = min(first, last), max(first, last)
        if first < fewest:
            fewest = first
        if last >= most:
            most, longest = last, run
    mean = steps / blocks
    return GridStats(
        blocks, mean, masked / blocks, larger(0.0, squares / blocks - mean * mean), fewest, most, longest
    )


def outcomes(
    launch: Launch, grid: GridStats, block: BlockTime, sms: int, residents: int
) -> list[tuple[float, tuple[WavePhase, ...]]]:
    """How the grid may run, each way with its weight: in waves if its blocks are alike, else as a stream."""
    slots = sms * residents
    if launch.queue and (residents == 1 or grid.variance):
        return [(1.0, _queued(launch, grid, block, slots, min(residents, max(1.0, grid.blocks / sms))))]
    if grid.blocks <= slots:
        return [(1.0, (_one_wave(grid, block, sms),))]

    mean_us = block.duration_us(grid.mean_steps, grid.mean_masked_steps, residents)
    dissolved = 0.0
    if grid.variance:
        spread_us = sqrt(grid.variance) * residents * block.step_busy_us
        dissolved = min(1.0, spread_us / mean_us / WAVES_DISSOLVE_AT) if spread_us else 0.0
    if block.refetch_us:
        out_of_step = min(1.0, LEAST_DRIFT + 2 * sqrt(grid.variance) / grid.mean_steps) * (
            1 - slots / grid.blocks
        )
        mean_us = hypot(mean_us, block.refetch_us * sqrt(out_of_step))
    ways: list[tuple[float, tuple[WavePhase, ...]]] = []
    if dissolved < 1:
        ways.append((1 - dissolved, _waves(grid, block, sms, slots, mean_us)))
    if dissolved > 0:
        ways.append((dissolved, (_stream(launch, grid, block, slots, residents, mean_us),)))
    return ways


def _queued(
    launch: Launch, grid: GridStats, block: BlockTime, slots: int, residents: float
) -> tuple[WavePhase, ...]:
    """Only one step's loads overlap nothing, however many waves there are."""
    duration_us = partial(block.duration_us, residents=residents)
    waves, mean_us = ceil_div(grid.blocks, slots), duration_us(grid.mean_steps, grid.mean_masked_steps)
    steps = larger(grid.most_steps, waves * grid.mean_steps)
    if not grid.variance:
        last = 1 - (waves - 1) * slots / grid.blocks
        return (WavePhase((waves - 1) * mean_us, 1 - last, steps), WavePhase(mean_us, last, steps))
    longest_us = duration_us(grid.most_steps, grid.longest.masked_steps)
    spread_us = sqrt(grid.variance) * block.step_alone_us
    end_us, shares = queue.slices(launch, duration_us, slots, mean_us, spread_us, longest_us)
    return tuple(WavePhase(end_us / len(shares), share, steps, hbm_share) for share, hbm_share in shares)


def _one_wave(grid: GridStats, block: BlockTime, sms: int) -> WavePhase:
    """The longest block decides. It shares its SM until its companions end, and then runs alone."""
    shared_steps = smaller(grid.most_steps, 2 * grid.mean_steps)
    shared_us = block.duration_us(shared_steps, grid.longest.masked_steps, ceil_div(grid.blocks, sms))
    return WavePhase(shared_us + (grid.most_steps - shared_steps) * block.step_alone_us, 1.0, grid.most_steps)


def _waves(
    grid: GridStats, block: BlockTime, sms: int, slots: int, mean_us: float
) -> tuple[WavePhase, WavePhase]:
    full = (grid.blocks - 1) // slots
    left = grid.blocks - full * slots
    tail_us = block.duration_us(grid.mean_steps, grid.mean_masked_steps, ceil_div(left, sms))
    return (
        WavePhase(full * mean_us, 1 - left / grid.blocks, full * grid.mean_steps),
        WavePhase(tail_us, left / grid.blocks, grid.mean_steps),
    )


def _stream(
    launch: Launch, grid: GridStats, block: BlockTime, slots: int, residents: int, mean_us: float
) -> WavePhase:
    """Slots are refilled as they empty, so the end is set by the last long block to start."""
    waves = grid.blocks / slots
    shortest_us = block.duration_us(
        grid.fewest_steps, min(grid.mean_masked_steps, grid.fewest_steps), residents
    )
    range_us = block.duration_us(grid.most_steps, grid.longest.masked_steps, residents) - shortest_us
    longest_alone_us = block.duration_us(grid.most_steps, grid.longest.masked_steps, 1)
    if launch.longest_first:
        # The shortest block of the first wave is followed by one nearly as long.
        paired_us = 2 * (shortest_us + min(range_us, 2 * (mean_us - shortest_us)) * (1 - 1 / waves))
        end_us = max(waves * mean_us + shortest_us / 2, paired_us if waves < 2 else 0.0)
    else:
        last_start_us = (waves - 1 / 3) * mean_us
        if waves < 2:  # the first slots free up as soon as the shortest blocks end
            last_start_us = min(last_start_us, shortest_us + 2 * (waves - 1) * range_us)
        head_start_us = min(
            _blocks_after_longest(launch.blocks, grid.longest) * mean_us / slots, range_us / 2
        )
        end_us = last_start_us - head_start_us + longest_alone_us
    return WavePhase(max(end_us, waves * mean_us, longest_alone_us), 1.0, waves * grid.mean_steps)


def _blocks_after_longest(runs: tuple[Blocks, ...], longest: Blocks) -> int:
    """In the pattern of runs that the grid repeats."""
    repeats = gcd(*(run.copies for run in runs))
    later = sum(run.length * run.copies // repeats for run in runs[runs.index(longest) + 1 :])
    return later + (longest.length - 1 if longest.first_steps > longest.last_steps else 0)
