"""Our kernels against the libraries, in one run on this machine's GPU.

    python benchmarks/kernels.py [--csv FILE] [--only KERNEL]

Each figure is a geometric mean of the library's time over ours, so above 1 ours is faster. Our kernels
choose their own tiles and splits. The exit status is 1 if a target, set for an H100, is missed.
On Hopper, FlashAttention-3 must be installed.
"""

import argparse
import csv
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from pathlib import Path
from statistics import geometric_mean

from tilecast.errors import InputError
from tilecast.hw_profiles import Gpu
from tilecast.model.schedules.own.pick import CROSSOVER_ROWS, crossovers, dataflow
from tilecast.validate.measure.card import Card
from tilecast.validate.measure.fa3_trial import Fa3Trial
from tilecast.validate.measure.serving.flash import fa3_interface
from tilecast.validate.measure.shapes import LAYERS
from tilecast.validate.measure.trials import Trial, decode, gemm, prefill

# Batch, query heads, KV heads and tokens.
ROUND_PREFILLS = [(16384 // length, 32, 8, length) for length in (1024, 2048, 4096, 8192, 16384)]
RAGGED_PREFILLS = [
    (1, 32, 8, 1100),
    (6, 12, 12, 1777),
    (2, 28, 4, 3000),
    (1, 64, 8, 5555),
    (1, 16, 16, 13001),
]
KEYS = (512, 2048, 8192, 65536)
MOST_KV_BYTES = 4 * 2**30  # two launches' caches must fit in the stopwatch's pool
MODELS = ("Llama2-7B", "Llama2-13B", "OPT-6.7B", "ChatGLM2-6B")
WEIGHTS = sorted({weight for model in MODELS for weight in LAYERS[model]})


@dataclass(frozen=True)
class Contest:
    title: str
    trials: list[Trial]
    libraries: tuple[str, ...]  # on each shape, the fastest of them counts
    target: float


def contests(gpu: Gpu) -> Iterator[Contest]:
    def prefills(impl: str, shapes: list[tuple[int, int, int, int]]) -> list[Trial]:
        return [
            prefill(impl, batch, (q_heads, kv_heads, dim), length, causal=causal)
            for dim, causal, (batch, q_heads, kv_heads, length) in product((64, 128), (False, True), shapes)
        ]

    def decodes(batches: tuple[int, ...], *layouts: tuple[int, int]) -> list[Trial]:
        return [
            decode("split-kv", batch, (q_heads, kv_heads, 128), keys)
            for batch, (q_heads, kv_heads), keys in product(batches, layouts, KEYS)
            if batch * kv_heads * keys * 512 <= MOST_KV_BYTES
        ]

    yield Contest("mma.sync prefill", prefills("mma", ROUND_PREFILLS), ("fa2",), 0.95)
    fastest = ("fa3", "cudnn") if gpu.has("wgmma") else ("cudnn",)
    if gpu.has("wgmma"):
        yield Contest("Hopper prefill", prefills("wgmma", ROUND_PREFILLS + RAGGED_PREFILLS), fastest, 1.0)
    yield Contest(
        "decode", decodes((1, 8, 32, 128), (32, 8), (32, 32), (64, 8), (8, 1)), ("fa2", *fastest), 1.1
    )
    yield Contest("decode, few heads", decodes((1, 2, 4), (8, 1), (16, 2)), ("fa2",), 1.3)
    products: list[Trial] = [
        gemm("gemv" if m < dataflow(*weight, gpu).m1 else "flat-double", m, weight)
        for weight, m in product(WEIGHTS, (1, 2, 4, 8))
    ]
    yield Contest("GEMV and flat GEMM", products, ("cublas",), 1.0)


def run_by(library: str, trial: Trial) -> Trial:
    return Fa3Trial.of(trial) if library == "fa3" else replace(trial, impl=library)


def print_crossovers(gpu: Gpu, time_us: Callable[[Trial], float]) -> None:
    print(f"\n{'weight, n x k':20}{'predicted M1, M2':18}{'profiled M1, M2':18}mean loss of the prediction")
    for weight in LAYERS["Llama2-7B"]:
        predicted = dataflow(*weight, gpu)
        profiled = crossovers(lambda impl, m, weight=weight: time_us(gemm(impl, m, weight)))
        loss = geometric_mean(
            time_us(gemm(predicted.impl(m), m, weight)) / time_us(gemm(profiled.impl(m), m, weight))
            for m in CROSSOVER_ROWS
        )
        print("{:5} x {:<12}{:2}, {:<14}{:2}, {:<14}{:.1%}".format(*weight, *predicted, *profiled, loss - 1))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--csv", type=Path, help="also save each shape's times")
    parser.add_argument("--only", metavar="KERNEL", help="run only this row of the first table")
    options = parser.parse_args()
    try:
        card = Card()
        gpu = card.nearest_profile()
        chosen = [contest for contest in contests(gpu) if options.only in (None, contest.title)]
        if not chosen:
            raise InputError(f"--only takes one of {[contest.title for contest in contests(gpu)]}")
        if any("fa3" in contest.libraries for contest in chosen):
            fa3_interface()
    except InputError as error:
        parser.error(str(error))
    if not options.only:
        card.compile_kernels()
    time_us = cache(lambda trial: card.time(trial).time_us)

    print(f"{card.versions}\n\n{'kernel':20}{'against':18}shapes   ratio   worst    best  target")
    rows, missed = [], False
    for contest in chosen:
        ratios = []
        for trial in contest.trials:
            library_us, library = min((time_us(run_by(name, trial)), name) for name in contest.libraries)
            ratios.append(library_us / time_us(trial))
            rows.append((contest.title, trial, f"{time_us(trial):.2f}", f"{library_us:.2f}", library))
        figures = geometric_mean(ratios), min(ratios), max(ratios), contest.target
        missed |= figures[0] < contest.target
        print(f"{contest.title:20}{', '.join(contest.libraries):18}{len(ratios):6}", end="")
        print(*(f"{figure:8.2f}" for figure in figures), sep="", flush=True)

    if not options.only:
        print_crossovers(gpu, time_us)
    if options.csv:
        with options.csv.open("w", newline="") as file:
            csv.writer(file).writerows([("contest", "trial", "time_us", "library_us", "library"), *rows])
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
