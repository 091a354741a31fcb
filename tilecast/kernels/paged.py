"""Decode over a paged cache, in 16 bits or fp8, with the work balanced on the GPU.

A block takes one KV head and an equal share of the whole batch's keys, which may span several sequences.
Each warp streams 16 keys of every step through its own ring, and the ring runs on into the next sequence
while the warps merge the last one's results. A sequence that spans shares is finished by the combine.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from tilecast.kernels import combine, page_walk, paged_combine, ptx, softmax, tile
from tilecast.kernels.compiler import Kernel
from tilecast.kernels.driver import Tensor, launch
from tilecast.kernels.language import (
    Float,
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
    uint32,
)
from tilecast.kernels.page_walk import Cache
from tilecast.model.schedules.own.paged import ANSWER_BYTES, PART_EXTRA, WARP_KEYS, PagedGrid, PagedTiles
from tilecast.model.schedules.own.tiles import REGS_PER_SM

MOST_KEYS = 2**35  # so that a batch's steps can be counted in 32 bits
BF16_ONE = 0x3F80
LINE_BYTES = 128


class QueryHeads(NamedTuple):
    """A block's query heads, which share a KV head."""

    first: int
    present: int


def run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    table: Tensor,
    lengths: Tensor,
    reach: int,
    k_scale: float,
    v_scale: float,
    grid: PagedGrid,
) -> None:
    """A query sees its last `reach` keys."""
    import torch

    batch, _, q_heads, head_dim = q.shape
    # Shares and sequences both only rise, so their sum numbers the partial results.
    parts = q.new_empty((grid.shares + batch, q_heads, head_dim + PART_EXTRA), dtype=torch.float32)
    launch(
        build(grid.tiles),
        (grid.columns, grid.shares),
        *(q, k, v, out, table, lengths, parts),
        *(q_heads // k.shape[2], reach, k_scale * softmax.score_scale(head_dim), v_scale),
    )
    if grid.combine_blocks:
        paged_combine.run(out, parts, table, lengths, k.shape[1], reach, grid)


@functools.cache
def build(tiles: PagedTiles) -> Kernel:
    head_dim, block_m, block_n, stages = tiles.depth, tiles.block_m, tiles.block_n, tiles.stages
    ring_bytes, stage_bytes = tiles.ring_bytes, tiles.ring_bytes // stages
    fetch, load_queries, attend = _fetcher(tiles), _query_loader(tiles), _attender(tiles)
    merge_warps, await_oldest = _merger(tiles), ptx.AWAIT_COPIES[stages - 1]
    answers_at = tiles.smem_bytes - tiles.threads * stages * ANSWER_BYTES
    dim_steps, dim_strips = head_dim // 16, head_dim // 8

    def paged_attention(
        q: Heads, k: Heads, v: Heads, out: Heads, table: Ints2, lengths: Ints1,
        parts: Floats3, group: Int, reach: Int, score_scale: Float, v_scale: Float,
    ) -> None:  # fmt: skip
        lane, warp = cuda.threadIdx.x & 31, int32(ptx.uniform(cuda.threadIdx.x >> 5))
        row_tile = divide(cuda.blockIdx.x, k.shape[2])
        kv_head, first_row = cuda.blockIdx.x - row_tile * k.shape[2], row_tile * block_m
        heads = QueryHeads(int32(kv_head * group + first_row), int32(min(block_m, group - first_row)))
        cache = Cache(table, lengths, int32(k.shape[0]), int32(k.shape[1]), reach, int32(block_n))
        ring, own_key = tile.shared_memory() + warp * ring_bytes, warp * WARP_KEYS + (lane & 15)
        answers = tile.shared_memory() + answers_at + ANSWER_BYTES * stages * cuda.threadIdx.x
        keys, values = k[:, :, kv_head], v[:, :, kv_head]

        if warp == 0:
            _prefetch_indices(table, lengths, lane)
        ptx.await_inputs()
        ptx.admit_next()  # only now, as the combine reads the lengths without waiting
        place, steps = page_walk.find_share(cache, lane)
        if steps == 0:
            return
        queries = cuda.local.array((dim_steps, 4), uint32)
        load_queries(queries, q[place.sequence, 0], heads, lane)
        ahead, first_places = place, cuda.local.array((stages, 2), int32)
        for i in range(stages):
            first_places[i, 0], first_places[i, 1] = page_walk.locate(cache, ahead, own_key, i < steps)
            ahead = page_walk.after(cache, ahead)
        present = 0  # for each step in the ring, oldest lowest, a bit for each key that exists
        for i in range(stages):
            page, slot = first_places[i, 0], first_places[i, 1]
            present |= fetch(ring + i * stage_bytes, keys, values, cache, page, slot, lane) << WARP_KEYS * i
            page_walk.request(cache, ahead, own_key, stages + i < steps, answers + ANSWER_BYTES * i)
            ptx.commit_copies()
            ahead = page_walk.after(cache, ahead)

        output = cuda.local.array((1, dim_strips, 4), float32)
        maximum, total = cuda.local.array((1, 2), float32), cuda.local.array((1, 2), float32)
        stage = int32(0)
        while True:
            begun_here = place.key == page_walk.start_of(cache, place.sequence).key
            needed = page_walk.steps_left(cache, place)
            taken = min(needed, steps)
            softmax.begin(output, maximum, total)
            for _ in range(taken):
                buffer, answer = ring + stage * stage_bytes, answers + ANSWER_BYTES * stage
                await_oldest()
                cuda.syncwarp()
                page, slot = page_walk.collect(answer)
                attend(output, maximum, total, queries, buffer, uint32(present), score_scale, lane)
                cuda.syncwarp()
                newest = fetch(buffer, keys, values, cache, page, slot, lane)
                page_walk.request(cache, ahead, own_key, steps > 2 * stages, answer)
                ptx.commit_copies()
                present = (present >> WARP_KEYS) & ((1 << WARP_KEYS * (stages - 1)) - 1)
                present |= newest << WARP_KEYS * (stages - 1)
                ahead, steps = page_walk.after(cache, ahead), int32(steps - 1)
                stage = int32(0 if stage == stages - 1 else stage + 1)

            sequence = place.sequence
            if steps > 0:
                place = page_walk.start_of(cache, sequence + 1)
                load_queries(queries, q[place.sequence, 0], heads, lane)
            merge_warps(
                out[sequence, 0], parts[cuda.blockIdx.y + sequence], begun_here and taken == needed,
                heads, output[0], maximum[0], total[0], v_scale, warp,
            )  # fmt: skip
            if steps == 0:
                return

    return Kernel(
        paged_attention,
        (tiles,),
        tiles.threads,
        tiles.smem_bytes,
        REGS_PER_SM // (tiles.threads * tiles.regs),
    )


@device
def _prefetch_indices(table: Ints2, lengths: Ints1, lane: int) -> None:
    """Brings them into L2 together, so that the keys wait for one miss and not two. Each lane has a line."""
    line = (cuda.blockIdx.y * cuda.gridDim.x + cuda.blockIdx.x) * 32 + lane
    entries = LINE_BYTES // 4
    row_lines = divide(table.shape[1] + entries - 1, entries)
    row = divide(line, row_lines)
    if row < len(table):
        ptx.prefetch(address(table[row, entries * (line - row * row_lines) :]))
    if entries * line < len(lengths):
        ptx.prefetch(address(lengths[entries * line :]))


def _fetcher(tiles: PagedTiles) -> Callable[..., int]:
    chunks = tiles.depth * tiles.element_bytes // 16  # of a key. Its value follows it in the tile's row.
    lanes = min(chunks, 8)  # that copy one key
    rows, rounds = 32 // lanes, WARP_KEYS * lanes // 32

    @device
    def fetch(buffer: int, keys: Heads, values: Heads, cache: Cache, page: int, slot: int, lane: int) -> int:
        """Lane i knows where key i lies. Returns a bit for each key that exists. The others become zeros."""
        present = ptx.ballot(page_walk.exists(cache, page)) & 0xFFFF
        if present:
            for i in range(rounds):
                row, first = i * rows + divide(lane, lanes), lane & (lanes - 1)
                its_page, its_slot, exists = (
                    ptx.from_lane(page, row),
                    ptx.from_lane(slot, row),
                    present >> row & 1,
                )
                key = address(keys[its_page, its_slot]) + 16 * first
                value = address(values[its_page, its_slot]) + 16 * first
                for chunk in range(0, chunks, lanes):
                    at = first + chunk
                    ptx.copy_async(buffer + tile.chunk_at(WARP_KEYS, row, at), key + 16 * chunk, exists)
                    ptx.copy_async(
                        buffer + tile.chunk_at(WARP_KEYS, row, chunks + at), value + 16 * chunk, exists
                    )
        return int(present)

    return fetch


def _query_loader(tiles: PagedTiles) -> Callable[..., None]:
    # `ldmatrix` gives a lane four neighbouring columns of an fp8 key, so it takes those of the query too.
    lane_bytes, pair_bytes = (8, 4) if tiles.element_bytes == 1 else (4, 16)
    halves = tiles.block_m // 8

    @device
    def load_queries(queries: Registers, q: Heads, heads: QueryHeads, lane: int) -> None:
        """As the left operand of each 16 columns. Rows past the last head repeat it."""
        tile.fill(queries, uint32(0))
        for half in range(halves):
            head = heads.first + min(8 * half + (lane >> 2), heads.present - 1)
            source = address(q[uint32(head)]) + lane_bytes * (lane & 3)
            for step in range(len(queries)):
                for pair in range(2):
                    queries[step, 2 * pair + half] = ptx.load_word(source + 32 * step + pair_bytes * pair)

    return load_queries


@device
def _fp8_form() -> tuple[int, int, float]:
    """The shift and mask that put an e4m3 number's bits into the kernel's 16-bit type, and its shortfall.

    The wider exponent has a larger bias, so each number comes out too small by one power of two. That is
    exact, needs no fp8 hardware, and is cheaper to make up for in the sums than in every number.
    """
    if ptx.narrow(float32(1)) == BF16_ONE:
        return 4, 0x87F087F0, float32(2.0**120)
    return 7, 0xBF80BF80, float32(2.0**8)


@device
def _widen(word: int, first: int, second: int) -> int:
    """Two of a word's four fp8 numbers."""
    selector = 0x8080 + 0x11 * first + 0x1100 * second  # each byte, under eight copies of its sign
    shift, mask, _ = _fp8_form()
    pair: int = ptx.place_bytes(word, selector, shift, mask)
    return pair


def _attender(tiles: PagedTiles) -> Callable[..., None]:
    fp8, loads, live = tiles.element_bytes == 1, tiles.depth * tiles.element_bytes // 32, tiles.block_m // 4

    @device
    def attend(
        output: Registers, maximum: Registers, total: Registers, queries: Registers,
        buffer: int, present: int, scale: float, lane: int,
    ) -> None:  # fmt: skip
        """Adds a warp's 16 keys to its partial result."""
        if present & 0xFFFF == 0:
            return
        scores, factor = cuda.local.array((1, 2, 4), float32), cuda.local.array((1, 2), float32)
        weights, b = cuda.local.array(4, uint32), cuda.local.array(4, uint32)
        tile.clear(scores)
        key, chunk = (lane & 7) + (lane >> 4 << 3), (lane >> 3) & 1
        for i in range(loads):
            ptx.load_matrices(b, buffer + tile.fragment_at(WARP_KEYS, 0, i, key, chunk))
            for n in range(2):
                if fp8:
                    for j in range(2):
                        word = b[2 * n + j]
                        ptx.mma(scores[0, n], queries[2 * i + j], _widen(word, 0, 1), _widen(word, 2, 3))
                else:
                    ptx.mma(scores[0, n], queries[i], b[2 * n], b[2 * n + 1])
        own = uint32(present >> 2 * (lane & 3))
        for n in range(2):
            for i in range(4):
                if fp8:
                    scores[0, n, i] *= _fp8_form()[2]
                if not own >> (8 * n + (i & 1)) & 1:
                    scores[0, n, i] = -math.inf
        softmax.advance(scores, maximum, total, factor, scale)
        tile.to_operand(weights, scores[0], 0)
        for n in range(output.shape[1]):
            for i in range(live):
                output[0, n, i] *= factor[0, i >> 1]
        for i in range(loads):
            at = tile.fragment_at(WARP_KEYS, 0, loads + i, lane & 15, lane >> 4)
            ptx.load_matrices_transposed(b, buffer + at)
            for n in range(2):
                if fp8:  # of 16 columns, one strip takes the even and the next the odd
                    for j in range(2):
                        upper, lower = _widen(b[2 * n], j, 2 + j), _widen(b[2 * n + 1], j, 2 + j)
                        ptx.mma(output[0, 4 * i + 2 * n + j], weights, upper, lower)
                else:
                    ptx.mma(output[0, 2 * i + n], weights, b[2 * n], b[2 * n + 1])

    return attend


def _merger(tiles: PagedTiles) -> Callable[..., None]:
    head_dim, warps, threads, quads = tiles.depth, tiles.warps, tiles.threads, tiles.depth // 4
    row_bytes, warp_bytes = tiles.result_row_bytes, tiles.block_m * tiles.result_row_bytes
    rings_bytes, halves, fp8 = warps * tiles.ring_bytes, tiles.block_m // 8, tiles.element_bytes == 1

    @device
    def merge_warps(
        out: Heads, part: Floats3, whole: bool, heads: QueryHeads,
        output: Registers, maximum: Registers, total: Registers, v_scale: float, warp: int,
    ) -> None:  # fmt: skip
        """Writes the block's result for a sequence: to `out` if it had the `whole` of it, else as a part."""
        lane, results = cuda.threadIdx.x & 31, tile.shared_memory() + rings_bytes
        cuda.syncthreads()  # the last sequence's results have been read
        for half in range(halves):
            at = results + warp * warp_bytes + (8 * half + (lane >> 2)) * row_bytes
            for n in range(len(output)):
                if fp8:
                    column, i = 16 * (n >> 1) + 4 * (lane & 3) + 2 * (n & 1), 2 * half + (n & 1)
                    first, second = output[n & ~1, i] * _fp8_form()[2], output[n | 1, i] * _fp8_form()[2]
                else:
                    column, first, second = (
                        8 * n + 2 * (lane & 3),
                        output[n, 2 * half],
                        output[n, 2 * half + 1],
                    )
                ptx.store_shared_float_pair(at + 4 * column, first, second)
            row_total = softmax.row_sum(total[half])
            if lane & 3 == 0:
                ptx.store_shared_float_pair(at + 4 * head_dim, maximum[half], row_total)
        cuda.syncthreads()

        numerators, statistics = cuda.local.array(4, float32), cuda.local.array(2, float32)
        more, more_statistics = cuda.local.array((warps, 4), float32), cuda.local.array((warps, 2), float32)
        i = int32(cuda.threadIdx.x)
        while i < heads.present * quads:
            row, column = divide(i, quads), 4 * (i & (quads - 1))
            for other in range(warps):
                at = results + other * warp_bytes + row * row_bytes
                ptx.load_shared_floats(more[other], at + 4 * column)
                ptx.load_shared_float_pair(more_statistics[other], at + 4 * head_dim)
            combine.begin(numerators, statistics)
            paged_combine.absorb_all(numerators, statistics, more, more_statistics)
            for j in range(4):
                numerators[j] *= v_scale
            head = uint32(heads.first + row)
            if whole:
                combine.store_result(address(out[head]) + 2 * column, numerators, statistics)
            else:
                ptx.store_floats(address(part[head]) + 4 * column, numerators)
                # Filling the statistics' whole sector spares L2 a read of the rest from HBM.
                if column < 2 * PART_EXTRA:
                    ptx.store_float_pair(address(part[head]) + 4 * head_dim + 2 * column, statistics)
            i = int32(i + threads)

    return merge_warps
