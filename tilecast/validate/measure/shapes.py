"""Which trials a run times: a seeded sample of real models' head layouts and weights."""

import math
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from tilecast.hw_profiles import Gpu
from tilecast.validate.measure.trials import AttentionTrial, GemmTrial, Trial, decode, gemm, prefill

# Query heads, KV heads and their width. Our kernels take the first group.
COMMON_HEADS = (
    *((32, 8, 128), (32, 32, 128), (64, 8, 128), (28, 4, 128), (24, 8, 128), (40, 8, 128), (16, 2, 128)),
    *((8, 1, 128), (32, 2, 128), (16, 16, 128), (32, 8, 64), (14, 2, 64), (12, 12, 64), (64, 8, 64)),
)
ALL_HEADS = (*COMMON_HEADS, (32, 32, 96), (16, 8, 256), (8, 4, 256))

# A layer's weights as n and k: QKV, output, up and down.
LAYERS = {
    "Llama2-7B": ((12288, 4096), (4096, 4096), (11008, 4096), (4096, 11008)),
    "Llama2-13B": ((15360, 5120), (5120, 5120), (13824, 5120), (5120, 13824)),
    "OPT-6.7B": ((12288, 4096), (4096, 4096), (16384, 4096), (4096, 16384)),
    "ChatGLM2-6B": ((4608, 4096), (4096, 4096), (13696, 4096), (4096, 13696)),
    "Llama-3.2-1B": ((3072, 2048), (2048, 2048), (8192, 2048), (2048, 8192)),
    "Llama-3.1-70B": ((10240, 8192), (8192, 8192), (28672, 8192), (8192, 28672)),
}
WEIGHTS = sorted({weight for layer in LAYERS.values() for weight in layer})

# The two shapes by which our flash and decode kernels are first judged.
HEADLINES = {
    "batch 4, 32 heads of 128, 4,096 tokens": prefill("mma", 4, (32, 32, 128), 4096),
    "batch 32, 32/8 heads of 128, 8,192 keys": decode("split-kv", 32, (32, 8, 128), 8192),
}

# These keep a trial to a few milliseconds on an H100, and within a small card's memory.
MOST_FLOPS = 6e11
MOST_BYTES = 2e9
TILE_ROWS = 128  # a tile costs as much however few of its rows are real
SLOWNESS = {"naive": 300, "tiled": 100, "unfused": 4}  # roughly, against a tensor-core kernel
TUNING = ("splits", "split_policy", "block_m", "block_n")  # how a kernel runs, not what it computes

Drawn = TypeVar("Drawn", bound=Trial)


