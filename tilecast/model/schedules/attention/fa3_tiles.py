"""The tiles that FlashAttention-3 is compiled with, on Hopper and on its Ampere path."""

import math
from functools import lru_cache

from tilecast.hw_profiles import Gpu
from tilecast.model.schedules.attention.tiled import Tiles

WARPGROUP_ROWS = 64
WARPGROUP_THREADS = 128
BOOKKEEPING_REGS = 20
# While one warpgroup waits for its exponentials, another uses the CUDA cores. Only the scaling is left over.
OVERLAPPED_SCORE_FLOPS = 2

# By head dim: query rows, then keys a step with no mask, causal, with a window or gathered pages, and in fp8.
_HOPPER = {
    64: (192, 192, 128, 128, 160),
    96: (192, 144, 144, 128, 128),
    128: (128, 176, 128, 128, 224),
    192: (128, 112, 112, 96, 160),
    256: (128, 80, 80, 64, 128),
}
# A second accumulator leaves fewer registers for the scores.
_TWO_LEVEL_FP8 = {64: (192, 128), 96: (128, 128), 128: (128, 192), 192: (128, 96), 256: (128, 128)}


def kernel_dim(dim: int) -> int:
    return next(compiled for compiled in _HOPPER if compiled >= dim)


def warpgroup_tiles(
    block_m: int, block_n: int, dim: int, v_dim: int, element_bytes: int = 2, p_in_smem: bool = False
) -> Tiles:
    """A warpgroup for each 64 rows and one that loads two stages. They share all of the SM's registers."""
    threads = WARPGROUP_THREADS * (block_m // WARPGROUP_ROWS + 1)
    regs = min(255, 2**16 // threads // 8 * 8)
    smem_bytes = element_bytes * (block_m * (dim + block_n * p_in_smem) + 2 * block_n * (dim + v_dim))
    tiles = Tiles(
        block_m,
        block_n,
        threads,
        regs,
        smem_bytes,
        WARPGROUP_ROWS,
        2,
        False,
        math.gcd(dim, v_dim),
        p_in_smem=p_in_smem,
    )
    return tiles._replace(score_flops=OVERLAPPED_SCORE_FLOPS) if block_m > WARPGROUP_ROWS else tiles


@lru_cache(maxsize=256)
def hopper(
    dim: int, v_dim: int, fp8: bool, causal: bool, window: bool, gathered: bool, two_level_fp8: bool = False
) -> Tiles:
    """`gathered` pages are too small for TMA."""
    block_m, plain_n, causal_n, window_n, fp8_n = _HOPPER[dim]
    v_dim = 128 if dim == 192 and v_dim <= 128 else dim
    if fp8 and two_level_fp8:
        block_m, block_n = _TWO_LEVEL_FP8[dim]
    elif fp8:
        block_n = 160 if gathered and dim == 128 else fp8_n
    elif window or (gathered and dim <= 192):
        block_n = window_n
    else:
        block_n = 128 if v_dim < dim else causal_n if causal else plain_n
    # Three warpgroups have too few registers to keep so wide a P.
    p_in_smem = not fp8 and (dim == 96 or block_n == 192)
    return warpgroup_tiles(block_m, block_n, dim, v_dim, 1 if fp8 else 2, p_in_smem)


def two_level_spills(tiles: Tiles, v_dim: int) -> int:
    """The values that do not fit in registers, once O has two accumulators beside the scores and P."""
    threads = tiles.threads - WARPGROUP_THREADS
    p_words = tiles.block_n // 4 if v_dim <= 192 else 0  # the widest kernel reuses the scores' registers
    wanted = tiles.block_m * (2 * v_dim + tiles.block_n + p_words) + BOOKKEEPING_REGS * threads
    return max(0, wanted - threads * min(240, 480 * WARPGROUP_THREADS // threads))


@lru_cache(maxsize=4)
def one_warpgroup(dim: int, fp8: bool) -> Tiles:
    """The decode tile that the engines' builds add, at head dims 64 and 128."""
    block_n = {(64, False): 192, (128, True): 96}.get((dim, fp8), 128)
    return warpgroup_tiles(WARPGROUP_ROWS, block_n, dim, dim, 1 if fp8 else 2)


@lru_cache(maxsize=256)
def ampere(dim: int, gpu: Gpu, window: bool, dynamic_splits: bool) -> Tiles:
    small_smem = gpu.smem_per_block < 128 * 1024  # sm86 and sm89
    warps = 8 if dim > 128 or (dim == 128 and (small_smem or dynamic_splits)) else 4
    if dim == 64:
        block_n = 80 if dynamic_splits else 96 if window else 112
    elif dim == 128 and warps == 8:
        block_n = 96 if window else 112 if dynamic_splits else 128
    else:
        narrow, wide = (48, 64) if dim <= 128 or (dim == 256 and small_smem) else (64, 96)
        block_n = narrow if window or dynamic_splits else wide
    # With 8 warps Q stays in registers, and lends its buffer to V.
    smem_bytes = 2 * dim * (128 + 2 * block_n if warps == 4 else max(128, block_n) + block_n)
    return Tiles(128, block_n, 32 * warps, 255, smem_bytes, 128 // warps, 2, warps == 8)


def hopper_backward(dim: int, masked: bool) -> Tiles:
    block_m = 128 if dim == 64 else 80 if dim == 128 and not masked else 64
    block_n = 128 if dim <= 128 else 96 if dim == 192 else 80
    stages = 2 if dim <= 128 else 1
    # K and V, the stages of Q and dO, and P and dS
    smem_bytes = 4 * (block_n * dim + stages * block_m * dim + block_m * block_n)
    return Tiles(
        block_m, block_n, 3 * WARPGROUP_THREADS, 168, smem_bytes, 2 * WARPGROUP_ROWS, stages, False, dim
    )
