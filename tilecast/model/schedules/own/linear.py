"""What tilecast's own kernels for a few rows times a weight launch."""

from collections.abc import Iterator

from tilecast.errors import InputError
from tilecast.hw_profiles import Gpu
from tilecast.model.launch import Blocks, Launch, Operand, Plan, Sharing, Work, ceil_div
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.schedules.own.options import require_16_bits, wanted
from tilecast.model.schedules.own.tiles import HALF_BYTES, LINEAR_TILES, Tiles
from tilecast.model.schedules.own.traffic import COPY_BATCH_BYTES, LINE_BYTES, SHUFFLE_BYTES, merged_visits
from tilecast.model.timing.cache import Cache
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
        # Every number is widened before it is used. A sum takes five shuffles and a store.
        step = Work(vector_flops=2 * products + 2 * (tiles.block_m + tiles.block_n) * depth)
        prologue_epilogue = Work(
            sram_bytes=(5.0 * SHUFFLE_BYTES + LINE_BYTES) * sums + LINE_BYTES * tiles.warps
        )
        # As far as it fits, L1 keeps the input for all but an SM's first block.
        first, lost = min(columns, gpu.sms), Cache(gpu.smem_per_sm, 1).evicted(work.input_bytes / rows)
        kernel, family, input_visits, stages = "GEMV", "own-gemv", first + lost * (columns - first), 1
    else:
        elements = (tiles.block_m + tiles.block_n) * depth
        step = Work(2 * products, sram_bytes=HALF_BYTES * elements + COPY_BATCH_BYTES * tiles.warps)
        # The sums are stored with four lanes to a bank, and read back.
        prologue_epilogue = Work(vector_flops=2.0 * sums, sram_bytes=4.0 * (4 + 1) * sums)
        kernel, family, input_visits, stages = "flat GEMM", "own-flat", columns, tiles.stages
    input_visits = merged_visits(input_visits, columns, work.batch * rows * columns * steps, gpu)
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
    if impl != "gemv":
        launch = launch._replace(
            tile_bytes=HALF_BYTES * depth * (tiles.block_n + work.m / rows),  # merged reads spare only L2
            zero_fill_bytes=HALF_BYTES * work.batch * columns * (rows * tiles.block_m - work.m) * work.k,
        )
    yield (launch._replace(run_bytes=HALF_BYTES * tiles.depth),)


def preloading_plans(work: Gemm, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    """The decoder's flat GEMM, which fills its buffers under the kernels before it."""
    for (launch,) in plans("flat-double", work, gpu, choice):
        yield (launch._replace(family="own-preload"),)
