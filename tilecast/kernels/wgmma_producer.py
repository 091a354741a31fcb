"""The producer of the `wgmma` kernel: one thread that picks a block's query tiles and fetches their inputs.

Shared memory holds the queries, a ring of stages, the barriers, and a note that names the newest query
tile. A stage is what a consumer multiplies in one turn: a tile of keys, and the values of the tile before.
The ring runs on from one query tile into the next, and so do the consumers.
"""

from collections.abc import Callable
from typing import NamedTuple

from tilecast.kernels import hopper, ptx, tile
from tilecast.kernels.compiler import TENSOR_MAP_BYTES
from tilecast.kernels.hopper import BARRIER_BYTES
from tilecast.kernels.language import Heads, cuda, device, divide, int32, uint32
from tilecast.kernels.tile import PANEL_COLUMNS
from tilecast.model.schedules.own.tiles import WgmmaTiles

# Every buffer has two barriers: the producer fills it and the consumers empty it.
FULL, EMPTY, BARRIER_PAIR = 0, BARRIER_BYTES, 2 * BARRIER_BYTES
QUERIES, KEYS, VALUES, OUTPUT = range(4)  # the tensor maps
NOTHING = (0, 0, -1)  # in place of a tile's batch, head and first token


class Order(NamedTuple):
    """Where a head's query tiles lie, and how `WgmmaTiles.jobs` makes them into jobs."""

    first_row: int
    q_tiles: int
    early_heads: int
    tiles_per_job: int


class Buffers(NamedTuple):
    """Device functions that find things in shared memory. A slot is twice a stage's number plus its phase."""

    queries: Callable[[int], int]  # of the block's n-th query tile
    header: Callable[[], tuple[int, int]]  # the queries' barriers, and the note
    stage: Callable[[int], tuple[int, int, int]]  # a slot's keys, values and barriers
    following: Callable[[int], int]  # the next slot


def buffers(tiles: WgmmaTiles) -> Buffers:
    q_bytes, kv_bytes = 2 * tiles.block_m * tiles.depth, 2 * tiles.block_n * tiles.depth
    q_buffers, stages, barriers = tiles.q_buffers, tiles.stages, tiles.buffer_bytes

    @device
    def queries(count: int) -> int:
        return int32(tile.shared_memory() + (count & (q_buffers - 1)) * q_bytes)  # type: ignore[no-any-return]

    @device
    def header() -> tuple[int, int]:
        at = tile.shared_memory() + barriers + stages * BARRIER_PAIR
        return int32(at), int32(at + BARRIER_PAIR)

    @device
    def stage(slot: int) -> tuple[int, int, int]:
        keys = tile.shared_memory() + q_buffers * q_bytes + (slot >> 1) * 2 * kv_bytes
        barrier = tile.shared_memory() + barriers + (slot >> 1) * BARRIER_PAIR
        return int32(keys), int32(keys + kv_bytes), int32(barrier)

    @device
    def following(slot: int) -> int:
        return int32((slot & 1) ^ 1 if slot >= 2 * (stages - 1) else slot + 2)  # type: ignore[no-any-return]

    return Buffers(queries, header, stage, following)


def producer(tiles: WgmmaTiles) -> Callable[..., None]:
    head_dim, block_m, block_n = tiles.depth, tiles.block_m, tiles.block_n
    queries, header, stage, following = buffers(tiles)

    @device
    def fetch(buffer: int, barrier: int, which: int, rows: int, place: tuple[int, int, int]) -> None:
        (batch, head, token), source = place, hopper.tensor_maps() + which * TENSOR_MAP_BYTES
        for column in range(0, head_dim, PANEL_COLUMNS):
            hopper.copy_panel(buffer + 2 * rows * column, source, column, head, token, batch, barrier + FULL)

    @device
    def fill_stage(slot: int, keys: tuple[int, int, int], values: tuple[int, int, int]) -> int:
        k_tile, v_tile, barrier = stage(slot)
        has_keys, has_values = keys[2] >= 0, values[2] >= 0
        hopper.await_phase(barrier + EMPTY, (slot & 1) ^ 1)
        hopper.expect_bytes(barrier + FULL, 2 * block_n * head_dim * (int32(has_keys) + int32(has_values)))
        if has_keys:
            fetch(k_tile, barrier, KEYS, block_n, keys)
        if has_values:
            fetch(v_tile, barrier, VALUES, block_n, values)
        return following(slot)

    @device
    def announce(count: int, place: tuple[int, int, int], keys: int) -> None:
        """Sends a query tile, with a note of its place and the keys that it sees. No keys ends the block."""
        (barrier, note), words = header(), cuda.local.array(4, uint32)
        words[0], words[1], words[2], words[3] = place[0], place[1], place[2], keys
        hopper.await_phase(barrier + EMPTY, (count & 1) ^ 1)
        ptx.store_shared_words(note, words)
        hopper.expect_bytes(barrier + FULL, 2 * block_m * head_dim if keys else 0)
        if keys:
            fetch(queries(count), barrier, QUERIES, block_m, place)

    @device
    def produce(out: Heads, kv_len: int, group: int, reach: int, order: Order) -> None:
        """Jobs are dealt to the blocks back and forth, which evens out those that come longest first."""
        first_row, q_tiles, early_heads, tiles_per_job = order
        early_jobs = int32(divide(early_heads, tiles_per_job) * q_tiles)
        late_heads = int32(out.shape[0] * out.shape[2] - early_heads)
        job, slot, count, lap, behind = cuda.blockIdx.x, int32(0), int32(0), int32(0), NOTHING
        while job < early_jobs + late_heads * q_tiles:
            if job < early_jobs:
                first_head = int32(divide(job, q_tiles) * tiles_per_job)
                rank = int32(job - divide(job, q_tiles) * q_tiles)
            else:
                rank = divide(job - early_jobs, late_heads)
                first_head = int32(early_heads + job - early_jobs - rank * late_heads)
            for second in range(tiles_per_job if job < early_jobs else 1):
                batch = divide(first_head + second, out.shape[2])
                head = int32(first_head + second - batch * out.shape[2])
                row = int32(first_row + (rank if second else q_tiles - 1 - rank) * block_m)
                keys = int32(max(1, min(kv_len, reach + row + block_m - 1)))
                for key in range(0, keys, block_n):
                    place = (batch, divide(head, group), int32(key))
                    slot, behind = fill_stage(slot, place, behind), place
                    if key == 0:
                        announce(count, (batch, head, row), keys)
                count = int32(count + 1)
            lap = int32(lap + 1)
            job = int32(
                lap * cuda.gridDim.x + (cuda.gridDim.x - 1 - cuda.blockIdx.x if lap & 1 else cuda.blockIdx.x)
            )
        fill_stage(slot, NOTHING, behind)
        announce(count, NOTHING, 0)

    return produce
