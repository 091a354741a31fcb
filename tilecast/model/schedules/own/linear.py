"""What tilecast's own kernels for a few rows times a weight launch."""

from collections.abc import Iterator

from tilecast.errors import InputError
from tilecast.hw_profiles import Gpu
from tilecast.model.launch import Blocks, Launch, Operand, Plan, Sharing, Work, ceil_div
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.schedules.own.options import require_16_bits, wanted
from tilecast.model.schedules.own.tiles import HALF_BYTES, LINEAR_TILES, Tiles
from tilecast.model.workloads import Gemm

ROW_GRANULE = 8  # elements in one 16-byte load


def tiles_for(impl: str, work: Gemm, gpu: Gpu, choice: KernelChoice) -> Tiles:
    """The first tile with rows enough for M, or else the first of the tallest."""
    require_16_bits(impl, dtype=work.dtype, weight_dtype=work.weight_dtype)
    if work.k % ROW_GRANULE:
        raise InputError(f"{impl} needs `k` to be a multiple of {ROW_GRANULE}, not {work.k}")
    offered = wanted(impl, LINEAR_TILES[impl], gpu, choice)
    return max(offered, key=lambda tiles: min(tiles.block_m, work.m))


def plans(impl: str, work: Gemm, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    tiles = tiles_for(impl, work, gpu, choice)
    columns, rows = ceil_div(work.n, tiles.block_n), ceil_div(work.m, tiles.block_m)
    steps = ceil_div(work.k, tiles.depth)
    depth = work.k / steps  # warps skip what lies past the end of K
    products, sums = tiles.block_m * tiles.block_n * depth, tiles.block_m * tiles.block_n * tiles.warps
    if impl == "gemv":
        # Every number is widened before it is used. L1 keeps the input for all but an SM's first block.
        numbers = (tiles.block_m + tiles.block_n) * depth
        step = Work(vector_flops=2 * products + 2 * numbers, sram_bytes=HALF_BYTES * numbers)
        prologue_epilogue = Work(sram_bytes=5.0 * 128 * sums)  # five shuffles a sum
        kernel, family, input_visits, stages = "GEMV", "own-gemv", min(columns, gpu.sms), 1
    else:
        step = Work(2 * products, sram_bytes=HALF_BYTES * (tiles.block_n * depth + products / 16))
        prologue_epilogue = Work(vector_flops=2.0 * sums, sram_bytes=8.0 * sums)
        kernel, family, input_visits, stages = "flat GEMM", "own-flat", columns, tiles.stages
    operands = (
        Operand("input", "input", work.input_bytes, input_visits, Sharing(columns)),
        Operand("weight", "input", work.weight_bytes, rows, Sharing(1, columns, rows)),
        Operand("output", "output", work.out_bytes),
    )
    blocks = (Blocks.alike(work.batch * rows * columns, steps),)
    resources = tiles.threads, tiles.regs, tiles.smem_bytes
    launch = Launch(
        kernel, family, *resources, blocks, operands, step, prologue_epilogue, work.dtype, stages=stages
    )
    yield (launch._replace(run_bytes=HALF_BYTES * tiles.depth),)


def preloading_plans(work: Gemm, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    """The decoder's flat GEMM, which fills its buffers under the kernels before it."""
    for (launch,) in plans("flat-double", work, gpu, choice):
        yield (launch._replace(family="own-preload"),)
