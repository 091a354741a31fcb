"""Plain flash attention kernels in Triton, on [batch, length, heads, dim], for lengths that the tiles divide.

`--impl triton` describes these kernels: their shared memory, registers and timings are its evidence.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.442695)


@triton.jit
def attend(
    acc, total, top, q, keys, values, rows, first, stop, stride, BLOCK_N: tl.constexpr, MASK: tl.constexpr
):
    for start in range(first, stop, BLOCK_N):
        scores = tl.dot(q, tl.trans(tl.load(keys + start * stride))) * (LOG2_E / q.shape[1] ** 0.5)
        if MASK:
            scores = tl.where(rows[:, None] >= start + tl.arange(0, BLOCK_N)[None, :], scores, -1e30)
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        total, top = total * shrink + tl.sum(weights, 1), new_top
        acc = tl.dot(weights.to(q.dtype), tl.load(values + start * stride), acc * shrink[:, None])
    return acc, total, top


@triton.jit(do_not_specialize=["length", "q_heads", "kv_heads"])
def forward(
    Q, K, V, Out, length, q_heads, kv_heads,
    HEAD_DIM: tl.constexpr, CAUSAL: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """A block takes BLOCK_M queries of one head. The grid is (length / BLOCK_M, batch x q_heads)."""
    first_row, batch, head = (
        tl.program_id(0) * BLOCK_M,
        tl.program_id(1) // q_heads,
        tl.program_id(1) % q_heads,
    )
    rows, dims = first_row + tl.arange(0, BLOCK_M), tl.arange(0, HEAD_DIM)[None, :]
    mine = ((batch * length + rows[:, None]) * q_heads + head) * HEAD_DIM + dims
    first_keys = batch * length + tl.arange(0, BLOCK_N)[:, None]
    theirs = (first_keys * kv_heads + head // (q_heads // kv_heads)) * HEAD_DIM + dims
    keys, values, stride = K + theirs, V + theirs, kv_heads * HEAD_DIM
    q, acc = tl.load(Q + mine), tl.zeros((BLOCK_M, HEAD_DIM), tl.float32)
    total, top = tl.zeros((BLOCK_M,), tl.float32), tl.full((BLOCK_M,), -1e30, tl.float32)
    unmasked = first_row // BLOCK_N * BLOCK_N if CAUSAL else length
    acc, total, top = attend(acc, total, top, q, keys, values, rows, 0, unmasked, stride, BLOCK_N, False)
    if CAUSAL:
        stop = first_row + BLOCK_M
        acc, total, top = attend(
            acc, total, top, q, keys, values, rows, unmasked, stop, stride, BLOCK_N, True
        )
    tl.store(Out + mine, (acc / total[:, None]).to(q.dtype))


@triton.jit(do_not_specialize=["q_heads", "kv_heads"])
def backward(
    Q, K, V, DOut, DQ, DK, DV, LogSums, RowSums, length, q_heads, kv_heads,
    HEAD_DIM: tl.constexpr, CAUSAL: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """A block takes BLOCK_N tokens of one query head, as keys and then as queries, so nothing is atomic.

    LogSums has each row's base-2 log-sum-exp, and RowSums its sum of DOut x Out, as [batch, heads, length].
    DK and DV have a head for each query head. The grid is (length / BLOCK_N, batch x q_heads).
    """
    first, batch, head = tl.program_id(0) * BLOCK_N, tl.program_id(1) // q_heads, tl.program_id(1) % q_heads
    mine, dims, scale = first + tl.arange(0, BLOCK_N), tl.arange(0, HEAD_DIM)[None, :], 1 / HEAD_DIM**0.5
    in_q = (batch * length * q_heads + head) * HEAD_DIM + dims
    in_kv = (batch * length * kv_heads + head // (q_heads // kv_heads)) * HEAD_DIM + dims
    q_stride, kv_stride, sums = q_heads * HEAD_DIM, kv_heads * HEAD_DIM, tl.program_id(1) * length
    my_q, my_kv = in_q + mine[:, None] * q_stride, in_kv + mine[:, None] * kv_stride

    k, v = tl.load(K + my_kv), tl.load(V + my_kv)
    dk, dv = tl.zeros((BLOCK_N, HEAD_DIM), tl.float32), tl.zeros((BLOCK_N, HEAD_DIM), tl.float32)
    for start in range(first // BLOCK_M * BLOCK_M if CAUSAL else 0, length, BLOCK_M):
        rows = start + tl.arange(0, BLOCK_M)
        q = tl.load(Q + in_q + rows[:, None] * q_stride)
        weights = tl.exp2(tl.dot(k, tl.trans(q)) * (LOG2_E * scale) - tl.load(LogSums + sums + rows)[None, :])
        if CAUSAL:
            weights = tl.where(rows[None, :] >= mine[:, None], weights, 0.0)
        dout = tl.load(DOut + in_q + rows[:, None] * q_stride)
        dv = tl.dot(weights.to(q.dtype), dout, dv)
        dscores = weights * (tl.dot(v, tl.trans(dout)) - tl.load(RowSums + sums + rows)[None, :])
        dk = tl.dot(dscores.to(q.dtype), q, dk)
    tl.store(DK + my_q, (dk * scale).to(k.dtype))
    tl.store(DV + my_q, dv.to(k.dtype))

    my_queries, my_dout = tl.load(Q + my_q), tl.load(DOut + my_q)
    log_sums, row_sums = tl.load(LogSums + sums + mine)[:, None], tl.load(RowSums + sums + mine)[:, None]
    dq = tl.zeros((BLOCK_N, HEAD_DIM), tl.float32)
    for start in range(0, first + BLOCK_N if CAUSAL else length, BLOCK_M):
        columns = start + tl.arange(0, BLOCK_M)
        keys = tl.load(K + in_kv + columns[:, None] * kv_stride)
        shares = tl.exp2(tl.dot(my_queries, tl.trans(keys)) * (LOG2_E * scale) - log_sums)
        if CAUSAL:
            shares = tl.where(mine[:, None] >= columns[None, :], shares, 0.0)
        values = tl.load(V + in_kv + columns[:, None] * kv_stride)
        dq = tl.dot((shares * (tl.dot(my_dout, tl.trans(values)) - row_sums)).to(keys.dtype), keys, dq)
    tl.store(DQ + my_q, (dq * scale).to(k.dtype))


@triton.jit
def sum_rows(Out, DOut, RowSums, length, q_heads, HEAD_DIM: tl.constexpr, ROWS: tl.constexpr):
    """Prepares the backward pass. The grid is (length / ROWS, batch x q_heads)."""
    rows, batch, head = (
        tl.program_id(0) * ROWS + tl.arange(0, ROWS),
        tl.program_id(1) // q_heads,
        tl.program_id(1) % q_heads,
    )
    mine = ((batch * length + rows[:, None]) * q_heads + head) * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]
    products = tl.load(Out + mine).to(tl.float32) * tl.load(DOut + mine).to(tl.float32)
    tl.store(RowSums + tl.program_id(1) * length + rows, tl.sum(products, 1))
