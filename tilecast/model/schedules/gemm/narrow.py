"""The engines' kernels for 8-bit and 4-bit activations. Neither ever splits K."""

import math
from collections.abc import Iterator
from functools import lru_cache

from tilecast.hw_profiles import Gpu
from tilecast.model.launch import Plan, Sharing, ceil_div, round_up
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.schedules.gemm.engines import rule_for
from tilecast.model.schedules.gemm.product import Grouped, Kernel, product
from tilecast.model.schedules.gemm.tiles import Tile
from tilecast.model.workloads import Gemm

ANY = math.inf
# vLLM's dispatch: the most rows that a tile serves, the tile, its step along K and its cluster.
HOPPER_TILES = (
    (16, Tile(16, 64), 256, (1, 1)),
    (64, Tile(64, 64), 256, (1, 1)),
    (128, Tile(64, 128), 128, (2, 1)),
    (ANY, Tile(128, 128), 128, (2, 1)),
)
BLACKWELL_TILES = (
    (16, Tile(32, 64), 128, (1, 4)),
    (64, Tile(64, 64), 256, (1, 4)),
    (256, Tile(64, 128), 128, (2, 1)),
    (ANY, Tile(128, 128), 128, (2, 2)),
)
NARROW_WEIGHT = 1280  # up to this n, the shortest tile serves 64 rows, to fill more SMs
TALL_ROWS, TALL_K = 8192, 6144  # from these on, an fp8 tile has twice the rows
FP4_TILE = (ANY, Tile(128, 128), 256, (1, 2))


def cutlass_plans(work: Gemm, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    """CUTLASS, which applies a tensor's or a channel's scales at the end, and has no second accumulator."""
    family, (_, tile, block_k, cluster) = _cutlass_kernel(work, gpu)
    if tile.block_m >= 128:
        block_k = rule_for(work, gpu, choice).block_k or block_k
    # A cluster is launched whole, even if one of its tiles lies beyond the last row.
    m_tiles, n_tiles = round_up(ceil_div(work.m, tile.block_m), cluster[0]), ceil_div(work.n, tile.block_n)
    shape = Grouped.of(work, tile.block_m)._replace(row_tiles=work.batch * m_tiles)
    # With no swizzle, a wave spans the shorter side of the result, and walks K in step.
    band = ANY if m_tiles < n_tiles else max(1, gpu.sms // n_tiles)
    kernel = Kernel(family, gpu.arch.gemm, block_k=block_k, cluster=cluster, band=band, fixed_tiles=True)
    launch = product("GEMM", kernel, shape, tile, gpu)
    if 1 < m_tiles < n_tiles:
        activations, *others = launch.operands
        columns = min(n_tiles, max(1, gpu.sms / m_tiles))
        sharing = Sharing(columns, m_tiles, n_tiles / columns, True)
        launch = launch.on(launch.blocks, (activations._replace(sharing=sharing), *others))
    yield (launch,)


def _cutlass_kernel(work: Gemm, gpu: Gpu) -> tuple[str, tuple[float, Tile, int, tuple[int, int]]]:
    if work.dtype.startswith("fp4"):
        return "cutlass-fp4", FP4_TILE
    if gpu.has("tcgen05"):
        return "cutlass", next(rung for rung in BLACKWELL_TILES if work.m <= rung[0])
    if work.m >= TALL_ROWS and work.k >= TALL_K and work.dtype == "fp8":
        return "cutlass", (ANY, Tile(256, 128), 128, (2, 1))
    rows = 1 if work.m <= 64 and work.n <= NARROW_WEIGHT else work.m
    return "cutlass", next(rung for rung in HOPPER_TILES if rows <= rung[0])


def deepgemm_plans(work: Gemm, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    """DeepGEMM. Blackwell's tensor cores apply its block scales, and on Hopper the CUDA cores do."""
    tile = _deepgemm_tile(gpu.sms, gpu.has("tcgen05"), work.batch, round_up(work.m, 16), work.n)
    shape = Grouped.of(work, tile.block_m)
    paired = shape.row_tiles * ceil_div(work.n, tile.block_n) > gpu.sms
    cluster = (
        (1, 1) if not paired else (1, 2) if tile.block_m > tile.block_n or shape.row_tiles < 2 else (2, 1)
    )
    cluster = (2, 2) if gpu.has("tcgen05") else cluster
    kernel = Kernel("deepgemm", gpu.arch.gemm, not gpu.has("tcgen05"), cluster=cluster, fixed_tiles=True)
    yield (product("GEMM", kernel, shape, tile, gpu),)


@lru_cache(maxsize=4096)
def _deepgemm_tile(sms: int, tensor_memory: bool, batch: int, m: int, n: int) -> Tile:
    """The fewest waves, weighted by the rows that a block loads in each step."""
    heights = (
        [rows for rows in (16, 32) if m <= rows][:1] or (64, 128)
        if m <= 128 or tensor_memory
        else (64, 128, 256)
    )
    tiles = [
        Tile(rows, columns)
        for rows in heights
        for columns in range(16, 257 if tensor_memory else 129 if rows == 256 else 193, 16)
    ]

    def cost(tile: Tile) -> float:
        waves = ceil_div(batch * ceil_div(m, tile.block_m) * ceil_div(n, tile.block_n), sms)
        return waves * (tile.block_m + tile.block_n + tile.block_m * tile.block_n / 128)

    return min(tiles, key=cost)
