"""FlashDecoding++'s flat GEMM: tensor cores with M padded to 8, not 64.

The weight is the product's left operand, so that M falls on the instruction's 8-wide side. A block takes
a few rows of the weight and walks along K, each warp with its own slice and its own buffers. With one
buffer a warp loads and multiplies in turn. With two, the next slice is always on its way.
"""

import functools
from dataclasses import replace

from tilecast.kernels import ptx, tile
from tilecast.kernels.compiler import Kernel
from tilecast.kernels.driver import Tensor, device_at, launch
from tilecast.kernels.language import Matrix, Registers, address, cuda, device, divide, float32, int32, uint32
from tilecast.kernels.tile import PANEL_COLUMNS
from tilecast.model.launch import ceil_div
from tilecast.model.schedules.own.tiles import Tiles


def run(x: Tensor, weight: Tensor, out: Tensor, tiles: Tiles, preload: bool = False) -> None:
    """`preload` fills the buffers while earlier kernels still run, so none of them may write `weight`."""
    m, n = out.shape
    kernel, grid = build(tiles, preload), (ceil_div(n, tiles.block_n), ceil_div(m, tiles.block_m))
    if preload and grid[0] * grid[1] <= (gpu := device_at(x.device.index)).sms:
        # Blocks that start early would pair up on the first SMs to have room, and leave others idle.
        kernel = replace(kernel, smem_bytes=max(kernel.smem_bytes, gpu.smem_bytes // 2))
    launch(kernel, grid, x, weight, out)


@device
def _copy_slice(
    buffer: int, rows: int, columns: int, matrix: Matrix, row: int, column: int, lane: int
) -> None:
    """Starts to copy part of a matrix, with zeros for what lies past its edges."""
    for offset in range(0, columns, PANEL_COLUMNS):
        present = matrix.shape[0] - row if column + offset + 8 * (lane & 7) < matrix.shape[1] else 0
        source = address(matrix[row]) + 2 * (column + offset)
        tile.copy_in(
            buffer + 2 * rows * offset, rows, PANEL_COLUMNS, source, matrix.strides[0], present, lane, 32
        )


@device
def _multiply(sums: Registers, weight_tile: int, x_tile: int, columns: int, lane: int) -> None:
    """sums += weight x'."""
    weight_rows, x_rows = 16 * sums.shape[0], 8 * sums.shape[1]
    a, b = cuda.local.array(4, uint32), cuda.local.array(2, uint32)
    for step in range(columns // 16):
        for n in range(sums.shape[0]):
            ptx.load_matrices(a, weight_tile + tile.fragment_at(weight_rows, n, step, lane & 15, lane >> 4))
            for m in range(sums.shape[1]):
                at = tile.fragment_at(x_rows, 0, step, lane & 7, (lane >> 3) & 1)
                ptx.load_matrix_pair(b, x_tile + 8 * m * tile.PANEL_ROW_BYTES + at)
                ptx.mma(sums[n, m], a, b[0], b[1])


@functools.cache
def build(tiles: Tiles, preload: bool = False) -> Kernel:
    block_m, block_n, block_k = tiles.block_m, tiles.block_n, tiles.depth
    warps, threads, stages = tiles.warps, tiles.threads, tiles.stages
    columns, n_strips, m_strips = block_k // warps, block_n // 16, block_m // 8
    weight_bytes, stage_bytes = 2 * block_n * columns, 2 * (block_n + block_m) * columns
    ring_floats = stages * stage_bytes // 4
    await_oldest = ptx.AWAIT_COPIES[stages - 1]

    @device
    def fetch_weight(buffer: int, weight: Matrix, column: int, lane: int) -> None:
        if column < weight.shape[1]:
            _copy_slice(buffer, block_n, columns, weight, cuda.blockIdx.x * block_n, column, lane)

    @device
    def fetch(buffer: int, x: Matrix, weight: Matrix, column: int, lane: int, preloaded: bool) -> None:
        if column < x.shape[1]:
            if not preloaded:
                _copy_slice(buffer, block_n, columns, weight, cuda.blockIdx.x * block_n, column, lane)
            _copy_slice(buffer + weight_bytes, block_m, columns, x, cuda.blockIdx.y * block_m, column, lane)
        ptx.commit_copies()

    def flat_gemm(x: Matrix, weight: Matrix, out: Matrix) -> None:
        thread = cuda.threadIdx.x
        lane, warp = thread & 31, int32(ptx.uniform(thread >> 5))
        ring = tile.shared_memory() + 4 * warp * ring_floats
        sums = cuda.local.array((n_strips, m_strips, 4), float32)
        tile.clear(sums)

        column, stage = int32(warp * columns), int32(0)
        if preload:
            ptx.admit_next()
            for ahead in range(stages):
                fetch_weight(ring + ahead * stage_bytes, weight, column + ahead * block_k, lane)
        ptx.await_inputs()
        for ahead in range(stages):
            fetch(ring + ahead * stage_bytes, x, weight, column + ahead * block_k, lane, preload)
        while column < x.shape[1]:
            buffer = ring + stage * stage_bytes
            await_oldest()
            cuda.syncwarp()
            _multiply(sums, buffer, buffer + weight_bytes, columns, lane)
            cuda.syncwarp()
            fetch(buffer, x, weight, column + stages * block_k, lane, False)
            column, stage = int32(column + block_k), int32(0 if stage == stages - 1 else stage + 1)

        # Each warp leaves its sums in its own buffers, as [block_m, block_n], and the block adds them up.
        warp_sums = cuda.shared.array(0, float32, alignment=1024)
        for n in range(n_strips):
            for m in range(m_strips):
                for i in range(4):
                    row, column = 8 * m + 2 * (lane & 3) + (i & 1), 16 * n + 8 * (i >> 1) + (lane >> 2)
                    warp_sums[uint32(warp * ring_floats + row * block_n + column)] = sums[n, m, i]
        cuda.syncthreads()
        for i in range(thread, block_m * block_n, threads):
            m = cuda.blockIdx.y * block_m + divide(i, block_n)
            n = cuda.blockIdx.x * block_n + (i & (block_n - 1))
            if m < out.shape[0] and n < out.shape[1]:
                result = float32(0)
                for other in range(warps):
                    result += warp_sums[uint32(other * ring_floats + i)]
                out[m, n] = ptx.narrow(result)

    return Kernel(flat_gemm, (tiles, preload), threads, tiles.smem_bytes)
