"""The launch of any tiled matrix product: a block takes a tile of the result and walks K."""

import math
from functools import lru_cache
from typing import NamedTuple

from tilecast.hw_profiles import Gpu
from tilecast.hw_profiles.architectures import GemmLibrary
from tilecast.model.dtypes import ELEMENT_BYTES, has_tensor_cores, output_bytes
from tilecast.model.launch import Blocks, Launch, Operand, Plan, Sharing, Work, ceil_div, larger, smaller
from tilecast.model.schedules.elementwise import helper_pass
from tilecast.model.schedules.gemm.tiles import STEP_BYTES, Tile
from tilecast.model.workloads import Elementwise, Experts, Gemm

WIDEN_FLOPS = 4  # to unpack and scale one quantised weight: two instructions, rated at two FLOPs each
OPERAND_REGS = 88  # a thread's fragments and addresses, beside its accumulators
STAGING_BYTES = 16 * 1024  # of shared memory, through which a persistent block stores its results
QUIET_SHARE = 1 / 6  # of the SMs: so few can fill their clipped rows with no wait


class Grouped(NamedTuple):
    """`groups` weights of n x k, which multiply `rows` rows between them. Routing makes counts fractional."""

    groups: float
    rows: float
    row_tiles: float
    n: int
    k: int
    dtype: str
    weight_dtype: str

    @classmethod
    def of(cls, work: Gemm, block_m: int) -> "Grouped":
        m, n, k, dtype, weight_dtype, batch, scales = work
        dtypes = work.sized_dtypes if scales else (dtype, weight_dtype)
        return cls._make((batch, batch * m, batch * -(-m // block_m), n, k, *dtypes))

    @classmethod
    def of_experts(cls, work: Experts, block_m: int) -> tuple["Grouped", "Grouped"]:
        """The gate with the up projection, and the down projection."""
        counts, formats = (work.touched, work.rows, work.row_tiles(block_m)), work.sized_dtypes
        return cls(*counts, 2 * work.inter, work.hidden, *formats), cls(
            *counts, work.hidden, work.inter, *formats
        )


class Kernel(NamedTuple):
    """What sets a kernel apart, beside its tile. A size of 0 follows from the tile and the GPU."""

    family: str
    library: GemmLibrary
    promotes: bool = False  # each step's products are scaled and added to a second accumulator
    block_k: int = 0
    stages: int = 0
    threads: int = 0
    regs: int = 0
    cluster: tuple[float, float] | None = None  # row tiles and column tiles that share each load
    band: float = 0  # row tiles that run before the next column's do
    fixed_tiles: bool = False  # few heights, so that the copy engine has many unused rows to fill


def product(name: str, kernel: Kernel, shape: Grouped, tile: Tile, gpu: Gpu) -> Launch:
    """The launch that multiplies `shape`, with a block for each tile and split."""
    one_block, band = _block(name, kernel, tile, shape.k, shape.dtype, shape.weight_dtype, gpu)
    steps = one_block.blocks[0].first_steps
    count = (round(shape.row_tiles * ceil_div(shape.n, tile.block_n)) or 1) * tile.splits
    cluster = kernel.cluster or _best_cluster(shape, tile, count, kernel.library, gpu.sms)
    blocks = (Blocks(1, steps, steps, count),)
    if not kernel.fixed_tiles:
        return one_block.on(blocks, _operands(shape, tile, cluster, band))
    if cluster == (1, 1):  # L2 itself merges some of neighbouring SMs' reads of a line
        cluster = 1 / (1 - gpu.arch.merged_reads), 1
    unused_rows = tile.block_m - shape.rows / shape.row_tiles
    row_bytes = shape.k * ELEMENT_BYTES[shape.dtype] / (steps * tile.splits * cluster[1])
    clipped_bytes = unused_rows * row_bytes * _crowding(count, gpu.sms)
    return one_block._replace(
        blocks=blocks, operands=_operands(shape, tile, cluster, band), clipped_bytes=clipped_bytes
    )


def _crowding(blocks: int, sms: int) -> float:
    """From 0 to 1. Clipped rows were seen to cost nothing on few SMs, and then as the root of their count."""
    busy, quiet = math.sqrt(blocks / (ceil_div(blocks, sms) * sms)), math.sqrt(QUIET_SHARE)
    return larger(0.0, busy - quiet) / (1 - quiet)


def with_sum(main: Launch, work: Gemm) -> Plan:
    """The product, and the launch that sums its parts if K is split."""
    if main.splits == 1:
        return (main,)
    partial_bytes = main.operands[-1].bytes
    total = Elementwise("split-K sum", work.batch * work.m, partial_bytes, work.out_bytes, partial_bytes / 4)
    return main, helper_pass(total, "gemm-sum")


def math_dtype(dtype: str, weight_dtype: str, gpu: Gpu) -> str:
    """What the tensor cores multiply in: the wider format, or 16 bits if they lack it."""
    wider = dtype if ELEMENT_BYTES[dtype] >= ELEMENT_BYTES[weight_dtype] else weight_dtype
    native = has_tensor_cores(gpu, wider) and has_tensor_cores(gpu, dtype)
    return wider if native or wider == "fp32" else "bf16"


def largest_tile(promotes: bool, gpu: Gpu) -> int:
    """The results that a block can hold: fp32 accumulators may take five eighths of the registers."""
    return max(64 * 64, gpu.register_file // 4 * 5 // 8 // (2 if promotes else 1))


def depth(dtype: str) -> int:
    """Elements of K in one step."""
    return int(STEP_BYTES / max(0.5, int(ELEMENT_BYTES[dtype])))


@lru_cache(maxsize=4096)
def _block(
    name: str, kernel: Kernel, tile: Tile, k: int, input_dtype: str, weight_dtype: str, gpu: Gpu
) -> tuple[Launch, float]:
    """A launch of one tile, which widens any narrower weights, and the rows of tiles in a band."""
    (block_m, block_n, splits), library = tile, kernel.library
    dtype = math_dtype(input_dtype, weight_dtype, gpu)
    weight_bytes, area = ELEMENT_BYTES[weight_dtype], block_m * block_n
    # Blackwell's block-scaled instructions take 4-bit weights beside 8-bit activations as they are.
    widened = weight_bytes < ELEMENT_BYTES[dtype] and not (
        dtype == "fp8" and has_tensor_cores(gpu, weight_dtype)
    )

    slice_bytes = block_m * ELEMENT_BYTES[input_dtype] + block_n * weight_bytes
    staging_bytes = min(STAGING_BYTES, gpu.smem_per_block // 4) if library.warpgroups else 0
    room = gpu.smem_per_block - staging_bytes
    block_k = kernel.block_k or depth(dtype) * (2 if widened else 1)
    while block_k > 8 and (2 * block_k * slice_bytes > room or block_k >= 2 * k):
        block_k //= 2
    stage_bytes = math.ceil(block_k * slice_bytes)
    stages = max(1, min(kernel.stages or library.max_stages, room // stage_bytes))

    # On Blackwell two SMs can multiply as one, and then each reads only half of the weights' tile.
    halved = gpu.has("tcgen05") and kernel.cluster and kernel.cluster[0] > 1
    step = Work(
        tensor_flops=2.0 * area * block_k,
        vector_flops=WIDEN_FLOPS * block_n * block_k * widened + 2.0 * area * kernel.promotes,
        sram_bytes=(block_m + block_n / 2 if halved else _sram_reads(tile, library))
        * block_k
        * ELEMENT_BYTES[dtype],
    )
    prologue_epilogue = Work(sram_bytes=2 * 4 * area)  # the fp32 results pass through on their way out
    # Tiles run in bands, so that those in flight on one L2 form a square and share the most.
    band = kernel.band or math.sqrt(gpu.sms / gpu.l2_partitions if gpu.has("private_l2") else gpu.sms)
    launch = Launch(
        name,
        kernel.family,
        *_threads_and_regs(area, kernel, gpu),
        stages * stage_bytes + staging_bytes,
        (Blocks.alike(1, ceil_div(k, block_k * splits)),),
        (),
        step,
        prologue_epilogue,
        dtype,
        splits,
        stages,
        run_bytes=stages * block_k * weight_bytes,
        persistent=library.warpgroups,
    )
    return launch, band


def _threads_and_regs(area: int, kernel: Kernel, gpu: Gpu) -> tuple[int, int]:
    if kernel.library.warpgroups:
        threads, regs = 384, 168  # one warpgroup loads and two multiply
    else:
        threads = kernel.threads or (128 if area <= 128 * 128 and gpu.warp_size == 32 else 256)
        regs = kernel.regs or area // threads + OPERAND_REGS
    return threads, min(regs, gpu.arch.max_regs, gpu.register_file // (4 * threads) // 8 * 8)


def _sram_reads(tile: Tile, library: GemmLibrary) -> int:
    """Rows of the two operands that a step reads from shared memory."""
    short, long = sorted(tile[:2])
    if library.warpgroups:  # each slab of one operand meets all of the other
        across, along = (short, long) if short % 64 == 0 else (long, short)
        return across + ceil_div(across, library.slab_rows) * along
    return short * ceil_div(long, 64) + long * ceil_div(short, 64)  # each warp owns 64 x 64 results


def _best_cluster(
    shape: Grouped, tile: Tile, blocks: int, library: GemmLibrary, sms: int
) -> tuple[float, float]:
    """Clusters of eight cannot use the last SMs of each GPC; pairs can."""
    if not library.warpgroups:
        return 1, 1
    size = 8 if 11 * blocks <= 10 * sms else 2
    # The wider operand gains more from being shared, by up to four blocks.
    if tile.block_n > tile.block_m:
        rows = smaller(larger(1.0, shape.row_tiles / shape.groups), smaller(size, 4))
        return rows, smaller(size // rows, 4)
    columns = smaller(ceil_div(shape.n, tile.block_n), smaller(size, 4))
    return smaller(size // columns, 4), columns


def _operands(shape: Grouped, tile: Tile, cluster: tuple[float, float], band: float) -> tuple[Operand, ...]:
    groups, rows, row_tiles, n, k, dtype, weight_dtype = shape
    _, block_n, splits = tile
    m_tiles, n_tiles = larger(1.0, row_tiles / groups), ceil_div(n, block_n)
    band, input_visits = smaller(m_tiles, band), n_tiles / smaller(n_tiles, cluster[1])
    input_bytes, weight_bytes = rows * k * ELEMENT_BYTES[dtype], groups * n * k * ELEMENT_BYTES[weight_dtype]
    weight_sharing = Sharing(band, n_tiles, m_tiles / band, True)
    return (
        Operand("activations", "input", input_bytes, input_visits, Sharing(1, band, n_tiles, True)),
        Operand("weights", "input", weight_bytes, m_tiles / smaller(m_tiles, cluster[0]), weight_sharing),
        Operand("result", "output", rows * n * output_bytes(dtype))
        if splits == 1
        else Operand("partial results", "scratch", 4.0 * rows * n * splits),
    )
