"""Kernels that widen quantised weights in registers, for 16-bit tensor cores."""

import math
from collections.abc import Iterator
from functools import lru_cache

from tilecast.hw_profiles import Gpu
from tilecast.hw_profiles.architectures import GemmLibrary
from tilecast.model.dtypes import ELEMENT_BYTES
from tilecast.model.launch import Blocks, Launch, Operand, Plan, Work, ceil_div, larger, round_up, smaller
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.schedules.gemm.product import Grouped, Kernel, depth, product
from tilecast.model.schedules.gemm.tiles import Tile
from tilecast.model.timing.occupancy import occupancy_of
from tilecast.model.workloads import Gemm

ANY = math.inf
MMA_SYNC = GemmLibrary((), 0)
LEAST_STREAM_K_STEPS = 8  # that CUTLASS gives to a block
NEARLY_FULL = 0.95  # a lone wave that is this full was seen to keep its tiles whole
FIXUP_BLOCKS = 16  # they stand for all the tiles, whose chains run side by side

# Machete's own rule, from the largest m down: more rows than, the ranges of K and of N, and the tile.
MACHETE_TILES = (
    (256, (0, 16384), (0, 4096), Tile(128, 128)),
    (256, (0, ANY), (0, ANY), Tile(256, 128)),
    (128, (0, 4096), (0, 4096), Tile(64, 128)),
    (128, (0, 8192), (0, 8192), Tile(128, 128)),
    (128, (0, ANY), (0, ANY), Tile(256, 128)),
    (64, (0, 4069), (0, 4069), Tile(32, 128)),  # 4069 is as its source has it
    (64, (0, 4069), (0, 8192), Tile(64, 128)),
    (64, (8192, ANY), (12288, ANY), Tile(128, 256)),
    (64, (0, ANY), (0, ANY), Tile(128, 128)),
    (32, (0, 6144), (0, 6144), Tile(16, 128)),
    (32, (16384, ANY), (12288, ANY), Tile(64, 256)),
    (32, (0, ANY), (0, ANY), Tile(64, 128)),
    (16, (0, 12288), (0, 8192), Tile(32, 128)),
    (16, (0, ANY), (0, ANY), Tile(32, 256)),
    (0, (0, ANY), (26624, ANY), Tile(16, 256)),
    (0, (0, ANY), (0, ANY), Tile(16, 128)),
)
MACHETE_K = 64
MARLIN_ROWS = 64  # of its tallest tile
MARLIN_REGS = {8: 128, 16: 144}  # of its expert kernel, by a tile's rows. Taller ones take all they can.
TRTLLM_TILES = (Tile(16, 128), Tile(32, 128), Tile(64, 128), Tile(128, 128), Tile(128, 256))
TRTLLM_SPLITS = 7


