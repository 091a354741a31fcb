"""Absorbed multi-head latent attention: all query heads read one cached row, whose first part is also V."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from tilecast.hw_profiles import Gpu
from tilecast.model.dtypes import ELEMENT_BYTES
from tilecast.model.launch import (
    Blocks,
    Launch,
    Operand,
    Plan,
    Sharing,
    ceil_div,
    next_power_of_two,
    round_up,
)
from tilecast.model.schedules.attention import fa3, split_kv, tiled
from tilecast.model.schedules.attention.limits import require_compiled
from tilecast.model.schedules.attention.splits import Grid, unsplit
from tilecast.model.schedules.attention.tiled import Tiles
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.workloads import Attention

MAX_ROW = 576  # DeepSeek's latent and RoPE parts, which fill the libraries' shared memory
FLASHMLA_OVERHEAD_STEPS = 5  # what its scheduler reckons that starting on a sequence costs
FLASHMLA_MERGED_ROWS, FLASHINFER_MERGED_ROWS = 8, 6  # that a block merges side by side
FLASHINFER_SHORT_CHUNKS = ((8, 32), (16, 64), (32, 128), (64, 192))  # up to so many keys a block, this many
TRITON_SPLIT_KEYS = 512


def fa3_plans(work: Attention, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    tiles, page_size = _warpgroup_tiles("fa3", work, choice), choice.page_size or 0
    gathered = page_size > 0 and (page_size % tiles.block_n > 0 or work.q_len * work.group <= tiles.block_m)
    return fa3.forward_plans(work, gpu, choice, "fa3-mla", tiles, gathered)


def flashmla_plans(work: Attention, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    """The batch's key blocks fill, in order, as many parts as fill the GPU once."""
    tiles = _warpgroup_tiles("flashmla", work, choice)._replace(threads=256, regs=248)
    family = "flashmla"
    if work.kv_dtype == "fp8":  # a kernel of its own, whose queries are fp8 too and which transposes V
        work, family, tiles = replace(work, dtype="fp8"), "flashmla-fp8", tiles._replace(smem_bytes=148_480)
    yield from _forced_plans(work, gpu, choice, family, tiles)
    if choice.splits or choice.split_policy not in (None, "best"):
        return

    q_tiles = ceil_div(work.q_len * work.group, tiles.block_m)
    lengths = [ceil_div(run.kv_len, tiles.block_n) for run in work.sequences for _ in range(run.batch)]
    cuts = _flashmla_cuts(lengths, max(1, gpu.sms // q_tiles))
    pieces = sorted(Counter(steps for pieces in cuts for steps in pieces).items(), reverse=True)
    blocks = [Blocks(count * q_tiles, steps, steps) for steps, count in pieces]
    runs = (run._replace(batch=1) for run in work.sequences for _ in range(run.batch))
    counts = list(zip(runs, map(len, cuts), strict=True))
    keys_read = q_tiles * sum(run.batch * run.kv_len for run in work.sequences)
    main = tiled.launch_of(work, family, tiles, blocks, keys_read, Sharing(q_tiles, lockstep=True), counts)
    rows = ceil_div(work.q_heads, FLASHMLA_MERGED_ROWS)
    together = FLASHMLA_MERGED_ROWS if work.dtype == "fp8" else 1  # splits that its combine loads at once
    merges = Counter(count / together if count > 1 else 0 for _, count in counts)
    merge = [Blocks.alike(sequences * work.q_len * rows, steps) for steps, sequences in merges.items()]
    yield _queued(main), _merge(work, "flashmla-combine", merge, tiled.partial_share(work, counts))


def flashinfer_plans(work: Attention, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    """Persistent blocks take chunks of the batch's keys, wait for one another, and merge the chunks."""
    require_compiled("flashinfer", work, choice, max_head_dim=MAX_ROW)
    tiles = _warpgroup_tiles("flashinfer", work, choice)
    if not gpu.has("async_mma"):  # two warps share each 16 rows, and steps shrink to fit
        block_n = 32 if gpu.smem_per_block >= 144 * 1024 else 16
        smem_bytes = 2 * (64 * (work.head_dim + block_n) + (block_n // 16) * block_n * work.head_dim)
        tiles = Tiles(64, block_n, 256, 255, smem_bytes, 16, block_n // 16, False)
    yield from _forced_plans(work, gpu, choice, "flashinfer-mla", tiles)
    if choice.splits or choice.split_policy not in (None, "best"):
        return

    paired = 2 if work.tokens * work.group // work.batch > tiles.block_m else 1  # blocks that take one chunk
    rows = paired * tiles.block_m
    keys = sum(run.batch * ceil_div(run.q_len * work.group, rows) * run.kv_len for run in work.sequences)
    share = ceil_div(keys, max(1, gpu.sms // paired))
    chunk_keys = next((size for most, size in FLASHINFER_SHORT_CHUNKS if share <= most), round_up(share, 256))
    main = _queued(split_kv.in_chunks(work, "flashinfer-mla", tiles, chunk_keys))
    merge, counts = [], [(run, ceil_div(run.kv_len, chunk_keys)) for run in work.sequences]
    for run, count in (pair for pair in counts if pair[1] > 1):
        # As many blocks as computed a tile's chunks share out its rows.
        tile_rows = min(rows, run.q_len * work.group)
        own_rows = ceil_div(tile_rows, paired * run.kv_len // chunk_keys)
        blocks = run.batch * ceil_div(run.q_len * work.group, rows) * ceil_div(tile_rows, own_rows)
        merge.append(Blocks.alike(blocks, count * ceil_div(own_rows, FLASHINFER_MERGED_ROWS)))
    yield (
        (main, _merge(work, "flashinfer-mla-merge", merge, tiled.partial_share(work, counts) / 2))
        if merge
        else (main,)
    )


def triton_plans(work: Attention, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    """The engines' kernel: 16 heads a block, with K and V loaded apart although they are one row."""
    block_m, block_n = choice.block_m or 16, choice.block_n or (16 if gpu.arch.vendor == "amd" else 32)
    values = block_m * work.head_dim + block_n * (work.head_dim + work.v_head_dim)
    threads, smem_bytes = (choice.warps or 4) * gpu.warp_size, int(values * ELEMENT_BYTES[work.dtype])
    tiles = Tiles(block_m, block_n, threads, choice.regs or 255, smem_bytes, 16, 1, False)

    def splits(grid: Grid) -> int:
        if not split_kv.is_decode(work):
            return 1
        return min(2 * grid.sms, next_power_of_two(max(1, grid.keys // TRITON_SPLIT_KEYS)))

    return split_kv.plans(work, gpu, choice, "triton-mla", tiles, True, splits)


def _forced_plans(
    work: Attention, gpu: Gpu, choice: KernelChoice, family: str, tiles: Tiles
) -> Iterator[Plan]:
    """With the user's splits, in place of the library's cuts."""
    if choice.splits or choice.split_policy:
        yield from split_kv.plans(work, gpu, choice, family, tiles, True, unsplit)


def _flashmla_cuts(lengths: list[int], parts: int) -> list[list[int]]:
    """The steps in each piece of each sequence. A part that cannot finish a sequence takes what it can."""
    payload = ceil_div(sum(lengths) + FLASHMLA_OVERHEAD_STEPS * len(lengths), parts) + FLASHMLA_OVERHEAD_STEPS
    cuts, room = [], payload
    for left in lengths:
        pieces = []
        while left + FLASHMLA_OVERHEAD_STEPS > room:
            if (taken := room - FLASHMLA_OVERHEAD_STEPS) > 0:
                pieces.append(taken)
                left -= taken
            room = payload
        cuts.append([*pieces, left])
        room -= left + FLASHMLA_OVERHEAD_STEPS
    return cuts


def _queued(main: Launch) -> Launch:
    return main._replace(persistent=True, queue=(1.0,) * len(main.blocks))


def _merge(work: Attention, family: str, blocks: list[Blocks], partials: float) -> Launch:
    """A step adds one split's rows, which it waits for."""
    operands = (
        tiled.partials(work, partials, "fresh"),
        Operand("O", "output", min(1.0, partials) * work.out_bytes),
    )
    return Launch("combine", family, 256, 48, 0, tuple(blocks), operands, stages=1, auxiliary=True)


def _warpgroup_tiles(impl: str, work: Attention, choice: KernelChoice) -> Tiles:
    """64 x 64, with Q, two stages of rows and P in shared memory. Two warpgroups share the output."""
    require_compiled(impl, work, choice, fp8=True, max_head_dim=MAX_ROW)
    return Tiles(64, 64, 384, 168, 2 * 64 * (3 * work.head_dim + 64), 64, 2, False)
