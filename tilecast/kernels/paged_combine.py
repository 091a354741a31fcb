"""Merge the partial results of the sequences that the paged kernel split among its blocks.

It starts while that kernel runs, and by the end has worked out from the lengths where each one's parts lie.
"""

import functools
import math

from tilecast.kernels import combine, page_walk, ptx
from tilecast.kernels.compiler import Kernel
from tilecast.kernels.driver import Tensor, launch
from tilecast.kernels.language import (
    Floats3,
    Heads,
    Int,
    Ints1,
    Ints2,
    Registers,
    address,
    cuda,
    device,
    divide,
    float32,
    int32,
)
from tilecast.kernels.page_walk import Cache
from tilecast.model.schedules.own.paged import COMBINE_LOADS, COMBINE_THREADS, PagedGrid


def run(
    out: Tensor, parts: Tensor, table: Tensor, lengths: Tensor, page_size: int, reach: int, grid: PagedGrid
) -> None:
    """`parts` is [shares + batch, heads, head_dim and statistics]."""
    sizes = page_size, reach, grid.tiles.block_n, grid.combine_lanes.bit_length() - 1
    launch(build(out.shape[3]), (len(out), grid.combine_blocks), out, parts, table, lengths, *sizes)


@device
def absorb_all(
    numerators: Registers, statistics: Registers, more: Registers, more_statistics: Registers
) -> None:
    """`combine.absorb` for several partial results. With the maximum found first, none waits for another."""
    maximum = statistics[0]
    for i in range(len(more)):
        maximum = max(maximum, more_statistics[i, 0])
    factor = ptx.exp2(statistics[0] - maximum)
    statistics[0], statistics[1] = maximum, statistics[1] * factor
    for j in range(4):
        numerators[j] *= factor
    for i in range(len(more)):
        factor = ptx.exp2(more_statistics[i, 0] - maximum)
        statistics[1] += more_statistics[i, 1] * factor
        for j in range(4):
            numerators[j] += more[i, j] * factor


@functools.cache
def build(head_dim: int) -> Kernel:
    quads, loads = head_dim // 4, COMBINE_LOADS

    def paged_combine(
        out: Heads,
        parts: Floats3,
        table: Ints2,
        lengths: Ints1,
        page_size: Int,
        reach: Int,
        block_n: Int,
        sharing: Int,
    ) -> None:
        """2**sharing lanes share four columns of a row, so that each has one round of loads to wait for."""
        ptx.admit_next()
        sequence, thread = cuda.blockIdx.x, cuda.blockIdx.y * COMBINE_THREADS + cuda.threadIdx.x
        cache = Cache(table, lengths, int32(0), page_size, reach, block_n)
        first, last = page_walk.shares_of(cache, sequence, len(parts) - len(lengths), thread & 31)
        # Threads past the end repeat the last ones' work, as the shuffles need whole warps.
        quad, lanes = min(thread >> sharing, out.shape[2] * quads - 1), int32(1 << sharing)
        share, column = int32(first + (thread & (lanes - 1))), 4 * (quad & (quads - 1))
        row, stride = address(parts[sequence + share, divide(quad, quads)]), lanes * parts.strides[0]
        destination = address(out[sequence]) + 8 * quad
        numerators, statistics = cuda.local.array(4, float32), cuda.local.array(2, float32)
        more, more_statistics = cuda.local.array((loads, 4), float32), cuda.local.array((loads, 2), float32)
        combine.begin(numerators, statistics)

        if first == last:  # its one block writes the result
            if cuda.blockIdx.x == 0:
                ptx.await_inputs()  # a grid that never waited could end first, and release the next kernel
            return
        ptx.await_inputs()
        while share <= last:
            for i in range(loads):
                more[i, 0] = more[i, 1] = more[i, 2] = more[i, 3] = more_statistics[i, 1] = 0
                more_statistics[i, 0] = -math.inf
                if share <= last:
                    ptx.load_floats(more[i], row + 4 * column)
                    ptx.load_float_pair(more_statistics[i], row + 4 * head_dim)
                share, row = int32(share + lanes), row + stride
            absorb_all(numerators, statistics, more, more_statistics)
        bit = int32(1)
        while bit < lanes:
            for i in range(4):
                more[0, i] = ptx.swap_lanes(numerators[i], bit)
            for i in range(2):
                more_statistics[0, i] = ptx.swap_lanes(statistics[i], bit)
            combine.absorb(numerators, statistics, more[0], more_statistics[0])
            bit = int32(2 * bit)
        if thread & (lanes - 1) == 0:
            combine.store_result(destination, numerators, statistics)

    return Kernel(paged_combine, (head_dim,), COMBINE_THREADS)
