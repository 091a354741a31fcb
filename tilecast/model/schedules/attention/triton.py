"""A generic flash kernel, as written in Triton: any GPU, the user's own tiles, and block masks."""

from collections.abc import Iterator

from tilecast.errors import InputError
from tilecast.hw_profiles import Gpu
from tilecast.model.dtypes import ELEMENT_BYTES
from tilecast.model.launch import Blocks, Operand, Plan, Sharing, next_power_of_two
from tilecast.model.schedules.attention import split_kv
from tilecast.model.schedules.attention.splits import fa2_rule, unsplit
from tilecast.model.schedules.attention.tiled import Tiles
from tilecast.model.schedules.attention.tiled_backward import backward
from tilecast.model.schedules.attention.triton_compiler import (
    LEAST_SIDE,
    WARPGROUP_ROWS,
    Loop,
    compiled,
    least_columns,
    require_legal,
)
from tilecast.model.schedules.attention.triton_step import as_compiled
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.workloads import Attention

ROOMY_REGS = 200  # a thread whose sums and scores take more gets twice the warps
# FlexAttention's rows, keys, stages and warps on NVIDIA in 16 bits, by head dim. Others get FLEX_OTHER.
FLEX_ASYNC = {64: (128, 128, 3, 4), 128: (128, 64, 3, 8), 256: (64, 32, 3, 4)}
FLEX_SYNC = {64: (128, 64, 3, 4), 128: (128, 64, 3, 8), 256: (32, 64, 3, 4)}
FLEX_OTHER = (64, 64, 3, 4)


def plans(work: Attention, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    decode = split_kv.is_decode(work)
    loop = _loop(work, gpu, choice, decode)
    kernel = compiled(loop, gpu)
    regs = choice.regs or min(kernel.wanted_regs, kernel.most_regs)
    smem_bytes = kernel.smem_bytes if choice.smem_bytes is None else choice.smem_bytes
    sides = (loop.columns, loop.rows) if loop.backward else (loop.rows, loop.columns)
    threads, granule = loop.warps * gpu.warp_size, min(loop.dim, loop.v_dim)
    tiles = Tiles(*sides, threads, regs, smem_bytes, LEAST_SIDE, dim_granule=granule)
    if loop.backward:
        yield tuple(
            one if one.auxiliary else as_compiled(one, work, loop, kernel, gpu)
            for one in _backward(work, tiles)
        )
        return
    # Where it stands in for a library, it splits a small grid as FlashAttention-2 would.
    own = (
        fa2_rule
        if decode or not (choice.impl or choice.has_tiles or choice.engine or work.block_mask)
        else unsplit
    )
    for main, *rest in split_kv.plans(work, gpu, choice, "triton", tiles, decode, own):
        sharing = _sharing(work, choice.tile_order, tiles.block_m, decode)
        yield as_compiled(split_kv.with_kv_sharing(main, sharing), work, loop, kernel, gpu), *rest


def _backward(work: Attention, tiles: Tiles) -> Plan:
    """Triton's kernels find dQ in a second loop over the keys, so they keep no fp32 sums of it."""
    if work.block_mask:
        raise InputError("a `block_mask` is not modelled in the backward `phase`; leave one of them out")
    row_sums, main, _, *head_sums = backward(work, "triton", tiles)
    queries, keys, *_, gradients = main.operands
    again = keys._replace(visits=work.group * (1 + queries.visits), sharing=queries.sharing)
    operands = queries, again, gradients, Operand("dQ", "output", work.q_bytes)
    # Under a causal mask, the tokens that many queries see are those that see few keys.
    even = work.causal and not work.window and len(work.sequences) == 1
    mean = main.step_count / main.block_count
    blocks = tuple(
        Blocks(length, 2 * (mean if even else first), 2 * (mean if even else last), copies, 2 * masked)
        for length, first, last, copies, masked in main.blocks
    )
    main = main.on(blocks, operands)
    return row_sums._replace(operands=row_sums.operands[:1]), main, *head_sums


def _sharing(work: Attention, tile_order: str | None, block_m: int, packed: bool) -> Sharing:
    """The grid runs head by head, or with `block-first` one query tile of every head at a time."""
    q_tiles, repeats = split_kv.readers(work, block_m, packed)
    if tile_order == "block-first":
        return Sharing(repeats, work.batch * work.kv_heads, q_tiles)
    lockstep = not (work.masked or work.block_mask)
    return Sharing(q_tiles * repeats, swizzled=tile_order == "swizzled", lockstep=lockstep)


def _loop(work: Attention, gpu: Gpu, choice: KernelChoice, decode: bool) -> Loop:
    """The user's tile. What they left open starts from the usual one, and shrinks until the block fits."""
    dim, v_dim = (max(LEAST_SIDE, next_power_of_two(dim)) for dim in (work.head_dim, work.v_head_dim))
    element_bytes, reverse = ELEMENT_BYTES[work.dtype], work.phase == "backward"
    block_m, block_n, stages, warps = _usual(work, gpu, decode, v_dim)
    block_m, block_n, stages = choice.block_m or block_m, choice.block_n or block_n, choice.stages or stages
    least = least_columns(element_bytes)
    block_m = choice.block_m or max(block_m, least if reverse else LEAST_SIDE)
    while True:
        rows, columns = (block_n, block_m) if reverse else (block_m, block_n)
        masked = work.masked or bool(work.block_mask)
        loop = Loop(
            rows, columns, stages, choice.warps or warps or 4, dim, v_dim, element_bytes, masked, reverse
        )
        require_legal(loop, gpu)
        if not (choice.warps or warps):
            second_warpgroup = gpu.has("async_mma") and rows > WARPGROUP_ROWS
            if second_warpgroup or compiled(loop, gpu).live_regs > ROOMY_REGS:
                loop = loop._replace(warps=8)
        if choice.smem_bytes is not None or compiled(loop, gpu).smem_bytes <= gpu.smem_per_block:
            return loop
        if not choice.block_n and block_n > 2 * LEAST_SIDE:
            block_n //= 2
        elif not choice.stages and stages > 1:
            stages -= 1
        elif not choice.block_m and block_m > (least if reverse else LEAST_SIDE):
            block_m //= 2
        elif not choice.block_n and block_n > max(least, LEAST_SIDE):
            block_n //= 2
        else:
            return loop


def _usual(work: Attention, gpu: Gpu, decode: bool, v_dim: int) -> tuple[int, int, int, int]:
    """Rows, keys, stages and warps. With 0 warps, the tile decides."""
    rows = next_power_of_two(work.q_len * work.group if decode else work.q_len)
    if work.block_mask and gpu.has("cuda") and ELEMENT_BYTES[work.dtype] == 2:
        table = FLEX_ASYNC if gpu.has("async_mma") else FLEX_SYNC
        block_m, block_n, stages, warps = table.get(work.head_dim, FLEX_OTHER)
        return min(rows, block_m), block_n, stages, warps if rows >= block_m else 0
    block_m = 128 if v_dim <= 128 and work.phase != "backward" else 64
    return min(rows, block_m), 64, 1 if gpu.has("rocm") else 2, 0
