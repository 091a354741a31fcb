"""The reference, and the two teaching kernels in numba's simulator, which needs a process of its own."""

import os
import subprocess
import sys

import numpy as np
import pytest

from tilecast.kernels import naive, ptx, reference, tiled
from tilecast.kernels.language import cuda
from tilecast.model.schedules.own.tiles import NaiveTiles, TiledTiles

HEAD_DIM = 32  # smaller than any that is built for a GPU, as the simulator is slow


def test_the_reference_by_hand():
    # The scores are 0 and 4 x ln(3) / 2 / sqrt(4) = ln 3, so the weights are 1/4 and 3/4.
    q = np.ones((1, 3, 1, 4))
    k = np.array([0, np.log(3) / 2]).reshape(1, 2, 1, 1) * np.ones(4)
    v = np.array([4, 8]).reshape(1, 2, 1, 1) * np.ones(4)
    assert reference.attention(q, k, v)[0, :, 0, 0] == pytest.approx([7, 7, 7])
    # Aligned to the last key, the three queries see no key, one, and both.
    assert reference.attention(q, k, v, causal=True)[0, :, 0, 0] == pytest.approx([0, 4, 7])


def test_neighbouring_query_heads_share_a_kv_head():
    v = np.array([1.0, 2.0]).reshape(1, 1, 2, 1)
    assert reference.attention(np.ones((1, 1, 4, 1)), v, v).ravel() == pytest.approx([1, 1, 2, 2])


def test_rope_turns_each_element_with_the_one_half_a_head_away():
    # A quarter turn takes (1, 3) to (-3, 1), and no turn leaves (2, 4).
    assert reference.rope([1, 2, 3, 4], cos=[0, 1], sin=[1, 0]) == pytest.approx([-3, 2, 1, 4])


def test_the_teaching_kernels_in_the_simulator():
    environment = os.environ | {"NUMBA_ENABLE_CUDASIM": "1"}
    result = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    errors = [float(line) for line in result.stdout.split()]
    assert len(errors) == 4
    assert all(error < 1e-5 for error in errors)


def launch(kernel, grid, *arguments):
    cuda.jit(kernel.function)[grid, kernel.threads](*arguments)


def simulate_naive(q, k, v, out, reach):
    batch, q_len, q_heads, _ = q.shape
    scores, grid = np.zeros((batch * q_heads, q_len, k.shape[1]), np.float32), (q_len, q_heads, batch)
    score, normalise, weigh = naive.build(NaiveTiles(HEAD_DIM, 1, 32, 1, 1, 0))
    launch(score, grid, q, k, scores, reach)
    launch(normalise, grid, q, scores)
    launch(weigh, grid, v, scores, out)


def simulate_tiled(q, k, v, out, reach):
    batch, q_len, q_heads, _ = q.shape
    kernel = tiled.build(TiledTiles(HEAD_DIM, 32, 4, 1, 1, 0))
    launch(kernel, (-(-q_len // 32), q_heads, batch), q, k, v, out, reach)


if __name__ == "__main__":
    # The simulator knows no PTX, so the arrays hold fp32 and there is nothing to convert.
    ptx.widen = ptx.narrow = np.float32
    ptx.await_inputs = lambda: None
    random = np.random.default_rng(0)
    for simulate, q_len, kv_len, causal in (
        (simulate_naive, 2, 37, False),
        (simulate_naive, 4, 3, True),
        (simulate_tiled, 3, 10, False),
        (simulate_tiled, 35, 7, True),
    ):
        q = random.standard_normal((1, q_len, 2, HEAD_DIM), np.float32)
        k, v = random.standard_normal((2, 1, kv_len, 1, HEAD_DIM), np.float32)
        out = np.full_like(q, np.nan)
        simulate(q, k, v, out, kv_len - q_len + 1 if causal else kv_len)
        print(np.abs(out - reference.attention(q, k, v, causal)).max())
