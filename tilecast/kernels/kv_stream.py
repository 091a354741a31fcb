"""One warp of the decode kernel: it streams its own keys through its own ring of buffers.

With a unified maximum, as in FlashDecoding++, every weight is exp(score - one constant), so nothing is
rescaled on the way. That is safe only while the scores stay near the constant, which a sweep reports.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tilecast.kernels import ptx, rope, softmax, tile
from tilecast.kernels.language import Registers, address, cuda, device, float32, int32
from tilecast.model.schedules.own.tiles import Tiles


class Stream(NamedTuple):
    """One warp's share of one KV head: a few keys out of every tile from `start` to `end`."""

    keys: Any  # [length, head_dim]
    values: Any
    start: int
    end: int
    ring: int  # its buffers in shared memory
    new_token: Any  # the key, value, cos and sin that fused RoPE appends


def streaming(tiles: Tiles, fused_rope: bool) -> tuple[Callable[..., None], Callable[..., int]]:
    """The device functions that start a stream, and that attend to it."""
    rows = tiles.block_m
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
            tile.multiply_keys(scores, tile.shared_memory(), rows, k_tile, head_dim, lane)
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
