"""Decode: the keys are split among blocks, as in FlashDecoding, and again among each block's warps.

The query heads that share a KV head become the rows of one 16-row tile, so K and V are read once.
Each warp streams its own keys through its own ring of buffers and meets the others only at the end.

With a unified maximum, as in FlashDecoding++, every weight is exp(score - one constant), so nothing
is rescaled on the way. A warp that meets a score outside the safe range goes over its keys again with
the online softmax, and flags the row.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tilecast.kernels import combine, ptx, rope, softmax, tile
from tilecast.kernels.compiler import Kernel
from tilecast.kernels.driver import Tensor, launch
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


class Stream(NamedTuple):
    """One warp's share of one KV head: a few keys out of every tile from `start` to `end`."""

    keys: Any  # [length, head_dim]
    values: Any
    start: int
    end: int
    ring: int  # its buffers in shared memory
    new_token: Any  # the key, value, cos and sin that fused RoPE appends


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
    splits = min(splits, kv_tiles)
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
    head_dim, block_n, warps, stages = tiles.depth, tiles.block_n, tiles.warps, tiles.stages
    threads, warp_keys = tiles.threads, block_n // warps
    chunks, quads = head_dim // 8, head_dim // 4
    q_bytes, ring_bytes = 2 * ROWS * head_dim, stages * 4 * warp_keys * head_dim
    partial_row_bytes = 4 * (head_dim + 8)  # numerators, statistics, and padding against bank conflicts
    # Queries that must be rotated come after the first keys, and others before them.
    await_queries = ptx.AWAIT_COPIES[0 if fused_rope else stages]
    prefetch, sweep = _streaming(tiles, fused_rope)

    def split_kv(
        q: Heads, k: Heads, v: Heads, out: Heads, all_numerators: Floats3, all_statistics: Floats3,
        group: Int, reach: Int, tiles_per_split: Int, longer_splits: Int,
        flags: Flags, unified_maximum: Float, lowest: Float, highest: Float,
        k_new: Heads, v_new: Heads, cos: Floats1, sin: Floats1,
    ) -> None:  # fmt: skip
        thread, split, batch = cuda.threadIdx.x, cuda.blockIdx.y, cuda.blockIdx.z
        lane, warp = thread & 31, int32(ptx.uniform(thread >> 5))
        row_tile = divide(cuda.blockIdx.x, k.shape[2])
        kv_head, first_row = cuda.blockIdx.x - row_tile * k.shape[2], row_tile * ROWS
        rows = min(ROWS, q.shape[1] * group - first_row)
        layout = (out.shape[1], out.shape[2], batch, kv_head, group, first_row)
        start = (split * tiles_per_split + min(split, longer_splits)) * block_n
        end = min(k.shape[1], start + (tiles_per_split + (split < longer_splits)) * block_n)
        q_tile = tile.shared_memory()
        stream = Stream(
            k[batch, :, kv_head],
            v[batch, :, kv_head],
            int32(start + warp * warp_keys),
            int32(end),
            int32(q_tile + q_bytes + warp * ring_bytes),
            (k_new[batch, 0, kv_head], v_new[batch, 0, kv_head], cos, sin),
        )

        ptx.await_inputs()
        if fused_rope:
            prefetch(stream, lane)
        for i in range(thread, ROWS * chunks, threads):
            row, chunk = divide(i, chunks), i & (chunks - 1)
            token, head, _ = _place(layout, row)
            destination = q_tile + tile.chunk_at(ROWS, row, chunk)
            if fused_rope and row < rows:
                words = cuda.local.array(4, uint32)
                rope.rotate(words, q[batch, token, head], cos, sin, chunk, head_dim)
                ptx.store_shared_words(destination, words)
            else:
                ptx.copy_async(destination, address(q[batch, token, head]) + 16 * chunk, row < rows)
        ptx.commit_copies()
        if not fused_rope:
            prefetch(stream, lane)
        await_queries()
        cuda.syncthreads()

        output = cuda.local.array((1, chunks, 4), float32)
        maximum, total = cuda.local.array((1, 2), float32), cuda.local.array((1, 2), float32)
        visible = (reach + _place(layout, lane >> 2)[0], reach + _place(layout, 8 + (lane >> 2))[0])
        online = True
        if unified:
            outside = sweep(
                output, maximum, total, stream, visible, lane, True, (unified_maximum, lowest, highest)
            )
            online = False
            for half in range(2):
                row = 8 * half + (lane >> 2)
                flagged = softmax.row_sum(float32((outside >> half) & 1)) > 0 and row < rows
                if row < rows:
                    flags[_place(layout, row)[2], split, warp] = flagged
                online |= flagged
            online = cuda.any_sync(0xFFFFFFFF, online)
            if online:
                prefetch(stream, lane)
        if online:
            sweep(output, maximum, total, stream, visible, lane, False, (unified_maximum, lowest, highest))

        # Each warp leaves its partial result in its own ring, and the whole block merges them.
        for half in range(2):
            row, row_total = 8 * half + (lane >> 2), softmax.row_sum(total[0, half])
            if row < rows:
                at = stream.ring + row * partial_row_bytes
                for n in range(chunks):
                    pair = output[0, n]
                    ptx.store_shared_float_pair(
                        at + 32 * n + 8 * (lane & 3), pair[2 * half], pair[2 * half + 1]
                    )
                ptx.store_shared_float_pair(at + 4 * head_dim, maximum[0, half], row_total)
        cuda.syncthreads()
        numerators, statistics = cuda.local.array(4, float32), cuda.local.array(2, float32)
        more, more_statistics = cuda.local.array(4, float32), cuda.local.array(2, float32)
        for i in range(thread, rows * quads, threads):
            row, column = divide(i, quads), 4 * (i & (quads - 1))
            combine.begin(numerators, statistics)
            for other in range(warps):
                at = q_tile + q_bytes + other * ring_bytes + row * partial_row_bytes
                ptx.load_shared_floats(more, at + 4 * column)
                ptx.load_shared_float_pair(more_statistics, at + 4 * head_dim)
                combine.absorb(numerators, statistics, more, more_statistics)
            index = _place(layout, row)[2]
            if cuda.gridDim.y == 1:
                combine.store_result(address(out) + 2 * (index * head_dim + column), numerators, statistics)
            else:
                ptx.store_floats(address(all_numerators[index, split]) + 4 * column, numerators)
                if column == 0:
                    ptx.store_float_pair(address(all_statistics[index, split]), statistics)

    return Kernel(split_kv, (tiles, unified, fused_rope), threads, tiles.smem_bytes)


