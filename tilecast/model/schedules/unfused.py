"""Attention as plain PyTorch launches it: matmul, scale, softmax, matmul, with the scores in memory between."""

from collections.abc import Iterator

from tilecast.hw_profiles import Gpu
from tilecast.model.dtypes import ELEMENT_BYTES, output_bytes
from tilecast.model.launch import Blocks, Launch, Operand, Plan, Work, ceil_div
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.schedules.elementwise import one_pass
from tilecast.model.schedules.gemm import library_gemm
from tilecast.model.schedules.gemm_tiles import power_of_two
from tilecast.model.workloads import Attention, Elementwise, Gemm

WARP_ROW_LIMIT = 2048  # the longest row that torch keeps in one warp's registers
SOFTMAX_FLOPS = 40  # a score's load, maximum, exponential, sum, division and store: twenty instructions
SHUFFLE_BYTES = 2 * 5 * 128  # a warp's maximum and sum: five shuffles each, through shared memory's crossbar


def plans(work: Attention, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    """Every score is computed, masked or not, and an uneven batch is padded to its longest sequence."""
    heads, queries, keys = work.batch * work.q_heads, work.q_len, work.kv_len
    rows, element_bytes = heads * queries, output_bytes(work.dtype)
    score_bytes = rows * keys * element_bytes

    def matmul(kernel: str, m: int, n: int, k: int) -> Plan:
        return library_gemm(Gemm(m, n, k, work.dtype, work.dtype, heads), gpu, kernel)

    def rewrite(kernel: str, read_bytes: float = score_bytes, write_bytes: float = score_bytes) -> Launch:
        return one_pass(Elementwise(kernel, rows, read_bytes, write_bytes))

    before: list[Launch] = []
    if work.group > 1 or work.kv_dtype != work.dtype:
        elements = work.batch * work.kv_heads * keys * (work.head_dim + work.v_head_dim)
        stored, expanded = (
            elements * ELEMENT_BYTES[work.kv_dtype],
            elements * work.group * ELEMENT_BYTES[work.dtype],
        )
        before.append(rewrite("copy K and V for each head", stored, expanded))
    scaling = [rewrite("scale"), rewrite("mask")] if work.masked else [rewrite("scale")]
    if work.phase == "backward":  # the forward pass kept its probabilities
        before += matmul("dV = Pt dO", keys, work.v_head_dim, queries)
        before += matmul("dP = dO Vt", queries, keys, work.v_head_dim)
        main = _softmax("softmax backward", rows, keys, 2 * score_bytes, score_bytes)
        after = [*scaling, *matmul("dQ = dS K", queries, work.head_dim, keys)]
        after += matmul("dK = dSt Q", keys, work.head_dim, queries)
    else:
        before += (*matmul("S = Q Kt", queries, keys, work.head_dim), *scaling)
        main = _softmax("softmax", rows, keys, score_bytes, score_bytes)
        after = [*matmul("O = P V", queries, work.v_head_dim, keys)]
    yield tuple(launch._replace(auxiliary=launch is not main) for launch in (*before, main, *after))


def _softmax(kernel: str, rows: int, keys: int, read_bytes: float, write_bytes: float) -> Launch:
    """A short row belongs to a warp, which pads it to a power of two. A long one takes a block of 32 warps."""
    if keys <= WARP_ROW_LIMIT:
        padded = power_of_two(keys)
        threads, block_rows = 128, 8 if padded <= 128 else 4
        regs, warp_rows, steps = max(32, 16 + padded // 32), block_rows, 1
    else:
        threads, block_rows = 1024, 1
        steps = ceil_div(keys, threads)
        padded, regs, warp_rows = steps * threads, 32, 32
    scores = block_rows * padded / steps
    step = Work(vector_flops=SOFTMAX_FLOPS * scores, exps=scores)
    edge = Work(sram_bytes=SHUFFLE_BYTES * warp_rows)
    # A warp asks for two 32-byte sectors at a time, and gets three in every row that starts inside one.
    visits = 1.25 if keys % 16 else 1.0
    operands = (
        Operand("scores", "input", read_bytes, visits),
        Operand("result", "output", write_bytes, visits),
    )
    blocks = Blocks.alike(ceil_div(rows, block_rows), steps)
    return Launch(kernel, "unfused-softmax", threads, regs, 0, (blocks,), operands, step, edge)
