"""Rung 2: one launch and no score in HBM, by way of tiles and the online softmax. Still on CUDA cores.

A thread owns one query, and keeps its output in registers. The block shares each tile of K and V.
"""

import functools
import math

from tilecast.kernels import ptx
from tilecast.kernels.compiler import Kernel
from tilecast.kernels.driver import Tensor, launch
from tilecast.kernels.language import Heads, Int, cuda, float32
from tilecast.model.launch import ceil_div
from tilecast.model.schedules.own.tiles import Tiles


def run(q: Tensor, k: Tensor, v: Tensor, out: Tensor, reach: int, tiles: Tiles) -> None:
    """Query i sees the first `reach + i` keys."""
    batch, q_len, q_heads, _ = q.shape
    launch(build(tiles), (ceil_div(q_len, tiles.block_m), q_heads, batch), q, k, v, out, reach)


@functools.cache
def build(tiles: Tiles) -> Kernel:
    head_dim, block_m, block_n = tiles.depth, tiles.block_m, tiles.block_n
    scale = 1 / math.sqrt(head_dim)

    def tiled(q: Heads, k: Heads, v: Heads, out: Heads, reach: Int) -> None:
        thread, head, batch = cuda.threadIdx.x, cuda.blockIdx.y, cuda.blockIdx.z
        kv_head, kv_len = head * k.shape[2] // q.shape[2], k.shape[1]
        first_row = cuda.blockIdx.x * block_m
        row = min(first_row + thread, q.shape[1] - 1)  # spare threads repeat the last row
        q_tile = cuda.shared.array((head_dim, block_m), q.dtype)
        k_tile = cuda.shared.array((head_dim, block_n), float32)
        v_tile = cuda.shared.array((block_n, head_dim), float32)
        weights = cuda.shared.array((block_n, block_m), float32)
        scores, output = cuda.local.array(block_n, float32), cuda.local.array(head_dim, float32)
        maximum, total = float32(-1e30), float32(0)

        ptx.await_inputs()
        for i in range(head_dim):
            q_tile[i, thread] = q[batch, row, head, i]
            output[i] = 0
        for first_key in range(0, min(kv_len, reach + first_row + block_m - 1), block_n):
            cuda.syncthreads()
            for j in range(block_n):
                key = min(first_key + j, kv_len - 1)
                for part in range(head_dim // block_m):
                    i = part * block_m + thread
                    k_tile[i, j] = ptx.widen(k[batch, key, kv_head, i])
                    v_tile[j, i] = ptx.widen(v[batch, key, kv_head, i])
                scores[j] = 0
            cuda.syncthreads()

            for i in range(head_dim):
                for j in range(block_n):
                    scores[j] += ptx.widen(q_tile[i, thread]) * k_tile[i, j]
            earlier, visible = maximum, min(kv_len, reach + row) - first_key
            for j in range(block_n):
                scores[j] = scores[j] * float32(scale) if j < visible else float32(-math.inf)
                maximum = max(maximum, scores[j])

            # What was summed under the earlier maximum shrinks to match the new one.
            factor = float32(math.exp(earlier - maximum))
            total *= factor
            for i in range(head_dim):
                output[i] *= factor
            for j in range(block_n):
                weights[j, thread] = math.exp(scores[j] - maximum)
            for j in range(block_n):
                total += weights[j, thread]
                for i in range(head_dim):
                    output[i] += weights[j, thread] * v_tile[j, i]

        share = float32(1) / max(total, float32(1))
        for i in range(head_dim):
            out[batch, row, head, i] = ptx.narrow(output[i] * share)

    return Kernel(tiled, (tiles,), tiles.threads)
