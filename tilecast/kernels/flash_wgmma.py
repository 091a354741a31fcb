"""Rung 4: copies, products and softmax all at once, as in FlashAttention-3. Hopper only.

One block stays on each SM and works through query tiles, which a producer thread feeds to it through
the copy engine. Each consumer warpgroup owns 64 rows. The consumers take turns on the tensor cores: in
its turn one starts Q K' for the next keys and the last weights' product with V, and in the others'
turns it does its softmax.
"""

import functools
from collections.abc import Callable

from tilecast.kernels import hopper, ptx, softmax, tile
from tilecast.kernels.compiler import TENSOR_MAP_BYTES, Kernel
from tilecast.kernels.driver import Tensor, device_at, launch, tensor_map
from tilecast.kernels.language import Heads, Int, Registers, cuda, device, float32, int32, uint32
from tilecast.kernels.tile import PANEL_COLUMNS, PANEL_ROW_BYTES
from tilecast.kernels.wgmma_producer import BARRIER_PAIR, EMPTY, FULL, OUTPUT, Order, buffers, producer
from tilecast.model.launch import ceil_div
from tilecast.model.schedules.own.tiles import WARPGROUP_ROWS, WgmmaTiles

WARP_ROWS = 16


def run(q: Tensor, k: Tensor, v: Tensor, out: Tensor, reach: int, tiles: WgmmaTiles) -> None:
    """Query i sees the first `reach + i` keys."""
    batch, q_len, q_heads, _ = q.shape
    _, kv_len, kv_heads, _ = k.shape
    heads, q_tiles, sms = batch * q_heads, ceil_div(q_len, tiles.block_m), device_at(q.device.index).sms
    order = Order(tiles.first_row(q_len), q_tiles, *tiles.jobs(heads, q_len, kv_len, reach < kv_len, sms))
    maps = b"".join(map(tensor_map, (q, k, v, out), (tiles.block_m, tiles.block_n, tiles.block_n, WARP_ROWS)))
    arguments = (out, kv_len, q_heads // kv_heads, reach, *order)
    launch(build(tiles), (min(heads * q_tiles, sms),), *arguments, tensor_maps=maps)


@functools.cache
def build(tiles: WgmmaTiles) -> Kernel:
    barriers_offset, barrier_pairs, consumer_warps = tiles.buffer_bytes, tiles.stages + 1, 4 * tiles.consumers
    shrink_registers = hopper.shrink_registers(tiles.producer_regs)
    grow_registers = hopper.grow_registers(tiles.consumer_regs)
    produce, consume = producer(tiles), _consumer(tiles)

    def flash_wgmma(
        out: Heads, kv_len: Int, group: Int, reach: Int,
        first_row: Int, q_tiles: Int, early_heads: Int, tiles_per_job: Int,
    ) -> None:  # fmt: skip
        warp = int32(ptx.uniform(cuda.threadIdx.x >> 5))
        if cuda.threadIdx.x == 0:
            for i in range(4):
                hopper.prefetch_tensor_map(hopper.tensor_maps() + i * TENSOR_MAP_BYTES)
            for i in range(barrier_pairs):
                barrier = tile.shared_memory() + barriers_offset + i * BARRIER_PAIR
                hopper.init_barrier(barrier + FULL, 1)
                hopper.init_barrier(barrier + EMPTY, consumer_warps)
            hopper.publish()
        cuda.syncthreads()
        ptx.await_inputs()
        if warp < 4:
            shrink_registers()
            if cuda.threadIdx.x == 0:
                produce(out, kv_len, group, reach, Order(first_row, q_tiles, early_heads, tiles_per_job))
        else:
            grow_registers()
            consume(kv_len, reach, int32(warp - 4))

    return Kernel(flash_wgmma, (tiles,), tiles.threads, tiles.smem_bytes, tensor_maps=4)


def _multiplier(tiles: WgmmaTiles) -> Callable[..., int]:
    head_dim, block_n, consumers = tiles.depth, tiles.block_n, tiles.consumers
    _, _, stage, following = buffers(tiles)
    begin_scores = hopper.begin_products()
    begin_both = hopper.begin_products(f"+f{head_dim // 2}", f"+r{block_n // 4}")
    product = hopper.product_of_registers if tiles.q_in_registers else hopper.product_of_tiles
    first_scores, more_scores = product(block_n, False), product(block_n, True)
    more_output = hopper.product_of_registers(head_dim, True, b_transposed=False)
    await_scores, await_output = hopper.await_products(0, block_n), hopper.await_products(0, head_dim)

    @device
    def multiply(
        scores: Registers, queries: Registers, output: Registers, weights: Registers,
        slot: int, warp: int, visible: tuple[int, int], has_keys: bool, has_values: bool,
    ) -> int:  # fmt: skip
        """One turn: scores = Q K' and output += weights V, from a stage. Gives the next slot.

        `visible` counts, from the stage's first, the keys that the warp's first row sees and that exist.
        """
        (k_tile, v_tile, barrier), lane = stage(slot), cuda.threadIdx.x & 31
        k, v = uint32(k_tile) >> 4, (uint32(v_tile) >> 4) + (block_n * PANEL_ROW_BYTES >> 4 << 16)
        hopper.await_phase(barrier + FULL, slot & 1)
        hopper.await_turn(1 + (warp >> 2))
        if has_values:
            begin_both(output, weights)
        else:
            begin_scores()
        if has_keys:
            first_scores(scores, queries[0], k)
            for step in range(1, head_dim // 16):
                more_scores(scores, queries[step], k + (tile.chunk_at(block_n, 0, 2 * step) >> 4))
        if has_values:
            for step in range(block_n // 16):
                more_output(output, weights[step], v + (16 * step * PANEL_ROW_BYTES >> 4))
        hopper.commit_products()
        hopper.give_turn(1 if warp >> 2 == consumers - 1 else 2 + (warp >> 2))
        if has_values:
            await_output(output)
        if has_keys:
            await_scores(scores)
            if min(visible) < block_n:
                softmax.mask_rows(scores, visible[0], visible[1], lane)
        hopper.arrive_once(barrier + EMPTY, lane)
        return following(slot)

    return multiply


def _consumer(tiles: WgmmaTiles) -> Callable[..., None]:
    head_dim, block_m, block_n, consumers = tiles.depth, tiles.block_m, tiles.block_n, tiles.consumers
    key_steps, key_strips, dim_steps, dim_strips = block_n // 16, block_n // 8, head_dim // 16, head_dim // 8
    scale = softmax.score_scale(head_dim)
    (q_tile, header, _, _), multiply = buffers(tiles), _multiplier(tiles)

    # `wgmma` takes each 16 columns of the queries as four registers, or as their place in shared memory.
    @device
    def load_queries(queries: Registers, at: int, warp: int, lane: int) -> None:
        for step in range(dim_steps):
            ptx.load_matrices(queries[step], at + tile.fragment_at(block_m, warp, step, lane & 15, lane >> 4))

    @device
    def find_queries(queries: Registers, at: int, warp: int, lane: int) -> None:
        for step in range(dim_steps):
            queries[step] = uint32(at + tile.chunk_at(block_m, (warp >> 2) * WARPGROUP_ROWS, 2 * step)) >> 4

    take_queries, q_shape = (
        (load_queries, (dim_steps, 4)) if tiles.q_in_registers else (find_queries, dim_steps)
    )

    @device
    def receive(queries: Registers, count: int, warp: int) -> tuple[int, int, int, int]:
        """Waits for a query tile. Gives its batch and head, this warp's first row, and the keys to visit."""
        (barrier, note), words = header(), cuda.local.array(4, uint32)
        hopper.await_phase(barrier + FULL, count & 1)
        ptx.load_shared_words(words, note)
        take_queries(queries, q_tile(count), warp, cuda.threadIdx.x & 31)
        for i in range(4):
            words[i] = ptx.uniform(words[i])
        return int32(words[0]), int32(words[1]), int32(words[2] + WARP_ROWS * warp), int32(words[3])

    @device
    def send(output: Registers, place: tuple[int, int, int], buffer: int, warp: int, lane: int) -> None:
        """Starts to store a warp's output, by way of its rows of a query buffer that it has done with."""
        words = cuda.local.array((dim_steps, 4), uint32)
        for step in range(dim_steps):
            tile.to_operand(words[step], output, step)
            hopper.store_matrices(
                buffer + tile.fragment_at(block_m, warp, step, lane & 15, lane >> 4), words[step]
            )
        hopper.publish()
        cuda.syncwarp()
        (batch, head, row), destination = place, hopper.tensor_maps() + OUTPUT * TENSOR_MAP_BYTES
        if lane == 0 and row >= 0:
            for column in range(0, head_dim, PANEL_COLUMNS):
                source = buffer + tile.chunk_at(block_m, WARP_ROWS * warp, column >> 3)
                hopper.store_panel(source, destination, column, head, row, batch)
            hopper.commit_stores()

    @device
    def consume(kv_len: int, reach: int, warp: int) -> None:
        scores = cuda.local.array((1, key_strips, 4), float32)
        output = cuda.local.array((1, dim_strips, 4), float32)
        queries, weights = cuda.local.array(q_shape, uint32), cuda.local.array((key_steps, 4), uint32)
        maximum, total = cuda.local.array((1, 2), float32), cuda.local.array((1, 2), float32)
        operands, lane, count = (scores, queries, output, weights), cuda.threadIdx.x & 31, int32(0)

        if warp >> 2 == consumers - 1:
            hopper.give_turn(1)
        batch, head, row, keys = receive(queries, count, warp)
        slot = multiply(*operands, int32(0), warp, (int32(reach + row), kv_len), True, False)
        while keys > 0:
            softmax.begin_lazily(weights, scores, output, maximum, total, scale)
            hopper.await_stores_read()
            hopper.arrive_once(header()[0] + EMPTY, lane)
            key = int32(block_n)
            while key < keys:
                visible = int32(reach + row - key), int32(kv_len - key)
                slot = multiply(*operands, slot, warp, visible, True, True)
                softmax.advance_lazily(weights, scores, output, maximum, total, scale)
                key = int32(key + block_n)

            # The last values share a turn with the next tile's first keys.
            place, count = (batch, head, row), int32(count + 1)
            batch, head, row, keys = receive(queries, count, warp)
            if keys > 0:
                slot = multiply(*operands, slot, warp, (int32(reach + row), kv_len), True, True)
            else:
                multiply(*operands, slot, warp, (kv_len, kv_len), False, True)
            softmax.finish(output, total)
            send(output[0], place, q_tile(count - 1), warp, lane)
        hopper.await_stores_read()

    return consume
