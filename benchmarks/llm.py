"""How long whole-model predictions take, against their targets. Run it with `python benchmarks/llm.py`.

A step is timed two ways: with a new batch, so that each of its calls is predicted afresh, and with only a new
context, as in a sweep or a request, where the products are already known. Times are medians of CPU time.
"""

import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import replace

import tilecast

STEP_TARGET_MS = 1.0
COMPARE_TARGET_MS = 2000.0
UNSEEN = itertools.count(1)  # sizes of which no answer can be remembered


def median_ms(call: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.process_time()
        call()
        times.append(1000 * (time.process_time() - start))
    return statistics.median(times)


def step_ms(model: str | tilecast.Model, tp: int) -> tuple[float, float]:
    return (
        median_ms(lambda: tilecast.decode(model, gpu="h100", tp=tp, batch=next(UNSEEN), context=4096), 200),
        median_ms(lambda: tilecast.decode(model, gpu="h100", tp=tp, batch=8, context=next(UNSEEN)), 200),
    )


def deepened(model: tilecast.Model, layers: int) -> tilecast.Model:
    attention, mlp = replace(model.attention[0], layers=layers), replace(model.feed_forward[0], layers=layers)
    return replace(
        model, name=f"{model.name}, {layers:,} layers", attention=(attention,), feed_forward=(mlp,)
    )


def against(time_ms: float, target_ms: float) -> str:
    return f"{time_ms:9.2f} ms {'' if time_ms < target_ms else 'OVER':4}"


def main() -> None:
    llama = tilecast.load_model("llama-3.1-8b")
    others = [(tilecast.load_model(name), 8) for name in ("llama-3.1-405b", "mixtral-8x7b", "deepseek-v3")]
    print(f"{f'decode step, target {STEP_TARGET_MS:g} ms':38}{'new batch':>12}{'new context':>17}")
    for model, tp in [(llama, 1), (deepened(llama, 10_000), 1), *others]:
        times = "".join(against(time_ms, STEP_TARGET_MS) for time_ms in step_ms(model, tp))
        print(f"{f'{model.name}, TP {tp}':38}{times}")
    time_ms = median_ms(lambda: tilecast.compare("llama-3.1-70b", input_len=2048, max_tpot_ms=40), 1)
    print(f"\ncompare, target {COMPARE_TARGET_MS:,.0f} ms")
    print(f"{'llama-3.1-70b on three GPUs':38}{against(time_ms, COMPARE_TARGET_MS)}")


if __name__ == "__main__":
    main()
