"""Time Triton tiles, FlexAttention's masks and FlashInfer's cascade, as tables for validate/recorded/.

    python benchmarks/tiles.py h100-sxm FOLDER tiles flex masks cascade

Processes compile side by side and take turns at the GPU. `cascade` needs flashinfer-python.
"""

import argparse
import csv
import multiprocessing
import os
import random
import sys
import time
from itertools import product
from pathlib import Path

import numpy as np

from tilecast.model.block_mask import block_mask_of
from tilecast.validate.measure.stopwatch import REPLAYS, Stopwatch, Timing, capture, launch_count

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"

SHAPE = ("gpu", "impl", "phase", "batch", "q_heads", "kv_heads", "q_len", "kv_len", "head_dim", "causal")
TILE = ("block_m", "block_n", "stages", "warps")
TIME, COMPILED = ("time_us", "spread_pct"), ("smem_bytes", "regs", "spills")
COLUMNS = {
    "tiles": (*SHAPE, *TILE, *TIME, *COMPILED),
    "flex": (*SHAPE, *TILE, *TIME, "kernel"),
    "masks": (*SHAPE, *TILE, *TIME, "pattern", "block_mask"),
    "cascade": (*SHAPE, "shared_prefix", *TIME),
}
# By head dim and causal: each size's batch, query heads, KV heads and length.
SIZES = {
    (64, 0): [(2, 20, 20, 1024), (1, 14, 2, 8192)],
    (64, 1): [(8, 10, 10, 768), (1, 32, 8, 6144)],
    (128, 0): [(3, 16, 4, 1280), (1, 10, 10, 7168)],
    (128, 1): [(2, 28, 4, 1024), (1, 20, 4, 8192)],
    (256, 0): [(4, 8, 4, 1024), (1, 8, 1, 6144)],
    (256, 1): [(3, 10, 2, 1536), (1, 8, 4, 8192)],
    (32, 0): [(4, 16, 16, 2048)],
    (32, 1): [(2, 24, 24, 4096)],
}
USUAL_TILES = list(product((64, 128), (32, 64, 128), (1, 2, 3), (4, 8)))
FLEX_TILES = {64: (128, 128, 3, 4), 128: (128, 64, 3, 8), 256: (64, 32, 3, 4)}  # its defaults on Hopper
MASKED_SIZES = [
    (1, 32, 8, 8192, 128),
    (2, 16, 16, 4096, 64),
    (1, 12, 12, 16384, 128),
    (2, 8, 4, 6144, 256),
    (4, 20, 4, 2048, 128),
]
MOST_SPREAD_PCT = 5
BLOCK, PAGE = 128, 16


def shape(batch, q_heads, kv_heads, length, head_dim, causal, tile=(), phase="prefill", **more):
    sizes = ("triton", phase, batch, q_heads, kv_heads, length, length, head_dim, causal)
    return dict(zip(SHAPE[1:], sizes, strict=True)) | dict(zip(TILE, tile, strict=False)) | more


def modest(dim, block_m, block_n, stages, warps):
    """Whether a tile fits in shared memory, and its accumulators come near to fitting in registers."""
    return (
        2 * dim * (block_m + 2 * stages * block_n) < 227 * 1024 and block_m * (dim + block_n) <= 7168 * warps
    )


def tiles_jobs(draw):
    """Each job is a list of rows that one compiled kernel serves."""
    for ((dim, causal), sizes), tile in product(list(SIZES.items())[:6], USUAL_TILES):
        yield [shape(*size, dim, causal, tile) for size in sizes]
    wide = product(
        SIZES, product((16, 32, 64, 128, 256), (16, 32, 64, 128, 256), (1, 2, 3, 4), (2, 4, 8, 16))
    )
    wide = [
        (key, tile)
        for key, tile in wide
        if modest(key[0], *tile) and (key[0] == 32 or tile not in USUAL_TILES)
    ]
    for key, tile in draw.sample(wide, 150):
        yield [shape(*SIZES[key][0], *key, tile)]
    backward = product(list(SIZES)[:4], product((32, 64, 128), (64, 128), (1, 2, 3), (4, 8)))
    for key, tile in draw.sample(list(backward), 60):
        yield [shape(*draw.choice(SIZES[key]), *key, tile, "backward")]


