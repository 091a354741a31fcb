"""FlashAttention-3: persistent, warp-specialised blocks on Hopper, and a plainer path on Ampere and Ada."""

from collections.abc import Iterator

from tilecast.hw_profiles import Gpu
from tilecast.model.launch import Launch, Plan, Work, round_up
from tilecast.model.schedules.attention import fa2, fa3_tiles, split_kv
from tilecast.model.schedules.attention import fa3_scheduler as scheduler
from tilecast.model.schedules.attention.limits import require_compiled
from tilecast.model.schedules.attention.tiled import Tiles
from tilecast.model.schedules.attention.tiled_backward import backward
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.workloads import Attention

GATHER_FLOPS_PER_BYTE = 0.5  # without TMA, about four instructions find and copy each 16 bytes
TWO_LEVEL_FLOPS = 4  # for each value of O: clear a second accumulator, and add it in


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
    always_packed = varlen or choice.page_size is not None
    for splitting in scheduler.splittings(work, gpu, choice, tiles):
        packed = always_packed or splitting.most > 1 or _packing_pays(work, tiles.block_m)
        main = split_kv.uneven_forward(work, family, tiles, splitting.by_splits, packed)
        if gathered or work.dtype == "fp8":
            main = _with_extra_work(main, work, choice, tiles, gathered)
        if varlen or splitting.most == 1:
            main = scheduler.in_swizzled_order(main, work, tiles.block_m, packed, varlen)
        yield scheduler.with_helpers(main, work, choice, splitting)


def _hopper_plans(work: Attention, gpu: Gpu, choice: KernelChoice, dim: int) -> Iterator[Plan]:
    rows, page_size = work.q_len * work.group, choice.page_size or 0
    # One query needs no causal mask, yet paged decode keeps that variant's smaller tile.
    causal = work.causal if work.q_len > 1 else page_size > 0 and 64 < dim <= 128
    variant = dim, work.v_head_dim, work.dtype == "fp8", causal, work.window > 0
    with_tma = fa3_tiles.hopper(*variant, gathered=False, one_warpgroup=False)
    gathered = page_size > 0 and (page_size % with_tma.block_n > 0 or rows <= with_tma.block_m)
    one_warpgroup = choice.engine is not None and dim in (64, 128) and rows <= fa3_tiles.WARPGROUP_ROWS
    tiles = fa3_tiles.hopper(*variant, gathered, one_warpgroup)
    family = scheduler.build_of(choice).family + ("-decode" if one_warpgroup else "")
    return forward_plans(work, gpu, choice, family, tiles, gathered)


def _ampere_plans(work: Attention, gpu: Gpu, choice: KernelChoice, dim: int) -> Iterator[Plan]:
    """Only the variant that splits each sequence apart differs much from FlashAttention-2."""
    varlen, window = scheduler.is_varlen(work, choice), work.window > 0
    split_tiles = fa3_tiles.ampere(dim, gpu, window, dynamic_splits=varlen)
    for splitting in scheduler.splittings(work, gpu, choice, split_tiles):
        dynamic = varlen and splitting.most > 1
        family, tiles = "fa3-mma-split" if dynamic else "fa2", fa3_tiles.ampere(dim, gpu, window, dynamic)
        main = split_kv.uneven_forward(work, family, tiles, splitting.by_splits, packed=True)
        if dynamic or (work.causal and not varlen):
            main = scheduler.in_swizzled_order(main, work, tiles.block_m, True, varlen)
        yield scheduler.with_helpers(main, work, choice, splitting)


def _packing_pays(work: Attention, block_m: int) -> bool:
    """Whether tiles are a tenth emptier with one query head each than with all those of a KV head."""
    alone, together = work.q_len, work.q_len * work.group
    return alone / round_up(alone, block_m) < 0.9 * together / round_up(together, block_m)


def _with_extra_work(
    launch: Launch, work: Attention, choice: KernelChoice, tiles: Tiles, gathered: bool
) -> Launch:
    """What a step does beyond the plain kernel's when its keys are gathered from pages, or are in fp8."""
    tensor_flops, vector_flops, exps, sram_bytes = launch.step
    if gathered:
        vector_flops += GATHER_FLOPS_PER_BYTE * tiles.block_n * work.key_bytes
    if work.dtype == "fp8":
        transposed_bytes = 2 * tiles.block_n * work.v_head_dim  # V, read and written
        vector_flops, sram_bytes = vector_flops + transposed_bytes, sram_bytes + transposed_bytes
        if scheduler.build_of(choice).two_level_fp8:
            vector_flops += TWO_LEVEL_FLOPS * tiles.block_m * work.v_head_dim
    return launch._replace(step=Work(tensor_flops, vector_flops, exps, sram_bytes))
