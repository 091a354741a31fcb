"""Tiles of 16-bit numbers in shared memory: filling them, multiplying them and emptying them.

A tile is a row of panels, each 64 columns (128 bytes) wide. Within a panel, a row's eight 16-byte
chunks are permuted by the row's number, so that a column of chunks touches every bank once. Hopper's
copy engine and `wgmma` know the same layout as the 128-byte swizzle.

An accumulator is an array of [16-row strips, 8-column strips, 4]. Lane l holds rows l // 4 (elements
0 and 1) and l // 4 + 8 (elements 2 and 3), at columns 2 * (l % 4) and the next.
"""

from tilecast.kernels import ptx
from tilecast.kernels.language import Registers, cuda, device, float32, int32, shared_address, uint32

PANEL_COLUMNS, PANEL_ROW_BYTES = 64, 128


@device
def shared_memory() -> int:
    """The start of the block's dynamic shared memory, aligned as the swizzle needs."""
    return shared_address(cuda.shared.array(0, uint32, alignment=1024))


@device
def chunk_at(rows: int, row: int, chunk: int) -> int:
    """Where a 16-byte chunk lies in a tile of so many rows."""
    return ((chunk >> 3) * rows + row) * PANEL_ROW_BYTES + (((chunk ^ row) & 7) << 4)


@device
def fragment_at(rows: int, strip: int, step: int, row: int, chunk: int) -> int:
    """`chunk_at(rows, 16 * strip + row, 2 * step + chunk)`, with what depends on the lane kept apart."""
    constant = ((step >> 2) * rows + 16 * strip) * PANEL_ROW_BYTES
    return constant + (chunk_at(rows, row, chunk) ^ ((step & 3) << 5))


@device
def fill(values: Registers, value: float) -> None:
    for i in range(values.shape[0]):
        for j in range(values.shape[1]):
            values[i, j] = value


@device
def clear(accumulator: Registers) -> None:
    for m in range(accumulator.shape[0]):
        fill(accumulator[m], float32(0))


@device
def copy_in(
    tile: int, rows: int, columns: int, source: int, row_bytes: int, present: int, thread: int, threads: int
) -> None:
    """Starts to copy a tile from global memory. Rows from `present` on are zeros, and are not read."""
    row, chunk, step = thread >> 3, thread & 7, threads >> 3
    row_bytes = uint32(row_bytes)
    source += uint32(row * row_bytes + 16 * chunk)
    for i in range(rows // step):
        destination = tile + chunk_at(rows, row + i * step, chunk)
        for panel in range(columns // PANEL_COLUMNS):
            offset = panel * PANEL_ROW_BYTES
            ptx.copy_async(destination + rows * offset, source + offset, row < int32(present - i * step))
        source += uint32(step * row_bytes)


@device
def multiply_keys(scores: Registers, q_tile: int, q_rows: int, k_tile: int, head_dim: int, lane: int) -> None:
    """scores = Q K', for the warp whose rows begin at `q_tile`."""
    k_rows = 8 * scores.shape[1]
    a = cuda.local.array((8, 2, 4), uint32)  # an entry for each step makes the compiler unroll them
    b = cuda.local.array(4, uint32)
    key, key_chunk = (lane & 7) + (lane >> 4 << 3), (lane >> 3) & 1
    clear(scores)
    for step in range(head_dim // 16):
        for m in range(scores.shape[0]):
            ptx.load_matrices(a[step, m], q_tile + fragment_at(q_rows, m, step, lane & 15, lane >> 4))
        for n in range(k_rows // 16):
            ptx.load_matrices(b, k_tile + fragment_at(k_rows, n, step, key, key_chunk))
            for m in range(scores.shape[0]):
                ptx.mma(scores[m, 2 * n], a[step, m], b[0], b[1])
                ptx.mma(scores[m, 2 * n + 1], a[step, m], b[2], b[3])


@device
def to_operand(a: Registers, accumulator: Registers, step: int) -> None:
    """Rounds 16 columns of one strip into a left operand. The layouts agree, so no lane needs another's."""
    for i in range(4):
        pair = accumulator[2 * step + (i >> 1)]
        a[i] = ptx.pack(pair[2 * (i & 1)], pair[2 * (i & 1) + 1])


@device
def multiply_values(output: Registers, weights: Registers, v_tile: int, lane: int) -> None:
    """output += weights V."""
    v_rows = 8 * weights.shape[1]
    a = cuda.local.array((2, 4), uint32)
    b = cuda.local.array(4, uint32)
    for step in range(v_rows // 16):
        for m in range(output.shape[0]):
            to_operand(a[m], weights[m], step)
        for n in range(output.shape[1] // 2):
            ptx.load_matrices_transposed(b, v_tile + fragment_at(v_rows, step, n, lane & 15, lane >> 4))
            for m in range(output.shape[0]):
                ptx.mma(output[m, 2 * n], a[m], b[0], b[1])
                ptx.mma(output[m, 2 * n + 1], a[m], b[2], b[3])


@device
def copy_out(
    destination: int, row_bytes: int, present: int, output: Registers, tile: int, rows: int, lane: int
) -> None:
    """Writes a warp's first `present` rows, by way of its rows of a tile so that stores are whole lines."""
    for m in range(output.shape[0]):
        for n in range(output.shape[1]):
            for half in range(2):
                at = tile + chunk_at(rows, lane >> 2, n) + (16 * m + 8 * half) * PANEL_ROW_BYTES
                pair = ptx.pack(output[m, n, 2 * half], output[m, n, 2 * half + 1])
                ptx.store_shared_word(at + 4 * (lane & 3), pair)
    cuda.syncwarp()
    words = cuda.local.array(4, uint32)
    destination += (lane >> 3) * row_bytes + 16 * (lane & 7)
    for i in range(4 * output.shape[0]):
        row = 4 * i + (lane >> 3)
        for panel in range(output.shape[1] // 8):
            ptx.load_shared_words(words, tile + chunk_at(rows, row, 8 * panel + (lane & 7)))
            ptx.store_words_if(destination + panel * PANEL_ROW_BYTES, words, row < int32(present))
        destination += 4 * row_bytes
    cuda.syncwarp()
