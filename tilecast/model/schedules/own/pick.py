"""Which of tilecast's own kernels, tiles and splits the model ranks first for a call."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, lru_cache
from itertools import combinations_with_replacement
from typing import NamedTuple

from tilecast.hw_profiles import Gpu
from tilecast.model.predict import predict
from tilecast.model.schedules.choice import KernelChoice
from tilecast.model.schedules.own.attention import tiles_for
from tilecast.model.schedules.own.tiles import Tiles, choices
from tilecast.model.workloads import Attention, Gemm

ONE_DECODE_TILE, MANY_DECODE_TILES = 16, 256  # rows of a KV head: query tokens times its group
# The first M of each tile's range, and the first that no tile holds.
CROSSOVER_ROWS = (1, 2, 3, 5, 9, 17, 33, 65)


class Pick(NamedTuple):
    impl: str
    tiles: Tiles
    splits: int


class Dataflow(NamedTuple):
    """FlashDecoding++'s heuristic for one weight: GEMV below M1, flat GEMM below M2, and then cuBLAS."""

    m1: int
    m2: int

    def impl(self, m: int) -> str:
        return "gemv" if m < self.m1 else "flat-double" if m < self.m2 else "cublas"


@lru_cache(maxsize=4096)
def pick_attention(work: Attention, gpu: Gpu, choice: KernelChoice) -> Pick:
    timed = []
    for impl in [choice.impl] if choice.impl else _candidates(work, gpu, choice):
        for tiles in tiles_for(impl, work, gpu, choice):
            estimate = predict(
                work, gpu, replace(choice, impl=impl, block_m=tiles.block_m, block_n=tiles.block_n)
            )
            timed.append((estimate.time_us, Pick(impl, tiles, estimate.main.launch.splits)))
    return min(timed, key=lambda pair: pair[0])[1]


@lru_cache(maxsize=4096)
def dataflow(n: int, k: int, gpu: Gpu) -> Dataflow:
    """The predicted crossover points for a weight of n x k."""
    return crossovers(lambda impl, m: predict(Gemm(m, n, k), gpu, KernelChoice(impl)).time_us)


def crossovers(time_us: Callable[[str, int], float]) -> Dataflow:
    """The crossover points that lose least over all M, given each kernel's time, predicted or profiled."""
    rows, cost = CROSSOVER_ROWS[:-1], cache(time_us)
    flows = [Dataflow(*pair) for pair in combinations_with_replacement(CROSSOVER_ROWS, 2)]
    return min(flows, key=lambda flow: math.prod(cost(flow.impl(m), m) for m in rows))


def _candidates(work: Attention, gpu: Gpu, choice: KernelChoice) -> list[str]:
    """The kernels worth timing when none is named."""
    if choice.splits or choice.split_policy:
        return ["split-kv"]
    prefill = ["wgmma", "mma"] if gpu.has("wgmma") else ["mma"]
    if choice.has_tiles:
        asked = choice.block_m, choice.block_n
        built = [
            impl
            for impl in (*prefill, "split-kv")
            if any((tiles.block_m, tiles.block_n) == asked for tiles in choices(impl, work.head_dim))
        ]
        return built or ["mma"]
    rows = work.q_len * work.group
    return ["split-kv"] * (rows <= MANY_DECODE_TILES) + prefill * (rows > ONE_DECODE_TILE)