def flex_jobs(draw):
    for (dim, causal), sizes in list(SIZES.items())[:6]:
        tiles = [tile for tile in USUAL_TILES if modest(dim, *tile) and tile != FLEX_TILES[dim]]
        for size in sizes:
            for tile in (FLEX_TILES[dim], *draw.sample(tiles, 5)):
                yield [shape(*size, dim, causal, tile, kernel="FlexAttention")]


def masks_jobs(_):
    sparse = ("random 0.05", "random 0.15", "random 0.4", "local 3", "global 2", "strided 8")
    for size in MASKED_SIZES:
        for tile in ((), (64, 32 if size[-1] == 256 else 64, 2, 4)):
            yield [shape(*size, 0, tile, pattern=pattern) for pattern in sparse]
            yield [shape(*size, 1, tile, pattern=f"documents {count}") for count in (3, 8, 24)]
        yield [
            shape(*size, 1, pattern=pattern)
            for pattern in ("branches 4", "branches 12", "random 0.3", "global 4")
        ]
    trees = (8, 32, 8, 128, 4096), (2, 24, 8, 256, 8192), (32, 16, 4, 128, 1024)
    for batch, q_heads, kv_heads, q_len, kv_len in trees:
        yield [shape(batch, q_heads, kv_heads, kv_len, 128, 0, pattern="drafts 3", q_len=q_len)]


def cascade_jobs(draw):
    layouts = ((32, 8), (64, 8), (28, 4), (16, 16), (8, 1), (40, 8))
    sizes = list(product((4, 16, 48, 128, 256), (1024, 4096, 16384, 32768), (64, 256, 1024, 2048)))
    for heads in layouts:
        yield [
            shape(
                batch,
                *heads,
                prefix + own,
                128,
                0,
                phase="decode",
                impl="flashinfer",
                q_len=1,
                shared_prefix=prefix,
            )
            for batch, prefix, own in draw.sample(sizes, 14)
        ]


