"""The few lines of facts under a verdict."""

from typing import Any

from tilecast.cli.terminal import Styled, say
from tilecast.hw_profiles import Gpu
from tilecast.model.estimate import Traffic
from tilecast.model.what_if import WhatIf
from tilecast.readable import duration, metric, percent, size, span

EVIDENCE = {
    "measured": "measured: checked against tilecast's own timings on this GPU",
    "published": "published: checked against other people's timings on this GPU",
    "extrapolated": Styled("extrapolated: no timing checks this case, hence the wide range", "yellow"),
}


def say_verdict(opening: str, cause: str, remedy: WhatIf | None) -> None:
    say(f"{opening}: {cause}{f'; {remedy}' if remedy else ''}.", style="bold")


def print_facts(**facts: str) -> None:
    width = max(map(len, facts))
    for name, fact in facts.items():
        if fact:
            say(fact, indent=Styled(f"  {name.replace('_', ' '):<{width}}  ", "dim"))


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
