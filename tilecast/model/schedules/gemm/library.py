"""Matrix products, as cuBLAS and hipBLASLt launch them: a block takes a tile of the result and walks K."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from tilecast.hw_profiles import Gpu
from tilecast.hw_profiles.architectures import GemmLibrary
from tilecast.model.dtypes import ELEMENT_BYTES, has_tensor_cores, output_bytes
from tilecast.model.launch import Blocks, Launch, Operand, Plan, Sharing, Work, ceil_div, larger, smaller
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.schedules.elementwise import helper_pass
from tilecast.model.schedules.gemm.tiles import STEP_BYTES, Tile, choose_tile
from tilecast.model.workloads import Elementwise, Gemm

WIDEN_FLOPS = 4  # to unpack and scale one quantised weight: two instructions, rated at two FLOPs each
OPERAND_REGS = 88  # a thread's fragments and addresses, beside its accumulators
STAGING_BYTES = 16 * 1024  # of shared memory, through which a persistent block stores its results


class Grouped(NamedTuple):
    """`groups` weights of n x k, which multiply `rows` rows between them. Routing makes counts fractional."""

    groups: float
    rows: float
    row_tiles: float
    n: int
    k: int
    dtype: str
    weight_dtype: str


def plans(work: Gemm, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    yield library_gemm(work, gpu)


def library_gemm(work: Gemm, gpu: Gpu, kernel: str = "GEMM") -> Plan:
    """The product, and the launch that sums its parts if K is split."""
    library, (family, depth, largest) = gpu.arch.gemm, _variant(gpu, work.dtype, work.weight_dtype)
    tile = choose_tile(library, gpu.sms, largest, work.batch, work.m, work.n, ceil_div(work.k, depth))
    rows, row_tiles = work.batch * work.m, work.batch * ceil_div(work.m, tile.block_m)
    shape = Grouped(work.batch, rows, row_tiles, work.n, work.k, work.dtype, work.weight_dtype)
    main = product(kernel, family, shape, tile, library, gpu)
    if tile.splits == 1:
        return (main,)
    partial_bytes = main.operands[-1].bytes
    total = Elementwise("split-K sum", rows, partial_bytes, work.out_bytes, flops=partial_bytes / 4)
    return main, helper_pass(total, "gemm-sum")


def product(kernel: str, family: str, shape: Grouped, tile: Tile, library: GemmLibrary, gpu: Gpu) -> Launch:
    """The launch that multiplies `shape` in tiles."""
    one_block, band = _block(kernel, family, tile, shape.k, shape.dtype, shape.weight_dtype, library, gpu)
    steps = one_block.blocks[0].first_steps
    count = (round(shape.row_tiles * ceil_div(shape.n, tile.block_n)) or 1) * tile.splits
    blocks = (Blocks(1, steps, steps, count),)
    return one_block.on(blocks, _operands(shape, tile, _cluster_size(count, library, gpu.sms), band))


@lru_cache(maxsize=256)
def _variant(gpu: Gpu, dtype: str, weight_dtype: str) -> tuple[str, int, int]:
    """The family that multiplies these types, the elements of K in its step, and its largest tile."""
    dtype = math_dtype(dtype, weight_dtype, gpu)
    return "gemm-fp8" if _promotes(dtype, gpu) else "gemm", _depth(dtype), largest_tile(dtype, gpu)


@lru_cache(maxsize=4096)
def _block(
    kernel: str,
    family: str,
    tile: Tile,
    k: int,
    input_dtype: str,
    weight_dtype: str,
    library: GemmLibrary,
    gpu: Gpu,
) -> tuple[Launch, float]:
    """A launch of one tile, which widens any narrower weights, and the rows of tiles in a band."""
    block_m, block_n, splits = tile
    dtype = math_dtype(input_dtype, weight_dtype, gpu)
    weight_bytes, area = ELEMENT_BYTES[weight_dtype], block_m * block_n
    widened = weight_bytes < ELEMENT_BYTES[dtype]

    slice_bytes = block_m * ELEMENT_BYTES[input_dtype] + block_n * weight_bytes
    staging_bytes = min(STAGING_BYTES, gpu.smem_per_block // 4) if library.warpgroups else 0
    room = gpu.smem_per_block - staging_bytes
    block_k = _depth(dtype) * (2 if widened else 1)
    while block_k > 8 and (2 * block_k * slice_bytes > room or block_k >= 2 * k):
        block_k //= 2
    stage_bytes = math.ceil(block_k * slice_bytes)
    stages = max(1, min(library.max_stages, room // stage_bytes))

    step = Work(
        tensor_flops=2.0 * area * block_k,
        vector_flops=WIDEN_FLOPS * block_n * block_k * widened + 2.0 * area * _promotes(dtype, gpu),
        sram_bytes=_sram_reads(tile, library) * block_k * ELEMENT_BYTES[dtype],
    )
    prologue_epilogue = Work(sram_bytes=2 * 4 * area)  # the fp32 results pass through on their way out
    # Tiles run in bands, so that those in flight on one L2 form a square and share the most.
    band = math.sqrt(gpu.sms / gpu.l2_partitions if gpu.has("private_l2") else gpu.sms)
    launch = Launch(
        kernel,
        family,
        *_threads_and_regs(area, library, gpu),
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


def _threads_and_regs(area: int, library: GemmLibrary, gpu: Gpu) -> tuple[int, int]:
    if library.warpgroups:
        threads, regs = 384, 168  # one warpgroup loads and two multiply
    else:
        threads = 128 if area <= 128 * 128 and gpu.warp_size == 32 else 256
        regs = area // threads + OPERAND_REGS
    return threads, min(regs, gpu.register_file // (4 * threads) // 8 * 8)


def largest_tile(dtype: str, gpu: Gpu) -> int:
    """The results that a block can hold: fp32 accumulators may take five eighths of the registers."""
    return max(64 * 64, gpu.register_file // 4 * 5 // 8 // (2 if _promotes(dtype, gpu) else 1))


def math_dtype(dtype: str, weight_dtype: str, gpu: Gpu) -> str:
    """What the tensor cores multiply in: the wider format, or 16 bits if they lack it."""
    wider = dtype if ELEMENT_BYTES[dtype] >= ELEMENT_BYTES[weight_dtype] else weight_dtype
    native = has_tensor_cores(gpu, wider) and has_tensor_cores(gpu, dtype)
    return wider if native or wider == "fp32" else "bf16"


def _depth(dtype: str) -> int:
    """Elements of K in one step."""
    return int(STEP_BYTES / max(0.5, int(ELEMENT_BYTES[dtype])))


def _promotes(dtype: str, gpu: Gpu) -> bool:
    """Hopper sums fp8 products in few bits, so each step's are added to a second, fp32, accumulator."""
    return dtype == "fp8" and gpu.has("short_fp8_sums")


