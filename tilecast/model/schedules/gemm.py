"""The vendors' GEMM libraries: cuBLAS and hipBLASLt."""

from collections.abc import Iterator

from tilecast.hw_profiles import Gpu
from tilecast.model.dtypes import ELEMENT_BYTES, output_bytes
from tilecast.model.launch import Blocks, Launch, Operand, Plan, Sharing, Work, ceil_div
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.schedules.gemm_tiles import Tile, choose_tile
from tilecast.model.workloads import Gemm


def plans(work: Gemm, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    yield (product(work, gpu, choose_tile(work, gpu), "gemm"),)


def product(work: Gemm, gpu: Gpu, tile: Tile, family: str) -> Launch:
    block_m, block_n, block_k, splits = tile
    m_tiles, n_tiles = ceil_div(work.m, block_m), ceil_div(work.n, block_n)
    stage = block_k * (block_m * ELEMENT_BYTES[work.dtype] + block_n * ELEMENT_BYTES[work.weight_dtype])
    stages = max(1, min(16, int(gpu.smem_per_block // stage)))
    blocks = Blocks.alike(work.batch * m_tiles * n_tiles * splits, ceil_div(work.k, block_k * splits))
    operands = (
        Operand("activations", "input", work.input_bytes, n_tiles, Sharing(1, m_tiles, n_tiles)),
        Operand("weights", "input", work.weight_bytes, m_tiles, Sharing(m_tiles)),
        Operand("result", "output", work.out_bytes),
    )
    step = Work(tensor_flops=2.0 * block_m * block_n * block_k, sram_bytes=stage)
    edge = Work(sram_bytes=2 * block_m * block_n * output_bytes(work.dtype))
    smem = min(gpu.smem_per_block, int(stages * stage))
    return Launch("GEMM", family, 256, 168, smem, (blocks,), operands, step, edge, work.dtype, splits, stages)
