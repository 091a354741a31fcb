"""How FlashAttention-3 deals out its tiles: their splits and order, and the small launches around them."""

from collections.abc import Iterator
from typing import NamedTuple

from tilecast.hw_profiles import Gpu
from tilecast.hw_profiles.engine import Fa3Build
from tilecast.model.launch import Blocks, Launch, Operand, Plan, Work, ceil_div, next_power_of_two
from tilecast.model.schedules.attention import tiled
from tilecast.model.schedules.attention.splits import (
    Grid,
    fa3_quota,
    fa3_rule,
    split_counts,
    unsplit,
)
from tilecast.model.schedules.attention.tile_queue import Sections, Splits
from tilecast.model.schedules.attention.tiled import Tiles
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.workloads import Attention

WARP_SEQUENCES = 31  # that a warp looks at together
SCHEDULER_WARPS = 32  # a larger batch than these hold is never split
SECTIONS, VARLEN_SECTIONS = Sections(32 * 2**20), Sections(8 * 2**20, 16, within_sequence=True)
COMBINE_VALUES = 8 * 128  # of the output, in one block
SPLITS_PER_TRIP = 2  # that the combine adds up, for each trip to L2
COMBINE_TRIPS = 3  # beyond those: the log-sum-exps in and out, and the result
VARLEN_COMBINE_TRIPS = 7  # the sequence's place, its lengths and its splits
WALK_TRIPS = 3  # for each warp's worth of sequences that a block searches for its own
LIBRARY_BUILD = Fa3Build.model_construct()

COUNTER_RESET = Launch("counter reset", "fa3-idle", 128, 16, 0, (Blocks.alike(1, 0),), (), auxiliary=True)


class Splitting(NamedTuple):
    most: int  # what the host allows for, which picks the kernel's variant
    splits: Splits  # what the sequences get


def build_of(choice: KernelChoice) -> Fa3Build:
    return choice.engine.attention.fa3 if choice.engine else LIBRARY_BUILD


def is_varlen(work: Attention, choice: KernelChoice) -> bool:
    """Whether the call gives each sequence's length, as engines always do."""
    return choice.engine is not None or len(work.sequences) > 1


def splittings(work: Attention, gpu: Gpu, choice: KernelChoice, tiles: Tiles) -> Iterator[Splitting]:
    grid, build = Grid.of(work, gpu, tiles.block_m, tiles.block_n, packed=True), build_of(choice)
    varlen = is_varlen(work, choice)
    captured_splits = build.graph_splits if work.tokens <= build.graph_tokens else 0
    # Only the entry that reads a KV cache splits unasked. Packed prompts alone take another.
    cached = not varlen or choice.engine or any(run.q_len < run.kv_len for run in work.sequences)
    dynamic = varlen and (cached or choice.split_policy)
    # A sequence's blocks are counted from its first key, even under a window.
    kv_blocks = {run: ceil_div(run.kv_len, tiles.block_n) for run in work.sequences}
    m_blocks = {run: ceil_div(run.q_len * work.group, tiles.block_m) for run in work.sequences}

    def ordered(most: int, splits: Splits) -> Splitting:
        if len(splits) == 1 or work.window or not build.sorts_batch:
            return Splitting(most, splits)
        rows = tiles.block_m * work.causal  # under a mask, it goes by a sequence's shortest tile
        keys = {
            run: ceil_div(kv_blocks[run], count) * tiles.block_n - m_blocks[run] * rows
            for run, count in splits.items()
        }
        return Splitting(most, {run: splits[run] for run in sorted(keys, key=keys.__getitem__, reverse=True)})

    if choice.splits or choice.split_policy not in (None, "fa3") or not dynamic:
        for count in split_counts(work, choice, grid, fa3_rule if cached else unsplit):
            yield ordered(max(count, captured_splits), dict.fromkeys(work.sequences, count))
        if choice.split_policy != "best" or choice.splits or not dynamic:
            return

    most = captured_splits or fa3_rule(grid._replace(work_tiles=work.kv_heads * grid.m_blocks))
    allowed = most if work.batch <= SCHEDULER_WARPS * WARP_SEQUENCES else 1
    total = sum(run.batch * m_blocks[run] * kv_blocks[run] for run in work.sequences)
    quota = fa3_quota(total, work.kv_heads, gpu.sms)
    yield ordered(most, {run: min(allowed, ceil_div(count, quota)) for run, count in kv_blocks.items()})


def with_helpers(main: Launch, work: Attention, choice: KernelChoice, splitting: Splitting) -> Plan:
    varlen, plans_once, plan = is_varlen(work, choice), build_of(choice).plans_once, [main]
    if varlen and not plans_once:
        plan.insert(0, _scheduler(work.batch))
    elif not varlen and splitting.most == 1 and work.masked and (work.q_len > 1 or work.window):
        plan.insert(0, COUNTER_RESET)  # with no mask, tiles are dealt in turn and need no counter
    if splitting.most > 1:
        # Where a grid for the longest query would mostly idle, vLLM's blocks find their own rows.
        sparse = 2 * ceil_div(work.tokens, 8) < work.batch * ceil_div(work.q_len, 8)
        plan.append(combine(work, splitting.splits, varlen, walks=plans_once and sparse))
    elif plans_once:  # the scheduler or the combine would have reset it
        plan.append(COUNTER_RESET)
    return tuple(plan)


def combine(work: Attention, splits: Splits, varlen: bool = False, walks: bool = False) -> Launch:
    """A step is one trip to L2. The host cannot know which sequences split, so the others' blocks start too.

    If it `walks`, a block must first search the batch for its sequence.
    """
    columns, counts = ceil_div(work.v_head_dim, 128), dict.fromkeys(splits.values(), 0)
    rows = COMBINE_VALUES // (64 if work.v_head_dim <= 64 else 128)
    for run, count in splits.items():
        counts[count] += run.batch * columns * (ceil_div(run.q_len * work.q_heads, rows) + walks)
    search = WALK_TRIPS * ceil_div(work.batch, WARP_SEQUENCES + 1) if walks else 0
    blocks = tuple(
        Blocks(length, trips + min(search, WALK_TRIPS), trips + search)
        for count, length in counts.items()
        for trips in [
            COMBINE_TRIPS + VARLEN_COMBINE_TRIPS * varlen + count / SPLITS_PER_TRIP if count > 1 else 1
        ]
    )
    if max(counts) == 1:
        return Launch("idle combine", "fa3-idle", 256, 48, 0, blocks, (), stages=1, auxiliary=True)
    merged = sum(run.batch * run.q_len for run, count in splits.items() if count > 1) / work.tokens
    operands = (
        tiled.partials(work, tiled.partial_share(work, splits.items()), "fresh"),
        Operand("O", "output", merged * work.out_bytes),
    )
    step = Work(vector_flops=2.0 * SPLITS_PER_TRIP * COMBINE_VALUES)
    return Launch("combine", "fa3-combine", 256, 48, 17_536, blocks, operands, step, stages=1, auxiliary=True)


def _scheduler(batch: int) -> Launch:
    """One block counts each sequence's tiles, and sorts the sequences."""
    threads = 32 * min(next_power_of_two(ceil_div(batch, WARP_SEQUENCES)), SCHEDULER_WARPS)
    operands = (Operand("lengths", "input", 8.0 * batch), Operand("tile counts", "scratch", 16.0 * batch))
    blocks = (Blocks.alike(1, 1),)
    return Launch(
        "tile scheduler", "fa3-scheduler", threads, 32, 0, blocks, operands, stages=1, auxiliary=True
    )
