"""Seeded properties of `--set`."""

import random
from functools import partial

import pytest

import tilecast
from tilecast.hw_profiles.figures import DIMENSIONS, figures


def questions(seed=0):
    """Calls of every kind, on GPUs that between them have every figure."""
    draw = random.Random(seed)
    for gpu in ("h100", "mi300x", "b200", "l40s"):
        for _ in range(6):
            size = 2 ** draw.randint(9, 15)
            shape = {"q_heads": 32, "kv_heads": draw.choice([1, 8, 32]), "head_dim": draw.choice([64, 128])}
            yield gpu, partial(tilecast.attention, **shape, kv_len=size, batch=draw.randint(1, 64))
            yield gpu, partial(tilecast.attention, **shape, q_len=size, causal=True)
        for dtype in ("bf16", "fp8", "int8", "fp4"):
            yield gpu, partial(tilecast.gemm, m=16384, n=16384, k=16384, dtype=dtype)
        yield gpu, partial(tilecast.collective, op="allreduce", gpus=8, bytes=2**26)
        yield gpu, partial(tilecast.decode, "llama-3.1-8b", batch=draw.randint(1, 64))
        yield gpu, partial(tilecast.prefill, "llama-3.1-8b", context=8192)
        yield gpu, partial(tilecast.memory, "llama-3.1-8b")
        yield gpu, partial(tilecast.occupancy, threads=32)
        yield gpu, partial(tilecast.occupancy, threads=128, smem_bytes=60_000)


@pytest.mark.parametrize("figure", DIMENSIONS)
def test_every_figure_moves_some_answer(figure):
    def moved(name, ask):
        gpu = tilecast.load_gpu(name)
        if not next(one.value for one in figures(gpu) if one.name == figure):
            return False
        try:
            before, after = (
                ask(gpu=its).to_dict() for its in (gpu, tilecast.load_gpu(gpu, {figure: "0.5x"}))
            )
        except tilecast.InputError:
            return False
        return any(
            before.get(key) != after.get(key) for key in ("time_us", "watts", "occupancy", "max_batch")
        )

    assert any(moved(name, ask) for name, ask in questions())


@pytest.mark.parametrize("figure", ["hbm_latency_us", "l2_latency_us"])
def test_a_longer_latency_slows_a_short_decode_more_than_a_large_gemm(figure):
    slower = tilecast.load_gpu("h100", {figure: "5x"})
    decode = partial(tilecast.attention, q_heads=32, kv_heads=8, head_dim=128, kv_len=2048)
    gemm = partial(tilecast.gemm, m=8192, n=8192, k=8192)
    slowdowns = [ask(gpu=slower).time_us / ask(gpu="h100").time_us for ask in (decode, gemm)]
    assert slowdowns[0] > 1.05 > slowdowns[1] >= 1
