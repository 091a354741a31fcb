"""Our paged attention against FlashInfer and vLLM's FlashAttention-3, and our decoder's step against vLLM.

    python benchmarks/decoder.py [--csv FILE]       the two contests; needs flashinfer-python and vllm
    python benchmarks/decoder.py --table FILE       time our side of a table's rows, to standard output

Each figure is a geometric mean of the peer's time over ours, so above 1 ours is faster. The exit status is
1 if a target, set for an H100, is missed. A table is one of the recorded paged or decoder tables, or like it.
"""

import argparse
import statistics
import sys
import time
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise, product
from pathlib import Path

import numpy as np
import torch

from tilecast import kernels
from tilecast.tables.read import read_rows
from tilecast.tables.write import write_csv
from tilecast.validate.measure.card import Card, NoGpuError, relative_error
from tilecast.validate.measure.decoder_trials import skip_to
from tilecast.validate.measure.stopwatch import Timing

PAGED_TARGET, STEP_TARGET = 1.05, 1.1
LOG_DEVIATION = 0.6
MOST_KV_BYTES = 3.5 * 2**30  # two launches' caches must fit in the stopwatch's pool
MOST_DISAGREEMENT = {"bf16": 0.01, "fp8": 0.08}  # FA3 also rounds queries and weights to fp8
VLLM_GRAPH_SPLITS = 32
# A vLLM 0.24.0 server's median ITL on H100 SXM, sampling included, by batch: at 2,030 and about 550 keys.
VLLM_ITL_US = {1: 6273.0, 4: 6392.0}
WARM_STEPS, TIMED_STEPS = 4, 24
REST_S = 0.25  # a large model lowers the clock, and would slow a small one that followed at once


