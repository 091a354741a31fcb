"""A decoder's small kernels: the embedding, add and norm, RoPE with the cache write, and SwiGLU.

A thread has eight numbers at a time. Each kernel lets the next start at once, so that a GEMM can load its
weight meanwhile, and reads what no neighbouring kernel writes before it waits for its own inputs.
"""

import functools

from tilecast.kernels import ptx, softmax
from tilecast.kernels.compiler import Kernel
from tilecast.kernels.driver import Tensor, launch
from tilecast.kernels.language import (
    Float,
    Floats3,
    Heads,
    Ints1,
    Ints2,
    Matrix,
    Registers,
    Tokens,
    address,
    cuda,
    device,
    divide,
    float32,
    uint32,
)
from tilecast.model.launch import ceil_div
from tilecast.model.schedules.own.layer_ops import NORM_THREADS, THREADS, norm_loads

LOG2_E = softmax.LOG2_E


def embed(table: Tensor, tokens: Tensor, lengths: Tensor) -> Tensor:
    """The rows for int64 `tokens` of [batch, length], which it adds to each sequence's length."""
    out = table.new_empty((tokens.numel(), table.shape[1]))
    launch(EMBED, _grid(out), table, out, tokens, lengths)
    return out


def add_norm(
    residual: Tensor, x: Tensor | None, gain: Tensor | None, eps: float, overlap: bool = True
) -> Tensor:
    """Adds any `x` to `residual` in place. With a `gain` of [1, width], returns the sum's RMSNorm."""
    out = None if gain is None else residual.new_empty(residual.shape)
    kernel = build_add_norm(norm_loads(residual.shape[1]))
    launch(kernel, (len(residual),), residual, x, gain, out, eps, overlap=overlap)
    return out


def rope_and_cache(
    qkv: Tensor, bias: Tensor | None, gains: Tensor | None, turns: Tensor, eps: float, *cache: Tensor
) -> None:
    """Finishes the newest tokens' [batch, length, heads, head_dim] in place, and caches keys and values.

    `bias` is [heads, head_dim], `gains` is the queries' and the keys' norm, and `turns` is each position's
    cosines and sines. `cache` is the keys' and values' pages, the page table and the lengths.
    """
    grid = _grid(qkv.flatten(2).flatten(0, 1))
    launch(build_rope(qkv.shape[3]), grid, qkv, bias, gains, turns, eps, *cache)


