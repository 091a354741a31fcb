"""Decode: the keys are split among blocks, as in FlashDecoding, and again among each block's warps.

The query heads that share a KV head become the rows of one 16-row tile, so K and V are read once.
The warps meet only at the start, for the queries, and at the end, to merge their results. Under a unified
maximum, a warp that meets a score outside the safe range flags the row and goes over its keys again.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from tilecast.kernels import combine, ptx, rope, softmax, tile
from tilecast.kernels.compiler import Kernel
from tilecast.kernels.driver import Tensor, launch
from tilecast.kernels.kv_stream import Stream, streaming
from tilecast.kernels.language import (
    Flags,
    Float,
    Floats1,
    Floats3,
    Heads,
    Int,
    Registers,
    address,
    cuda,
    device,
    divide,
    float32,
    int32,
    uint32,
)
from tilecast.model.launch import ceil_div
from tilecast.model.schedules.own.tiles import Tiles

ROWS = 16  # of one tensor-core instruction


class Rows(NamedTuple):
    """A block's tile, out of one KV head's queries: all its group's heads for each token in turn."""

    q_len: int
    q_heads: int
    group: int
    batch: int
    kv_head: int
    first: int
    present: int


def run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    reach: int,
    tiles: Tiles,
    splits: int,
    unified: tuple[float, float, float] | None = None,
    new_token: tuple[Tensor, ...] | None = None,
) -> Tensor:
    """Query i sees the first `reach + i` keys.

    `unified` is the maximum and the safe range around it. With it, the result is a flag for each
    [row, split, warp] that fell back. `new_token` is the key, value, cos and sin for fused RoPE.
    """
    import torch

    batch, q_len, q_heads, head_dim = q.shape
    _, kv_len, kv_heads, _ = k.shape
    rows, group, kv_tiles = batch * q_len * q_heads, q_heads // kv_heads, ceil_div(kv_len, tiles.block_n)
    numerators = statistics = flags = None
    if splits > 1:
        numerators = q.new_empty((rows, splits, head_dim), dtype=torch.float32)
        statistics = q.new_empty((rows, splits, 2), dtype=torch.float32)
    if unified:
        flags = q.new_empty((rows, splits, tiles.warps), dtype=torch.uint8)
    launch(
        build(tiles, unified is not None, new_token is not None),
        (kv_heads * ceil_div(q_len * group, ROWS), splits, batch),
        *(q, k, v, out, numerators, statistics, group, reach, *divmod(kv_tiles, splits)),
        *(flags, *(softmax.LOG2_E * score for score in unified or (0, 0, 0))),
        *(new_token or [None] * 4),
    )
    if splits > 1:
        combine.run(out, numerators, statistics)
    return flags


@functools.cache
def build(tiles: Tiles, unified: bool, fused_rope: bool) -> Kernel:
    head_dim, block_n, warp_keys = tiles.depth, tiles.block_n, tiles.block_n // tiles.warps
    q_bytes, dim_strips = 2 * ROWS * head_dim, head_dim // 8
    ring_bytes = (tiles.smem_bytes - q_bytes) // tiles.warps
    prefetch, sweep = streaming(tiles, fused_rope)
    load_queries, merge_warps = _query_loader(tiles, fused_rope), _merger(tiles, ring_bytes)
    # Queries that must be rotated come after the first keys, and others before them.
    await_queries = ptx.AWAIT_COPIES[0 if fused_rope else tiles.stages]

    def split_kv(
        q: Heads, k: Heads, v: Heads, out: Heads, numerators: Floats3, statistics: Floats3,
        group: Int, reach: Int, tiles_per_split: Int, longer_splits: Int,
        flags: Flags, unified_maximum: Float, lowest: Float, highest: Float,
        k_new: Heads, v_new: Heads, cos: Floats1, sin: Floats1,
    ) -> None:  # fmt: skip
        lane, warp = cuda.threadIdx.x & 31, int32(ptx.uniform(cuda.threadIdx.x >> 5))
        split, batch, row_tile = cuda.blockIdx.y, cuda.blockIdx.z, divide(cuda.blockIdx.x, k.shape[2])
        kv_head, first_row = cuda.blockIdx.x - row_tile * k.shape[2], row_tile * ROWS
        present = min(ROWS, q.shape[1] * group - first_row)
        rows = Rows(q.shape[1], q.shape[2], group, batch, kv_head, first_row, present)
        start = (split * tiles_per_split + min(split, longer_splits)) * block_n
        end = min(k.shape[1], start + (tiles_per_split + (split < longer_splits)) * block_n)
        rings = tile.shared_memory() + q_bytes
        stream = Stream(
            k[batch, :, kv_head],
            v[batch, :, kv_head],
            int32(start + warp * warp_keys),
            int32(end),
            int32(rings + warp * ring_bytes),
            (k_new[batch, 0, kv_head], v_new[batch, 0, kv_head], cos, sin),
        )

        ptx.await_inputs()
        if fused_rope:
            prefetch(stream, lane)
        load_queries(q, rows, cos, sin)
        if not fused_rope:
            prefetch(stream, lane)
        await_queries()
        cuda.syncthreads()

        output = cuda.local.array((1, dim_strips, 4), float32)
        maximum, total = cuda.local.array((1, 2), float32), cuda.local.array((1, 2), float32)
        visible = (reach + _place(rows, lane >> 2)[0], reach + _place(rows, 8 + (lane >> 2))[0])
        limits, online = (unified_maximum, lowest, highest), True
        if unified:
            outside = sweep(output, maximum, total, stream, visible, lane, True, limits)
            online = _flag_rows(flags[:, split, warp], rows, outside, lane)
            if online:
                prefetch(stream, lane)
        if online:
            sweep(output, maximum, total, stream, visible, lane, False, limits)
        merge_warps(out, numerators, statistics, rows, output[0], maximum[0], total[0], rings, stream.ring)

    return Kernel(split_kv, (tiles, unified, fused_rope), tiles.threads, tiles.smem_bytes)


