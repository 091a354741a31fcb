"""What tilecast's own decode kernel for a paged cache launches. The kernel is built from the same figures."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil, lcm
from typing import NamedTuple

from tilecast.errors import InputError
from tilecast.hw_profiles import Gpu
from tilecast.model.dtypes import ELEMENT_BYTES
from tilecast.model.launch import Blocks, Launch, Operand, Plan, Sharing, Work, ceil_div, next_power_of_two
from tilecast.model.schedules.attention.tiled import SOFTMAX_FLOPS
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.schedules.own.options import require_16_bits, wanted
from tilecast.model.schedules.own.tiles import HEAD_DIMS, WARP, Tiles
from tilecast.model.timing.occupancy import occupancy_of
from tilecast.model.workloads import Attention

WARP_KEYS = 16  # of a step
MMA_ROWS = 16  # that a product has, however few query heads there are
PART_EXTRA = 8  # floats after a partial result's numerators: its statistics, padded to a sector
ANSWER_BYTES = 8  # a lane's page and slot, looked up a whole ring ahead
COMBINE_THREADS, COMBINE_LOADS, COMBINE_REGS = 128, 8, 80
MERGE_FLOPS = 300  # a thread's 150 or so instructions to merge the warps' results, each as dear as an FMA
WIDENING_FLOPS = 6  # three integer instructions for two fp8 numbers, each as dear as four FLOPs


@dataclass(frozen=True)
class PagedTiles(Tiles):
    element_bytes: int  # of the cache

    @property
    def ring_bytes(self) -> int:
        """One warp's keys and values."""
        return self.stages * WARP_KEYS * 2 * self.depth * self.element_bytes

    @property
    def result_row_bytes(self) -> int:
        return 4 * (self.depth + PART_EXTRA)

    @property
    def smem_bytes(self) -> int:
        answers = WARP * self.stages * ANSWER_BYTES
        return self.warps * (self.ring_bytes + self.block_m * self.result_row_bytes + answers)


class PagedGrid(NamedTuple):
    tiles: PagedTiles
    columns: int  # blocks that take the same keys: one for each KV head and tile of its query heads
    shares: int  # into which the batch's keys are cut
    combine_lanes: int  # that share four columns of a row, each with its own partial results
    combine_blocks: int  # for each sequence; 0 if none can be split


def paged_tiles(head_dim: int, group: int, element_bytes: int) -> tuple[PagedTiles, ...]:
    """The first that a GPU has shared memory for is the one to use."""
    block_m, regs = 8 if group <= 8 else 16, 168 if head_dim == 128 else 120
    return tuple(
        PagedTiles(head_dim, block_m, WARP_KEYS * warps, warps, 2, regs, element_bytes) for warps in (8, 4, 2)
    )


