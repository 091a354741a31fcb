"""How FlashAttention-3 deals out its tiles: their splits and order, and the small launches around them."""

from collections.abc import Iterator
from math import gcd
from typing import NamedTuple

from tilecast.hw_profiles import Gpu
from tilecast.hw_profiles.engine import Fa3Build
from tilecast.model.launch import Blocks, Launch, Operand, Plan, Sharing, ceil_div
from tilecast.model.schedules.attention import split_kv, tiled
from tilecast.model.schedules.attention.split_kv import BySplits
from tilecast.model.schedules.attention.splits import (
    Grid,
    fa3_dynamic_splits,
    fa3_rule,
    split_counts,
    unsplit,
)
from tilecast.model.schedules.attention.tiled import Tiles
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.workloads import Attention, Sequences

WARP_SEQUENCES = 31  # that a warp looks at together
SCHEDULER_WARPS = 32  # a larger batch than these hold is never split
SWIZZLE_BYTES, VARLEN_SWIZZLE_BYTES = 32 * 2**20, 8 * 2**20  # of K and V, in the heads that take turns
COMBINE_VALUES = 8 * 128  # of the output, in one block
LIBRARY_BUILD = Fa3Build.model_construct()

COUNTER_RESET = Launch("counter reset", "fa3-idle", 128, 16, 0, (Blocks.alike(1, 1),), (), auxiliary=True)


class Splitting(NamedTuple):
    most: int  # what the host allows for, which picks the kernel's variant
    by_splits: BySplits  # what the sequences get


def build_of(choice: KernelChoice) -> Fa3Build:
    return choice.engine.attention.fa3 if choice.engine else LIBRARY_BUILD


def is_varlen(work: Attention, choice: KernelChoice) -> bool:
    """Whether the call gives each sequence's length, as engines always do."""
    return choice.engine is not None or len(work.sequences) > 1


def splittings(work: Attention, gpu: Gpu, choice: KernelChoice, tiles: Tiles) -> Iterator[Splitting]:
    grid = Grid.of(work, gpu, tiles.block_m, tiles.block_n, packed=True)
    captured_splits = build_of(choice).graph_splits if _is_captured(work, choice) else 0
    # Only the entry that reads a KV cache splits unasked, and engines always take that one.
    cached = work.phase == "decode" or any(run.q_len < run.kv_len for run in work.sequences)
    dynamic = is_varlen(work, choice) and (cached or choice.engine or choice.split_policy)
    if choice.splits or choice.split_policy not in (None, "fa3") or not dynamic:
        for splits in split_counts(work, choice, grid, fa3_rule if cached else unsplit):
            yield Splitting(max(splits, captured_splits), {splits: list(work.sequences)})
        return

    most = captured_splits or fa3_rule(grid._replace(work_tiles=work.kv_heads * grid.m_blocks))
    allowed = most if work.batch <= SCHEDULER_WARPS * WARP_SEQUENCES else 1
    kv_blocks = {run: ceil_div(work.keys_seen(run), tiles.block_n) for run in work.sequences}
    total = sum(
        run.batch * ceil_div(run.q_len * work.group, tiles.block_m) * kv_blocks[run] for run in work.sequences
    )

    def splits_of(run: Sequences) -> int:
        return fa3_dynamic_splits(kv_blocks[run], total, work.kv_heads, gpu.sms, allowed)

    yield Splitting(most, split_kv.by_splits(work, splits_of))


def in_swizzled_order(
    launch: Launch, work: Attention, block_m: int, packed: bool, varlen: bool, persistent: bool = True
) -> Launch:
    """Under a mask, as many heads as L2 can hold take turns, longest query tiles first.

    With `varlen`, sequences run one after another, longest first, so those heads belong to one sequence.
    """
    q_tiles, repeats = split_kv.readers(work, block_m, packed)
    blocks, sharing, longest_first = launch.blocks, Sharing(q_tiles * repeats), True
    if work.masked and q_tiles > 1:
        fitting = int((VARLEN_SWIZZLE_BYTES if varlen else SWIZZLE_BYTES) // (work.kv_len * work.key_bytes))
        kv_heads = min(1 << max(1, fitting).bit_length() - 1, work.kv_heads * (1 if varlen else work.batch))
        sharing, longest_first = Sharing(repeats, kv_heads, q_tiles), kv_heads == work.batch * work.kv_heads
        together = gcd(kv_heads * repeats * launch.splits, *(run.copies for run in blocks))
        rising = sorted(blocks, key=lambda run: run.last_steps) if len(work.sequences) > 1 else blocks
        blocks = tuple(
            Blocks(length * together, last, first, copies // together, masked)
            for length, first, last, copies, masked in reversed(rising)
        )
    return split_kv.with_kv_sharing(launch, sharing)._replace(
        blocks=blocks, persistent=persistent, longest_first=longest_first
    )


def with_helpers(main: Launch, work: Attention, choice: KernelChoice, splitting: Splitting) -> Plan:
    varlen, plan = is_varlen(work, choice), [main]
    if varlen and not build_of(choice).plans_once:
        plan.insert(0, _scheduler(work.batch, walks=main.persistent))
    if main.splits > 1:
        plan.append(combine(work, split_kv.mean_splits(work, splitting.by_splits), varlen))
    elif splitting.most > 1:
        plan.append(_idle_combine(work, walks=_is_captured(work, choice)))
    elif build_of(choice).plans_once:  # either of the other two would have reset the tile counter
        plan.append(COUNTER_RESET)
    return tuple(plan)


def combine(work: Attention, splits: int, varlen: bool) -> Launch:
    """With `varlen` a block must first look up its sequence and how that was split."""
    family = "fa3-combine" if varlen else "combine"
    return tiled.combine(
        work, splits, family, COMBINE_VALUES // max(64, work.v_head_dim), threads=256, stages=4
    )


def _is_captured(work: Attention, choice: KernelChoice) -> bool:
    return work.tokens <= build_of(choice).graph_tokens and split_kv.is_decode(work)


def _scheduler(batch: int, walks: bool) -> Launch:
    """It counts and sorts each sequence's tiles. The main blocks' walk over them is charged here too."""
    groups = ceil_div(batch, WARP_SEQUENCES)
    warps = min(groups, SCHEDULER_WARPS)
    operands = (Operand("lengths", "input", 8.0 * batch), Operand("tile counts", "scratch", 16.0 * batch))
    blocks = (Blocks.alike(1, groups if walks else warps),)
    return Launch(
        "tile scheduler", "fa3-scheduler", 32 * warps, 32, 0, blocks, operands, stages=1, auxiliary=True
    )


def _idle_combine(work: Attention, walks: bool) -> Launch:
    """The host cannot know that no sequence split, so each block starts, finds out and leaves.

    In a captured graph it first walks the batch to find its sequence.
    """
    count = work.batch * ceil_div(work.q_len * work.q_heads * work.v_head_dim, COMBINE_VALUES)
    blocks = Blocks(count, 1, ceil_div(work.batch, WARP_SEQUENCES)) if walks else Blocks.alike(count, 0)
    return Launch("idle combine", "fa3-idle", 256, 64, 0, (blocks,), (), stages=1, auxiliary=True)
