"""The few lines of facts under a verdict."""

from collections.abc import Mapping, Sequence

from tilecast.cli.render.terminal import INDENT, Styled, print_table, say
from tilecast.errors import flag, respelled
from tilecast.explain.checkpoints import weights_fact
from tilecast.explain.remedies import WhatIf
from tilecast.explain.verdicts import EVIDENCE, label_of
from tilecast.hw_profiles import Evidence, Gpu
from tilecast.model.estimate import Estimate
from tilecast.model.llm import Deployment, Memory, Step
from tilecast.model.resources import Traffic
from tilecast.readable import duration, energy, metric, percent, size, span
from tilecast.serving import Generation

NOTABLY_SLOWER = 1.02
POWER_READ_ON = ("h100-sxm", "h200")  # those whose recorded runs have power tables


def say_verdict(opening: str, cause: str, remedy: WhatIf | None, fits: bool = True) -> None:
    ending = "; but it does not fit in memory" if not fits else f"; {remedy}" if remedy else ""
    say(f"{opening}: {cause}{ending}.", style="bold")


def print_facts(named: Mapping[str, str] | None = None, /, **facts: str) -> None:
    """Each fact that is not empty, beside its name."""
    titled = {name.replace("set_", "set-").replace("_", " "): fact for name, fact in facts.items()}
    if rows := [[Styled(name, "dim"), fact] for name, fact in {**(named or {}), **titled}.items() if fact]:
        print_table(["", ""], rows, INDENT)


def time_fact(timed: Estimate | Step) -> str:
    likely = span(timed.low_us, timed.high_us)
    return f"{duration(timed.time_us)} (80% range {likely}); ideal {duration(timed.ideal_us)}"


def rate_fact(timed: Estimate | Step) -> str:
    flop_rate, byte_rate = (1e6 * amount / timed.time_us for amount in (timed.flops, timed.traffic.hbm_bytes))
    return f"{metric(flop_rate, 'FLOP/s')}; {metric(byte_rate, 'B/s')} from and to HBM"


def power_fact(timed: Estimate | Step | Generation, gpu: Gpu, gpus: int = 1) -> str:
    drawn = (
        f"{timed.watts:,.0f} W{', the limit,' * (timed.watts >= gpu.power_limit)} and {energy(timed.joules)}"
    )
    fact = drawn + " per GPU" * (gpus > 1)
    if not isinstance(timed, Generation):
        slower = timed.sustained_us > NOTABLY_SLOWER * timed.time_us
        fact += " when run over and over" + f", which slows it to {duration(timed.sustained_us)}" * slower
    checked = gpu.name in POWER_READ_ON and not (gpu.overrides or gpu.file)
    return fact if checked else f"{fact} (extrapolated)"


def traffic_fact(traffic: Traffic) -> str:
    return (
        f"HBM {size(traffic.hbm_bytes)}; L2 {size(traffic.l2_bytes)} ({percent(traffic.l2_hit_rate)} hits); "
        f"shared memory {size(traffic.sram_bytes)}"
    )


def evidence_fact(evidence: Evidence, operations: Sequence[str] = ()) -> str:
    """With the operations that set it, if they are few."""
    named = 0 < len(operations) <= 3 and evidence != "measured"
    which = f" ({', '.join(map(label_of, operations))})" if named else ""
    return Styled(f"{evidence}{which}: {EVIDENCE[evidence]}", "yellow" * (evidence == "extrapolated"))


def where(deployment: Deployment) -> str:
    return f"{deployment.gpus} x " * (deployment.gpus > 1) + deployment.gpu.label


def set_up_fact(deployment: Deployment, *first: str) -> str:
    formats = weights_fact(deployment), f"{deployment.kv_dtype} cache"
    narrowed = [text for text in formats if not text.startswith(f"{deployment.dtype} ") or "," in text]
    plain = ", ".join(
        filter(None, [*first, str(deployment.engine or ""), deployment.layout, deployment.dtype])
    )
    return ("; " if "," in formats[0] else ", ").join([plain, *narrowed])


def memory_fact(memory: Memory) -> str:
    held = f"{size(memory.weight_bytes)} of weights and {size(memory.kv_bytes)} of cache"
    held += " per GPU" * (memory.deployment.gpus > 1)
    if memory.fits:
        return f"{held}; up to batch {memory.max_batch:,} fits"
    return Styled(
        f"does not fit: {held} are {size(-memory.free_bytes)} too much; {fixes(memory, 2)}", "yellow"
    )


def fixes(memory: Memory, most: int | None = None) -> str:
    """Each change that would make it fit, cheapest first, with arguments as flags."""
    return respelled("; or ".join(memory.fixes[:most]), flag)