def _sram_reads(tile: Tile, library: GemmLibrary) -> int:
    """Rows of the two operands that a step reads from shared memory."""
    short, long = sorted(tile[:2])
    if library.warpgroups:  # each slab of one operand meets all of the other
        across, along = (short, long) if short % 64 == 0 else (long, short)
        return across + ceil_div(across, library.slab_rows) * along
    return short * ceil_div(long, 64) + long * ceil_div(short, 64)  # each warp owns 64 x 64 results


def _cluster_size(blocks: int, library: GemmLibrary, sms: int) -> int:
    """Blocks that share each load. Clusters of eight cannot use the last SMs of each GPC; pairs can."""
    return 1 if not library.warpgroups else 8 if 11 * blocks <= 10 * sms else 2


def _operands(shape: Grouped, tile: Tile, cluster: int, band: float) -> tuple[Operand, ...]:
    groups, rows, row_tiles, n, k, dtype, weight_dtype = shape
    block_m, block_n, splits = tile
    m_tiles, n_tiles = larger(1.0, row_tiles / groups), ceil_div(n, block_n)
    # The wider operand gains more from being shared, by up to four blocks.
    if block_n > block_m:
        cluster_m = smaller(m_tiles, smaller(cluster, 4))
        cluster_n = smaller(n_tiles, smaller(cluster // cluster_m, 4))
    else:
        cluster_n = smaller(n_tiles, smaller(cluster, 4))
        cluster_m = smaller(m_tiles, smaller(cluster // cluster_n, 4))
    band = smaller(m_tiles, band)
    input_bytes, weight_bytes = rows * k * ELEMENT_BYTES[dtype], groups * n * k * ELEMENT_BYTES[weight_dtype]
    return (
        Operand("activations", "input", input_bytes, n_tiles / cluster_n, Sharing(1, band, n_tiles, True)),
        Operand(
            "weights",
            "input",
            weight_bytes,
            m_tiles / cluster_m,
            Sharing(band, n_tiles, m_tiles / band, True),
        ),
        Operand("result", "output", rows * n * output_bytes(dtype))
        if splits == 1
        else Operand("partial results", "scratch", 4.0 * rows * n * splits),
    )
