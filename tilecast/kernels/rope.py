"""Rotate a new token's query and key, and append its key and value to the cache.

The decode kernel can do this on its way. The kernel here does the same work in a launch of its own.
"""

import functools
from typing import Any

from tilecast.kernels import ptx
from tilecast.kernels.compiler import Kernel
from tilecast.kernels.driver import Tensor, launch
from tilecast.kernels.language import (
    Floats1,
    Heads,
    Registers,
    address,
    cuda,
    device,
    divide,
    float32,
    uint32,
)
from tilecast.model.launch import ceil_div

THREADS = 128


@device
def rotate(words: Registers, head: Any, cos: Floats1, sin: Floats1, chunk: int, head_dim: int) -> None:
    """One rotated 16-byte chunk of a head. Its partner lies half a head away."""
    half = head_dim // 16
    partner, turn = cuda.local.array(4, uint32), cuda.local.array((4, 4), float32)
    ptx.load_words(words, address(head) + 16 * chunk)
    ptx.load_words(partner, address(head) + 16 * (chunk ^ half))
    for i in range(2):
        ptx.load_floats(turn[i], address(cos) + 32 * (chunk & (half - 1)) + 16 * i)
        ptx.load_floats(turn[2 + i], address(sin) + 32 * (chunk & (half - 1)) + 16 * i)
    sign = float32(-1) if chunk < half else float32(1)
    for i in range(4):
        cosines, sines, j = turn[i >> 1], turn[2 + (i >> 1)], 2 * (i & 1)
        low = ptx.low(words[i]) * cosines[j] + sign * ptx.low(partner[i]) * sines[j]
        high = ptx.high(words[i]) * cosines[j + 1] + sign * ptx.high(partner[i]) * sines[j + 1]
        words[i] = ptx.pack(low, high)


@device
def append(
    k_slot: Any, v_slot: Any, k_new: Any, v_new: Any, cos: Floats1, sin: Floats1, chunk: int, head_dim: int
) -> None:
    """Writes one chunk of one head's rotated key, and of its value."""
    key, value = cuda.local.array(4, uint32), cuda.local.array(4, uint32)
    ptx.load_words(value, address(v_new) + 16 * chunk)
    rotate(key, k_new, cos, sin, chunk, head_dim)
    ptx.store_words(address(k_slot) + 16 * chunk, key)
    ptx.store_words(address(v_slot) + 16 * chunk, value)


def run(q: Tensor, k: Tensor, v: Tensor, new_token: tuple[Tensor, ...]) -> Tensor:
    """Appends to the caches and returns the rotated queries. `new_token` is its key, value, cos and sin."""
    batch, _, q_heads, head_dim = q.shape
    rotated = q.new_empty(q.shape)
    chunks = (q_heads + k.shape[2]) * head_dim // 8
    launch(build(head_dim), (ceil_div(chunks, THREADS), batch), q, k, v, rotated, *new_token)
    return rotated


@functools.cache
def build(head_dim: int) -> Kernel:
    chunks = head_dim // 8

    def rope_append(
        q: Heads, k: Heads, v: Heads, rotated: Heads, k_new: Heads, v_new: Heads, cos: Floats1, sin: Floats1
    ) -> None:
        thread, batch, last = cuda.blockIdx.x * THREADS + cuda.threadIdx.x, cuda.blockIdx.y, k.shape[1] - 1
        head, chunk = divide(thread, chunks), thread & (chunks - 1)
        kv_head = head - q.shape[2]
        ptx.await_inputs()
        if kv_head < 0:
            words = cuda.local.array(4, uint32)
            rotate(words, q[batch, 0, head], cos, sin, chunk, head_dim)
            ptx.store_words(address(rotated[batch, 0, head]) + 16 * chunk, words)
        elif kv_head < k.shape[2]:
            slot, new = (batch, last, kv_head), (batch, 0, kv_head)
            append(k[slot], v[slot], k_new[new], v_new[new], cos, sin, chunk, head_dim)

    return Kernel(rope_append, (head_dim,), THREADS)