def time_tiles(row):
    import torch
    import triton_flash

    batch, length, q_heads, kv_heads, dim = (
        row[key] for key in ("batch", "q_len", "q_heads", "kv_heads", "head_dim")
    )
    options = {
        "HEAD_DIM": dim,
        "CAUSAL": bool(row["causal"]),
        "BLOCK_M": row["block_m"],
        "BLOCK_N": row["block_n"],
    }
    options |= {"num_stages": row["stages"], "num_warps": row["warps"]}
    sizes, half = (length, q_heads, kv_heads), torch.bfloat16
    if row["phase"] == "backward":
        kernel = triton_flash.backward.warmup(*[half] * 7, *[torch.float32] * 2, *sizes, **options, grid=(1,))
    else:
        kernel = triton_flash.forward.warmup(*[half] * 4, *sizes, **options, grid=(1,))
    if kernel.metadata.shared > torch.cuda.get_device_properties().shared_memory_per_block_optin:
        return {"smem_bytes": kernel.metadata.shared}

    def prepare(draw):
        q, k, v = (draw(batch, length, heads, dim) for heads in (q_heads, kv_heads, kv_heads))
        if row["phase"] == "prefill":
            grid = (length // row["block_m"], batch * q_heads)
            return lambda: triton_flash.forward[grid](q, k, v, torch.empty_like(q), *sizes, **options)
        out, dout = draw(*q.shape), draw(*q.shape)
        log_sums = torch.full((batch, q_heads, length), 12.0, device="cuda")

        def call():
            dq, dk, dv, row_sums = map(torch.empty_like, (q, q, q, log_sums))
            triton_flash.sum_rows[length // 64, batch * q_heads](
                out, dout, row_sums, length, q_heads, dim, 64
            )
            grid = (length // row["block_n"], batch * q_heads)
            triton_flash.backward[grid](q, k, v, dout, dq, dk, dv, log_sums, row_sums, *sizes, **options)
            return q_heads > kv_heads and [
                part.view(batch, length, kv_heads, -1, dim).sum(3) for part in (dk, dv)
            ]

        return call

    return timed(prepare) | {
        "smem_bytes": kernel.metadata.shared,
        "regs": kernel.n_regs,
        "spills": kernel.n_spills,
    }


def block_pattern(name, amount, blocks, draw):
    rows, columns = np.indices((blocks, blocks))
    if name == "random":
        return (draw.random((blocks, blocks)) < amount) | (rows == columns)
    if name == "branches":  # a quarter of the tokens are a trunk, which every branch continues
        branch = np.sort(draw.integers(amount, size=blocks))
        return (columns < blocks // 4) | (branch[rows] == branch[columns])
    if name == "strided":
        return (rows // amount == columns // amount) | (columns % amount == 0)
    return (abs(rows - columns) <= amount) | ((name == "global") & (np.minimum(rows, columns) < amount))


def mask_of(row):
    """FlexAttention's rule for a score, and tilecast's mask if that is finer than the blocks."""
    import torch

    name, amount = row["pattern"].split()
    q_len, kv_len, draw = row["q_len"], row["kv_len"], np.random.default_rng(row["q_heads"])
    if name == "documents":
        ends = np.sort(draw.integers(kv_len, size=int(amount) - 1))
        ids = torch.tensor(np.searchsorted(ends, np.arange(kv_len)), dtype=torch.int32, device="cuda")
        return lambda b, h, query, key: (ids[query] == ids[key]) & (query >= key), None
    if name == "drafts":  # each drafted token sees the context and its own ancestors
        tree = np.eye(q_len, dtype=bool)
        for token in range(1, q_len):
            tree[token] |= tree[(token - 1) // int(amount)]
        tokens = np.hstack([np.ones((q_len, kv_len - q_len), bool), tree])
        seen = torch.tensor(tokens, device="cuda")
        return lambda b, h, query, key: seen[query, key], tokens
    table = torch.tensor(block_pattern(name, float(amount), kv_len // BLOCK, draw), device="cuda")
    if row["causal"]:
        return lambda b, h, query, key: table[query // BLOCK, key // BLOCK] & (query >= key), None
    return lambda b, h, query, key: table[query // BLOCK, key // BLOCK], None


def time_flex(row):
    import torch
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    found, mask = {}, None
    with turn:
        if "pattern" in row:
            rule, tokens = mask_of(row)
            mask = create_block_mask(rule, None, None, row["q_len"], row["kv_len"])
            found["block_mask"] = block_mask_of(mask.to_dense() if tokens is None else tokens)
        elif row["causal"]:
            mask = create_block_mask(
                lambda b, h, query, key: query >= key, None, None, row["q_len"], row["kv_len"]
            )
        torch.cuda.synchronize()
    names = dict(zip(TILE, ("BLOCK_M", "BLOCK_N", "num_stages", "num_warps"), strict=True))
    options = {names[key]: row[key] for key in TILE if key in row}
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)

    def prepare(draw):
        sizes = (("q_len", "q_heads"), ("kv_len", "kv_heads"), ("kv_len", "kv_heads"))
        q, k, v = (
            draw(row["batch"], row[length], row[heads], row["head_dim"]).transpose(1, 2)
            for length, heads in sizes
        )
        return lambda: compiled(q, k, v, block_mask=mask, enable_gqa=True, kernel_options=options)

    return found | timed(prepare)


def time_cascade(row):
    import flashinfer
    import torch

    batch, shared = row["batch"], row["shared_prefix"] // PAGE
    own = row["kv_len"] // PAGE - shared
    pages = torch.randperm(shared + batch * own, dtype=torch.int32, device="cuda")

    def whole(*numbers):
        return torch.tensor(numbers, dtype=torch.int32, device="cuda")

    wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(
        2, torch.empty(2**28, dtype=torch.uint8, device="cuda")
    )
    wrapper.plan(
        [whole(0, batch), whole(*range(batch + 1))],
        [whole(0, shared), own * whole(*range(batch + 1))],
        [pages[:shared].clone(), pages[shared:].clone()],
        [whole(PAGE), whole(*[PAGE] * batch)],
        *(row["q_heads"], row["kv_heads"], row["head_dim"], PAGE),
        q_data_type=torch.bfloat16,
    )

    def prepare(draw):
        q, cache = (
            draw(batch, row["q_heads"], row["head_dim"]),
            draw(len(pages), 2, PAGE, row["kv_heads"], row["head_dim"]),
        )
        return lambda: wrapper.run(q, cache)

    return timed(prepare)


TABLES = {
    "tiles": (tiles_jobs, time_tiles),
    "flex": (flex_jobs, time_flex),
    "masks": (masks_jobs, time_flex),
    "cascade": (cascade_jobs, time_cascade),
}


def start(lock, pool_bytes):
    import torch

    global turn, stopwatch
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 10_000
    turn, stopwatch = lock, Stopwatch(pool_bytes)
    stopwatch.pool.draw(1)


def timed(prepare):
    """As `Stopwatch.time`, but holding the GPU only for the replays."""
    pool = stopwatch.pool
    pool.rewind()
    first = prepare(pool.draw)
    first()
    graph = capture([first])
    with turn:
        launches = launch_count(stopwatch.replay_us(graph), pool.drawn_bytes, pool.size_bytes)
    graph = capture([first, *(prepare(pool.draw) for _ in range(launches - 1))])
    with turn:
        replays_us = [stopwatch.replay_us(graph) for _ in range(1 + REPLAYS)]
        time.sleep(sum(replays_us) / 1e6)
    timing = Timing.of(replays_us[1:], launches)
    if timing.spread_pct > MOST_SPREAD_PCT:
        raise RuntimeError("another process's first launch disturbed the replays")
    return {"time_us": round(timing.time_us, 2), "spread_pct": round(timing.spread_pct, 1)}


def run(job):
    table, rows = job
    done = []
    for row in rows:
        try:
            done.append(row | TABLES[table][1](row))
        except Exception as error:  # one tile that the compiler refuses must not end the run
            print(f"skipped {row}: {str(error)[:300]}", file=sys.stderr)
    return table, done


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("gpu", help="the card's name in `tilecast gpus`")
    parser.add_argument("folder", type=Path)
    parser.add_argument("tables", nargs="+", choices=TABLES)
    parser.add_argument("--processes", type=int, default=max(1, os.cpu_count() - 1))
    asked = parser.parse_args()
    jobs = [(table, rows) for table in asked.tables for rows in TABLES[table][0](random.Random(0))]
    random.Random(0).shuffle(jobs)
    jobs.sort(
        key=lambda job: len(job[1]) == 1 and job[0] == "tiles"
    )  # a run cut short still has whole sweeps
    writers = {}
    for table in asked.tables:
        file = (asked.folder / f"{table}.csv").open("x", buffering=1)
        writers[table] = csv.DictWriter(file, COLUMNS[table], lineterminator="\n")
        writers[table].writeheader()
    context = multiprocessing.get_context("spawn")
    with context.Pool(asked.processes, start, (context.Lock(), 2**31)) as pool:
        for table, rows in pool.imap_unordered(run, jobs):
            writers[table].writerows({"gpu": asked.gpu} | row for row in rows)


if __name__ == "__main__":
    main()
