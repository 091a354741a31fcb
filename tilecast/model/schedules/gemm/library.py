"""Matrix products, as cuBLAS and hipBLASLt launch them."""

from collections.abc import Iterator
from functools import lru_cache

from tilecast.hw_profiles import Gpu
from tilecast.model.launch import Plan, ceil_div
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.schedules.gemm import skinny
from tilecast.model.schedules.gemm.product import (
    Grouped,
    Kernel,
    depth,
    largest_tile,
    math_dtype,
    product,
    with_sum,
)
from tilecast.model.schedules.gemm.tiles import Tile, choose_tile
from tilecast.model.workloads import Gemm

SCALED_SIDE = 128  # of the one tile that cuBLAS has on Hopper for channel or block scales
LEAST_SPLIT_K, MOST_SPLITS = 7168, 3  # as it was seen to split block-scaled products
WORKSPACE_BYTES = 2**20  # that torch gives it for their fp32 parts


def plans(work: Gemm, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    if work.scales in ("channel", "block") and promotes(math_dtype(work.dtype, work.weight_dtype, gpu), gpu):
        yield _scaled(work, gpu)
    elif work.m == work.batch == 1 and work.kind == "16-bit" and gpu.has("aiter_assembly"):
        # Its published one-row times are those of a streaming kernel.
        yield from skinny.plans(work, gpu, choice)
    else:
        yield library_gemm(work, gpu)


def library_gemm(work: Gemm, gpu: Gpu, name: str = "GEMM") -> Plan:
    kernel, step_k, largest = _variant(gpu, work.dtype, work.weight_dtype, work.scales == "block")
    tile = choose_tile(kernel.library, gpu.sms, largest, work.batch, work.m, work.n, ceil_div(work.k, step_k))
    return with_sum(product(name, kernel, Grouped.of(work, tile.block_m), tile, gpu), work)


def promotes(dtype: str, gpu: Gpu) -> bool:
    """Hopper sums fp8 products in few bits, so each step's are added to a second, fp32, accumulator."""
    return dtype == "fp8" and gpu.has("short_fp8_sums")


@lru_cache(maxsize=256)
def _variant(gpu: Gpu, dtype: str, weight_dtype: str, block_scaled: bool) -> tuple[Kernel, int, int]:
    """The kernel that multiplies these types, the elements of K in its step, and its largest tile."""
    dtype = math_dtype(dtype, weight_dtype, gpu)
    if promotes(dtype, gpu):
        kernel = Kernel("gemm-fp8", gpu.arch.gemm, promotes=True)
    elif block_scaled and dtype == "fp8" and not gpu.has("tcgen05"):  # the CUDA cores apply the scales
        few_tiles = gpu.arch.gemm._replace(granule=0)  # CK's sides are powers of two
        kernel = Kernel("gemm-block-scaled", few_tiles, promotes=True)
    else:
        kernel = Kernel("gemm", gpu.arch.gemm)
    return kernel, depth(dtype), largest_tile(kernel.promotes, gpu)


def _scaled(work: Gemm, gpu: Gpu) -> Plan:
    """With channel scales its blocks share no loads, and K is never split."""
    tiles, splits = work.batch * ceil_div(work.m, SCALED_SIDE) * ceil_div(work.n, SCALED_SIDE), 1
    if work.scales == "block" and work.k >= LEAST_SPLIT_K:
        splits = max(1, min(MOST_SPLITS, gpu.sms // tiles))
        splits = splits if splits * 2 * work.out_bytes <= WORKSPACE_BYTES else 1
    cluster = (1, 1) if work.scales == "channel" else (1, 4) if work.m <= SCALED_SIDE else None
    kernel = Kernel("gemm-scaled", gpu.arch.gemm, promotes=True, cluster=cluster, fixed_tiles=True)
    tile = Tile(SCALED_SIDE, SCALED_SIDE, splits)
    return with_sum(product("GEMM", kernel, Grouped.of(work, SCALED_SIDE), tile, gpu), work)
