"""How many pieces the libraries cut a sequence's keys into, so that a small batch fills the GPU."""

from array import array
from collections.abc import Callable, Sequence
from functools import lru_cache
from math import ceil
from typing import NamedTuple

from tilecast.hw_profiles import Gpu
from tilecast.model.launch import ceil_div
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.workloads import Attention

MAX_SPLITS = 128
FULL_ENOUGH = 0.8  # of the slots: such a grid is left whole
SHORT_KV_BLOCKS = 4  # FlashAttention-3 and -4 never split so few
FA3_L2_BYTES = 50 * 2**20  # whatever the GPU
MAX_USEFUL_WAVES = 32  # beyond this, a finer cut cannot even out an even batch by more than it costs


class Grid(NamedTuple):
    """A launch before it is split, as the rules see it."""

    work_tiles: int
    sms: int
    kv_blocks: int  # of the longest sequence
    m_blocks: int = 1  # the most query tiles of one head
    kv_head_bytes: float = 0.0
    masked: bool = False
    keys: int = 0

    @classmethod
    def of(cls, work: Attention, gpu: Gpu, block_m: int, block_n: int, packed: bool) -> "Grid":
        pack = work.group if packed else 1
        m_blocks, kv_len = ceil_div(work.q_len * pack, block_m), work.kv_len
        keys = min(kv_len, work.window + block_m) if work.window else kv_len
        tiles = work.q_heads // pack * work.query_tiles(block_m, pack)
        return cls(
            tiles, gpu.sms, ceil_div(keys, block_n), m_blocks, kv_len * work.key_bytes, work.masked, keys
        )


Rule = Callable[[Grid], int]


def split_counts(work: Attention, choice: KernelChoice, grid: Grid, own: Rule) -> Sequence[int]:
    """The counts to offer timing: the one forced, a policy's, or else that of the family's `own` rule."""
    if choice.splits:
        return (choice.splits,)
    if choice.split_policy == "best":
        return sorted({own(grid), *range(1, MAX_SPLITS + 1)})
    return (POLICIES[choice.split_policy](grid) if choice.split_policy else own(grid),)


def unsplit(grid: Grid) -> int:
    return 1


@lru_cache(maxsize=4096)
def fa2_splits(work_tiles: int, sms: int, kv_blocks: int) -> int:
    """FlashAttention-2 reckons on two blocks an SM, and skips counts that leave a split empty."""
    slots = 2 * sms
    if work_tiles >= FULL_ENOUGH * slots:
        return 1
    return _fewest_efficient(work_tiles, slots, _distinct(kv_blocks, min(MAX_SPLITS, slots)))


def fa2_rule(grid: Grid) -> int:
    return fa2_splits(grid.work_tiles, grid.sms, grid.kv_blocks)


def fa3_rule(grid: Grid) -> int:
    """FlashAttention-3's static rule. It also splits a full grid when one head's keys overflow L2."""
    if grid.work_tiles >= FULL_ENOUGH * grid.sms:
        overflows = grid.m_blocks >= 2 * grid.sms and not grid.masked
        return min(MAX_SPLITS, max(1, ceil(grid.kv_head_bytes / FA3_L2_BYTES))) if overflows else 1
    if grid.kv_blocks <= SHORT_KV_BLOCKS:
        return 1
    return _fa3_search(grid.work_tiles, grid.sms, min(MAX_SPLITS, grid.sms, grid.kv_blocks))


def sequence_aware_rule(grid: Grid) -> int:
    """The patch of arXiv:2604.00028. Its authors count blocks of 128 keys, whatever the kernel's tile."""
    on_the_guard = SHORT_KV_BLOCKS in (grid.kv_blocks, ceil_div(grid.keys, 128))
    return 3 if on_the_guard and grid.work_tiles < 4 else fa3_rule(grid)


def fa3_quota(total_blocks: int, heads: int, sms: int) -> int:
    """The most steps of a split, when each SM is given a tenth more than its share of them all."""
    return ceil(_float32(_float32(_float32(total_blocks * _float32(1.1)) * heads) / sms))


def fa4_rule(grid: Grid) -> int:
    if grid.kv_blocks <= SHORT_KV_BLOCKS:
        return 1
    return max(1, min(grid.sms // grid.work_tiles, MAX_SPLITS, grid.kv_blocks))


POLICIES: dict[str, Rule] = {"fa2": fa2_rule, "fa3": fa3_rule, "sequence-aware": sequence_aware_rule}


def worth_trying(grid: Grid, even: bool) -> list[int]:
    """A short list that nearly always holds the best count, for a kernel that picks one at each call."""
    most = max(1, MAX_USEFUL_WAVES * grid.sms // grid.work_tiles) if even else MAX_SPLITS
    return _distinct(grid.kv_blocks, min(MAX_SPLITS, most))


def _distinct(kv_blocks: int, most: int) -> list[int]:
    """The counts up to `most` whose splits are shorter than those of the count before."""
    counts, count = [], 1
    while count <= most:
        counts.append(count)
        steps = -(-kv_blocks // count)
        if steps == 1:
            break
        count = -(-kv_blocks // (steps - 1))
    return counts


@lru_cache(maxsize=4096)
def _fa3_search(work_tiles: int, sms: int, most: int) -> int:
    return _fewest_efficient(work_tiles, sms, range(1, most + 1))


def _fewest_efficient(work_tiles: int, slots: int, counts: Sequence[int]) -> int:
    """The first count that fills its waves at least 85% as well as the best. Ties fall as in float32."""
    waves = array("f", [work_tiles * count / slots for count in counts])
    efficiency = array("f", [wave / ceil(wave) for wave in waves])
    enough = 0.85 * max(efficiency)
    return next(count for count, filled in zip(counts, efficiency, strict=True) if filled >= enough)


def _float32(number: float) -> float:
    return array("f", (number,))[0]