@device
def _place(rows: Rows, row: int) -> tuple[int, int, int]:
    """The token and query head in a row of the block's tile, and its number among the output's rows."""
    token = divide(rows.first + row, rows.group)
    head = int32((rows.kv_head - token) * rows.group + rows.first + row)
    return token, head, (rows.batch * rows.q_len + token) * rows.q_heads + head


@device
def _flag_rows(flags: Flags, rows: Rows, outside: int, lane: int) -> bool:
    """Records which rows left the safe range in this warp, and says whether any did."""
    any_flagged = False
    for half in range(2):
        row, flagged = 8 * half + (lane >> 2), softmax.row_sum(float32((outside >> half) & 1)) > 0
        if row < rows.present:
            flags[_place(rows, row)[2]] = flagged
            any_flagged |= flagged
    return bool(cuda.any_sync(softmax.WHOLE_WARP, any_flagged))


def _query_loader(tiles: Tiles, fused_rope: bool) -> Callable[..., None]:
    head_dim, threads, chunks = tiles.depth, tiles.threads, tiles.depth // 8

    @device
    def load_queries(q: Heads, rows: Rows, cos: Floats1, sin: Floats1) -> None:
        for i in range(cuda.threadIdx.x, ROWS * chunks, threads):
            row, chunk = divide(i, chunks), i & (chunks - 1)
            token, head, _ = _place(rows, row)
            query, destination = (
                q[rows.batch, token, head],
                tile.shared_memory() + tile.chunk_at(ROWS, row, chunk),
            )
            if fused_rope and row < rows.present:
                words = cuda.local.array(4, uint32)
                rope.rotate(words, query, cos, sin, chunk, head_dim)
                ptx.store_shared_words(destination, words)
            else:
                ptx.copy_async(destination, address(query) + 16 * chunk, row < rows.present)
        ptx.commit_copies()

    return load_queries


def _merger(tiles: Tiles, ring_bytes: int) -> Callable[..., None]:
    head_dim, warps, threads, quads = tiles.depth, tiles.warps, tiles.threads, tiles.depth // 4
    row_bytes = 4 * (head_dim + 8)  # numerators, statistics, and padding against bank conflicts

    @device
    def merge_warps(
        out: Heads, all_numerators: Floats3, all_statistics: Floats3, rows: Rows,
        output: Registers, maximum: Registers, total: Registers, rings: int, ring: int,
    ) -> None:  # fmt: skip
        """Each warp leaves its partial result in its own ring, and the whole block merges them."""
        lane, split = cuda.threadIdx.x & 31, cuda.blockIdx.y
        for half in range(2):
            row, row_total = 8 * half + (lane >> 2), softmax.row_sum(total[half])
            if row < rows.present:
                for n in range(len(output)):
                    at = ring + row * row_bytes + 32 * n + 8 * (lane & 3)
                    ptx.store_shared_float_pair(at, output[n, 2 * half], output[n, 2 * half + 1])
                ptx.store_shared_float_pair(ring + row * row_bytes + 4 * head_dim, maximum[half], row_total)
        cuda.syncthreads()

        numerators, statistics = cuda.local.array(4, float32), cuda.local.array(2, float32)
        more, more_statistics = cuda.local.array(4, float32), cuda.local.array(2, float32)
        for i in range(cuda.threadIdx.x, rows.present * quads, threads):
            row, column = divide(i, quads), 4 * (i & (quads - 1))
            combine.begin(numerators, statistics)
            for warp in range(warps):
                at = rings + warp * ring_bytes + row * row_bytes
                ptx.load_shared_floats(more, at + 4 * column)
                ptx.load_shared_float_pair(more_statistics, at + 4 * head_dim)
                combine.absorb(numerators, statistics, more, more_statistics)
            index = _place(rows, row)[2]
            if cuda.gridDim.y == 1:
                combine.store_result(address(out) + 2 * (index * head_dim + column), numerators, statistics)
            else:
                ptx.store_floats(address(all_numerators[index, split]) + 4 * column, numerators)
                if column == 0:
                    ptx.store_float_pair(address(all_statistics[index, split]), statistics)

    return merge_warps
