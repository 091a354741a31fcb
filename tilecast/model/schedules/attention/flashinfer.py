"""FlashInfer: a kernel like FlashAttention-2's on even chunks of the batch, and one for Hopper's prefill."""

from bisect import bisect_left
from collections.abc import Iterator

from tilecast.errors import InputError
from tilecast.hw_profiles import Gpu
from tilecast.model.dtypes import ELEMENT_BYTES
from tilecast.model.launch import Blocks, Launch, Operand, Plan, Work, ceil_div, next_power_of_two
from tilecast.model.schedules.attention import fa3_tiles, split_kv, tile_queue
from tilecast.model.schedules.attention.limits import require_compiled
from tilecast.model.schedules.attention.splits import Grid, split_counts, unsplit
from tilecast.model.schedules.attention.tiled import Tiles
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.schedules.elementwise import one_pass
from tilecast.model.workloads import Attention, Elementwise

LEAST_CHUNK = 128  # keys
MMA_SIDE, WARPS = 16, 4
CHUNK_TRIPS = 8  # to L2, before a block's first load: its request, tile, chunk, lengths and pages
MERGE_VALUES = 4 * 128 * 8  # that a block of the merge has in flight: four stages of a vector a thread
MERGE_TRIPS = 3  # to L2, beyond its loads: the row's offsets, its log-sum-exps, and the result
WIDENING_FLOPS = 14  # for each fp8 value: integer instructions shift, mask and permute it, at half rate


