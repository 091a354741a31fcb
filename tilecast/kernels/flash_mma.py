"""Rung 3: the tiled kernel's products moved to the tensor cores, as in FlashAttention-2.

A block keeps one tile of queries and walks the keys from last to first. V arrives while Q K' is
computed, and the next K during the softmax and the second product. Scores never leave the registers.
"""

import functools

from tilecast.kernels import ptx, softmax, tile
from tilecast.kernels.compiler import Kernel
from tilecast.kernels.driver import Tensor, launch
from tilecast.kernels.language import Heads, Int, address, cuda, divide, float32, int32
from tilecast.model.launch import ceil_div
from tilecast.model.schedules.own.tiles import REGS_PER_SM, Tiles


def run(q: Tensor, k: Tensor, v: Tensor, out: Tensor, reach: int, tiles: Tiles) -> None:
    """Query i sees the first `reach + i` keys."""
    batch, q_len, q_heads, _ = q.shape
    launch(build(tiles), (ceil_div(q_len, tiles.block_m), q_heads, batch), q, k, v, out, reach)


@functools.cache
def build(tiles: Tiles) -> Kernel:
    head_dim, block_m, block_n, threads = tiles.depth, tiles.block_m, tiles.block_n, tiles.threads
    warp_rows = block_m // tiles.warps
    strips, key_strips, dim_strips = warp_rows // 16, block_n // 8, head_dim // 8
    scale = softmax.score_scale(head_dim)
    await_copies = ptx.AWAIT_COPIES[0]

    def flash_mma(q: Heads, k: Heads, v: Heads, out: Heads, reach: Int) -> None:
        thread, head, batch = cuda.threadIdx.x, cuda.blockIdx.y, cuda.blockIdx.z
        lane, warp_row = thread & 31, int32(ptx.uniform(thread >> 5) * warp_rows)
        kv_head = divide(head * k.shape[2], q.shape[2])
        q_len, kv_len = int32(q.shape[1]), int32(k.shape[1])
        # Under a mask the last queries have the most to do, so they start first.
        first_row = int32((cuda.gridDim.x - 1 - cuda.blockIdx.x) * block_m)
        seen = max(1, min(kv_len, reach + first_row + block_m - 1))
        key = int32((seen - 1) & -block_n)

        q_tile = tile.shared_memory()
        k_tile = q_tile + 2 * block_m * head_dim
        v_tile = k_tile + 2 * block_n * head_dim
        warp_tile = q_tile + warp_row * tile.PANEL_ROW_BYTES
        queries = address(q[batch, first_row, head])
        keys, values = address(k[batch, key, kv_head]), address(v[batch, key, kv_head])

        scores = cuda.local.array((strips, key_strips, 4), float32)
        output = cuda.local.array((strips, dim_strips, 4), float32)
        maximum = cuda.local.array((strips, 2), float32)
        total = cuda.local.array((strips, 2), float32)
        factor = cuda.local.array((strips, 2), float32)
        softmax.begin(output, maximum, total)

        ptx.await_inputs()
        tile.copy_in(q_tile, block_m, head_dim, queries, q.strides[1], q_len - first_row, thread, threads)
        tile.copy_in(k_tile, block_n, head_dim, keys, k.strides[1], kv_len - key, thread, threads)
        ptx.commit_copies()
        while key >= 0:
            await_copies()
            cuda.syncthreads()
            tile.copy_in(v_tile, block_n, head_dim, values, v.strides[1], kv_len - key, thread, threads)
            ptx.commit_copies()
            tile.multiply_keys(scores, warp_tile, block_m, k_tile, head_dim, lane)
            if key + block_n > min(kv_len, reach + first_row):
                softmax.mask_rows(scores, reach + first_row + warp_row - key, kv_len - key, lane)

            await_copies()
            cuda.syncthreads()
            key = int32(key - block_n)
            keys -= block_n * k.strides[1]
            values -= block_n * v.strides[1]
            if key >= 0:
                tile.copy_in(k_tile, block_n, head_dim, keys, k.strides[1], block_n, thread, threads)
                ptx.commit_copies()
            softmax.advance(scores, maximum, total, factor, scale)
            softmax.rescale(output, factor)
            tile.multiply_values(output, scores, v_tile, lane)

        softmax.finish(output, total)
        row = first_row + warp_row
        tile.copy_out(
            address(out[batch, row, head]), out.strides[1], q_len - row, output, warp_tile, block_m, lane
        )

    return Kernel(flash_mma, (tiles,), threads, tiles.smem_bytes, REGS_PER_SM // (threads * tiles.regs))
