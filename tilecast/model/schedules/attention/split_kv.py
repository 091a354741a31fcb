"""Plans of a flash forward that may split its keys: the main launch, then the one that merges the splits."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

from tilecast.hw_profiles import Gpu
from tilecast.model.launch import Launch, Operand, Plan, Sharing, ceil_div
from tilecast.model.schedules.attention import tiled
from tilecast.model.schedules.attention.splits import Grid, Rule, split_counts, unsplit
from tilecast.model.schedules.attention.tiled import Tiles
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.workloads import Attention, Sequences

BySplits = dict[int, list[Sequences]]

FEW_TOKENS = 8  # a step that verifies so few drafted tokens runs the decode kernels


def is_decode(work: Attention) -> bool:
    return work.phase == "decode" or (work.phase == "prefill" and work.q_len <= FEW_TOKENS)


def plans(
    work: Attention, gpu: Gpu, choice: KernelChoice, family: str, tiles: Tiles, packed: bool, own: Rule
) -> Iterator[Plan]:
    grid = Grid.of(work, gpu, tiles.block_m, tiles.block_n, packed)
    for splits in split_counts(work, choice, grid, own):
        if splits == 1:
            yield (tiled.forward(work, family, tiles, 1, packed),)
        else:
            main = tiled.forward(work, family, tiles, splits, packed, "split-KV forward")
            yield main, tiled.combine(work, splits)


def chunked_plans(
    work: Attention, gpu: Gpu, choice: KernelChoice, family: str, tiles: Tiles, chunk_keys: int
) -> Iterator[Plan]:
    """Heads are packed, and a block takes up to `chunk_keys` keys unless the user chose the splits."""
    if choice.splits or choice.split_policy:
        yield from plans(work, gpu, choice, family, tiles, True, unsplit)
        return
    groups = by_splits(work, lambda run: ceil_div(work.keys_seen(run), chunk_keys))
    main = uneven_forward(work, family, tiles, groups, packed=True)
    yield (main,) if main.splits == 1 else (main, tiled.combine(work, mean_splits(work, groups)))


def readers(work: Attention, block_m: int, packed: bool) -> tuple[float, int]:
    """The blocks that read one KV head: a head's mean query tiles, and the heads with their own tiles."""
    pack = work.group if packed else 1
    return work.query_tiles(block_m, pack) / work.batch, work.group // pack


def with_kv_sharing(launch: Launch, sharing: Sharing) -> Launch:
    """A forward launch whose blocks come in another order."""
    queries, keys, *results = launch.operands
    return launch.on(launch.blocks, (queries, Operand(*keys[:-1], sharing), *results))


def by_splits(work: Attention, splits_of: Callable[[Sequences], int]) -> BySplits:
    """The batch's sequences, by the splits that their lengths earn them."""
    groups = defaultdict(list)
    for run in work.sequences:
        groups[splits_of(run)].append(run)
    return groups


def uneven_forward(work: Attention, family: str, tiles: Tiles, groups: BySplits, packed: bool) -> Launch:
    """The main launch when each sequence has its own splits. Its traffic is that of the mean count."""
    kernel = "flash forward" if max(groups) == 1 else "split-KV forward"
    main = tiled.forward(work, family, tiles, mean_splits(work, groups), packed, kernel)
    if len(groups) == 1:
        return main
    parts = (
        tiled.forward(replace(work, sequences=tuple(runs)), family, tiles, splits, packed)
        for splits, runs in sorted(groups.items(), reverse=True)
    )
    return main._replace(blocks=tuple(run for part in parts for run in part.blocks), splits=max(groups))


def mean_splits(work: Attention, groups: BySplits) -> int:
    rows = sum(splits * run.batch * run.q_len for splits, runs in groups.items() for run in runs)
    return ceil_div(rows, work.tokens)
