"""Merge partial attention results, each over some of the keys, into the whole.

A partial result is its numerators, and the maximum and total of its softmax. Warps merge theirs
inside the decode kernel, and this module's kernel merges the splits'.
"""

import functools
import math

from tilecast.kernels import ptx, softmax
from tilecast.kernels.compiler import Kernel
from tilecast.kernels.driver import Tensor, launch
from tilecast.kernels.language import Floats3, Heads, Int, Registers, address, cuda, device, divide, float32
from tilecast.model.schedules.own.tiles import CombineTiles


@device
def begin(numerators: Registers, statistics: Registers) -> None:
    for i in range(4):
        numerators[i] = 0
    statistics[0], statistics[1] = softmax.NO_MAXIMUM, 0


@device
def absorb(numerators: Registers, statistics: Registers, more: Registers, more_statistics: Registers) -> None:
    """Adds four columns of another partial result, having brought both to the larger maximum."""
    maximum = max(statistics[0], more_statistics[0])
    ours, theirs = ptx.exp2(statistics[0] - maximum), ptx.exp2(more_statistics[0] - maximum)
    for i in range(4):
        numerators[i] = numerators[i] * ours + more[i] * theirs
    statistics[0], statistics[1] = maximum, statistics[1] * ours + more_statistics[1] * theirs


@device
def store_result(destination: int, numerators: Registers, statistics: Registers) -> None:
    share = softmax.share_of(statistics[1])
    first = ptx.pack(numerators[0] * share, numerators[1] * share)
    ptx.store_word_pair(destination, first, ptx.pack(numerators[2] * share, numerators[3] * share))


def run(out: Tensor, numerators: Tensor, statistics: Tensor) -> None:
    """`numerators` is [rows, splits, head_dim] and `statistics` is [rows, splits, 2]."""
    rows, splits, head_dim = numerators.shape
    tiles = CombineTiles(head_dim)
    sharing = tiles.lanes_sharing(splits).bit_length() - 1
    launch(build(tiles), (tiles.blocks(rows, splits),), out, numerators, statistics, sharing)


@functools.cache
def build(tiles: CombineTiles) -> Kernel:
    quads, threads, loads = tiles.head_dim // 4, tiles.threads, tiles.loads

    def combine(out: Heads, all_numerators: Floats3, all_statistics: Floats3, sharing: Int) -> None:
        """2**sharing lanes share four columns of a row, so that each has one round of loads to wait for."""
        rows, splits, _ = all_numerators.shape
        thread, lanes = cuda.blockIdx.x * threads + cuda.threadIdx.x, 1 << sharing
        # Threads past the end repeat the last ones' work, as the shuffles need whole warps.
        quad = min(thread >> sharing, rows * quads - 1)
        row, column = divide(quad, quads), 4 * (quad & (quads - 1))
        numerators, statistics = cuda.local.array(4, float32), cuda.local.array(2, float32)
        more, more_statistics = cuda.local.array((loads, 4), float32), cuda.local.array((loads, 2), float32)
        begin(numerators, statistics)

        ptx.await_inputs()
        first = thread & (lanes - 1)
        while first < splits:
            for i in range(loads):
                split = min(first + i * lanes, splits - 1)
                ptx.load_floats(more[i], address(all_numerators[row, split]) + 4 * column)
                ptx.load_float_pair(more_statistics[i], address(all_statistics[row, split]))
            for i in range(loads):
                if first + i * lanes >= splits:
                    more_statistics[i, 0] = -math.inf
                absorb(numerators, statistics, more[i], more_statistics[i])
            first += loads * lanes
        for bit in range(sharing):
            for i in range(4):
                more[0, i] = ptx.swap_lanes(numerators[i], 1 << bit)
            for i in range(2):
                more_statistics[0, i] = ptx.swap_lanes(statistics[i], 1 << bit)
            absorb(numerators, statistics, more[0], more_statistics[0])
        if thread & (lanes - 1) == 0:
            store_result(address(out) + 8 * quad, numerators, statistics)

    return Kernel(combine, (tiles,), threads)