class Sampler:
    """Draws trials. Sizes are log-uniform, and about half of them are powers of two."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)

    def decode(self, impl: str, most_queries: int = 1) -> AttentionTrial:
        q_len = self._random.randint(min(2, most_queries), most_queries)
        return decode(impl, self._size(1, 256), self._heads(impl), self._size(128, 131072), q_len)

    def prefill(self, impl: str, phase: str = "prefill") -> AttentionTrial:
        batch, length, causal = self._size(1, 32), self._size(128, 32768, 8), self._random.random() < 0.6
        return prefill(impl, batch, self._heads(impl), length, causal=causal, phase=phase)

    def chunk(self) -> AttentionTrial:
        whole = self.prefill("fa2")
        return replace(whole, causal=True, kv_len=whole.q_len + self._size(512, 32768, 8))

    def window(self) -> AttentionTrial:
        whole, window = self.prefill("fa2"), 2 ** self._random.randint(7, 12)
        length = whole.q_len + window
        return replace(whole, causal=True, window=window, q_len=length, kv_len=length)

    def unfused(self) -> AttentionTrial:
        fused = self.prefill("unfused")
        return replace(fused, causal=False, kv_heads=fused.q_heads)

    def gemm(self, impl: str, most_rows: int = 8192, dtype: str = "bf16") -> GemmTrial:
        return gemm(impl, self._size(1, most_rows), self._random.choice(WEIGHTS), dtype=dtype)

    def _heads(self, impl: str) -> tuple[int, int, int]:
        return self._random.choice(ALL_HEADS if impl in ("fa2", "cudnn", "unfused") else COMMON_HEADS)

    def _size(self, least: int, most: int, multiple: int = 1) -> int:
        exponent = self._random.uniform(math.log2(least), math.log2(most))
        return int(
            2 ** round(exponent) if self._random.random() < 0.5 else round(2**exponent / multiple) * multiple
        )


def distinct(count: int, draw: Callable[[], Drawn]) -> list[Drawn]:
    """So many different trials that are short enough to time."""
    trials: dict[Drawn, None] = {}
    while len(trials) < count:
        if _is_short(trial := draw()):
            trials[trial] = None
    return list(trials)


def library_trials(gpu: Gpu, seed: int, each: int) -> list[Trial]:
    """`each` shapes of every library family, and twice as many of the commonest."""
    sample = Sampler(seed)
    families: list[tuple[int, Callable[[], Trial]]] = [
        (2, partial(sample.decode, "fa2")),
        (2, partial(sample.prefill, "fa2")),
        (1, partial(sample.decode, "fa2", most_queries=8)),
        (1, sample.chunk),
        (1, sample.window),
        (1, partial(sample.prefill, "fa2", "backward")),
        (1, partial(sample.decode, "cudnn")),
        (1, partial(sample.prefill, "cudnn")),
        (1, partial(sample.prefill, "cudnn", "backward")),
        (1, sample.unfused),
        (3, partial(sample.gemm, "cublas")),
        (1, partial(sample.gemm, "cublas", dtype="fp8")),
    ]
    trials = [trial for share, draw in families for trial in distinct(share * each, draw)]
    return [trial for trial in trials if trial.runs_on(gpu)]


def long_trials(gpu: Gpu) -> list[Trial]:
    """Products that run for long enough to meet the power limit, on any GPU."""
    return [
        gemm("cublas", 256 * math.ceil(seconds * gpu.tensor_rate / (2 * n * k * 256)), (n, k))
        for seconds, n, k in ((0.01, 12288, 12288), (0.02, 8192, 28672), (0.03, 16384, 16384))
    ]


def own_trials(gpu: Gpu, seed: int, each: int) -> list[Trial]:
    """Our kernels: the headline shapes, then a sample. The library follows on each shape."""
    sample = Sampler(seed)

    def trials() -> Iterator[Trial]:
        yield from HEADLINES.values()
        for impl, share in (("naive", 1), ("tiled", 1), ("mma", 3), ("wgmma", 3)):
            yield from distinct(share * each, partial(sample.prefill, impl))
        for impl, share in (("split-kv", 4), ("unified-max", 2)):
            yield from distinct(share * each, partial(sample.decode, impl))
        for impl, most_rows in (("gemv", 8), ("flat", 16), ("flat-double", 16)):
            yield from distinct(2 * each, partial(sample.gemm, impl, most_rows))

    pairs = ((trial, trial.with_library()) for trial in trials() if trial.runs_on(gpu))
    return list(dict.fromkeys(trial for pair in pairs for trial in pair))


def shape_of(inputs: Mapping[str, Any]) -> frozenset[tuple[str, Any]]:
    """What a row or a trial asks for, whichever kernel answers and however it is tuned."""
    return frozenset(
        (name, value) for name, value in inputs.items() if value and name not in ("impl", *TUNING)
    )


def _is_short(trial: Trial) -> bool:
    if isinstance(trial, GemmTrial):
        return 2 * trial.m * trial.n * trial.k <= 2 * MOST_FLOPS
    assert isinstance(trial, AttentionTrial)
    rows = 1 if trial.q_len == 1 else max(trial.q_len, TILE_ROWS)
    flops = 4 * trial.batch * trial.q_heads * rows * (trial.window or trial.kv_len) * trial.head_dim
    size_bytes = (
        4 * trial.batch * trial.head_dim * (trial.kv_heads * trial.kv_len + trial.q_heads * trial.q_len)
    )
    return flops * SLOWNESS.get(trial.impl, 1) <= MOST_FLOPS and size_bytes <= MOST_BYTES
