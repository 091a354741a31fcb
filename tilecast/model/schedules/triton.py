"""A generic flash kernel, as written in Triton: any GPU, and the user's own tiles."""

from collections.abc import Iterator

from tilecast.hw_profiles import Gpu
from tilecast.model.dtypes import ELEMENT_BYTES
from tilecast.model.launch import Launch, Plan, ceil_div, round_up
from tilecast.model.occupancy import REGISTER_BANKS
from tilecast.model.schedules import split_kv
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.schedules.limits import next_power_of_two
from tilecast.model.schedules.splits import MAX_SPLITS, Grid, unsplit
from tilecast.model.schedules.tiled import Tiles
from tilecast.model.schedules.tiled_backward import backward
from tilecast.model.workloads import Attention

LEAST_TILE = 16  # rows, keys and head dims of one matrix instruction
BOOKKEEPING_REGS = 40  # pointers, offsets, masks and row statistics
UNSPLIT_KEYS = 512


def plans(work: Attention, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    decode = split_kv.is_decode(work)
    tiles, spilled_regs = _tiles(work, gpu, choice, decode)
    if work.phase == "backward":
        yield backward(work, "triton", tiles)
        return
    for main, *rest in split_kv.plans(
        work, gpu, choice, "triton", tiles, decode, _splits if decode else unsplit
    ):
        yield _with_spills(main, spilled_regs), *rest


def _splits(grid: Grid) -> int:
    """AITER's rule: about 16 blocks an SM, in a power of two of splits."""
    if grid.keys <= UNSPLIT_KEYS or grid.work_tiles > 4 * grid.sms:
        return 1
    wanted = min(MAX_SPLITS, max(8, ceil_div(16 * grid.sms, grid.work_tiles)))
    return min(next_power_of_two(wanted), grid.kv_blocks)


def _tiles(work: Attention, gpu: Gpu, choice: KernelChoice, decode: bool) -> tuple[Tiles, int]:
    """The tiles, and the registers that each thread spills. What the user left open shrinks until it fits."""
    dim, v_dim = (max(LEAST_TILE, next_power_of_two(dim)) for dim in (work.head_dim, work.v_head_dim))
    rows = max(LEAST_TILE, next_power_of_two(work.q_len * work.group if decode else work.q_len))
    block_m = choice.block_m or min(rows, 128 if v_dim <= 128 and work.phase != "backward" else 64)
    block_n = choice.block_n or 64
    stages = choice.stages or (1 if gpu.arch.vendor == "amd" else 2)
    element_bytes = ELEMENT_BYTES[work.dtype]
    while (
        smem_bytes := element_bytes * (block_m * dim + stages * block_n * (dim + v_dim))
    ) > gpu.smem_per_block:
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

    # Registers hold the fp32 accumulator and scores, and Q unless wgmma reads it from shared memory.
    wgmma = gpu.architecture in ("hopper", "blackwell") and block_m >= 64 and (choice.warps or 4) >= 4
    words = block_m * (v_dim + block_n + (0 if wgmma else dim * element_bytes / 4))
    roomy = words / (4 * gpu.warp_size) + BOOKKEEPING_REGS < 256 and not (wgmma and block_m > 64)
    warps = choice.warps or (4 if roomy else 8)
    threads = warps * gpu.warp_size
    wanted = ceil_div(int(words), threads) + BOOKKEEPING_REGS
    regs = choice.regs or min(wanted, _most_regs(gpu, warps))
    rows_per_read = 64 if wgmma else max(LEAST_TILE, block_m // warps)
    granule = min(dim, v_dim) if dim == v_dim else LEAST_TILE
    tiles = Tiles(block_m, block_n, threads, regs, int(smem_bytes), rows_per_read, stages, not wgmma, granule)
    return tiles, max(0, wanted - regs)


def _most_regs(gpu: Gpu, warps: int) -> int:
    """The compiler spills rather than leave a block too big for the SM."""
    share = gpu.register_file // (4 * gpu.warp_size * round_up(warps, REGISTER_BANKS))
    most = gpu.arch.max_regs - (gpu.arch.vendor == "nvidia")
    return max(1, min(most, share - share % gpu.arch.regs_granule))


def _with_spills(launch: Launch, spilled_regs: int) -> Launch:
    """A spilled register is stored and loaded again at each step, through the port that L1 and SRAM share."""
    step = launch.step
    return launch._replace(step=step._replace(sram_bytes=step.sram_bytes + 8 * spilled_regs * launch.threads))
