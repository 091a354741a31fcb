"""Rung 1: attention as it is written, in three launches, with every score in HBM.

Like the next rung it uses no PTX but to convert 16-bit floats, so it also runs in numba's simulator.
"""

import functools
import math

from tilecast.kernels import ptx
from tilecast.kernels.compiler import Kernel
from tilecast.kernels.driver import Tensor, launch
from tilecast.kernels.language import Floats3, Heads, Int, cuda, float32
from tilecast.model.schedules.own.tiles import Tiles


def run(q: Tensor, k: Tensor, v: Tensor, out: Tensor, reach: int, tiles: Tiles) -> None:
    """Query i sees the first `reach + i` keys."""
    import torch

    batch, q_len, q_heads, _ = q.shape
    scores = q.new_empty((batch * q_heads, q_len, k.shape[1]), dtype=torch.float32)
    score, normalise, weigh = build(tiles)
    grid = (q_len, q_heads, batch)
    launch(score, grid, q, k, scores, reach)
    launch(normalise, grid, q, scores)
    launch(weigh, grid, v, scores, out)


@functools.cache
def build(tiles: Tiles) -> tuple[Kernel, Kernel, Kernel]:
    """In each launch a block has one query of one head."""
    head_dim, threads = tiles.depth, tiles.threads
    scale = 1 / math.sqrt(head_dim)

    def naive_scores(q: Heads, k: Heads, scores: Floats3, reach: Int) -> None:
        row, head, batch = cuda.blockIdx.x, cuda.blockIdx.y, cuda.blockIdx.z
        query, keys = q[batch, row, head], k[batch, :, head * k.shape[2] // q.shape[2]]
        ptx.await_inputs()
        for key in range(cuda.threadIdx.x, len(keys), threads):
            dot = float32(0)
            for i in range(head_dim):
                dot += ptx.widen(query[i]) * ptx.widen(keys[key, i])
            score = dot * float32(scale) if key < reach + row else float32(-math.inf)
            scores[batch * q.shape[2] + head, row, key] = score

    def naive_softmax(q: Heads, scores: Floats3) -> None:
        thread, row = (
            cuda.threadIdx.x,
            scores[cuda.blockIdx.z * q.shape[2] + cuda.blockIdx.y, cuda.blockIdx.x],
        )
        maxima = cuda.shared.array(threads, float32)  # the simulator tells shared arrays apart by their line
        totals = cuda.shared.array(threads, float32)
        ptx.await_inputs()
        maximum, part, total = float32(-1e30), float32(0), float32(0)
        for key in range(thread, len(row), threads):
            maximum = max(maximum, row[key])
        maxima[thread] = maximum
        cuda.syncthreads()
        for other in range(threads):
            maximum = max(maximum, maxima[other])
        for key in range(thread, len(row), threads):
            part += math.exp(row[key] - maximum)
        totals[thread] = part
        cuda.syncthreads()
        for other in range(threads):
            total += totals[other]
        for key in range(thread, len(row), threads):
            row[key] = math.exp(row[key] - maximum) / max(total, float32(1))

    def naive_output(v: Heads, scores: Floats3, out: Heads) -> None:
        column, row, head, batch = cuda.threadIdx.x, cuda.blockIdx.x, cuda.blockIdx.y, cuda.blockIdx.z
        weights = scores[batch * out.shape[2] + head, row]
        values = v[batch, :, head * v.shape[2] // out.shape[2], column]
        ptx.await_inputs()
        result = float32(0)
        for key in range(len(weights)):
            result += weights[key] * ptx.widen(values[key])
        out[batch, row, head, column] = ptx.narrow(result)

    score, normalise, weigh = (
        Kernel(f, (tiles,), threads) for f in (naive_scores, naive_softmax, naive_output)
    )
    return score, normalise, weigh