def swiglu(gate_and_up: Tensor) -> Tensor:
    out = gate_and_up.new_empty((len(gate_and_up), gate_and_up.shape[1] // 2))
    launch(SWIGLU, _grid(out), gate_and_up, out)
    return out


def _grid(rows: Tensor) -> tuple[int, int]:
    return len(rows), ceil_div(rows.shape[1], 8 * THREADS)


@device
def _unpack(numbers: Registers, words: Registers) -> None:
    for i in range(4):
        numbers[2 * i], numbers[2 * i + 1] = ptx.low(words[i]), ptx.high(words[i])


@device
def _load(numbers: Registers, source: int) -> None:
    words = cuda.local.array(4, uint32)
    ptx.load_words(words, source)
    _unpack(numbers, words)


@device
def _store(destination: int, numbers: Registers) -> None:
    words = cuda.local.array(4, uint32)
    for i in range(4):
        words[i] = ptx.pack(numbers[2 * i], numbers[2 * i + 1])
    ptx.store_words(destination, words)


@device
def _lane_sum(part: float, bits: int) -> float:
    """Over each 2**bits neighbouring lanes."""
    for bit in range(bits):
        part += ptx.swap_lanes(part, 1 << bit)
    return part


def embedding(table: Matrix, out: Matrix, tokens: Tokens, lengths: Ints1) -> None:
    row, chunk, length = cuda.blockIdx.x, cuda.blockIdx.y * THREADS + cuda.threadIdx.x, tokens.shape[1]
    sequence, words = divide(row, length), cuda.local.array(4, uint32)
    ptx.await_inputs()
    token = min(uint32(tokens[sequence, row - sequence * length]), uint32(len(table) - 1))
    if 8 * chunk < out.shape[1]:
        ptx.load_words(words, address(table[token]) + 16 * chunk)
        ptx.store_words(address(out[row]) + 16 * chunk, words)
    if chunk == 0 and row == sequence * length:
        lengths[sequence] += length


def silu_times_up(gate_and_up: Matrix, out: Matrix) -> None:
    row, chunk = cuda.blockIdx.x, cuda.blockIdx.y * THREADS + cuda.threadIdx.x
    gate, up = cuda.local.array(8, float32), cuda.local.array(8, float32)
    ptx.admit_next()
    ptx.await_inputs()
    if 8 * chunk < out.shape[1]:
        _load(gate, address(gate_and_up[row]) + 16 * chunk)
        _load(up, address(gate_and_up[row]) + 16 * chunk + 2 * out.shape[1])
        for i in range(8):
            up[i] *= gate[i] * ptx.reciprocal(float32(1) + ptx.exp2(float32(-LOG2_E) * gate[i]))
        _store(address(out[row]) + 16 * chunk, up)


EMBED, SWIGLU = Kernel(embedding, (), THREADS), Kernel(silu_times_up, (), THREADS)


@functools.cache
def build_add_norm(loads: int) -> Kernel:
    warps = NORM_THREADS // 32

    def add_and_norm(residual: Matrix, x: Matrix, gain: Matrix, out: Matrix, eps: Float) -> None:
        row, thread, row_bytes = cuda.blockIdx.x, cuda.threadIdx.x, 2 * residual.shape[1]
        gains, old = cuda.local.array((loads, 4), uint32), cuda.local.array((loads, 4), uint32)
        new, sums = cuda.local.array((loads, 4), uint32), cuda.local.array((loads, 8), float32)
        other, warp_squares = cuda.local.array(8, float32), cuda.shared.array(warps, float32)
        ptx.admit_next()
        for i in range(loads):
            at = 16 * (thread + i * NORM_THREADS)
            for j in range(4):
                gains[i, j] = old[i, j] = new[i, j] = 0
            if at < row_bytes and len(gain):
                ptx.load_words(gains[i], address(gain) + at)
        ptx.await_inputs()
        for i in range(loads):
            at = 16 * (thread + i * NORM_THREADS)
            if at < row_bytes:
                ptx.load_words(old[i], address(residual[row]) + at)
                if len(x):
                    ptx.load_words(new[i], address(x[row]) + at)
        squares = float32(0)
        for i in range(loads):
            at = 16 * (thread + i * NORM_THREADS)
            _unpack(sums[i], old[i])
            _unpack(other, new[i])
            for j in range(8):
                sums[i, j] += other[j]
                squares += sums[i, j] * sums[i, j]
            if at < row_bytes and len(x):
                _store(address(residual[row]) + at, sums[i])
        if not len(gain):
            return

        squares = _lane_sum(squares, 5)
        if thread & 31 == 0:
            warp_squares[thread >> 5] = squares
        cuda.syncthreads()
        squares = float32(0)
        for warp in range(warps):
            squares += warp_squares[warp]
        scale = ptx.reciprocal_root(squares * ptx.reciprocal(float32(residual.shape[1])) + eps)
        for i in range(loads):
            at = 16 * (thread + i * NORM_THREADS)
            _unpack(other, gains[i])
            for j in range(8):
                sums[i, j] *= scale * other[j]
            if at < row_bytes:
                _store(address(out[row]) + at, sums[i])

    return Kernel(add_and_norm, (loads,), NORM_THREADS)


@functools.cache
def build_rope(head_dim: int) -> Kernel:
    chunks, half, bits = head_dim // 8, head_dim // 16, (head_dim // 8).bit_length() - 1

    def rope_and_cache(
        qkv: Heads, bias: Matrix, gains: Matrix, turns: Floats3, eps: Float,
        k: Heads, v: Heads, table: Ints2, lengths: Ints1,
    ) -> None:  # fmt: skip
        _, length, heads, _ = qkv.shape
        thread, sequence = cuda.blockIdx.y * THREADS + cuda.threadIdx.x, divide(cuda.blockIdx.x, length)
        token, chunk = cuda.blockIdx.x - sequence * length, thread & (chunks - 1)
        head = min(divide(thread, chunks), heads - 1)  # threads past the end only take part in the shuffles
        v_head = head - (heads - k.shape[2])
        k_head = v_head + k.shape[2]
        numbers, offsets, gain = (
            cuda.local.array(8, float32), cuda.local.array(8, float32), cuda.local.array(8, float32)
        )  # fmt: skip
        cos, sin = cuda.local.array((2, 4), float32), cuda.local.array((2, 4), float32)

        ptx.admit_next()
        position = lengths[sequence] - length + token
        index = divide(position, k.shape[1])
        page, slot = table[sequence, index], position - index * k.shape[1]
        for i in range(2):
            ptx.load_floats(cos[i], address(turns[position, 0]) + 32 * (chunk & (half - 1)) + 16 * i)
            ptx.load_floats(sin[i], address(turns[position, 1]) + 32 * (chunk & (half - 1)) + 16 * i)
        for i in range(8):
            offsets[i] = gain[i] = 0
        if len(bias):
            _load(offsets, address(bias[head]) + 16 * chunk)
        if len(gains):
            _load(gain, address(gains[int(k_head >= 0)]) + 16 * chunk)
        ptx.await_inputs()

        at = address(qkv[sequence, token, head]) + 16 * chunk
        _load(numbers, at)
        squares = float32(0)
        for i in range(8):
            numbers[i] += offsets[i]
            squares += numbers[i] * numbers[i]
        scale = ptx.reciprocal_root(_lane_sum(squares, bits) * float32(1 / head_dim) + eps)
        sign = float32(-1) if chunk < half else float32(1)
        for i in range(8):
            normed = numbers[i] * scale * gain[i] if len(gains) else numbers[i]
            turned = normed * cos[i >> 2, i & 3] + sign * ptx.swap_lanes(normed, half) * sin[i >> 2, i & 3]
            numbers[i] = turned if v_head < 0 else numbers[i]
        if thread < heads * chunks:
            _store(at, numbers)
            if v_head >= 0:
                _store(address(v[page, slot, v_head]) + 16 * chunk, numbers)
            elif k_head >= 0:
                _store(address(k[page, slot, k_head]) + 16 * chunk, numbers)

    return Kernel(rope_and_cache, (head_dim,), THREADS)
