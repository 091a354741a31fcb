"""Rung 4: copies, products and softmax all at once, as in FlashAttention-3. Hopper only.

One block stays on each SM and works through query tiles. A producer thread keeps a ring of K and V
tiles full through the copy engine. Each consumer warpgroup owns 64 rows. It starts the next Q K' and
the last weights' product with V together, and does its softmax while the second runs.
"""

import functools
from collections.abc import Callable
from typing import Any

from tilecast.kernels import hopper, ptx, softmax, tile
from tilecast.kernels.compiler import TENSOR_MAP_BYTES, Kernel
from tilecast.kernels.driver import Tensor, device_at, launch, tensor_map
from tilecast.kernels.hopper import BARRIER_BYTES
from tilecast.kernels.language import (
    Heads,
    Int,
    Registers,
    address,
    cuda,
    device,
    divide,
    float32,
    int32,
    statement,
    uint32,
)
from tilecast.kernels.tile import PANEL_COLUMNS, PANEL_ROW_BYTES
from tilecast.model.launch import ceil_div
from tilecast.model.schedules.own.tiles import WARPGROUP_ROWS, WgmmaTiles

# Every buffer has two barriers: the producer fills it and the consumers empty it.
FULL, EMPTY, BARRIER_PAIR = 0, BARRIER_BYTES, 2 * BARRIER_BYTES