def machete_plans(work: Gemm, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    tile = _machete_tile(work.m, work.n, work.k)
    kernel = Kernel("machete", gpu.arch.gemm, block_k=MACHETE_K, cluster=(1, 1 if tile.block_m == 16 else 2))
    tiled = product("GEMM", kernel, Grouped.of(work, tile.block_m), tile, gpu)
    # The weights are read once, narrow, to be the instruction's register operand, 64 rows at a time.
    row_bytes = tile.block_n * (ELEMENT_BYTES[work.weight_dtype] + 2 * tile.block_m / 64)
    tiled = tiled._replace(step=tiled.step._replace(sram_bytes=MACHETE_K * row_bytes), run_bytes=ANY)
    # CUTLASS keeps the tiles whole if the last wave is over half full.
    waves = tiled.block_count / gpu.sms
    if waves % 1 == 0 or waves % 1 > (NEARLY_FULL if waves < 1 else 0.5):
        yield (tiled,)
    else:
        yield _with_fixup(*_stream_k(tiled, gpu, LEAST_STREAM_K_STEPS), tile)


def marlin_plans(work: Gemm, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    """Rows beyond a multiple of its tallest tile get a launch of their own, which reads the weights again."""
    left = work.m % MARLIN_ROWS
    yield tuple(launch for m in (work.m - left, left) if m for launch in _marlin(work._replace(m=m), gpu))


def marlin_experts(name: str, shape: Grouped, rows: int, gpu: Gpu) -> Launch:
    """Up to four blocks of four warps share an SM, as their registers allow."""
    kernel = Kernel("marlin-experts", MMA_SYNC, block_k=64, threads=128, regs=MARLIN_REGS.get(rows, 255))
    return _stream_k(_warp_product(name, kernel, shape, Tile(rows, 128), gpu), gpu)[0]


def trtllm_plans(work: Gemm, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    """TensorRT-LLM's CUTLASS kernels, among whose tiles and splits it picks by timing them."""
    kernel = Kernel("trtllm-gemm", MMA_SYNC, block_k=depth(work.dtype))
    for tile in TRTLLM_TILES:
        if min(work.m / 2, 64) <= tile.block_m < max(2 * work.m, 32):
            shape = Grouped.of(work, tile.block_m)
            tiles = int(shape.row_tiles) * ceil_div(work.n, tile.block_n)
            for splits in {max(1, min(TRTLLM_SPLITS, waves * gpu.sms // tiles)) for waves in (0, 1, 2, 4)}:
                main = _warp_product("GEMM", kernel, shape, tile._replace(splits=splits), gpu)
                yield _with_fixup(main, splits, tile)


def _machete_tile(m: int, n: int, k: int) -> Tile:
    return next(
        tile
        for rows, ks, ns, tile in MACHETE_TILES
        if m > rows and ks[0] <= k <= ks[1] and ns[0] <= n <= ns[1]
    )


def _marlin(work: Gemm, gpu: Gpu) -> Plan:
    """One block on each SM. A narrow result gets narrow tiles, so that fewer blocks share each."""
    rows = 8 if work.m <= 8 else min(MARLIN_ROWS, round_up(work.m, 16))
    shape = Grouped.of(work, rows)
    tile, block_k, threads = (Tile(rows, 128), 128, 256) if rows <= 16 else (Tile(rows, 256), 64, 256)
    if 4 * shape.row_tiles * ceil_div(work.n, tile.block_n) <= gpu.sms:
        tile, block_k, threads = Tile(rows, 64), 128, 128
    tiled = _warp_product(
        "GEMM", Kernel("marlin", MMA_SYNC, block_k=block_k, threads=threads), shape, tile, gpu
    )
    return _with_fixup(*_stream_k(tiled._replace(smem_bytes=gpu.smem_per_block), gpu), tile)


def _warp_product(name: str, kernel: Kernel, shape: Grouped, tile: Tile, gpu: Gpu) -> Launch:
    """Its weights lie in the order in which they are read. Blackwell runs `mma.sync` at Hopper's rate."""
    launch = product(name, kernel, shape, tile, gpu)
    step = (
        launch.step._replace(tensor_flops=2 * launch.step.tensor_flops) if gpu.has("tcgen05") else launch.step
    )
    return launch._replace(step=step, run_bytes=ANY)


def _stream_k(tiled: Launch, gpu: Gpu, least_steps: int = 1) -> tuple[Launch, float]:
    """The launch with its steps dealt evenly to the GPU's slots, and how many blocks then share a tile."""
    tiles, steps = tiled.blocks[0].copies, tiled.blocks[0].first_steps
    slots = _slots(gpu, tiled.threads, tiled.regs, tiled.smem_bytes)
    count = slots * (tiles // slots) or int(smaller(slots, larger(tiles, tiles * steps // least_steps)))
    each = tiles / count
    ends = Work(sram_bytes=tiled.prologue_epilogue.sram_bytes * larger(1.0, each))
    even = tiled._replace(blocks=(Blocks.alike(count, steps * each),), prologue_epilogue=ends)
    return even, 1 if count == tiles else larger(2.0, count / tiles + (count % tiles > 0))


@lru_cache(maxsize=256)
def _slots(gpu: Gpu, threads: int, regs: int, smem_bytes: int) -> int:
    return gpu.sms * (occupancy_of(gpu, threads, regs, smem_bytes).blocks_per_sm or 1)


def _with_fixup(main: Launch, sharers: float, tile: Tile) -> Plan:
    """The blocks that share a tile add their sums in turn, through L2. In truth it ends the same kernel."""
    return (main,) if sharers == 1 else (main, _fixup(sharers, tile.block_m * tile.block_n))


@lru_cache(maxsize=256)
def _fixup(sharers: float, results: int) -> Launch:
    operands = (Operand("partial results", "fresh", 4.0 * FIXUP_BLOCKS * results, sharers),)
    blocks = (Blocks.alike(FIXUP_BLOCKS, sharers),)
    return Launch("stream-K fix-up", "stream-k-fixup", 256, 32, 0, blocks, operands, stages=1, auxiliary=True)