def paged_grid(work: Attention, gpu: Gpu, choice: KernelChoice) -> PagedGrid:
    """As many blocks as the GPU holds, unless even a batch of the longest sequence would leave some idle."""
    if work.head_dim not in HEAD_DIMS or work.v_head_dim != work.head_dim:
        raise InputError("paged takes a `head_dim` of 64 or 128, the same for keys and values")
    offered = paged_tiles(work.head_dim, work.group, int(ELEMENT_BYTES[work.kv_dtype]))
    tiles = wanted("paged", offered, gpu, choice)[0]
    assert isinstance(tiles, PagedTiles)
    columns = work.kv_heads * ceil_div(work.group, tiles.block_m)
    longest = ceil_div(max(map(work.keys_seen, work.sequences)), tiles.block_n)
    slots = gpu.sms * occupancy_of(gpu, tiles.threads, tiles.regs, tiles.smem_bytes).blocks_per_sm
    shares = max(1, min(slots // columns, work.batch * longest))
    # A long sequence is expected in up to three times its even number of shares.
    parts = min(shares, longest, 1 + ceil_div(3 * shares, work.batch))
    lanes = min(WARP, next_power_of_two(ceil_div(parts, COMBINE_LOADS)))
    blocks = ceil_div(work.q_heads * work.head_dim // 4 * lanes, COMBINE_THREADS)
    return PagedGrid(tiles, columns, shares, lanes, blocks if parts > 1 else 0)


def plans(work: Attention, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    _require_supported(work, choice)
    grid = paged_grid(work, gpu, choice)
    tiles, lengths = grid.tiles, [ceil_div(work.keys_seen(run), grid.tiles.block_n) for run in work.sequences]
    total = sum([run.batch * steps for run, steps in zip(work.sequences, lengths, strict=True)])
    steps = ceil_div(total, grid.shares)
    shares = ceil_div(total, steps)
    # A share's end cuts a sequence in two, unless it falls on that sequence's own end.
    in_line = lcm(steps, lengths[0]) / steps if len(set(lengths)) == 1 else total / work.batch
    cuts = (shares - 1) * (1 - 1 / in_line)
    pieces, split = work.batch + cuts, min(work.batch, cuts)
    part_bytes = (split + cuts) * work.q_heads * tiles.result_row_bytes
    split_bytes, row_tiles = work.out_bytes * split / work.batch, grid.columns // work.kv_heads
    operands = (
        Operand("Q", "input", work.q_bytes, pieces / work.batch),
        Operand("K and V", "input", work.kv_bytes, row_tiles, Sharing(1, work.kv_heads, row_tiles)),
        Operand("O", "output", work.out_bytes - split_bytes),
        Operand("partial results", "scratch", part_bytes),
    )
    # The whole ring fills before work starts and drains after the last load, so a step here is one lap.
    keys = tiles.stages * tiles.block_n
    scores, numbers = MMA_ROWS * keys, 2 * keys * tiles.depth
    outputs = tiles.stages * tiles.warps * tiles.block_m * tiles.depth
    step = Work(
        tensor_flops=2.0 * MMA_ROWS * numbers,
        vector_flops=SOFTMAX_FLOPS * scores
        + 2.0 * outputs
        + WIDENING_FLOPS * numbers * (tiles.element_bytes == 1),
        exps=scores,
        sram_bytes=numbers * tiles.element_bytes,
    )
    # The busiest block merges its warps' results once for each sequence that it meets.
    merges = ceil(pieces / shares)
    merged = merges * tiles.warps * min(work.group, tiles.block_m) * tiles.depth
    ends = Work(
        vector_flops=merges * MERGE_FLOPS * tiles.threads + 8.0 * merged,
        exps=merged / 4,
        sram_bytes=8.0 * merged,
    )
    resources, blocks = (
        (tiles.threads, tiles.regs, tiles.smem_bytes),
        (Blocks.alike(shares * grid.columns, steps / tiles.stages),),
    )
    main = Launch(
        "paged decode", "own-paged", *resources, blocks, operands, step, ends, work.dtype, lookups=2
    )
    main = main._replace(splits=min(shares, ceil_div(max(lengths), steps)))
    yield (
        (main, _combine(work, grid, main.splits, part_bytes, split_bytes)) if grid.combine_blocks else (main,)
    )


def _combine(work: Attention, grid: PagedGrid, splits: int, part_bytes: float, out_bytes: float) -> Launch:
    """A step is one round of loads, and the shuffles that follow it."""
    blocks = (
        Blocks.alike(work.batch * grid.combine_blocks, ceil_div(splits, grid.combine_lanes * COMBINE_LOADS)),
    )
    operands = Operand("partial results", "fresh", part_bytes), Operand("O", "output", out_bytes)
    merges = COMBINE_THREADS * (COMBINE_LOADS + grid.combine_lanes.bit_length() - 1)
    step = Work(vector_flops=20.0 * merges, exps=merges)
    resources = COMBINE_THREADS, COMBINE_REGS, 0
    return Launch(
        "combine", "own-paged-combine", *resources, blocks, operands, step, stages=1, auxiliary=True
    )


def _require_supported(work: Attention, choice: KernelChoice) -> None:
    require_16_bits(str(choice.impl), dtype=work.dtype)
    lacking = {
        "a prefill, or more than one token per sequence": work.q_len > 1,
        "a backward pass": work.phase == "backward",
        f"a `kv_dtype` of {work.kv_dtype} with {work.dtype}": work.kv_dtype not in (work.dtype, "fp8"),
        "`splits`": choice.splits or choice.split_policy,
        "an `engine`": choice.engine,
    }
    for feature, asked in lacking.items():
        if asked:
            raise InputError(f"{choice.impl} does not support {feature}; choose another `impl`")