@dataclass(frozen=True)
class Paged:
    q_heads: int
    kv_heads: int
    kv_lens: tuple[int, ...]
    page_size: int
    kv_dtype: str = "bf16"
    head_dim: int = 128
    window: int = 0

    @cached_property
    def page_counts(self):
        return [-(-length // self.page_size) for length in self.kv_lens]

    @cached_property
    def indices(self):
        """A table of shuffled pages, and the lengths."""
        pages = torch.randperm(sum(self.page_counts), generator=torch.Generator().manual_seed(0))
        table = torch.nn.utils.rnn.pad_sequence(pages.split(self.page_counts), batch_first=True)
        return table.int().cuda(), torch.tensor(self.kv_lens, dtype=torch.int32, device="cuda")

    @property
    def kv_bytes(self):
        return sum(self.kv_lens) * self.kv_heads * self.head_dim * (2 if self.kv_dtype == "fp8" else 4)

    def inputs(self, draw):
        pages = sum(self.page_counts), self.page_size, self.kv_heads, self.head_dim
        q = draw(len(self.kv_lens), 1, self.q_heads, self.head_dim)
        return q, draw(*pages, dtype=self.kv_dtype), draw(*pages, dtype=self.kv_dtype)

    def cells(self):
        return {
            **{"phase": "decode", "q_heads": self.q_heads, "kv_heads": self.kv_heads},
            **{"head_dim": self.head_dim, "window": self.window, "dtype": "bf16", "kv_dtype": self.kv_dtype},
            **{"page_size": self.page_size, "kv_lens": ",".join(map(str, self.kv_lens))},
        }


def ours(shape):
    return lambda q, k, v: lambda: kernels.paged_attention(q, k, v, *shape.indices, shape.window)


@cache
def flashinfer_wrapper():
    import flashinfer

    workspace = torch.zeros(2**28, dtype=torch.uint8, device="cuda")
    return flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, use_tensor_cores=True, backend="fa2")


def flashinfer(shape):
    """Its plan is made on the host for these very lengths, and is not timed."""
    (table, lengths), wrapper = shape.indices, flashinfer_wrapper()
    wrapper.plan(
        lengths.new_tensor(np.cumsum([0, *shape.page_counts])),
        torch.cat([row[:count] for row, count in zip(table, shape.page_counts, strict=True)]),
        (lengths - 1) % shape.page_size + 1,
        *(shape.q_heads, shape.kv_heads, shape.head_dim, shape.page_size),
        q_data_type=torch.bfloat16,
        kv_data_type=torch.float8_e4m3fn if shape.kv_dtype == "fp8" else torch.bfloat16,
    )
    return lambda q, k, v: lambda: wrapper.run(q[:, 0], (k, v))[:, None]


def fa3(shape, splits=VLLM_GRAPH_SPLITS):
    """As vLLM calls it. Neither its scheduler nor the cast of the queries to fp8 is timed."""
    from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

    (table, lengths), batch, longest = shape.indices, len(shape.kv_lens), max(shape.kv_lens)
    starts = torch.arange(batch + 1, dtype=torch.int32, device="cuda")
    dtype = torch.float8_e4m3fn if shape.kv_dtype == "fp8" else torch.bfloat16
    common = {"cu_seqlens_q": starts, "causal": True, "num_splits": splits}
    sizes = batch, 1, longest, shape.q_heads, shape.kv_heads, shape.head_dim
    plan = get_scheduler_metadata(*sizes, lengths, dtype, page_size=shape.page_size, **common)
    common |= {"max_seqlen_q": 1, "max_seqlen_k": longest, "seqused_k": lengths, "block_table": table}

    def bind(q, k, v):
        q = q[:, 0].to(dtype)
        return lambda: flash_attn_varlen_func(q, k, v, scheduler_metadata=plan, fa_version=3, **common)[
            :, None
        ]

    return bind


PEERS = {"flashinfer": flashinfer, "fa3": fa3, "fa3, its own splits": lambda shape: fa3(shape, 0)}


def paged_shapes():
    random = np.random.default_rng(0)
    for (batch, median), heads in product(
        product((1, 8, 32, 128), (1024, 4096, 32768)), ((32, 8), (28, 4), (8, 1))
    ):
        lengths = tuple(int(n) for n in np.ceil(median * random.lognormal(0, LOG_DEVIATION, batch)))
        for page_size, kv_dtype in product((16, 64), ("bf16", "fp8")):
            if (shape := Paged(*heads, lengths, page_size, kv_dtype)).kv_bytes <= MOST_KV_BYTES:
                yield shape


def time_paged(card, shape, impl=ours):
    """Checks a peer's answer against ours, and then times it."""
    bind = impl(shape)
    if impl is not ours:
        card.stopwatch.pool.rewind()
        inputs = shape.inputs(card.stopwatch.pool.draw)
        error = relative_error(bind(*inputs)(), ours(shape)(*inputs)())
        if not error < MOST_DISAGREEMENT[shape.kv_dtype]:
            raise RuntimeError(f"a peer's result is {error:.2g} away from ours on {shape}")
    return card.stopwatch.time(lambda draw: bind(*shape.inputs(draw)))


def time_steps(decoder, batch, context):
    """The median time from one call of `step` to the next, over steps that average `context` keys."""
    skip_to(decoder, batch, context - WARM_STEPS - TIMED_STEPS // 2)
    tokens = torch.randint(decoder.model.vocab, (WARM_STEPS + TIMED_STEPS, batch), device="cuda")
    ends = [torch.cuda.Event(enable_timing=True) for _ in tokens]
    torch.cuda.synchronize()
    time.sleep(REST_S)
    for step, end in zip(tokens, ends, strict=True):
        decoder.step(step)
        end.record()
    torch.cuda.synchronize()
    return Timing.of([1e3 * a.elapsed_time(b) for a, b in pairwise(ends[WARM_STEPS - 1 :])], 1)


def timed_row(card, impl, cells, timing):
    figures = {"time_us": f"{timing.time_us:.2f}", "spread_pct": f"{timing.spread_pct:.1f}"}
    return {"gpu": card.nearest_profile().name, "impl": impl, **cells, **figures}


def step_row(card, model, batch, context):
    decoder = kernels.Decoder(model, max_batch=batch, max_context=context + TIMED_STEPS)
    cells = {"model": model, "phase": "decode", "batch": batch, "context": context, "dtype": "bf16"}
    return timed_row(card, "own", cells, time_steps(decoder, batch, context))


def table_row(card, given):
    if "model" in given:
        return step_row(card, given["model"], given["batch"], given["context"])
    sizes = {name: given[name] for name in Paged.__dataclass_fields__ if name in given}
    shape = Paged(**sizes | {"kv_lens": tuple(given["kv_lens"])})
    return timed_row(card, "paged", shape.cells(), time_paged(card, shape))


def report(title, ratios, target):
    figures = statistics.geometric_mean(ratios), min(ratios), max(ratios), target
    print(f"{title:36}{len(ratios):6}", *(f"{figure:8.2f}" for figure in figures), sep="", flush=True)
    return figures[0] >= target


def contests(card, path):
    print(f"{card.versions}\n\n{'':36}shapes   ratio   worst    best  target")
    rows, ratios = [], {"bf16": [], "fp8": []}
    for shape in paged_shapes():
        timings = {name: time_paged(card, shape, impl) for name, impl in ({"paged": ours} | PEERS).items()}
        rows += [timed_row(card, name, shape.cells(), timing) for name, timing in timings.items()]
        fastest_us = min(timings[name].time_us for name in PEERS)
        ratios[shape.kv_dtype].append(fastest_us / timings["paged"].time_us)
    if path:
        with path.open("w", newline="") as file:
            write_csv(rows, list(rows[0]), file)
    met = report("paged decode", ratios["bf16"] + ratios["fp8"], PAGED_TARGET)
    for kv_dtype, its in ratios.items():
        report(f"  {kv_dtype} cache", its, PAGED_TARGET)

    steps = [step_row(card, "llama-3.1-8b", *shape) for shape in product(VLLM_ITL_US, (512, 1024, 2048))]
    speedups = [VLLM_ITL_US[row["batch"]] / float(row["time_us"]) for row in steps]
    met &= report("a step of Llama-3.1-8B", speedups, STEP_TARGET)
    for row in steps:
        print(f"  batch {row['batch']}, {row['context']:,} keys: {float(row['time_us']) / 1e3:.2f} ms")
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--csv", type=Path, help="also save each paged shape's times")
    either.add_argument("--table", type=Path, help="time these rows and not the contests")
    arguments = parser.parse_args()
    try:
        card = Card()
    except NoGpuError as error:
        parser.error(str(error))
    if not arguments.table:
        return int(not contests(card, arguments.csv))
    rows = [table_row(card, row.arguments) for row in read_rows(arguments.table)]
    write_csv(rows, list(rows[0]), sys.stdout)
    return 0


if __name__ == "__main__":
    sys.exit(main())