def run(q: Tensor, k: Tensor, v: Tensor, out: Tensor, reach: int, tiles: WgmmaTiles) -> None:
    """Query i sees the first `reach + i` keys."""
    batch, q_len, q_heads, _ = q.shape
    kv_len, sms = k.shape[1], device_at(q.device.index).sms
    q_tiles = ceil_div(q_len, tiles.block_m)
    paired = tiles.pairs(batch * q_heads, q_len, kv_len, reach < kv_len, sms)
    jobs_per_head = ceil_div(q_tiles, 2) if paired else q_tiles
    jobs = batch * q_heads * jobs_per_head
    maps = tensor_map(q, tiles.block_m) + tensor_map(k, tiles.block_n) + tensor_map(v, tiles.block_n)
    arguments = (out, kv_len, q_heads // k.shape[2], reach, paired, jobs_per_head)
    launch(build(tiles), (min(jobs, sms),), *arguments, tensor_maps=maps)


@functools.cache
def build(tiles: WgmmaTiles) -> Kernel:
    block_m, block_n, stages = tiles.block_m, tiles.block_n, tiles.stages
    consumers = tiles.consumers
    buffers = 1 + 2 * stages  # Q, then K and V for each stage
    barriers_offset = tiles.buffer_bytes
    shrink_registers = hopper.shrink_registers(tiles.producer_regs)
    grow_registers = hopper.grow_registers(tiles.consumer_regs)
    produce, consume = _producer(tiles), _consumer(tiles)

    @device
    def assignment(turn: int, out: Heads, kv_len: int, reach: int, paired: int, jobs_per_head: int) -> Any:
        """This block's batch, head, first row and last tile's first key, at each turn.

        A paired job is a head's i-th tile from the end and then its i-th from the start, which under a
        causal mask always add up to the same work. The key is negative where those are one tile.
        """
        job = cuda.blockIdx.x + (turn >> paired) * cuda.gridDim.x
        sequence_head = divide(job, jobs_per_head)
        batch = divide(sequence_head, out.shape[2])
        early = int32((job - sequence_head * jobs_per_head) * block_m)
        late = int32(divide(out.shape[1] - 1, block_m) * block_m - early)
        row = early if turn & paired else late
        seen = max(1, min(kv_len, reach + row + block_m - 1))
        key = -1 if turn & paired and early == late else divide(seen - 1, block_n) * block_n
        return batch, int32(sequence_head - batch * out.shape[2]), row, int32(key)

    def flash_wgmma(out: Heads, kv_len: Int, group: Int, reach: Int, paired: Int, jobs_per_head: Int) -> None:
        thread = cuda.threadIdx.x
        warpgroup = int32(ptx.uniform(thread >> 7))
        barriers = tile.shared_memory() + barriers_offset
        if thread == 0:
            for i in range(3):
                hopper.prefetch_tensor_map(hopper.tensor_maps() + i * TENSOR_MAP_BYTES)
            for i in range(buffers):
                hopper.init_barrier(barriers + i * BARRIER_PAIR + FULL, 1)
                hopper.init_barrier(barriers + i * BARRIER_PAIR + EMPTY, 4 * consumers)
            hopper.publish_barriers()
        cuda.syncthreads()
        ptx.await_inputs()

        jobs = out.shape[0] * out.shape[2] * jobs_per_head
        turns = int32((divide(jobs - 1 - cuda.blockIdx.x, cuda.gridDim.x) + 1) << paired)
        q_count = kv_count = int32(0)  # the tiles that have gone through the buffers so far
        if warpgroup == 0:
            shrink_registers()
            if thread == 0:
                for turn in range(turns):
                    batch, head, row, key = assignment(turn, out, kv_len, reach, paired, jobs_per_head)
                    if key >= 0:
                        kv_count = produce(barriers, q_count, kv_count, batch, head, group, row, key)
                        q_count = int32(q_count + 1)
        else:
            grow_registers()
            for turn in range(turns):
                batch, head, row, key = assignment(turn, out, kv_len, reach, paired, jobs_per_head)
                if key >= 0:
                    rows = out[batch, :, head]
                    kv_count = consume(barriers, q_count, kv_count, warpgroup, rows, row, key, kv_len, reach)
                    q_count = int32(q_count + 1)

    return Kernel(flash_wgmma, (tiles,), tiles.threads, tiles.smem_bytes, tensor_maps=3)


def _ring(tiles: WgmmaTiles) -> Callable[[int, int, int], tuple[int, int, int]]:
    """Shared memory holds Q, the output on its way out, K and V for each stage, and the barriers."""
    stages = tiles.stages
    q_bytes, kv_bytes = 2 * tiles.block_m * tiles.depth, 2 * tiles.block_n * tiles.depth

    @device
    def slot(barriers: int, count: int, is_v: int) -> tuple[int, int, int]:
        """The buffer, barriers and phase of the count-th K or V tile."""
        lap = divide(count, stages)
        index = 2 * (count - lap * stages) + is_v
        buffer = tile.shared_memory() + 2 * q_bytes + index * kv_bytes
        return int32(buffer), int32(barriers + (1 + index) * BARRIER_PAIR), int32(lap & 1)

    return slot


def _producer(tiles: WgmmaTiles) -> Callable[..., int]:
    head_dim, block_m, block_n = tiles.depth, tiles.block_m, tiles.block_n
    slot = _ring(tiles)

    @device
    def fetch(into: tuple[int, int, int], which: int, rows: int, batch: int, token: int, head: int) -> None:
        """Fills a buffer from Q (0), K (1) or V (2), once the consumers have let go of it."""
        buffer, barrier, phase = into
        source = hopper.tensor_maps() + which * TENSOR_MAP_BYTES
        hopper.await_phase(barrier + EMPTY, phase ^ 1)
        hopper.expect_bytes(barrier + FULL, 2 * rows * head_dim)
        for column in range(0, head_dim, PANEL_COLUMNS):
            hopper.copy_panel(buffer + 2 * rows * column, source, column, head, token, batch, barrier + FULL)

    @device
    def produce(
        barriers: int, q_count: int, count: int, batch: int, head: int, group: int, row: int, key: int
    ) -> int:
        """Fetches all that one query tile needs, in the order in which the consumers use it."""
        kv_head = divide(head, group)
        fetch(slot(barriers, count, 0), 1, block_n, batch, key, kv_head)
        fetch((tile.shared_memory(), barriers, q_count & 1), 0, block_m, batch, row, head)
        while key >= 0:
            if key > 0:
                fetch(slot(barriers, count + 1, 0), 1, block_n, batch, key - block_n, kv_head)
            fetch(slot(barriers, count, 1), 2, block_n, batch, key, kv_head)
            key, count = int32(key - block_n), int32(count + 1)
        return count

    return produce


def _consumer(tiles: WgmmaTiles) -> Callable[..., int]:
    head_dim, block_m, block_n = tiles.depth, tiles.block_m, tiles.block_n
    key_steps = block_n // 16
    key_strips, dim_strips = block_n // 8, head_dim // 8
    scale = softmax.score_scale(head_dim)
    slot = _ring(tiles)
    begin_scores = hopper.begin_products()
    begin_output = hopper.begin_products(f"+f{head_dim // 2}", f"+r{block_n // 4}")
    first_scores, more_scores = (hopper.product_of_tiles(block_n, more) for more in (False, True))
    more_output = hopper.product_of_registers(head_dim)
    await_scores_alone, await_scores = (hopper.await_products(pending, block_n) for pending in (0, 1))
    settle = statement("", f"+f{block_n // 2}")  # no instruction: the array must be worked out by here
    await_output = hopper.await_products(0, head_dim)

    @device
    def start_scores(scores: Registers, q_tile: int, k_tile: int) -> None:
        a, b = uint32(q_tile) >> 4, uint32(k_tile) >> 4
        begin_scores()
        first_scores(scores, a, b)
        for step in range(1, head_dim // 16):
            a_offset, b_offset = tile.chunk_at(block_m, 0, 2 * step), tile.chunk_at(block_n, 0, 2 * step)
            more_scores(scores, a + (a_offset >> 4), b + (b_offset >> 4))
        hopper.commit_products()

    @device
    def start_output(output: Registers, weights: Registers, v_tile: int) -> None:
        b = (uint32(v_tile) >> 4) + (block_n * PANEL_ROW_BYTES >> 4 << 16)
        begin_output(output, weights)
        for step in range(key_steps):
            more_output(output, weights[step], b + (16 * step * PANEL_ROW_BYTES >> 4))
        hopper.commit_products()

    @device
    def consume(
        barriers: int, q_count: int, count: int, warpgroup: int,
        out: Any, row: int, key: int, kv_len: int, reach: int
    ) -> int:  # fmt: skip
        """Attends with this warpgroup's rows of one query tile, and writes them to `out`."""
        lane, warp_row = cuda.threadIdx.x & 31, ((cuda.threadIdx.x >> 5) - 4) * 16
        q_tile = tile.shared_memory() + (warpgroup - 1) * WARPGROUP_ROWS * PANEL_ROW_BYTES
        seen_by_all = int32(min(kv_len, reach + row + (warpgroup - 1) * WARPGROUP_ROWS))
        visible = int32(reach + row + warp_row)

        scores = cuda.local.array((1, key_strips, 4), float32)
        weights = cuda.local.array((key_steps, 4), uint32)
        output = cuda.local.array((1, dim_strips, 4), float32)
        maximum = cuda.local.array((1, 2), float32)
        total = cuda.local.array((1, 2), float32)
        factor = cuda.local.array((1, 2), float32)

        k_tile, k_barrier, phase = slot(barriers, count, 0)
        hopper.await_phase(barriers + FULL, q_count & 1)
        hopper.await_phase(k_barrier + FULL, phase)
        start_scores(scores, q_tile, k_tile)
        await_scores_alone(scores)
        hopper.arrive_once(k_barrier + EMPTY, lane)
        softmax.begin(output, maximum, total)
        if key + block_n > seen_by_all:
            softmax.mask_rows(scores, visible - key, kv_len - key, lane)
        softmax.advance(scores, maximum, total, factor, scale)
        for step in range(key_steps):
            tile.to_operand(weights[step], scores[0], step)

        while key > 0:
            v_tile, v_barrier, v_phase = slot(barriers, count, 1)
            key, count = int32(key - block_n), int32(count + 1)
            k_tile, k_barrier, phase = slot(barriers, count, 0)
            hopper.await_phase(k_barrier + FULL, phase)
            start_scores(scores, q_tile, k_tile)
            softmax.rescale(output, factor)
            hopper.await_phase(v_barrier + FULL, v_phase)
            start_output(output, weights, v_tile)
            await_scores(scores)
            hopper.arrive_once(k_barrier + EMPTY, lane)
            if key + block_n > seen_by_all:
                softmax.mask_rows(scores, visible - key, block_n, lane)
            softmax.advance(scores, maximum, total, factor, scale)
            # This wait is long over. Its branch keeps the assembler from putting the next before the softmax.
            settle(scores)
            hopper.await_phase(v_barrier + FULL, v_phase)
            await_output(output)
            hopper.arrive_once(v_barrier + EMPTY, lane)
            for step in range(key_steps):
                tile.to_operand(weights[step], scores[0], step)

        hopper.arrive_once(barriers + EMPTY, lane)
        v_tile, v_barrier, v_phase = slot(barriers, count, 1)
        softmax.rescale(output, factor)
        hopper.await_phase(v_barrier + FULL, v_phase)
        start_output(output, weights, v_tile)
        await_output(output)
        hopper.arrive_once(v_barrier + EMPTY, lane)

        softmax.finish(output, total)
        staging = tile.shared_memory() + 2 * block_m * head_dim + warp_row * PANEL_ROW_BYTES
        row += warp_row
        tile.copy_out(address(out[row]), out.strides[0], out.shape[0] - row, output, staging, block_m, lane)
        return int32(count + 1)  # type: ignore[no-any-return]

    return consume
