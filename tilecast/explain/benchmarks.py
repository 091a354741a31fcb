"""Why a measured server differs from its simulation: the likely causes, from which figures disagree."""

from collections.abc import Iterator, Mapping

from tilecast.readable import duration
from tilecast.serving import Simulation

DIFFERENT = 1.2  # a factor beyond the simulation's usual error


def causes(run: Simulation, measured: Mapping[str, float]) -> Iterator[str]:
    def first(*keys: str) -> tuple[float, float]:
        key = next((key for key in keys if key in measured and getattr(run, key)), None)
        return (measured[key], getattr(run, key)) if key else (1.0, 1.0)

    # The median gap between tokens is a plain decode step.
    step_ms, predicted_step_ms = first("itl_p50_ms", "tpot_p50_ms", "tpot_ms")
    ttft_ms, predicted_ttft_ms = first("ttft_ms", "ttft_p50_ms")
    slow_steps = step_ms > DIFFERENT * predicted_step_ms
    if slow_steps:
        yield (
            f"Decode steps took {duration(1e3 * (step_ms - predicted_step_ms))} longer than predicted. "
            "The usual cause is the host: a slow CPU, eager mode, or scheduling that does not run ahead."
        )
    elif predicted_step_ms > DIFFERENT * step_ms:
        yield (
            "Decode steps were faster than predicted. Check `tp`, `replicas`, `weight_dtype` and `kv_dtype`, "
            "and whether the server speculated."
        )
    if ttft_ms > DIFFERENT * predicted_ttft_ms:
        yield (
            f"TTFT was {duration(1e3 * (ttft_ms - predicted_ttft_ms))} longer than predicted"
            f"{'' if slow_steps else ', with no slower decode steps'}. The usual causes are a server "
            "that was still warming up, a slow host or client, and a lower `max_seqs`."
        )
    elif predicted_ttft_ms > DIFFERENT * ttft_ms:
        yield (
            "TTFT was shorter than predicted. A benchmark that repeats its seed finds its prompts in "
            "the prefix cache, which `prefix_len` describes. Also check `chunk_size`."
        )
    if run.preemptions:
        yield f"The simulated cache was full, with {run.preemptions:,} preemptions; check `memory_fraction`."
    parts = {"queueing": run.ttft_queue_ms, "the host": run.ttft_host_ms, "the GPU": run.ttft_gpu_ms}
    yield (
        "Of the predicted TTFT, "
        + ", ".join(f"{name} takes {duration(1e3 * ms)}" for name, ms in parts.items())
        + "."
    )
