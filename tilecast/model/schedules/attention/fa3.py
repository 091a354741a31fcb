"""FlashAttention-3: persistent, warp-specialised blocks on Hopper, and a plainer path on Ampere and Ada."""

from collections.abc import Iterator

from tilecast.hw_profiles import Gpu
from tilecast.model.launch import Launch, Plan, Work, ceil_div, round_up
from tilecast.model.schedules.attention import fa2, fa3_tiles, split_kv, tile_queue, tiled
from tilecast.model.schedules.attention import fa3_scheduler as scheduler
from tilecast.model.schedules.attention.fa3_lookups import Variant, lookups
from tilecast.model.schedules.attention.limits import require_compiled
from tilecast.model.schedules.attention.tiled import Tiles
from tilecast.model.schedules.attention.tiled_backward import backward
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.workloads import Attention

GATHER_FLOPS_PER_BYTE = 2.0  # without TMA, about sixteen instructions find and copy each 16 bytes
PACKED_STEP_WAITS = 0.35  # its authors find the packed variant a bit slower, and our prefills show this much
UNPAIRED_SOFTMAX = 0.5  # of a step's: in a tile's first step, no product runs beside the first warpgroup's
TWO_LEVEL_FLOPS = 4  # for each value of O: clear a second accumulator, and add it in
SPILL_FLOPS = 40  # as long as a spilled value holds up its warp in each step
PARTIAL_FLOPS = 24  # the same for a value of a partial result, which goes from its register straight to L2