def plans(work: Attention, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    hopper = gpu.has("wgmma")
    dim = max(64, next_power_of_two(require_compiled("flashinfer", work, choice, fp8=hopper)))
    if work.phase == "backward":
        raise InputError("flashinfer has no backward `phase`; try `impl` fa2")
    # The wrapper for paged prefills clears the output, unless it is given one as engines do.
    cleared = choice.page_size and work.q_len > 1 and not choice.engine
    before = (
        [one_pass(Elementwise("output clearing", 1, 0, work.out_bytes), auxiliary=True)] if cleared else []
    )
    warpgroups = hopper and not split_kv.is_decode(work)
    for plan in hopper_plans(work, gpu, choice) if warpgroups else _chunked_plans(work, gpu, choice, dim):
        yield *before, *plan


def hopper_plans(work: Attention, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    """The host deals the tiles to persistent blocks beforehand, each to the block with the least work."""
    dim = max(64, next_power_of_two(require_compiled("flashinfer", work, choice, fp8=True)))
    paged = choice.page_size is not None
    tiles = _hopper_tiles(dim, work.v_head_dim, work.masked, paged)
    family = "flashinfer-paged" if paged else "flashinfer-hopper"
    for splits in split_counts(
        work, choice, Grid.of(work, gpu, tiles.block_m, tiles.block_n, False), unsplit
    ):
        main = tile_queue.head_by_head(work, family, tiles, splits)
        yield (main,) if splits == 1 else (main, _merge(work, splits))


def _chunked_plans(work: Attention, gpu: Gpu, choice: KernelChoice, dim: int) -> Iterator[Plan]:
    tiles = _tiles(work, gpu, dim)
    if not choice.splits and choice.split_policy in (None, "best"):
        chunk_keys = _chunk_keys(work, 2 * gpu.sms, tiles.block_m, choice.page_size or 1)
        main = split_kv.in_chunks(work, "flashinfer", tiles, chunk_keys)
        chunks = sum(
            run.batch * run.q_len * ceil_div(work.keys_seen(run), chunk_keys) for run in work.sequences
        )
        main = _with_lookups(_widened(main, work, tiles), gpu)._replace(queue=(1.0,) * len(main.blocks))
        yield (main,) if main.splits == 1 else (main, _merge(work, chunks / work.tokens))
    if choice.splits or choice.split_policy:
        for main, *rest in split_kv.plans(work, gpu, choice, "flashinfer", tiles, True, unsplit):
            merge = (_merge(work, main.splits) for _ in rest)
            yield _with_lookups(_widened(main, work, tiles), gpu), *merge


def _with_lookups(main: Launch, gpu: Gpu) -> Launch:
    """Timings show their cost only where blocks share an SM; with room to spare, a launch starts early."""
    return main._replace(lookups=CHUNK_TRIPS) if main.block_count > gpu.sms else main


def _widened(main: Launch, work: Attention, tiles: Tiles) -> Launch:
    if work.kv_dtype == work.dtype:
        return main
    values = tiles.block_n * (work.head_dim + work.v_head_dim) * ceil_div(tiles.block_m, tiles.rows_per_read)
    return main._replace(
        step=main.step._replace(vector_flops=main.step.vector_flops + WIDENING_FLOPS * values)
    )


def _merge(work: Attention, splits: float) -> Launch:
    """A block takes one row of the output, and a step is one trip to L2. Partial results have 16 bits."""
    trips = MERGE_TRIPS + splits * work.v_head_dim / MERGE_VALUES
    blocks = (Blocks.alike(work.tokens * work.q_heads, trips),)
    operands = (
        Operand("partial results", "fresh", splits * work.out_bytes),
        Operand("O", "output", work.out_bytes),
    )
    step = Work(vector_flops=2.0 * splits * work.v_head_dim / trips)
    return Launch(
        "combine", "flashinfer-combine", 128, 40, 8704, blocks, operands, step, stages=1, auxiliary=True
    )


def _chunk_keys(work: Attention, slots: int, block_m: int, page_size: int) -> int:
    """The fewest whole pages in a chunk that leave no more chunks than slots."""
    runs = [
        (run.batch * ceil_div(run.q_len * work.group, block_m), work.keys_seen(run)) for run in work.sequences
    ]
    pages = range(ceil_div(LEAST_CHUNK, page_size), ceil_div(max(work.kv_len, LEAST_CHUNK), page_size) + 1)

    def fits(count: int) -> bool:
        return work.kv_heads * sum(tiles * ceil_div(keys, count * page_size) for tiles, keys in runs) <= slots

    return page_size * (pages.start + bisect_left(pages, True, key=fits))


def _tiles(work: Attention, gpu: Gpu, dim: int) -> Tiles:
    """Four warps. With 16 rows they divide the keys among them, else the rows.

    A step takes as many keys as leave shared memory for two blocks, unless registers run out first.
    """
    rows = work.tokens * work.group // work.batch  # of the mean sequence
    block_m = 16 if rows <= 16 else 128 if rows > 64 and dim < 256 else 64
    least_keys, most_keys = {16: (64, 512), 64: (16, 128), 128: (16, 64)}[block_m]
    q_bytes, key_bytes = 2 * block_m * dim, int(2 * dim * ELEMENT_BYTES[work.kv_dtype])
    fitting = max(least_keys, (gpu.smem_per_sm // 2 - q_bytes) // key_bytes)
    block_n = min(most_keys, 1 << fitting.bit_length() - 1)
    regs = 184 if block_m == 16 and key_bytes == 4 * dim else 255
    return Tiles(
        block_m,
        block_n,
        32 * WARPS,
        regs,
        q_bytes + block_n * key_bytes,
        max(MMA_SIDE, block_m // WARPS),
        2,
        False,
        dim,
    )


def _hopper_tiles(dim: int, v_dim: int, masked: bool, paged: bool) -> Tiles:
    if dim == 256 and v_dim <= 128 and not paged:  # DeepSeek's prefill
        return fa3_tiles.warpgroup_tiles(128, 128, 192, 128)
    if dim == 256:
        return fa3_tiles.warpgroup_tiles(128, 32 if paged else 64, dim, dim)
    block_n = 96 if paged else 128 if masked or dim == 64 else 192
    return fa3_tiles.warpgroup_tiles(192 if dim == 64 else 128, block_n, dim, dim)
