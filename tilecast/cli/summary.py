"""The few lines of facts under a verdict."""

from collections.abc import Mapping, Sequence
from typing import Any

from tilecast.cli.options import flag
from tilecast.cli.terminal import Styled, printable, say
from tilecast.errors import InputError
from tilecast.hw_profiles import Evidence, Gpu
from tilecast.model.estimate import Traffic
from tilecast.model.llm import Deployment, Memory
from tilecast.model.what_if import WhatIf
from tilecast.readable import duration, listed, metric, percent, size, span

CHECKS = {
    "measured": "checked against tilecast's own timings on this GPU",
    "published": "checked against other people's timings on this GPU",
}


def say_verdict(opening: str, cause: str, remedy: WhatIf | None) -> None:
    say(f"{opening}: {cause}{f'; {remedy}' if remedy else ''}.", style="bold")


def print_facts(named: Mapping[str, str] | None = None, /, **facts: str) -> None:
    """Each fact that is not empty, beside its name."""
    facts = {**(named or {}), **{name.replace("_", " "): fact for name, fact in facts.items() if fact}}
    width = max(map(len, facts))
    for name, fact in facts.items():
        say(fact, indent=Styled(f"  {printable(name):<{width}}  ", "dim"))


def gpu_label(gpu: Gpu) -> str:
    return f"{gpu.name} with {', '.join(gpu.overrides)}" if gpu.overrides else gpu.name


def time_fact(timed: Any) -> str:
    likely = span(timed.low_us, timed.high_us)
    return f"{duration(timed.time_us)} (80% range {likely}); ideal {duration(timed.ideal_us)}"


def rate_fact(timed: Any) -> str:
    flop_rate, byte_rate = (1e6 * amount / timed.time_us for amount in (timed.flops, timed.traffic.hbm_bytes))
    return f"{metric(flop_rate, 'FLOP/s')}; {metric(byte_rate, 'B/s')} from and to HBM"


def traffic_fact(traffic: Traffic) -> str:
    return (
        f"HBM {size(traffic.hbm_bytes)}; L2 {size(traffic.l2_bytes)} ({percent(traffic.l2_hit_rate)} hits); "
        f"shared memory {size(traffic.sram_bytes)}"
    )


def evidence_fact(evidence: Evidence, operations: Sequence[str] = ()) -> str:
    if evidence in CHECKS:
        return f"{evidence}: {CHECKS[evidence]}"
    unchecked = listed(operations) if 0 < len(operations) <= 3 else "this case"
    return Styled(f"extrapolated, since no timing on this GPU checks {unchecked}", "yellow")


def where(deployment: Deployment) -> str:
    return f"{deployment.gpus} x " * (deployment.gpus > 1) + gpu_label(deployment.gpu)


def set_up_fact(deployment: Deployment, *first: str) -> str:
    formats = {"weights": deployment.weight_dtype, "cache": deployment.kv_dtype}
    narrowed = [f"{dtype} {part}" for part, dtype in formats.items() if dtype != deployment.dtype]
    return ", ".join(
        filter(None, [*first, deployment.engine, deployment.layout, deployment.dtype, *narrowed])
    )


def memory_fact(memory: Memory) -> str:
    held = f"{size(memory.weight_bytes)} of weights and {size(memory.kv_bytes)} of cache"
    held += " a GPU" * (memory.deployment.gpus > 1)
    if memory.fits:
        return f"{held}; batch {memory.max_batch:,} would fit"
    return Styled(f"does not fit: {held} are {size(-memory.free_bytes)} too much; {fixes(memory)}", "yellow")


def fixes(memory: Memory) -> str:
    """Each change that would make it fit, cheapest first, with arguments as flags."""
    return InputError("; or ".join(memory.fixes)).spelled(flag)