def plans(work: Attention, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    hopper = gpu.has("wgmma")
    dim = fa3_tiles.kernel_dim(require_compiled("fa3", work, choice, fp8=hopper))
    if work.phase != "backward":
        yield from (_hopper_plans if hopper else _ampere_plans)(work, gpu, choice, dim)
    elif hopper:
        yield backward(work, "fa3-backward", fa3_tiles.hopper_backward(dim, work.masked))
    else:
        yield from fa2.plans(work, gpu, choice)


def forward_plans(
    work: Attention, gpu: Gpu, choice: KernelChoice, family: str, tiles: Tiles, gathered: bool = False
) -> Iterator[Plan]:
    """Hopper's forward pass with these tiles."""
    varlen = scheduler.is_varlen(work, choice)
    pays = work.group > 1 and (work.tokens < work.batch * work.q_len or _packing_pays(work, tiles.block_m))
    for splitting in scheduler.splittings(work, gpu, choice, tiles):
        split = splitting.most > 1
        packed = gathered or split or pays
        paired = not (varlen or gathered or work.masked or split) and _pairs_up(work, tiles, packed)
        variant = Variant(packed, varlen, gathered, split, paired)
        sections = scheduler.VARLEN_SECTIONS if varlen else None if split else scheduler.SECTIONS
        main = tile_queue.forward(work, family, tiles, splitting.splits, variant.packed, sections)
        step, ends = _with_extra_work(main, work, choice, tiles, gathered)
        trips = lookups(work, scheduler.build_of(choice), tiles, variant, main.block_count / gpu.sms)
        waits = PACKED_STEP_WAITS if packed and not split_kv.is_decode(work) else 0.0
        main = main._replace(
            step=step,
            prologue_epilogue=ends,
            lookups=trips,
            load_waits=waits,
            async_stores=not (packed or varlen),
        )
        if paired:
            queries, keys, *results = main.operands
            main = main.on(main.blocks, (queries, keys._replace(visits=keys.visits / 2), *results))
        yield scheduler.with_helpers(main, work, choice, splitting)


def _hopper_plans(work: Attention, gpu: Gpu, choice: KernelChoice, dim: int) -> Iterator[Plan]:
    rows, page_size, build = work.q_len * work.group, choice.page_size or 0, scheduler.build_of(choice)
    # One query needs no causal mask, yet paged decode keeps that variant's smaller tile.
    causal = work.causal if work.q_len > 1 else page_size > 0 and 64 < dim <= 128
    window = 0 < work.window < work.kv_len
    variant = dim, work.v_head_dim, work.dtype == "fp8", causal, window
    with_tma = fa3_tiles.hopper(*variant, gathered=False)
    gathered = page_size > 0 and (page_size % with_tma.block_n > 0 or rows <= with_tma.block_m)
    if choice.engine and dim in (64, 128) and rows <= fa3_tiles.WARPGROUP_ROWS and not window:
        family, tiles = f"{build.family}-decode", fa3_tiles.one_warpgroup(dim, work.dtype == "fp8")
    else:
        family, tiles = build.family, fa3_tiles.hopper(*variant, gathered, build.two_level_fp8)
    return forward_plans(work, gpu, choice, family, tiles, gathered)


def _ampere_plans(work: Attention, gpu: Gpu, choice: KernelChoice, dim: int) -> Iterator[Plan]:
    """Only the variant that splits each sequence apart differs much from FlashAttention-2."""
    varlen, window = scheduler.is_varlen(work, choice), work.window > 0
    split_tiles = fa3_tiles.ampere(dim, gpu, window, dynamic_splits=varlen)
    sections = scheduler.VARLEN_SECTIONS if varlen else scheduler.SECTIONS
    for splitting in scheduler.splittings(work, gpu, choice, split_tiles):
        dynamic = varlen and splitting.most > 1
        family, tiles = "fa3-mma-split" if dynamic else "fa2", fa3_tiles.ampere(dim, gpu, window, dynamic)
        if dynamic or (work.causal and not varlen):
            main = tile_queue.forward(work, family, tiles, splitting.splits, True, sections)
        else:
            main = tiled.forward(work, family, tiles, splitting.most, packed=True)
        main = main._replace(prologue_epilogue=_with_partial_stores(main))
        yield scheduler.with_helpers(main, work, choice, splitting)


def _packing_pays(work: Attention, block_m: int) -> bool:
    """Whether tiles are a tenth emptier with one query head each than with all those of a KV head."""
    alone, together = work.q_len, work.q_len * work.group
    return alone / round_up(alone, block_m) < 0.9 * together / round_up(together, block_m)


def _pairs_up(work: Attention, tiles: Tiles, packed: bool) -> bool:
    """Whether neighbouring query tiles run as a cluster of two, which loads their K and V once."""
    wide = 128 < work.head_dim <= 192 if work.dtype == "fp8" else work.head_dim > 96
    return wide and ceil_div(work.q_len * (work.group if packed else 1), tiles.block_m) % 2 == 0


def _with_extra_work(
    launch: Launch, work: Attention, choice: KernelChoice, tiles: Tiles, gathered: bool
) -> tuple[Work, Work]:
    """A step, and the prologue and epilogue, with the work of gathered pages, fp8 and partial results."""
    tensor_flops, vector_flops, exps, sram_bytes = launch.step
    if gathered:
        vector_flops += GATHER_FLOPS_PER_BYTE * tiles.block_n * work.key_bytes
        sram_bytes += tiles.block_n * work.key_bytes  # the copies take the path that loads do
    if work.dtype == "fp8":
        transposed_bytes = 2 * tiles.block_n * work.v_head_dim  # V, read and written
        vector_flops, sram_bytes = vector_flops + transposed_bytes, sram_bytes + transposed_bytes
        if scheduler.build_of(choice).two_level_fp8:
            vector_flops += TWO_LEVEL_FLOPS * tiles.block_m * work.v_head_dim
            vector_flops += SPILL_FLOPS * fa3_tiles.two_level_spills(tiles, work.v_head_dim)
    ends = _with_partial_stores(launch)
    if tiles.block_m > fa3_tiles.WARPGROUP_ROWS:
        ends = ends._replace(exps=UNPAIRED_SOFTMAX * exps)
    return Work(tensor_flops, vector_flops, exps, sram_bytes), ends


def _with_partial_stores(launch: Launch) -> Work:
    """The prologue and epilogue of a launch that may split."""
    ends = launch.prologue_epilogue
    values = launch.operands[-1].bytes / 4 / launch.block_count if launch.splits > 1 else 0.0
    return ends._replace(vector_flops=ends.vector_flops + PARTIAL_FLOPS * values)
