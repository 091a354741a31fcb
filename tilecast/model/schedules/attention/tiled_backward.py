"""Flash attention's backward pass: a block takes a tile of keys, walks the queries and recomputes scores."""

from itertools import pairwise

from tilecast.model.dtypes import ELEMENT_BYTES
from tilecast.model.launch import Blocks, Launch, Operand, Plan, Sharing, Work, ceil_div, round_up
from tilecast.model.schedules.attention.tiled import SOFTMAX_FLOPS, Tiles
from tilecast.model.workloads import Attention

PASS_BYTES_PER_BLOCK = 32 * 1024


def backward(work: Attention, family: str, tiles: Tiles) -> Plan:
    """The main launch, between the passes that prepare its fp32 dQ and finish its gradients.

    Here `rows_per_read` is the edge of the square of a product that one read from shared memory feeds.
    """
    dq_sum_bytes = work.q_bytes / ELEMENT_BYTES[work.dtype] * 4
    dkv_bytes = work.kv_bytes * work.group  # each query head writes its own dK and dV
    outputs, dq = Operand("O and dO", "input", 2 * work.out_bytes), Operand("dQ", "output", work.q_bytes)
    launches = [
        _pass("row sums of dO x O", outputs, Operand("dQ sums", "scratch", dq_sum_bytes)),
        _main(work, family, tiles, dq_sum_bytes, dkv_bytes),
        _pass("dQ cast", Operand("dQ sums", "fresh", dq_sum_bytes), dq),
    ]
    if work.group > 1:
        for name in ("dK", "dV"):
            parts = Operand(f"{name} of each query head", "fresh", dkv_bytes / 2)
            total = Operand(name, "output", work.kv_bytes / 2)
            launches.append(_pass(f"{name} sum", parts, total, family="head-sum"))
    return tuple(launches)


def _main(work: Attention, family: str, tiles: Tiles, dq_sum_bytes: float, dkv_bytes: float) -> Launch:
    rows, keys = tiles.block_m, tiles.block_n
    blocks = tuple(
        run._replace(copies=batch * work.q_heads)
        for batch, q_len, kv_len in work.sequences
        for run in _key_tiles(work, q_len, kv_len, tiles)
    )
    steps = sum(run.length * run.copies * (run.first_steps + run.last_steps) for run in blocks) / 2
    visits = max(1.0, steps / (work.q_heads * work.query_tiles(rows)))
    key_tiles = ceil_div(work.kv_len, keys)
    operands = (
        Operand("Q and dO", "input", work.q_bytes + work.out_bytes, visits, Sharing(key_tiles)),
        Operand(
            "K and V", "input", work.kv_bytes, work.group, Sharing(1, key_tiles * work.batch, work.group)
        ),
        Operand("dQ sums", "fresh", dq_sum_bytes, visits, Sharing(key_tiles)),
        Operand("dQ sums", "scratch", dq_sum_bytes, visits),
        Operand("dK and dV", "output" if work.group == 1 else "scratch", dkv_bytes),
    )

    head_dim, v_head_dim = (round_up(dim, tiles.dim_granule) for dim in (work.head_dim, work.v_head_dim))
    element_bytes = ELEMENT_BYTES[work.dtype]
    multiply_adds = rows * keys * (3 * head_dim + 2 * v_head_dim)  # S, dK and dQ; dP and dV
    step = Work(
        tensor_flops=2.0 * multiply_adds,
        vector_flops=2.0 * SOFTMAX_FLOPS * rows * keys + 2.0 * rows * head_dim,
        exps=rows * keys,
        sram_bytes=element_bytes
        * (2 * multiply_adds / tiles.rows_per_read + 2 * rows * keys),  # and P and dS
    )
    prologue_epilogue = Work(sram_bytes=3 * element_bytes * keys * (head_dim + v_head_dim))
    kernel = "flash backward", family, tiles.threads, tiles.regs, tiles.smem_bytes
    return Launch(*kernel, blocks, operands, step, prologue_epilogue, work.dtype, stages=tiles.stages)


def _key_tiles(work: Attention, q_len: int, kv_len: int, tiles: Tiles) -> list[Blocks]:
    """The query tiles that see each key tile of one head. Under a mask the first keys are seen most."""
    count, q_tiles = ceil_div(kv_len, tiles.block_n), ceil_div(q_len, tiles.block_m)
    if not work.masked:
        return [Blocks(count, q_tiles, q_tiles)]

    earlier, reach = kv_len - q_len, work.window or kv_len

    def steps_of(tile: int) -> int:
        first_query = max(0, tile * tiles.block_n - earlier)
        stop_query = min(q_len, (tile + 1) * tiles.block_n - 1 + reach - earlier)
        return max(0, ceil_div(stop_query, tiles.block_m) - first_query // tiles.block_m)

    # The count changes steadily between the tiles at which either end of the query range meets a limit.
    corners = (earlier - reach, earlier, kv_len - reach)
    cuts = sorted({0, count, *(min(count, max(0, key // tiles.block_n)) for key in corners)})
    diagonal = max(1.0, tiles.block_n / tiles.block_m) * (2 if reach < kv_len else 1)
    spans = ((stop - first, steps_of(first), steps_of(stop - 1)) for first, stop in pairwise(cuts))
    return [
        Blocks(length, first, last, masked_steps=min(diagonal, (first + last) / 2))
        for length, first, last in spans
    ]


def _pass(kernel: str, read: Operand, written: Operand, family: str = "gradient-pass") -> Launch:
    blocks = Blocks.alike(ceil_div(int(read.bytes), PASS_BYTES_PER_BLOCK) or 1, 1)
    return Launch(kernel, family, 256, 48, 0, (blocks,), (read, written), stages=1, auxiliary=True)
