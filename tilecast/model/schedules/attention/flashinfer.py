"""FlashInfer: a kernel like FlashAttention-2's on even chunks of the batch, and one for Hopper's prefill."""

from bisect import bisect_left
from collections.abc import Iterator

from tilecast.errors import InputError
from tilecast.hw_profiles import Gpu
from tilecast.model.launch import Plan, ceil_div, next_power_of_two, round_up
from tilecast.model.schedules.attention import fa3_scheduler, fa3_tiles, split_kv
from tilecast.model.schedules.attention.limits import require_compiled
from tilecast.model.schedules.attention.splits import unsplit
from tilecast.model.schedules.attention.tiled import Tiles
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.workloads import Attention

LEAST_CHUNK = 128  # keys
MLA_TILE = 64  # rows and keys
MLA_MAX_ROW = 576


def plans(work: Attention, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    hopper = gpu.has("wgmma")
    dim = max(64, next_power_of_two(require_compiled("flashinfer", work, choice, fp8=hopper)))
    if work.phase == "backward":
        raise InputError("flashinfer has no backward `phase`; try `impl` fa2")
    if hopper and not split_kv.is_decode(work):
        yield from hopper_plans(work, gpu, choice)
        return

    tiles = _tiles(work.tokens * work.group // work.batch, dim)  # by the mean sequence
    chunk_keys = _chunk_keys(work, 2 * gpu.sms, tiles.block_m, choice.page_size or 1)
    yield from split_kv.chunked_plans(work, gpu, choice, "flashinfer", tiles, chunk_keys)


def hopper_plans(work: Attention, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    dim = max(64, next_power_of_two(require_compiled("flashinfer", work, choice, fp8=True)))
    tiles = _hopper_tiles(dim, work.masked, choice.page_size is not None)
    for main, *rest in split_kv.plans(work, gpu, choice, "flashinfer-hopper", tiles, False, unsplit):
        main = fa3_scheduler.in_swizzled_order(main, work, tiles.block_m, packed=False, varlen=False)
        yield main, *rest


def mla_plans(work: Attention, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    """Persistent blocks take even chunks of the batch's keys, wait for one another, and merge the chunks."""
    require_compiled("flashinfer", work, choice, max_head_dim=MLA_MAX_ROW)
    tiles = Tiles(
        MLA_TILE,
        MLA_TILE,
        384,
        168,
        min(gpu.smem_per_block, 2 * MLA_TILE * (3 * work.head_dim + 64)),
        64,
        2,
        False,
    )
    paired = 2 if work.tokens * work.group // work.batch > MLA_TILE else 1  # blocks that take one chunk
    keys = sum(
        run.batch * ceil_div(run.q_len * work.group, paired * MLA_TILE) * run.kv_len for run in work.sequences
    )
    share = ceil_div(keys, max(1, gpu.sms // paired))
    chunk_keys = next(
        (chunk for most, chunk in ((8, 32), (16, 64), (32, 128), (64, 192)) if share <= most),
        round_up(share, 256),
    )
    for main, *merge in split_kv.chunked_plans(work, gpu, choice, "flashinfer-mla", tiles, chunk_keys):
        yield (
            main._replace(persistent=True),
            *(launch._replace(family="flashinfer-mla-merge") for launch in merge),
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


def _tiles(rows: int, dim: int) -> Tiles:
    """Four warps. With 16 rows they divide the keys among them, else the rows."""
    block_m = 16 if rows <= 16 else 128 if rows > 64 and dim < 256 else 64
    block_n = 32 if block_m == 64 and dim == 256 else 64
    regs, smem_bytes = 168 if block_m == 16 else 255, 2 * dim * (block_m + 2 * block_n)
    return Tiles(block_m, block_n, 128, regs, smem_bytes, max(16, block_m // 4), 2, False, dim)


def _hopper_tiles(dim: int, masked: bool, paged: bool) -> Tiles:
    if dim == 256:
        return fa3_tiles.warpgroup_tiles(128, 32 if paged else 64, dim, dim)
    block_n = 96 if paged else 128 if masked or dim == 64 else 192
    return fa3_tiles.warpgroup_tiles(192 if dim == 64 else 128, block_n, dim, dim)
