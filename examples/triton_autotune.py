"""Tune a Triton flash kernel twice: over tilecast's best few tiles, and then over all of them.

    python examples/triton_autotune.py

It needs torch, Triton and a GPU. Each search starts with nothing compiled, as a first run does.
"""

import os
import tempfile
import time
from itertools import product

import torch
import triton
import triton_flash

import tilecast

TOP_K = 4
SHAPES = [(4, 32, 8, 4096), (1, 16, 16, 2048), (2, 40, 8, 8192), (16, 12, 4, 512)]  # batch, heads and length
CONFIGS = [
    triton.Config({"BLOCK_M": block_m, "BLOCK_N": block_n}, num_stages=stages, num_warps=warps)
    for block_m, block_n, stages, warps in product((64, 128), (32, 64, 128), (1, 2, 3), (4, 8))
]

perf_model = tilecast.triton_perf_model(
    gpu=torch.cuda.get_device_name(),
    batch=lambda arguments: arguments["Q"].shape[0],
    dtype=lambda arguments: arguments["Q"].dtype,
    q_heads="q_heads",
    kv_heads="kv_heads",
    q_len="length",
    head_dim="HEAD_DIM",
    causal="CAUSAL",
)


def tune(prune_configs_by):
    """For each shape: the seconds that tuning took, the tile that it chose, and each tile's time."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRITON_CACHE_DIR"] = cache
        triton_flash.forward.device_caches.clear()
        kernel = triton.autotune(CONFIGS, ["length", "q_heads"], prune_configs_by)(triton_flash.forward)
        return [tune_shape(kernel, *shape) for shape in SHAPES]


def tune_shape(kernel, batch, q_heads, kv_heads, length):
    q, k, v = (
        torch.randn(batch, length, heads, 128, dtype=torch.bfloat16, device="cuda")
        for heads in (q_heads, kv_heads, kv_heads)
    )
    launch = kernel[lambda tile: (length // tile["BLOCK_M"], batch * q_heads)]
    start = time.perf_counter()
    launch(q, k, v, torch.empty_like(q), length, q_heads, kv_heads, HEAD_DIM=128, CAUSAL=True)
    torch.cuda.synchronize()
    return time.perf_counter() - start, kernel.best_config, kernel.configs_timings


if __name__ == "__main__":
    pruned, whole = tune({"perf_model": perf_model, "top_k": TOP_K}), tune(None)
    for shape, (pruned_s, choice, _), (whole_s, best, timings) in zip(SHAPES, pruned, whole, strict=True):
        loss = timings[choice][0] / timings[best][0] - 1  # both as the whole search timed them
        print(f"{shape}: tuned in {pruned_s:.1f} s, not {whole_s:.1f} s; its tile is {loss:.1%} slower")
