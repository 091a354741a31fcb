"""What the figures read from predictions: a GPU, bytes by level, operations added up, the question."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from tilecast.grouping import grouped
from tilecast.hw_profiles import Gpu
from tilecast.model.estimate import Estimate
from tilecast.model.llm import Operation, Step
from tilecast.model.resources import Traffic
from tilecast.readable import counted, listed
from tilecast.serving import Comparison

LEVELS = ("HBM", "L2", "SRAM")
GROUPS = {
    "matmul": "matmuls",
    "attention": "attention",
    "experts": "experts",
    "elementwise": "element-wise",
    "communication": "communication",
    "engine": "engine",
}


class Total(NamedTuple):
    """Some operations of one group, over all their calls."""

    name: str
    group: str
    time_us: float
    flops: float
    traffic: Traffic


def totals(operations: Iterable[Operation], name: Callable[[Operation], str]) -> list[Total]:
    """The operations that `name` gives one name, added up."""
    return [
        Total(
            shared,
            ops[0].group,
            sum(op.time_us for op in ops),
            sum(op.count * op.estimate.flops for op in ops),
            Traffic.total(Traffic(*(op.count * n for n in op.estimate.traffic)) for op in ops),
        )
        for shared, ops in grouped(operations, name).items()
    ]


def gpu_of(result: Estimate | Step) -> Gpu:
    return result.gpu if isinstance(result, Estimate) else result.deployment.gpu


def level_bytes(traffic: Traffic) -> dict[str, float]:
    return dict(zip(LEVELS, (traffic.hbm_bytes, traffic.l2_bytes, traffic.sram_bytes), strict=True))


def question(comparison: Comparison) -> str:
    """What was asked, in one line."""
    run = comparison.choices[0].best
    limits = {"to the first token": comparison.max_ttft_ms, "for each token": comparison.max_tpot_ms}
    targets = [f"{ms:,g} ms {what}" for what, ms in limits.items() if ms]
    parts = [
        f"{comparison.model.name} with {run.deployment.weight_dtype} weights",
        f"{run.input_len:,} tokens in and {run.output_len:,} out",
        f"at most {listed(targets)}" if targets else "no latency target",
        f"{counted(comparison.users, 'user')} at once" if comparison.users else "",
    ]
    return "; ".join(filter(None, parts)) + "."
