"""A few rows times a large weight on the CUDA cores: no padding, and no tile in shared memory.

A block takes a few rows of the weight. Its threads stride along them 16 bytes at a time, with all of a
step's loads in flight before the first is used, and add their sums together at the end.
"""

import functools

from tilecast.kernels import ptx, tile
from tilecast.kernels.compiler import Kernel
from tilecast.kernels.driver import Tensor, launch
from tilecast.kernels.language import Matrix, Registers, address, cuda, device, divide, float32, int32, uint32
from tilecast.model.launch import ceil_div
from tilecast.model.schedules.own.tiles import REGS_PER_SM, Tiles


def run(x: Tensor, weight: Tensor, out: Tensor, tiles: Tiles) -> None:
    m, n = out.shape
    launch(build(tiles), (ceil_div(n, tiles.block_n), ceil_div(m, tiles.block_m)), x, weight, out)


@device
def _add_products(sums: Registers, inputs: Registers, weights: Registers) -> None:
    """sums[m, n] += the dot product of eight numbers from each."""
    for i in range(4):
        for m in range(sums.shape[0]):
            for n in range(sums.shape[1]):
                sums[m, n] += ptx.low(inputs[m, i]) * ptx.low(weights[n, i])
                sums[m, n] += ptx.high(inputs[m, i]) * ptx.high(weights[n, i])


@functools.cache
def build(tiles: Tiles) -> Kernel:
    block_m, block_n, warps, threads, loads = (
        tiles.block_m,
        tiles.block_n,
        tiles.warps,
        tiles.threads,
        tiles.stages,
    )

    def gemv(x: Matrix, weight: Matrix, out: Matrix) -> None:
        thread, row_bytes = cuda.threadIdx.x, int32(2 * x.shape[1])
        first_m, first_n = cuda.blockIdx.y * block_m, cuda.blockIdx.x * block_n
        last_m, last_n = out.shape[0] - 1, out.shape[1] - 1  # rows past these repeat them, unwritten
        inputs = cuda.local.array((block_m, 4), uint32)
        weights = cuda.local.array((loads, block_n, 4), uint32)
        sums = cuda.local.array((block_m, block_n), float32)
        warp_sums = cuda.shared.array((warps, block_m, block_n), float32)
        tile.fill(sums, float32(0))

        ptx.await_inputs()
        first = int32(16 * thread)
        while first < row_bytes:
            for i in range(loads):
                offset = first + 16 * threads * i
                if offset < row_bytes:
                    for n in range(block_n):
                        ptx.stream_words(weights[i, n], address(weight[min(first_n + n, last_n)]) + offset)
            for i in range(loads):
                offset = first + 16 * threads * i
                if offset < row_bytes:
                    for m in range(block_m):
                        ptx.load_words(inputs[m], address(x[min(first_m + m, last_m)]) + offset)
                    _add_products(sums, inputs, weights[i])
            first = int32(first + 16 * threads * loads)

        for bit in range(5):
            for m in range(block_m):
                for n in range(block_n):
                    sums[m, n] += ptx.swap_lanes(sums[m, n], 1 << bit)
        for m in range(block_m):
            for n in range(block_n):
                warp_sums[thread >> 5, m, n] = sums[m, n]
        cuda.syncthreads()
        m, n = divide(thread, block_n), thread & (block_n - 1)
        if m < block_m and first_m + m <= last_m and first_n + n <= last_n:
            result = float32(0)
            for warp in range(warps):
                result += warp_sums[warp, m, n]
            out[first_m + m, first_n + n] = ptx.narrow(result)

    return Kernel(gemv, (tiles,), threads, blocks_per_sm=REGS_PER_SM // (threads * tiles.regs))
