"""A generic flash kernel, as written in Triton: any GPU, and the user's own tiles."""

from collections.abc import Iterator

from tilecast.hw_profiles import Gpu
from tilecast.model.dtypes import ELEMENT_BYTES
from tilecast.model.launch import Launch, Plan, Sharing, ceil_div, next_power_of_two, round_up
from tilecast.model.schedules.attention import split_kv
from tilecast.model.schedules.attention.splits import fa2_rule, unsplit
from tilecast.model.schedules.attention.tiled import Tiles
from tilecast.model.schedules.attention.tiled_backward import backward
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.timing.occupancy import REGISTER_BANKS
from tilecast.model.workloads import Attention

LEAST_TILE = 16  # rows, keys and head dims of one matrix instruction
BOOKKEEPING_REGS = 40  # pointers, offsets, masks and row statistics
USES_A_STEP = 4  # a score meets a product, the maximum, the exponential and the second product
WGMMA_ROWS, WGMMA_WARPS = 64, 4
ROOMY_REGS = 256  # a thread that wants more gets twice the warps


def plans(work: Attention, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    decode = split_kv.is_decode(work)
    tiles, spilled_regs = _tiles(work, gpu, choice, decode)
    if work.phase == "backward":
        yield backward(work, "triton", tiles)
        return
    own = fa2_rule if decode else unsplit
    for main, *rest in split_kv.plans(work, gpu, choice, "triton", tiles, decode, own):
        sharing = _sharing(work, choice.tile_order, tiles.block_m, decode)
        yield _with_spills(split_kv.with_kv_sharing(main, sharing), spilled_regs), *rest


def _sharing(work: Attention, tile_order: str | None, block_m: int, packed: bool) -> Sharing:
    """The grid runs head by head, or with `block-first` one query tile of every head at a time."""
    q_tiles, repeats = split_kv.readers(work, block_m, packed)
    if tile_order == "block-first":
        return Sharing(repeats, work.batch * work.kv_heads, q_tiles)
    return Sharing(q_tiles * repeats, swizzled=tile_order == "swizzled", lockstep=not work.masked)


def _tiles(work: Attention, gpu: Gpu, choice: KernelChoice, decode: bool) -> tuple[Tiles, int]:
    """The tiles, and the registers that each thread spills."""
    dim, v_dim = (max(LEAST_TILE, next_power_of_two(dim)) for dim in (work.head_dim, work.v_head_dim))
    block_m, block_n, stages, smem_bytes = _fitting(work, gpu, choice, decode, dim, v_dim)

    # Registers hold the fp32 accumulator and scores, and Q unless wgmma reads it from shared memory.
    wgmma = gpu.has("async_mma") and block_m >= WGMMA_ROWS
    wgmma = wgmma and (choice.warps or WGMMA_WARPS) >= WGMMA_WARPS
    words = block_m * (v_dim + block_n + (0 if wgmma else int(dim * ELEMENT_BYTES[work.dtype]) // 4))
    crowded = words / (4 * gpu.warp_size) + BOOKKEEPING_REGS >= ROOMY_REGS
    warps = choice.warps or (8 if crowded or (wgmma and block_m > WGMMA_ROWS) else 4)
    threads = warps * gpu.warp_size
    wanted = ceil_div(words, threads) + BOOKKEEPING_REGS
    regs = choice.regs or min(wanted, _most_regs(gpu, warps))
    rows_per_read = WGMMA_ROWS if wgmma else max(LEAST_TILE, block_m // warps)
    tiles = Tiles(
        block_m, block_n, threads, regs, smem_bytes, rows_per_read, stages, not wgmma, min(dim, v_dim)
    )
    return tiles, max(0, wanted - regs)


def _fitting(
    work: Attention, gpu: Gpu, choice: KernelChoice, decode: bool, dim: int, v_dim: int
) -> tuple[int, int, int, int]:
    """Rows, keys and stages, and their shared memory. What the user left open shrinks until that fits."""
    rows = max(LEAST_TILE, next_power_of_two(work.q_len * work.group if decode else work.q_len))
    block_m = choice.block_m or min(rows, 128 if v_dim <= 128 and work.phase != "backward" else 64)
    block_n = choice.block_n or 64
    stages = choice.stages or (1 if gpu.arch.vendor == "amd" else 2)
    while True:
        smem_bytes = int(ELEMENT_BYTES[work.dtype] * (block_m * dim + stages * block_n * (dim + v_dim)))
        if smem_bytes <= gpu.smem_per_block:
            break
        if not choice.block_n and block_n > 2 * LEAST_TILE:
            block_n //= 2
        elif not choice.stages and stages > 1:
            stages -= 1
        elif not choice.block_m and block_m > LEAST_TILE:
            block_m //= 2
        elif not choice.block_n and block_n > LEAST_TILE:
            block_n //= 2
        else:
            break
    return block_m, block_n, stages, smem_bytes


def _most_regs(gpu: Gpu, warps: int) -> int:
    """The compiler spills rather than leave a block too big for the SM."""
    share = gpu.register_file // (4 * gpu.warp_size * round_up(warps, REGISTER_BANKS))
    most = gpu.arch.max_regs - (gpu.arch.vendor == "nvidia")
    return max(1, min(most, share - share % gpu.arch.regs_granule))


def _with_spills(launch: Launch, spilled_regs: int) -> Launch:
    """A spilled register is loaded and stored at each use, through the port that L1 and SRAM share."""
    step, spill_bytes = launch.step, 2 * 4 * USES_A_STEP * spilled_regs * launch.threads
    return launch._replace(step=step._replace(sram_bytes=step.sram_bytes + spill_bytes))
