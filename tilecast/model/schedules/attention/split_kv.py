"""Plans of a flash forward that may split its keys: the main launch, then the one that merges the splits."""

from collections.abc import Iterator
from math import ceil

from tilecast.hw_profiles import Gpu
from tilecast.model.launch import Blocks, Launch, Operand, Plan, Sharing, ceil_div
from tilecast.model.schedules.attention import tiled
from tilecast.model.schedules.attention.splits import Grid, Rule, split_counts, unsplit
from tilecast.model.schedules.attention.tiled import Tiles
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.workloads import Attention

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
        if choice.splits or choice.split_policy != "best":
            return
    main = in_chunks(work, family, tiles, chunk_keys, even=True)
    counts = [(run, ceil_div(work.keys_seen(run), chunk_keys)) for run in work.sequences]
    yield (
        (main,)
        if main.splits == 1
        else (main, tiled.combine(work, ceil(max(1.0, tiled.partial_share(work, counts)))))
    )


def in_chunks(work: Attention, family: str, tiles: Tiles, chunk_keys: int, even: bool = False) -> Launch:
    """Heads are packed, and a block takes `chunk_keys` keys or what is left, unless they are made `even`."""
    blocks: list[Blocks] = []
    counts, keys_read = [], 0.0
    for run in work.sequences:
        one_head, keys = tiled.walk(work, run, tiles, work.group)
        whole, rest = divmod(work.keys_seen(run), chunk_keys)
        counts.append((run, count := whole + (rest > 0)))
        heads, q_tiles = run.batch * work.kv_heads, ceil_div(run.q_len * work.group, tiles.block_m)
        keys_read += heads * keys
        if even or count == 1 or (work.masked and run.q_len > tiles.block_n):
            blocks += [part for tile in one_head for part in tiled.split(tile, heads, count)]
        else:  # a chunk need not be whole steps, so each may end in a ragged one
            for length, size in ((whole, chunk_keys), (int(rest > 0), rest)):
                steps = ceil_div(size, tiles.block_n)
                blocks += [Blocks(length * q_tiles, steps, steps, heads)] * (length > 0)
    sharing = Sharing(work.query_tiles(tiles.block_m, work.group) / work.batch, lockstep=not work.masked)
    return tiled.launch_of(work, family, tiles, blocks, keys_read, sharing, counts)


def readers(work: Attention, block_m: int, packed: bool) -> tuple[float, int]:
    """The blocks that read one KV head: a head's mean query tiles, and the heads with their own tiles."""
    pack = work.group if packed else 1
    return work.query_tiles(block_m, pack) / work.batch, work.group // pack


def with_kv_sharing(launch: Launch, sharing: Sharing) -> Launch:
    """A forward launch whose blocks come in another order."""
    queries, keys, *results = launch.operands
    return launch.on(launch.blocks, (queries, Operand(*keys[:-1], sharing), *results))
