"""How many attention predictions one core makes a second, and whether length matters.

pip install aiconfigurator==0.10.0    # the peer, NVIDIA's table-based estimator; optional
python benchmarks/predict.py
"""

import random
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import tilecast

CALLS, REPEATS = 2000, 5
USUAL_TOKENS = range(128, 16384)

Predictor = Callable[[int, int], object]  # of a batch and a length, for 32/8 heads of 128 on H100


def ours(impl: str | None, phase: str, batch: int, tokens: int) -> object:
    heads = {"q_heads": 32, "kv_heads": 8, "head_dim": 128}
    return tilecast.attention(
        gpu="h100", impl=impl, phase=phase, causal=True, batch=batch, kv_len=tokens, **heads
    )


def peers() -> dict[str, Predictor]:
    if find_spec("aiconfigurator") is None:
        print("aiconfigurator is not installed, so there is no peer to compare with")
        return {}
    from aiconfigurator.sdk import common, perf_database

    tables = perf_database.get_database("h100_sxm", "vllm", "0.14.0")
    cache, maths = common.KVCacheQuantMode.bfloat16, common.FMHAQuantMode.bfloat16
    return {
        "aiconfigurator decode": lambda b, s: tables.query_generation_attention(b, s, 32, 8, cache),
        "aiconfigurator prefill": lambda b, s: tables.query_context_attention(b, s, 0, 32, 8, cache, maths),
    }


def microseconds(predict: Predictor, tokens: range = USUAL_TOKENS) -> float:
    """The best of a few passes, each on new shapes, so that no cache of answers can help."""
    draw, passes = random.Random(0), []
    for _ in range(REPEATS):
        shapes = [(draw.randint(1, 64), draw.choice(tokens)) for _ in range(CALLS)]
        start = time.process_time()
        for shape in shapes:
            predict(*shape)
        passes.append(time.process_time() - start)
    return 1e6 * min(passes) / CALLS


def main() -> None:
    predictors: dict[str, Predictor] = {
        f"tilecast {impl} {phase}": partial(ours, impl, phase)
        for impl in ("fa2", "fa3", "cudnn")
        for phase in ("decode", "prefill")
    }
    for name, predict in (predictors | peers()).items():
        each_us = microseconds(predict)
        print(f"{name:24}{each_us:7.0f} us {1e6 / each_us:8,.0f} a second")
    short_us, long_us = (microseconds(partial(ours, None, "prefill"), range(n, 2 * n)) for n in (256, 2**20))
    print(f"a million-token prefill takes {long_us / short_us:.2f} times as long to predict as a short one")


if __name__ == "__main__":
    main()
