"""Time attention on batches that mix prefills and decodes, and write a table that `tilecast predict` scores.

python benchmarks/mixed_batches.py > mixed.csv && tilecast predict mixed.csv

It needs an NVIDIA GPU, torch and FlashAttention-3. Both libraries run their variable-length call on
contiguous keys, which never splits them.
"""

import csv
import random
import sys
from functools import partial
from itertools import accumulate

import torch

import tilecast
from tilecast.validate.measure.fa3_trial import fa3_interface
from tilecast.validate.measure.stopwatch import Stopwatch

BATCHES = 90
HEADS = [(32, 8, 128), (64, 8, 128), (8, 1, 128), (28, 4, 128), (32, 32, 128), (32, 8, 64), (16, 8, 256)]
MAX_CACHE_BYTES = 2**31


def batches():
    """Decodes of log-normal lengths and then one to three prompts, some of them later chunks."""
    draw = random.Random(0)
    while True:
        heads, median = draw.choice(HEADS), 2 ** draw.uniform(8, 13)
        decodes = round(2 ** draw.uniform(1, 8))
        lengths = [(1, 2 + int(median * draw.lognormvariate(0, 0.6))) for _ in range(decodes)]
        for _ in range(draw.choice([1, 1, 2, 3])):
            q_len = int(2 ** draw.uniform(5, 12.5))
            lengths.append((q_len, q_len + draw.choice([0, 0, 2048, 8192])))
        q_lens, kv_lens = zip(*lengths, strict=True)
        if 4 * sum(kv_lens) * heads[1] * heads[2] <= MAX_CACHE_BYTES:
            yield heads, q_lens, kv_lens


def prepare(impl, heads, lengths, starts, draw):
    (q_heads, kv_heads, head_dim), (q_lens, kv_lens) = heads, lengths
    q, (k, v) = draw(sum(q_lens), q_heads, head_dim), (draw(sum(kv_lens), kv_heads, head_dim) for _ in "kv")
    arguments = q, k, v, *starts, max(q_lens), max(kv_lens)
    if impl == "fa3":
        return partial(fa3_interface().flash_attn_varlen_func, *arguments, causal=True)
    return partial(torch.ops.aten._flash_attention_forward, *arguments, 0.0, True, False)


def main() -> None:
    gpu, stopwatch = tilecast.load_gpu(torch.cuda.get_device_name()).name, Stopwatch()
    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(
        ["gpu", "impl", "q_heads", "kv_heads", "head_dim", "causal", "splits", "q_lens", "kv_lens", "time_us"]
    )
    for _, (heads, *lengths) in zip(range(BATCHES), batches(), strict=False):
        starts = [torch.tensor([0, *accumulate(each)], dtype=torch.int32, device="cuda") for each in lengths]
        cells = [",".join(map(str, each)) for each in lengths]
        for impl in ("fa2", "fa3"):
            timing = stopwatch.time(partial(prepare, impl, heads, lengths, starts))
            table.writerow([gpu, impl, *heads, 1, 1, *cells, f"{timing.time_us:.2f}"])
            sys.stdout.flush()


if __name__ == "__main__":
    main()
