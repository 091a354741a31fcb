"""Attention as plain PyTorch launches it: matmul, scale, softmax, matmul, with the scores in memory."""

from collections.abc import Iterator

from tilecast.hw_profiles import Gpu
from tilecast.model.dtypes import ELEMENT_BYTES, output_bytes
from tilecast.model.launch import Blocks, Launch, Operand, Plan, Work, ceil_div, next_power_of_two
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.schedules.elementwise import one_pass
from tilecast.model.schedules.gemm.library import library_gemm
from tilecast.model.workloads import Attention, Elementwise, Gemm

WARP_ROW_LIMIT = 2048  # the longest row that torch keeps in one warp's registers
SOFTMAX_FLOPS = 40  # a score's load, maximum, exponential, sum, division and store: twenty instructions
SHUFFLE_BYTES = 2 * 5 * 128  # a warp's maximum and sum: five shuffles each, through shared memory's crossbar


def plans(work: Attention, gpu: Gpu, choice: KernelChoice) -> Iterator[Plan]:
    """Every score is computed, masked or not, and an uneven batch is padded to its longest sequence."""
    heads, queries, keys = work.batch * work.q_heads, work.q_len, work.kv_len
    rows = heads * queries
    score_bytes = rows * keys * output_bytes(work.dtype)

    def matmul(kernel: str, m: int, n: int, k: int) -> Plan:
        return library_gemm(Gemm(m, n, k, work.dtype, work.dtype, heads), gpu, kernel)

    passes = ("scale", "mask") if work.masked and (queries > 1 or work.window) else ("scale",)
    scaling = [one_pass(Elementwise(name, rows, score_bytes, score_bytes)) for name in passes]
    if work.phase == "backward":  # the forward pass kept its probabilities
        softmax = softmax_launch("softmax backward", rows, keys, 2 * score_bytes, score_bytes)
        apart = (
            *matmul("dV = Pt dO", keys, work.v_head_dim, queries),
            *matmul("dK = dSt Q", keys, work.head_dim, queries),
        )
        first = matmul("dP = dO Vt", queries, keys, work.v_head_dim)
        chain = _chain(*first, softmax, *scaling, *matmul("dQ = dS K", queries, work.head_dim, keys))
        launches = (*chain, *apart)
    else:
        softmax = softmax_launch("softmax", rows, keys, score_bytes, score_bytes)
        first = matmul("S = Q Kt", queries, keys, work.head_dim)
        launches = _chain(*first, *scaling, softmax, *matmul("O = P V", queries, work.v_head_dim, keys))
    yield tuple(
        launch._replace(auxiliary=launch.family != softmax.family) for launch in (*_copies(work), *launches)
    )


def _copies(work: Attention) -> Plan:
    """A matmul needs K and V once for each query head, and in the queries' format."""
    if work.group == 1 and work.kv_dtype == work.dtype:
        return ()
    values = work.batch * work.kv_heads * work.kv_len * (work.head_dim + work.v_head_dim)
    stored, copied = values * ELEMENT_BYTES[work.kv_dtype], values * work.group * ELEMENT_BYTES[work.dtype]
    return (one_pass(Elementwise("repeat K and V", work.batch, stored, copied)),)


def _chain(*launches: Launch) -> Plan:
    """Each launch's result is the next one's first operand, and so stays in cache if it fits."""
    chained = []
    for index, launch in enumerate(launches):
        source, *others, result = launch.operands
        if index > 0:
            source = source._replace(role="fresh")
        if index < len(launches) - 1:
            result = result._replace(role="scratch")
        chained.append(launch._replace(operands=(source, *others, result)))
    return tuple(chained)


def softmax_launch(kernel: str, rows: int, keys: int, read_bytes: float, write_bytes: float) -> Launch:
    """A warp takes a short row, padded to a power of two, and 32 warps a long one. A step is a load."""
    if keys <= WARP_ROW_LIMIT:
        padded, steps = next_power_of_two(keys), ceil_div(keys, 32)
        threads, regs = 128, max(32, 16 + padded // 32)
        block_rows = reductions = 8 if padded <= 128 else 4
    else:
        threads, regs, block_rows, reductions = 1024, 32, 1, 32
        steps = ceil_div(keys, threads)
        padded = steps * threads
    scores = block_rows * padded / steps
    step = Work(vector_flops=SOFTMAX_FLOPS * scores, exps=scores)
    prologue_epilogue = Work(sram_bytes=SHUFFLE_BYTES * reductions)
    # A warp asks for two 32-byte sectors at a time, and gets three in every row that starts inside one.
    visits = 1.25 if keys % 16 else 1.0
    operands = (
        Operand("scores", "input", read_bytes, visits),
        Operand("result", "output", write_bytes, visits),
    )
    blocks = (Blocks.alike(ceil_div(rows, block_rows), steps),)
    work = blocks, operands, step, prologue_epilogue
    return Launch(kernel, "unfused-softmax", threads, regs, 0, *work, stages=steps)  # a row loads at once