@device
def _place(layout: tuple[int, ...], row: int) -> tuple[int, int, int]:
    """The token and query head in a row of the block's tile, and its number among the output's rows."""
    q_len, q_heads, batch, kv_head, group, first_row = layout
    token = divide(first_row + row, group)
    head = int32((kv_head - token) * group + first_row + row)
    return token, head, (batch * q_len + token) * q_heads + head


def _streaming(tiles: Tiles, fused_rope: bool) -> tuple[Callable[..., None], Callable[..., int]]:
    head_dim, block_n, stages = tiles.depth, tiles.block_n, tiles.stages
    warp_keys = block_n // tiles.warps
    key_strips, tile_bytes = warp_keys // 8, 2 * warp_keys * head_dim
    scale = softmax.score_scale(head_dim)
    await_oldest = ptx.AWAIT_COPIES[stages - 1]

    @device
    def fetch(stream: Stream, key: int, stage: int, lane: int) -> None:
        keys, values, present = stream.keys, stream.values, int32(stream.end - key)
        if present > 0:
            if fused_rope and key + warp_keys >= keys.shape[0]:
                k_new, v_new, cos, sin = stream.new_token
                if lane < head_dim // 8:
                    rope.append(keys[-1], values[-1], k_new, v_new, cos, sin, lane, head_dim)
                cuda.syncwarp()
            k_tile = stream.ring + 2 * stage * tile_bytes
            v_tile = k_tile + tile_bytes
            tile.copy_in(k_tile, warp_keys, head_dim, address(keys[key]), keys.strides[0], present, lane, 32)
            tile.copy_in(
                v_tile, warp_keys, head_dim, address(values[key]), values.strides[0], present, lane, 32
            )
        ptx.commit_copies()

    @device
    def prefetch(stream: Stream, lane: int) -> None:
        for stage in range(stages):
            fetch(stream, stream.start + stage * block_n, stage, lane)

    @device
    def sweep(
        output: Registers, maximum: Registers, total: Registers, stream: Stream,
        visible: tuple[int, int], lane: int, unified: bool, limits: tuple[float, float, float],
    ) -> int:  # fmt: skip
        """Attends to a prefetched stream. Returns a bit for each of the lane's rows that left the limits."""
        scores, factor = cuda.local.array((1, key_strips, 4), float32), cuda.local.array((1, 2), float32)
        softmax.begin(output, maximum, total)
        if unified:
            tile.fill(maximum, limits[0])
        key, stage, outside = stream.start, int32(0), 0
        while key < stream.end:
            k_tile = stream.ring + 2 * stage * tile_bytes
            await_oldest()
            cuda.syncwarp()
            tile.multiply_keys(scores, tile.shared_memory(), ROWS, k_tile, head_dim, lane)
            for half in range(2):
                softmax.mask(scores[0], half, min(int32(visible[half]), stream.end) - key, lane)
            if unified:
                outside |= _unified_weights(scores[0], total[0], scale, limits)
            else:
                softmax.advance(scores, maximum, total, factor, scale)
                softmax.rescale(output, factor)
            tile.multiply_values(output, scores, k_tile + tile_bytes, lane)
            cuda.syncwarp()
            fetch(stream, key + stages * block_n, stage, lane)
            key, stage = int32(key + block_n), int32(0 if stage == stages - 1 else stage + 1)
        return outside

    return prefetch, sweep


@device
def _unified_weights(scores: Registers, total: Registers, scale: float, limits: tuple[float, ...]) -> int:
    """Turns scores into weights under a fixed maximum. Returns a bit for each row that left the limits."""
    maximum, lowest, highest = limits
    outside = 0
    for n in range(scores.shape[0]):
        for i in range(4):
            exponent = scores[n, i] * float32(scale) - maximum
            unsafe = (exponent >= highest) | ((exponent <= lowest) & (exponent != float32(-math.inf)))
            outside |= unsafe << (i >> 1)
            # No weight is exactly 1 here, so the total must count each as the product will round it.
            scores[n, i] = ptx.widen(ptx.narrow(ptx.exp2(exponent)))
            total[i >> 1] += scores[n, i]
    return outside
